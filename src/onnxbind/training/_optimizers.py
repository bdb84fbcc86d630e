"""The settings of the optimizers, and the learning rate schedule."""

import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs

from onnxbind.errors import Problem, ValidationError


def checked_number(name: str, value: Any, expected: str, accepts: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not accepts(float(value)):
        raise ValidationError(Problem(name, expected, repr(value)))
    return float(value)


def not_negative(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number, 0 or more", lambda number: 0 <= number < math.inf)


def _positive(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number above 0", lambda number: 0 < number < math.inf)


def _decay(name: str, value: Any) -> float:
    return checked_number(name, value, "a number from 0 up to, but not, 1", lambda number: 0 <= number < 1)


def _learning_rate(value: float) -> float:
    return not_negative("learning_rate", value)


def _weight_decay(value: float) -> float:
    return not_negative("weight_decay", value)


def _eps(value: float) -> float:
    # At 0, a weight that has had no gradient yet would be updated by 0/0.
    return _positive("eps", value)


def _momentum(value: float) -> float:
    return _decay("momentum", value)


def _max_grad_norm(value: float | None) -> float | None:
    return None if value is None else _positive("max_grad_norm", value)


def _betas(value: Iterable[float]) -> tuple[float, float]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise ValidationError(Problem("betas", "a pair of numbers", repr(value))) from None
    return _decay("betas[0]", first), _decay("betas[1]", second)


@attrs.frozen(kw_only=True)
class AdamW:
    """Adam with decoupled weight decay. The defaults are those of onnxruntime-training 1.19.

    With `mode=1`, `eps` is added before the bias correction and weights decay after the update, as in
    Hugging Face's formula. `mode=0` is PyTorch's formula, and needs `correct_bias`.
    `max_grad_norm` scales all gradients down to that joint L2 norm before each update.
    """

    learning_rate: float = attrs.field(default=1e-3, converter=_learning_rate)
    betas: tuple[float, float] = attrs.field(default=(0.9, 0.999), converter=_betas)
    eps: float = attrs.field(default=1e-6, converter=_eps)
    weight_decay: float = attrs.field(default=0.0, converter=_weight_decay)
    correct_bias: bool = attrs.field(default=True, converter=bool)
    mode: int = 1
    max_grad_norm: float | None = attrs.field(default=None, converter=_max_grad_norm)

    def __attrs_post_init__(self) -> None:
        if type(self.mode) is not int or self.mode not in (0, 1):
            raise ValidationError(Problem("mode", "0 or 1", repr(self.mode)))
        if self.mode == 0 and not self.correct_bias:
            raise ValidationError(Problem("correct_bias", "True", "False", "mode 0 always corrects the bias"))


@attrs.frozen(kw_only=True)
class SGD:
    """Stochastic gradient descent, with PyTorch's formulas for momentum and weight decay.

    `max_grad_norm` scales all gradients down to that joint L2 norm before each update.
    """

    learning_rate: float = attrs.field(default=1e-3, converter=_learning_rate)
    momentum: float = attrs.field(default=0.0, converter=_momentum)
    weight_decay: float = attrs.field(default=0.0, converter=_weight_decay)
    nesterov: bool = attrs.field(default=False, converter=bool)
    max_grad_norm: float | None = attrs.field(default=None, converter=_max_grad_norm)

    def __attrs_post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValidationError(Problem("momentum", "a number above 0", "0", "nesterov needs momentum"))


Optimizer: TypeAlias = AdamW | SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "sgd": SGD}


def resolve_optimizer(choice: str | Optimizer) -> Optimizer:
    if isinstance(choice, AdamW | SGD):
        return choice
    if isinstance(choice, str) and choice in OPTIMIZERS:
        return OPTIMIZERS[choice]()
    raise ValidationError(Problem("optimizer", "'adamw', 'sgd', an AdamW or an SGD", repr(choice)))


@attrs.frozen
class LinearSchedule:
    """A rate that rises from 0 over the warm-up, then falls to 0 at `total_steps`."""

    warmup_steps: int
    total_steps: int
    initial_lr: float

    def __attrs_post_init__(self) -> None:
        not_negative("initial_lr", self.initial_lr)
        for name in ("warmup_steps", "total_steps"):
            checked_number(
                name, getattr(self, name), "a whole number, 0 or more", lambda n: n >= 0 and n.is_integer()
            )
        if self.warmup_steps > self.total_steps:
            expected = f"at most total_steps, which is {self.total_steps}"
            raise ValidationError(Problem("warmup_steps", expected, str(self.warmup_steps)))

    def rate(self, finished_steps: int) -> float:
        if finished_steps < self.warmup_steps:
            share = finished_steps / self.warmup_steps
        else:
            share = max(0, self.total_steps - finished_steps) / max(1, self.total_steps - self.warmup_steps)
        return float(self.initial_lr * share)
