"""The axes of what a stream holds: their sizes before the first call, and the sizes that a call must match.

An axis that counts time starts at the size that the graph shows. Each other axis has its declared size, or
that of the feed's axis which it shares a name with or meets in the graph. Failing that, the nodes that read
the state are asked for it, and a batch is taken from the feeds. A size that nothing tells is an error.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from onnxbind.errors import OnnxBindError, Problem, ValidationError
from onnxbind.graphs import Length, StateAxes, computed_from
from onnxbind.sessions._call import Call
from onnxbind.sessions._engines import Engines
from onnxbind.typeinfo import (
    Dim,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    fixed_size,
    is_anonymous,
    parse_expression,
)


class UntoldShape(Exception):
    """Nothing tells the shape of a first state. Its text is the cause."""


class SharedSize(NamedTuple):
    """An axis of a feed, and one of a held value that must be as long. `dim` is any name they share."""

    feed: str
    feed_axis: int
    held: str
    held_axis: int
    dim: str = ""

    def require(self, feeds: Mapping[str, Any], held: Mapping[str, Any]) -> None:
        """Refuse another size, as a runtime would broadcast one row over a larger batch."""
        given = feeds[self.feed].shape[self.feed_axis]
        kept = held[self.held].shape[self.held_axis]
        if given != kept:
            expected = f"the state's size, {kept}" if self.dim else f"the state's {kept} rows"
            note = f"reset the stream, reorder it, or give {self.held} that size"
            raise ValidationError(Problem(self.dim or self.feed, expected, str(given), note))


class StateLayout:
    """What a model says about the sizes of its state. The graph is read only if one of them is free.

    `part` opens the part of the model that computes one value.
    `fed` are the inputs that each call gives. With `has_switch`, the first call does not read the state.
    `stated_rows` are the axes of rows that the caller gave, with None for a value that has no rows.
    """

    def __init__(
        self,
        signature: Signature,
        graph: Callable[[], StateAxes],
        part: Callable[[str], Engines],
        pairs: Mapping[str, str],
        fed: Collection[str],
        has_switch: bool,
        stated_rows: Mapping[str, int | None],
    ) -> None:
        self.stated_rows = stated_rows
        self._row_axes = dict(stated_rows)
        self._free_axes: dict[str, list[int]] = {}
        self._signature = signature
        self._graph = graph
        self._part = part
        self._types = signature.inputs | signature.overridable
        self._outputs = {name: output for output, name in pairs.items()}
        self._fed = fed
        self._has_switch = has_switch

    def dims(self, name: str) -> tuple[Dim, ...]:
        return shape_of(self._types[name])

    @cached_property
    def lengths(self) -> dict[str, Length]:
        """The axis that counts time, for each state that has one."""
        found = {}
        for name, output in self._outputs.items():
            if None in map(fixed_size, self.dims(name)):
                next_dims = shape_of(self._signature.outputs[output])
                found[name] = self._graph().length(name, output, next_dims)
        return {name: length for name, length in found.items() if length is not None}

    @cached_property
    def batch(self) -> tuple[str, int] | None:
        """The feed and the axis that give a call's batch size."""
        return self._graph().batch(self._fed)

    def steady_axes(self, name: str) -> list[int]:
        """The axes that do not count time."""
        length = self.lengths.get(name)
        return [axis for axis in range(len(self.dims(name))) if length is None or axis != length.axis]

    def free_axes(self, name: str) -> list[int]:
        """The steady axes that have no declared size."""
        if name not in self._free_axes:
            dims = self.dims(name)
            self._free_axes[name] = [
                axis for axis in self.steady_axes(name) if fixed_size(dims[axis]) is None
            ]
        return self._free_axes[name]

    def is_state(self, name: str) -> bool:
        return name in self._outputs

    def row_axis(self, name: str) -> int | None:
        """The axis that holds the rows of a batch, if the caller, the graph or the signature shows one."""
        if name not in self._row_axes:
            self._row_axes[name] = self._shown_row_axis(name)
        return self._row_axes[name]

    def _shown_row_axis(self, name: str) -> int | None:
        graph = self._graph()
        axes = self.steady_axes(name)
        batch = self.batch
        if batch is None or self.dims(batch[0])[batch[1]] != 1:  # A size of 1 is broadcast over the rows.
            axes = [axis for axis in axes if self.dims(name)[axis] != 1]
        if batch is not None and not graph.is_sure_batch(batch):
            # A state that shares only this axis settles the doubt, as a length would not stay the same.
            has_both = any(graph.are_tied((name, axis), (batch[0], 0)) for axis in axes)
            if has_both or not self.is_state(name):
                batch = None
        if batch is not None and self.is_state(name) and graph.has_rival(batch, name, axes):
            batch = None
        return graph.rows(name, axes, batch)

    def _likely_row_axis(self, name: str, open_axes: list[int]) -> int | None:
        """As `row_axis`, or else a state's first open axis. It gives only a size, which a call tests."""
        axis = self.row_axis(name)
        if axis is None and self.is_state(name) and name not in self.stated_rows:
            return self._graph().roles.state_batch_axis(name, open_axes)
        return axis

    def call_rows(self, feeds: Mapping[str, Any]) -> int | None:
        """The batch size of a call, if a feed gives one."""
        if self.batch is not None:
            name, axis = self.batch
            return next(iter(shape_of(feeds[name])[axis:]), None)
        return next((len(feeds[name]) for name in self._fed if shape_of(feeds[name])), None)

    def first_value(self, name: str, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> Any:
        """The first value of a state that has no default. `sizes` gains the names that it had to find.

        Without `feeds`, a size that only a call can tell is 1.
        """
        info = self._types[name]
        if isinstance(info, OptionalInfo):
            return None
        if isinstance(info, SequenceInfo):
            return []
        if isinstance(info, MapInfo):
            return {}
        try:
            shape = self.first_shape(name, feeds, sizes)
        except UntoldShape as cause:
            note = f"{cause}; assign stream.state[{name!r}]"
            raise ValidationError(Problem(name, "a first state", "none", note)) from None
        assert isinstance(info, TensorInfo)
        dtype = info.element_type.dtype
        return np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)

    def first_shape(self, name: str, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> list[int]:
        """The shape of `first_value`, for a state that is no container. Raises `UntoldShape`."""
        info = self._types[name]
        if not isinstance(info, TensorInfo) or info.shape is None:
            raise UntoldShape("its rank is not declared")
        known: list[Any] = [_declared_size(dim, sizes) for dim in info.shape]
        if name in self.lengths:
            axis = self.lengths[name].axis
            known[axis] = self._first_length(name, known[axis])
        open_axes = [axis for axis, size in enumerate(known) if size is None]
        for axis in open_axes:
            known[axis] = 1 if feeds is None else self._found_size(name, axis, open_axes, feeds, sizes)
        return known

    def _first_length(self, name: str, named_size: int | None) -> int:
        length = self.lengths[name]
        if length.first_size is not None:
            return length.first_size
        if self._has_switch:
            return named_size or 0
        place = self._describe(name, length.axis)
        raise UntoldShape(f"the graph shows neither that {place} grows, nor the size of its window")

    def _found_size(
        self, name: str, axis: int, open_axes: list[int], feeds: Mapping[str, Any], sizes: dict[str, int]
    ) -> int:
        graph = self._graph()
        is_batch = axis == self._likely_row_axis(name, open_axes)
        places = [(fed, at) for fed in self._fed for at in range(len(self.dims(fed)))]
        tied = [feeds[fed].shape[at] for fed, at in places if graph.are_tied((name, axis), (fed, at))]
        size = max(tied, default=None)  # A feed of size 1 is broadcast.
        if size is None:
            size = graph.roles.state_size(name, axis, partial(self._measure, feeds, sizes), is_batch=is_batch)
        if size is None and is_batch:
            size = self.call_rows(feeds)
        if size is None:
            raise UntoldShape(f"nothing tells the size of {self._describe(name, axis)}")
        dim = self.dims(name)[axis]
        if not is_anonymous(dim):
            sizes[str(dim)] = size
        return size

    def _describe(self, name: str, axis: int) -> str:
        return f"axis {axis} ({self.dims(name)[axis] or 'free'})"

    def _measure(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], value: str, axis: int
    ) -> int | None:
        """A size of a value of the graph: as it is fed, or inferred, or else as the first call makes it."""
        if value in feeds:
            return _size_at(feeds[value].shape, axis)
        index = self._graph().index
        inferred = [_declared_size(dim, sizes) for dim in index.shapes.get(value, ())]
        is_absent = inferred and axis < -len(inferred)
        if is_absent or _size_at(inferred, axis) is not None:
            return _size_at(inferred, axis)
        if value in self._from_state:
            return None
        try:
            part = self._part(value)
        except OnnxBindError:
            return None
        try:
            given = {name: feeds[name] for name in part.signature.inputs}
            return _size_at(Call(part, tuple(given), (value,), ()).run(given)[0].shape, axis)
        finally:
            part.close()

    @cached_property
    def _from_state(self) -> set[str]:
        return computed_from(self._graph().index.graph, self._outputs)

    def named_sizes(self, held: Mapping[str, Any]) -> dict[str, int]:
        """The size that held values give each name of a steady axis."""
        return {
            dim: value.shape[axis]
            for name, value in held.items()
            for axis, dim in self._named(name, self.free_axes(name))
        }

    def require_whole(self, held: Mapping[str, Any]) -> None:
        """Refuse a state whose values disagree on the size of a name, or whose window is not full."""
        seen: dict[tuple[str, bool], tuple[str, int]] = {}
        for name in self._outputs:
            shape = shape_of(held[name])
            named = [(axis, dim, False) for axis, dim in self._named(name, self.free_axes(name))]
            length = self.lengths.get(name)
            if length is not None and shape[length.axis] < (length.first_size or 0):
                expected = f"a window of {length.first_size} on {self._describe(name, length.axis)}"
                raise ValidationError(Problem(name, expected, str(shape[length.axis])))
            if length is not None and length.keeps_all:  # Exporters reuse its name, so only its like count.
                named += [(axis, dim, True) for axis, dim in self._named(name, [length.axis])]
            for axis, dim, is_length in named:
                first, size = seen.setdefault((dim, is_length), (name, shape[axis]))
                if size != shape[axis]:
                    expected = f"a size of {size} on {self._describe(name, axis)}, as {first} has"
                    raise ValidationError(Problem(name, expected, str(shape[axis])))

    def _named(self, name: str, axes: Iterable[int]) -> list[tuple[int, str]]:
        dims = self.dims(name)
        return [(axis, str(dims[axis])) for axis in axes if not is_anonymous(dims[axis])]

    def ties(self, held: Mapping[str, Any], feeds: Mapping[str, Any]) -> list[SharedSize]:
        """Check a first call against `held`, and give what later calls must be checked for."""
        ties = self.all_ties({name: shape_of(value) for name, value in held.items()}, feeds)
        for tie in ties:
            tie.require(feeds, held)
        return list({(tie.feed, tie.feed_axis): tie for tie in reversed(ties)}.values())

    def all_ties(self, held: Mapping[str, tuple[int, ...]], feeds: Mapping[str, Any]) -> list[SharedSize]:
        """The sizes that values of the shapes `held` share with the feeds."""
        places = {
            dim: (name, axis) for name in self._fed for axis, dim in self._named(name, self.free_axes(name))
        }
        ties = []
        for name in filter(self.free_axes, held):
            if self.is_state(name):  # Of a constant only the rows count: its length may share a name.
                named = self._named(name, self.free_axes(name))
                ties += [SharedSize(*places[dim], name, axis, dim) for axis, dim in named if dim in places]
            ties += self._row_ties(name, held[name], feeds)
        return ties

    def _row_ties(self, name: str, shape: tuple[int, ...], feeds: Mapping[str, Any]) -> list[SharedSize]:
        axis = self._likely_row_axis(name, self.free_axes(name))
        if axis is None or self.batch is None:
            return []
        # Without proof, an axis is held to the batch only if it has that size now.
        graph = self._graph()
        if graph.are_tied((name, axis), self.batch) or shape[axis] == self.call_rows(feeds):
            return [SharedSize(*self.batch, name, axis)]
        feed = self.batch[0]  # Its batch may not be first.
        others = [at for at in self.free_axes(feed) if graph.are_tied((name, axis), (feed, at))]
        return [SharedSize(feed, at, name, axis) for at in others if feeds[feed].shape[at] == shape[axis]]

    def require_steady(
        self,
        before: Mapping[str, Any],
        after: Mapping[str, Any],
        feeds: Mapping[str, Any],
        assigned: Collection[str],
    ) -> None:
        """Refuse a first call that has shown a state to be of the wrong size, by giving it another."""
        fed_sizes = {size for value in feeds.values() for size in shape_of(value)}
        for name in self._outputs:
            length = self.lengths.get(name)
            window = [length.axis] if length is not None and length.first_size else []
            for axis in [*window, *self.free_axes(name)]:
                old = before[name].shape[axis]
                new = _size_at(shape_of(after[name]), axis)
                was_broadcast = old == 1 and new in fed_sizes
                if new != old and (axis in window or name not in assigned or was_broadcast):
                    expected = f"a size on {self._describe(name, axis)} that the call keeps"
                    note = f"assign stream.state[{name!r}] with the size that the model needs"
                    raise ValidationError(Problem(name, expected, f"{old}, which became {new}", note))


def shape_of(item: object) -> tuple[Any, ...]:
    """The shape of a value or of a type; empty if it has none."""
    return getattr(item, "shape", None) or ()


def _size_at(shape: Sequence[int | None], axis: int) -> int | None:
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _declared_size(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    if not isinstance(dim, str):
        return fixed_size(dim)
    expression = parse_expression(dim)
    size = None if expression is None else expression.evaluate(sizes)
    return sizes.get(dim) if size is None else int(size)
