"""What a value inside a graph holds of the graph's inputs.

A column is one position on an input's last axis, or one key of a map. A `Strand` tells how elements follow
from one column, and a `Flow` gives the strand at each position on a value's own last axis.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

Sizes: TypeAlias = tuple[int | None, ...]

MISSING = math.nan  # Sets and dicts find a NaN only by its identity, so this one stands for all.


class InputPlace(NamedTuple):
    """A column of an input. Without a `column`, it is all of the input's elements alike."""

    name: str
    column: int | str | None = None


class Curve(NamedTuple):
    """A rising function, applied to a strand."""

    function: Callable[[Any], Any]
    inverse: Callable[[Any], Any]
    argument: "Strand"


class Strand(NamedTuple):
    """Elements that follow from one place.

    Attributes:
        complete: Whether every element of the place comes this far.
        exact: The size below which an integer is still the input's own. Text has all or nothing.
        spared: The input's values that were replaced on the way, as by an imputer.
        table: If an encoder made the elements, what it makes of the input's values.
        default: What it makes of any other value.
        gain: With `bias`, the arithmetic since the input, or since `curve`.
        curve: The last rising function on the way.
        passed: The input's values that no Clip or the like has cut off.
        separator: What parts the words, once a text was split.
    """

    place: InputPlace
    complete: bool = True
    exact: float = math.inf
    spared: frozenset[Any] = frozenset()
    table: Mapping[Any, Any] | None = None
    default: Any = None
    gain: float = 1.0
    bias: float = 0.0
    curve: Curve | None = None
    passed: tuple[float, float] = (-math.inf, math.inf)
    separator: str | None = None

    @property
    def is_computed(self) -> bool:
        return self.gain != 1 or self.bias != 0 or self.curve is not None

    @property
    def rises(self) -> bool:
        """Whether the elements grow with the input."""
        return (self.gain > 0) == (self.curve is None or self.curve.argument.rises)

    def forth(self, value: Any) -> Any:
        """The element that this value of the input gives, if no Clip or the like cuts it off."""
        if self.table is not None:
            return self.table.get(value, self.default)
        if isinstance(value, str):
            return value
        if self.curve is not None:
            value = self.curve.function(self.curve.argument.forth(value))
        return value * self.gain + self.bias

    def back(self, value: Any) -> Any:
        """The input that gives this number, or this array of numbers."""
        if not self.is_computed:
            return value
        value = (value - self.bias) / self.gain
        if self.curve is None:
            return value
        return self.curve.argument.back(self.curve.inverse(value))


class Flow(NamedTuple):
    """The strands along a value's last axis, where None is something else. One strand stands for all.

    With `spans`, that one strand is a whole input whose columns are still in their places. So an input
    costs nothing for its width until a node tells its columns apart.
    """

    strands: tuple[Strand | None, ...] = (None,)
    shape: Sizes | None = None
    spans: bool = False

    @property
    def width(self) -> int | None:
        if self.shape is None:
            return None
        return self.shape[-1] if self.shape else 1

    def is_last(self, axis: int) -> bool:
        return axis == -1 or (self.shape is not None and axis == len(self.shape) - 1)

    def at(self, position: int) -> Strand | None:
        if position < 0:
            position += self.width or 0
        if position < 0 or (self.width is not None and position >= self.width):
            return None
        if len(self.strands) > 1:
            return self.strands[position] if position < len(self.strands) else None
        strand = self.strands[0]
        if strand is None or not self.spans:
            return strand
        return strand._replace(place=InputPlace(strand.place.name, position))

    def with_columns(self, strands: list[Strand | None]) -> "Flow":
        """A value with the same rows, and these columns."""
        shape = None if self.shape is None else (*self.shape[:-1], len(strands))
        return Flow(tuple(strands) or (None,), shape)
