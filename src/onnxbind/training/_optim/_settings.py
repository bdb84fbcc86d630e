"""The settings of optimizers: checks of their numbers, groups of parameters, and schedules of the rate."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import attrs

from onnxbind._util import public
from onnxbind.errors import Problem, ValidationError


def checked_number(name: str, value: Any, expected: str, accepts: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not accepts(float(value)):
        raise ValidationError(Problem(name, expected, repr(value)))
    return float(value)


def not_negative(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number, 0 or more", lambda number: 0 <= number < math.inf)


def positive(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number above 0", lambda number: 0 < number < math.inf)


def below_one(name: str, value: Any) -> float:
    return checked_number(name, value, "a number from 0 up to, but not, 1", lambda number: 0 <= number < 1)


def weight_decay_setting(value: float) -> float:
    return not_negative("weight_decay", value)


@public
@attrs.frozen(init=False)
class ParameterGroup:
    """Other optimizer settings for some parameters. A parameter belongs to the first group that takes it.

    Args:
        names: Globs over the parameters' names, the graph's or PyTorch's. Without any, all names match.
        vectors: Take only parameters with at most one axis longer than 1: biases and the scales of norms.
        rate_factor: Multiplies the learning rate, whatever the schedule makes of that.
        settings: Settings of the optimizer that differ for this group.

    >>> AdamW(weight_decay=0.01, groups=[ParameterGroup(vectors=True, weight_decay=0)])
    """

    names: tuple[str, ...]
    vectors: bool
    rate_factor: float
    settings: dict[str, Any] = attrs.field(hash=False)

    def __init__(
        self,
        names: str | Iterable[str] = (),
        *,
        vectors: bool = False,
        rate_factor: float = 1.0,
        **settings: Any,
    ) -> None:
        globs = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
        if not all(isinstance(glob, str) for glob in globs):
            raise ValidationError(Problem("names", "a list of names or globs", repr(names)))
        rate_factor = not_negative("rate_factor", rate_factor)
        self.__attrs_init__(globs, bool(vectors), rate_factor, settings)


def takes(group: ParameterGroup, names: Sequence[str], shape: Sequence[int]) -> bool:
    """Whether a parameter that goes by these `names` is of the group's kind."""
    if group.vectors and sum(size > 1 for size in shape) > 1:
        return False
    return not group.names or any(matches(glob, names) for glob in group.names)


def matches(glob: str, names: Sequence[str]) -> bool:
    return glob in names or any(fnmatchcase(name, glob) for name in names)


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
