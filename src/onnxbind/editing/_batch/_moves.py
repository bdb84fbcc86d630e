"""Where the batch lies in a value, and the nodes that put it elsewhere.

A value keeps its rank when it holds a batch. One of its axes grows by the number of rows, and may hold other
things too, as when heads are folded into the batch. Only a scalar gains an axis, and becomes a vector.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs
import numpy as np
from onnx import NodeProto

from onnxbind.editing._batch._trace import Shape
from onnxbind.graphs import NodeBuilder

_Sizes: TypeAlias = Shape | str  # Numbers, or the name of a vector that holds them when the model runs.


@attrs.frozen
class Batched:
    """A value that holds every row. `row` is the shape of one, and `axis` is laid out as [outer, rows, rest].

    It `is_astray` if an operator used or removed the axis of the batch, which then had to go elsewhere.
    """

    name: str
    row: Shape
    axis: int = 0
    outer: int = 1
    is_astray: bool = False

    @property
    def place(self) -> tuple[int, int]:
        return self.axis, self.outer

    @property
    def offset(self) -> int:
        """How many pieces each row is in. No Reshape changes this."""
        return math.prod(self.row[: self.axis]) * self.outer

    @property
    def has_own_axis(self) -> bool:
        return self.row[self.axis : self.axis + 1] == (1,)


class RowCount:
    """The number of rows in a call, which is the size of `axis` in the input `source`.

    Its `nodes` go first in the main graph. The model was traced with `traced` rows.
    """

    def __init__(self, build: NodeBuilder, source: str, axis: int, traced: int) -> None:
        self.traced = traced
        self.vector = build("Gather", build("Shape", source), build.constant([axis]))
        self.nodes: list[NodeProto] = build.take()
        self._build = build
        self._factors = {(0, 1): self.vector}

    def factors(self, axis: int, rank: int) -> str:
        """A vector of ones, with the number of rows at `axis`."""
        if (axis, rank) not in self._factors:
            build = self._build
            around = build.take()
            one = build.constant([1])
            parts = [self.vector if each == axis else one for each in range(rank)]
            self._factors[axis, rank] = build("Concat", *parts, axis=0)
            self.nodes += build.take()
            build.nodes = around
        return self._factors[axis, rank]


class Mover:
    """Adds its nodes to `build`. Where a graph `is_static`, every call has the shapes that were traced."""

    def __init__(self, build: NodeBuilder, rows: RowCount, *, is_static: bool) -> None:
        self.build = build
        self.rows = rows
        self.is_static = is_static

    def moved(self, value: Batched, axis: int, outer: int = 1) -> Batched:
        if value.place == (axis, outer):
            return value
        return self._recast(value, range(len(value.row)), axis, outer)

    def stacked(self, value: Batched, rank: int = 0) -> Batched:
        """The rows along a new first axis, each padded with leading axes to `rank`."""
        padding = [None] * (1 + max(rank - len(value.row), 0))
        return self._recast(value, [*padding, *range(len(value.row))], 0)

    def stacked_last(self, value: Batched) -> Batched:
        rank = len(value.row)
        return self._recast(value, [*range(rank), None], rank)

    def unstacked(self, stack: Batched, axis: int = 0) -> Batched:
        """The inverse of both, with the rows at `axis`."""
        return self._recast(stack, [each for each in range(len(stack.row)) if each != stack.axis], axis)

    def repeated(self, name: str, shape: Shape, axis: int, outer: int = 1) -> Batched:
        """A value that all rows share, once for each row. Of several traced rows, the first is taken."""
        build = self.build
        if not shape:
            return Batched(build("Tile", build("Reshape", name, build.constant([1])), self.rows.vector), ())
        traced = self.rows.traced
        if traced > 1:
            first = np.arange(shape[axis]).reshape(outer, traced, -1)[:, 0].ravel()
            name = build("Gather", name, build.constant(first), axis=axis)
        tiled = build("Tile", name, self.rows.factors(axis, len(shape)))
        return self.moved(Batched(tiled, self.row_of(shape, axis), axis), axis, outer)

    def row_of(self, traced: Shape, axis: int) -> Shape:
        return _with_size(traced, axis, traced[axis] // self.rows.traced) if traced else ()

    def traced_sizes(self, value: Batched, axes: Sequence[int]) -> str:
        """The sizes that these axes would have with the traced number of rows."""
        build = self.build
        sizes = self._row_sizes(value)
        factors = [self.rows.traced if axis == value.axis else 1 for axis in axes]
        if not isinstance(sizes, str):
            return build.constant([sizes[axis] * factor for axis, factor in zip(axes, factors, strict=True)])
        if len(axes) < len(value.row):
            sizes = build("Gather", sizes, build.constant(axes))
        return build("Mul", sizes, build.constant(factors)) if self.rows.traced > 1 else sizes

    def for_all_rows(self, sizes: str, place: int, length: int) -> str:
        """A vector of sizes, in which the one at `place` has grown with the rows."""
        build = self.build
        if self.rows.traced > 1:
            sizes = build("Div", sizes, build.constant(_with_size((1,) * length, place, self.rows.traced)))
        return build("Mul", sizes, self.rows.factors(place, length))

    def reshaped(self, name: str, result: Batched, sizes: str | None = None) -> Batched:
        """A Reshape of `name` to `result`, whose row has the traced shape unless `sizes` tell another."""
        build = self.build
        if sizes is None and 0 not in result.row:
            target = build.constant(_with_size(result.row, result.axis, -1))
            return attrs.evolve(result, name=build("Reshape", name, target, out=result.name))
        target = build(
            "Mul", sizes or build.constant(result.row), self.rows.factors(result.axis, len(result.row))
        )
        return attrs.evolve(result, name=build.reshape(name, target, result.name))

    def _recast(self, value: Batched, axes: Sequence[int | None], axis: int, outer: int = 1) -> Batched:
        """The same rows with other axes: each is one of the value's own, or a new one of size 1."""
        build = self.build
        row = tuple(1 if each is None else value.row[each] for each in axes)
        result = Batched("", row, axis, outer, value.is_astray)
        old = self._row_sizes(value)
        new: _Sizes = row
        if isinstance(old, str) and row:
            with_one = build("Concat", old, build.constant([1]), axis=0)
            picks = [len(value.row) if each is None else each for each in axes]
            new = build("Gather", with_one, build.constant(picks))
        name = value.name
        if value.offset != result.offset and 0 not in row:
            name = self._swapped(name, value, old, rows_first=False)
            name = self._swapped(name, result, new, rows_first=True)
        return self.reshaped(name, result, new if isinstance(new, str) else None)

    def _swapped(self, name: str, value: Batched, sizes: _Sizes, *, rows_first: bool) -> str:
        """Between the order of `value`, and that in which each row is in one piece."""
        if value.offset == 1:
            return name
        build = self.build
        if isinstance(sizes, str):
            pair = [self._offset(value, sizes), self.rows.vector]
            target = build("Concat", *(pair[::-1] if rows_first else pair), build.constant([-1]), axis=0)
        else:
            numbers = [-1, value.offset] if rows_first else [value.offset, -1]
            target = build.constant([*numbers, math.prod(sizes) // value.offset])
        return build("Transpose", build("Reshape", name, target), perm=[1, 0, 2])

    def _offset(self, value: Batched, sizes: str) -> str:
        """Unless a graph is static, the rows come first or last in their axis."""
        axes = range(value.axis if value.outer == 1 else value.axis + 1)
        return self.build("ReduceProd", self.build("Gather", sizes, self.build.constant(axes)))

    def _row_sizes(self, value: Batched) -> _Sizes:
        if self.is_static or not value.row:
            return value.row
        factors = self.rows.factors(value.axis, len(value.row))
        return self.build("Div", self.build("Shape", value.name), factors)


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
