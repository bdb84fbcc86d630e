"""Adam with decoupled weight decay."""

import math
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np
from numpy import add, divide, multiply, sqrt, subtract

from onnxbind._util import public
from onnxbind.errors import Problem, ValidationError
from onnxbind.training._optim._optimizer import Optimizer, TensorState, flush_idle_moments
from onnxbind.training._optim._settings import below_one, positive, weight_decay_setting


def _eps(value: float) -> float:
    # At 0, a weight that has had no gradient yet would be updated by 0/0.
    return positive("eps", value)


def _betas(value: Iterable[float]) -> tuple[float, float]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValidationError(Problem("betas", "a pair of numbers", repr(value))) from None
    return below_one("betas[0]", first), below_one("betas[1]", second)


@public
@attrs.frozen(kw_only=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay. The defaults are those of onnxruntime-training 1.19.

    With `mode=1`, `eps` is added before the bias correction and weights decay after the update, as in
    Hugging Face's formula. `mode=0` is PyTorch's formula, and needs `correct_bias`.
    `learning_rate`, `max_grad_norm` and `groups` are as for any `Optimizer`.
    """

    moments = ("first_order_moments", "second_order_moments")
    elementwise = True

    betas: tuple[float, float] = attrs.field(default=(0.9, 0.999), converter=_betas)
    eps: float = attrs.field(default=1e-6, converter=_eps)
    weight_decay: float = attrs.field(default=0.0, converter=weight_decay_setting)
    correct_bias: bool = attrs.field(default=True, converter=bool)
    mode: int = 1

    def __attrs_post_init__(self) -> None:
        if type(self.mode) is not int or self.mode not in (0, 1):
            raise ValidationError(Problem("mode", "0 or 1", repr(self.mode)))
        if self.mode == 0 and not self.correct_bias:
            raise ValidationError(Problem("correct_bias", "True", "False", "mode 0 always corrects the bias"))

    def step(self, tensors: Sequence[TensorState], rate: float, count: int) -> None:
        """Update `tensors` in place."""
        beta1, beta2 = self.betas
        root, step_size = 1.0, rate
        if self.correct_bias:
            root = math.sqrt(1 - beta2**count)
            step_size = rate * root / (1 - beta1**count)
        numbers = (
            beta1,
            beta2,
            1 - beta1,
            (1 - beta2) / (1 - beta1) ** 2,
            self.eps * root if self.mode == 0 else self.eps,
            step_size,
            1 - rate * self.weight_decay,
        )
        # Arrays, since a ufunc converts a Python number on each call.
        dtype = tensors[0].weights.dtype
        b1, b2, first_share, second_share, eps, size, decay = (np.array(number, dtype) for number in numbers)
        decays_before = bool(self.weight_decay) and self.mode == 0
        decays_after = bool(self.weight_decay) and self.mode == 1
        for _, weights, gradient, (first, second), scratch in tensors:
            multiply(gradient, first_share, scratch)
            multiply(first, b1, first)
            add(first, scratch, first)
            multiply(scratch, scratch, scratch)  # Unlike `square`, this has a loop for wide vectors.
            multiply(scratch, second_share, scratch)
            multiply(second, b2, second)
            add(second, scratch, second)
            sqrt(second, scratch)
            add(scratch, eps, scratch)
            divide(first, scratch, scratch)
            multiply(scratch, size, scratch)
            if decays_before:
                multiply(weights, decay, weights)
            subtract(weights, scratch, weights)
            if decays_after:
                multiply(weights, decay, weights)
        flush_idle_moments(tensors, count)

    def graph(
        self,
        op: Callable[..., str],
        weights: str,
        gradient: str,
        moments: Sequence[str],
        rate: str,
        count: str,
    ) -> Sequence[str]:
        """The same step as ONNX nodes."""
        beta1, beta2 = self.betas
        share = op("Mul", gradient, 1 - beta1)
        first = op("Add", op("Mul", moments[0], beta1), share)
        squares = op("Mul", op("Mul", share, share), (1 - beta2) / (1 - beta1) ** 2)
        second = op("Add", op("Mul", moments[1], beta2), squares)
        size = rate
        eps: float | str = self.eps
        if self.correct_bias:
            root = op("Sqrt", _bias_correction(op, beta2, count))
            size = op("Div", op("Mul", rate, root), _bias_correction(op, beta1, count))
            if self.mode == 0:
                eps = op("Mul", root, eps)
        update = op("Mul", op("Div", first, op("Add", op("Sqrt", second), eps)), size)
        if not self.weight_decay:
            return [op("Sub", weights, update), first, second]
        decay = op("Sub", 1, op("Mul", rate, self.weight_decay))
        if self.mode == 0:
            return [op("Sub", op("Mul", weights, decay), update), first, second]
        return [op("Mul", op("Sub", weights, update), decay), first, second]


def _bias_correction(op: Callable[..., str], beta: float, count: str) -> str:
    """1 - beta^count, as 2t / (1 + t) with t = tanh(-count * ln(beta) / 2).

    The plain form keeps only four digits of 1 - 0.999 in float32, and small runtimes have no float64.
    """
    t = op("Tanh", op("Mul", count, -math.log(max(beta, 1e-30)) / 2))
    return op("Div", op("Add", t, t), op("Add", t, 1))
