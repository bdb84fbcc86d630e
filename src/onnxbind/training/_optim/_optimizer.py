"""What an optimizer is: the class that ours, and a third party's, derive from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np

from onnxbind._util import listed, public, suggestion
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.training._flat import Array
from onnxbind.training._optim._settings import ParameterGroup, matches, not_negative, positive, takes

# The moments of a weight whose gradient stays zero (a dead unit, a rare word) decay into subnormal numbers
# and stay there, and many processors are a hundred times slower on those. So they are zeroed in time.
_FLUSH_PERIOD = 64
_NEGLIGIBLE = 1e-32

_FOR_ALL_GROUPS = ("learning_rate", "max_grad_norm", "groups")


@public
class TensorState(NamedTuple):
    """One parameter as an optimizer's `step` gets it: arrays of one shape, all float32 or all float64.

    `step` changes `weights` and `moments` in place, leaves `gradient` alone, and may use `scratch` as it
    likes.
    `name` is empty for an `elementwise` optimizer.
    """

    name: str
    weights: Array
    gradient: Array
    moments: tuple[Array, ...]
    scratch: Array


def _learning_rate(value: float) -> float:
    return not_negative("learning_rate", value)


def _max_grad_norm(value: float | None) -> float | None:
    return None if value is None else positive("max_grad_norm", value)


def _groups(value: Iterable[ParameterGroup]) -> tuple[ParameterGroup, ...]:
    groups = tuple(value) if isinstance(value, Iterable) else None
    if groups is None or not all(isinstance(group, ParameterGroup) for group in groups):
        raise ValidationError(Problem("groups", "a list of ParameterGroups", repr(value)))
    return groups


@public
@attrs.frozen(kw_only=True)
class Optimizer(ABC):
    """The base of optimizers. Derive from it with `@attrs.frozen(kw_only=True)`; the fields are the settings.

    Attributes:
        learning_rate: The rate, unless a schedule or an assignment sets another.
        max_grad_norm: Scales all gradients down to this joint L2 norm before each update.
        groups: `ParameterGroup`s, which give some parameters other settings.
        moments: The names of the arrays that it keeps for each parameter. They start at zero.
        elementwise: Whether each element's update depends on that element alone. `step` then gets flat
            stretches that fit the cache in place of whole tensors, and may be called from several threads.
    """

    moments: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False

    learning_rate: float = attrs.field(default=1e-3, converter=_learning_rate)
    max_grad_norm: float | None = attrs.field(default=None, converter=_max_grad_norm)
    groups: tuple[ParameterGroup, ...] = attrs.field(default=(), converter=_groups)

    @abstractmethod
    def step(self, tensors: Sequence[TensorState], rate: float, count: int) -> None:
        """Update the `tensors` of one group in place; `self` has the group's settings.

        `count` starts at 1.
        """

    def graph(
        self,
        op: Callable[..., str],
        weights: str,
        gradient: str,
        moments: Sequence[str],
        rate: str,
        count: str,
    ) -> Sequence[str]:
        """The same step for one tensor, as ONNX nodes. Returns the new weights, then the new moments.

        `op("Mul", gradient, 0.1)` adds a node of opset 17 or later and returns its output's name. A Python
        number among the inputs becomes a constant of the weights' type; `rate` and `count` are scalars of
        that type.
        """
        raise UnsupportedError(
            f"{type(self).__name__} has no graph method, which bundles and optimizer models need; "
            "give it to set_optimizer or to the Trainer"
        )


class Group(NamedTuple):
    """The parameters that share one optimizer's settings."""

    optimizer: Optimizer
    rate_factor: float
    names: list[str]


def grouped(
    optimizer: Optimizer, shapes: Mapping[str, Sequence[int]], aliases: Mapping[str, Sequence[str]]
) -> list[Group]:
    """The groups that have parameters. `aliases` are the parameters' further names."""
    every_name = [name for parameter in shapes for name in (parameter, *aliases.get(parameter, ()))]
    remaining = dict(shapes)
    groups = []
    for group in optimizer.groups:
        for glob in group.names:
            if not matches(glob, every_name):
                note = suggestion(glob, every_name) or f"there are {listed(every_name)}"
                raise ValidationError(Problem("groups", "a trainable parameter's name", repr(glob), note))
        names = [name for name in remaining if takes(group, [name, *aliases.get(name, ())], shapes[name])]
        for name in names:
            del remaining[name]
        groups.append(Group(_with_settings(optimizer, group.settings), group.rate_factor, names))
    groups.append(Group(optimizer, 1.0, list(remaining)))
    return [group for group in groups if group.names]


def _with_settings(optimizer: Optimizer, settings: Mapping[str, Any]) -> Optimizer:
    allowed = [name for name in attrs.fields_dict(type(optimizer)) if name not in _FOR_ALL_GROUPS]
    for name in settings:
        if name not in allowed:
            expected = f"a setting that may differ by group ({listed(allowed)})"
            note = "give a rate_factor" if name == "learning_rate" else ""
            raise ValidationError(Problem("groups", expected, repr(name), note))
    return attrs.evolve(optimizer, groups=(), **settings)


def flush_idle_moments(tensors: Sequence[TensorState], count: int) -> None:
    if count % _FLUSH_PERIOD:
        return
    for _, _, _, moments, scratch in tensors:
        for moment in moments:
            np.greater(np.abs(moment, scratch), _NEGLIGIBLE, scratch, casting="unsafe")
            np.multiply(moment, scratch, moment)
