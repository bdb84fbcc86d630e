"""How the learning rate changes over a run."""

import math
from collections.abc import Callable
from typing import ClassVar

import attrs

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._optim._settings import checked_number, not_negative


@attrs.frozen
class Schedule:
    """A rate that rises from 0 to `initial_lr` over the warm-up, and then follows `shape`.

    "linear" and "cosine" fall to 0 at `total_steps`. A function gets the number of finished steps and gives a
    factor on the rate, during the warm-up too.
    """

    FALLING: ClassVar[tuple[str, ...]] = ("linear", "cosine")

    shape: str | Callable[[int], float]
    warmup_steps: int
    total_steps: int
    initial_lr: float

    def __attrs_post_init__(self) -> None:
        not_negative("initial_lr", self.initial_lr)
        for name in ("warmup_steps", "total_steps"):
            checked_number(
                name, getattr(self, name), "a whole number, 0 or more", lambda n: n >= 0 and n.is_integer()
            )
        if self.shape in self.FALLING and self.warmup_steps > self.total_steps:
            expected = f"at most total_steps, which is {self.total_steps}"
            raise ValidationError(Problem("warmup_steps", expected, str(self.warmup_steps)))

    def rate(self, finished_steps: int) -> float:
        peak = self.initial_lr
        if callable(self.shape):
            peak *= not_negative(f"schedule({finished_steps})", self.shape(finished_steps))
        if finished_steps < self.warmup_steps:
            return float(peak * (finished_steps / self.warmup_steps))
        if self.shape not in self.FALLING:
            return float(peak)
        left = max(0, self.total_steps - finished_steps) / max(1, self.total_steps - self.warmup_steps)
        if self.shape == "cosine":
            return float(peak * (1 - math.cos(math.pi * left)) / 2)
        return float(peak * left)
