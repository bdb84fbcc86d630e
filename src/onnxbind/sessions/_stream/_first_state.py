"""The state before a stream's first call, and the sizes that it fixes for the later ones.

A first state is empty along the axis that grows, and zeros otherwise. Each other axis has its declared size,
or that of its name in the first call. If it has neither, the nodes that read the state are asked for it; the
batch may also come from the feeds. A size that nothing tells is an error.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto

from onnxbind.errors import OnnxBindError, Problem, ValidationError
from onnxbind.graphs import GraphIndex, InputRoles, annotate_types, prune, typed_values
from onnxbind.sessions._call import Call
from onnxbind.sessions._engines import Engines
from onnxbind.typeinfo import (
    Dim,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    TensorInfo,
    fixed_size,
    is_anonymous,
    parse_expression,
)


def read_roles(engines: Engines) -> InputRoles:
    """The roles of a session's inputs, on a graph that has the inferred types and not the weights."""
    stored = engines.loaded()[0]
    graph = GraphProto()
    if not stored.is_ort_format:
        model = stored.parse()
        annotate_types(model)
        graph = GraphProto(node=model.graph.node, value_info=typed_values(model.graph).values())
    return InputRoles(GraphIndex(graph), engines.signature.inputs | engines.signature.overridable)


class FixedSizes(NamedTuple):
    """The sizes that a state shares with the feeds: by a dimension's name, or by an input and its axis."""

    named: Mapping[str, int]
    unnamed: Mapping[tuple[str, int], int]

    def require(self, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        """Refuse other sizes, as a runtime would broadcast a state of one row over a larger batch."""
        note = "reset the stream, or assign a state of that size"
        for dim, size in self.named.items():
            if sizes.get(dim, size) != size:
                raise ValidationError(Problem(dim, f"the state's size, {size}", str(sizes[dim]), note))
        for (name, axis), size in self.unnamed.items():
            shape = _shape(feeds[name])
            if axis < len(shape) and shape[axis] != size:
                raise ValidationError(Problem(name, f"the state's {size} rows", str(shape[axis]), note))


class FirstState:
    """What a model says about the sizes of its state. `roles` is called only if one of them is free."""

    def __init__(self, engines: Engines, pairs: Mapping[str, str], roles: Callable[[], InputRoles]) -> None:
        signature = engines.signature
        declared = signature.inputs | signature.overridable
        self._engines = engines
        self._roles = roles
        self.types = {name: declared[name] for name in pairs.values()}
        self._next_types = {name: signature.outputs[output] for output, name in pairs.items()}
        self._growing: dict[str, int | None] = {}

    def growing_axis(self, name: str) -> int | None:
        if name not in self._growing:
            reading = None
            if None in map(fixed_size, _shape(self.types[name])):
                reading = self._roles().growing_axis(name, self._next_types[name])
            self._growing[name] = None if reading is None else reading.value
        return self._growing[name]

    def make(self, name: str, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> Any:
        """The first value of an input. `sizes` gains the names that it had to find.

        Without `feeds`, a size that only a call can tell is 1.
        """
        info = self.types[name]
        if isinstance(info, OptionalInfo):
            return None
        if isinstance(info, SequenceInfo):
            return []
        if isinstance(info, MapInfo):
            return {}
        if not isinstance(info, TensorInfo) or info.shape is None:
            raise _unknown(name, "its rank is not declared")
        growing = self.growing_axis(name)
        known = [0 if axis == growing else _declared_size(dim, sizes) for axis, dim in enumerate(info.shape)]
        open_axes = [axis for axis, size in enumerate(known) if size is None]
        if feeds is not None:
            for axis in open_axes:
                is_batch = axis == self._roles().state_batch_axis(name, open_axes)
                known[axis] = self._found_size(name, axis, is_batch, feeds, sizes)
        dtype = info.element_type.dtype
        return np.full([1 if size is None else size for size in known], "" if dtype.hasobject else 0, dtype)

    def _found_size(
        self, name: str, axis: int, is_batch: bool, feeds: Mapping[str, Any], sizes: dict[str, int]
    ) -> int:
        dim = _shape(self.types[name])[axis]
        size = self._roles().state_size(name, axis, partial(self._measure, feeds, sizes), is_batch=is_batch)
        if size is None and is_batch:
            size = next(iter(self._batch(feeds).values()), None)
        if size is None:
            raise _unknown(name, f"nothing tells the size of axis {axis} ({dim or 'free'})")
        if not is_anonymous(dim):
            sizes[dim] = size
        return size

    def _batch(self, feeds: Mapping[str, Any]) -> dict[tuple[str, int], int]:
        """The batch size of a call, by the input and the axis that give it; empty if none does."""
        reading = self._roles().batch_axis([name for name, value in feeds.items() if _shape(value)])
        if reading is None:
            return {}
        name, axis = reading.value
        return {(name, axis): feeds[name].shape[axis]}

    def _measure(
        self, feeds: Mapping[str, Any], sizes: Mapping[str, int], value: str, axis: int
    ) -> int | None:
        """A size of a value of the graph: as it is fed, or inferred, or else as the first call makes it."""
        if value in feeds:
            return int(feeds[value].shape[axis])
        index = self._roles().index
        inferred = [each.type.tensor_type.shape.dim for each in index.graph.value_info if each.name == value]
        if inferred and inferred[0]:
            dim = inferred[0][axis]
            size = dim.dim_value if dim.dim_value > 0 else sizes.get(dim.dim_param)
            if size is not None:
                return size
        needed = index.dependencies([value])[1]
        if not needed.isdisjoint(self.types):
            return None
        try:
            part = self._engines.for_part(prune(self._engines.loaded()[0].parse(), [value]))
        except OnnxBindError:
            return None
        try:
            given = {name: feeds[name] for name in part.signature.inputs}
            return int(Call(part, tuple(given), (value,), ()).run(given)[0].shape[axis])
        finally:
            part.close()

    def fixed_sizes(
        self, state: Mapping[str, Any], feeds: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> FixedSizes:
        """What later calls must have in common with one that ran on `state`."""
        if self._engines.dims == "ignore":
            return FixedSizes({}, {})
        axes = list(self._steady_axes(state))
        named = {dim: size for dim, size in axes if isinstance(dim, str) and sizes.get(dim) == size}
        # Where no name ties the state to the feeds, an axis that has the size of their batch is taken for it.
        free = {size for dim, size in axes if is_anonymous(dim)}
        batch = self._batch(feeds) if free else {}
        return FixedSizes(named, {place: size for place, size in batch.items() if size in free})

    def _steady_axes(self, state: Mapping[str, Any]) -> Iterator[tuple[Dim, int]]:
        """The declared dimension and the size of each axis of the state that does not grow."""
        for name, info in self.types.items():
            for axis, dim in enumerate(_shape(info)):
                if axis != self.growing_axis(name):
                    yield dim, state[name].shape[axis]


def _shape(item: object) -> tuple[Any, ...]:
    """The shape of a value or of a type; empty if it has none."""
    return getattr(item, "shape", None) or ()


def _declared_size(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    if not isinstance(dim, str):
        return fixed_size(dim)
    expression = parse_expression(dim)
    size = None if expression is None else expression.evaluate(sizes)
    return sizes.get(dim) if size is None else int(size)


def _unknown(name: str, cause: str) -> ValidationError:
    return ValidationError(Problem(name, "a first state", "none", f"{cause}; assign stream.state[{name!r}]"))
