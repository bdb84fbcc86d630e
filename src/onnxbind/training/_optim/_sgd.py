"""Stochastic gradient descent."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from numpy import add, multiply, subtract

from onnxbind._util import public
from onnxbind.errors import Problem, ValidationError
from onnxbind.training._optim._optimizer import Optimizer, TensorState, flush_idle_moments
from onnxbind.training._optim._settings import below_one, weight_decay_setting


def _momentum(value: float) -> float:
    return below_one("momentum", value)


@public
@attrs.frozen(kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with PyTorch's formulas for momentum and weight decay.

    `learning_rate`, `max_grad_norm` and `groups` are as for any `Optimizer`.
    """

    moments = ("first_order_moments",)  # onnxruntime-training's checkpoints have one even without momentum.
    elementwise = True

    momentum: float = attrs.field(default=0.0, converter=_momentum)
    weight_decay: float = attrs.field(default=0.0, converter=weight_decay_setting)
    nesterov: bool = attrs.field(default=False, converter=bool)

    def __attrs_post_init__(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValidationError(Problem("momentum", "a number above 0", "0", "nesterov needs momentum"))

    def step(self, tensors: Sequence[TensorState], rate: float, count: int) -> None:
        """Update `tensors` in place."""
        dtype = tensors[0].weights.dtype
        momentum, weight_decay, size = (np.array(n, dtype) for n in (self.momentum, self.weight_decay, rate))
        for _, weights, direction, (velocity,), scratch in tensors:
            if self.weight_decay:
                direction = add(direction, multiply(weights, weight_decay, scratch), scratch)
            if self.momentum:
                add(multiply(velocity, momentum, velocity), direction, velocity)
                if self.nesterov:
                    subtract(weights, multiply(direction, size, scratch), weights)
                    direction = multiply(velocity, momentum, scratch)
                else:
                    direction = velocity
            subtract(weights, multiply(direction, size, scratch), weights)
        if self.momentum:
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
        direction, velocity = gradient, moments[0]
        if self.weight_decay:
            direction = op("Add", direction, op("Mul", weights, self.weight_decay))
        if self.momentum:
            velocity = op("Add", op("Mul", velocity, self.momentum), direction)
            if self.nesterov:
                direction = op("Add", direction, op("Mul", velocity, self.momentum))
            else:
                direction = velocity
        return [op("Sub", weights, op("Mul", direction, rate)), velocity]
