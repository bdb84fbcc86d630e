"""The state before the first call: empty along the axis that grows, and zeros otherwise."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto

from onnxbind.errors import OnnxBindError, Problem, ValidationError
from onnxbind.graphs import annotate_types, attribute, consumers, operand, prune, typed_values
from onnxbind.sessions._call import Call
from onnxbind.sessions._engines import Engines
from onnxbind.sessions._stream._pairs import RESHAPING, derived_values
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

_LENGTH = re.compile(r"past|total|cache_?(len|size)|kv_?len|history", re.IGNORECASE)
_BATCH = re.compile(r"batch.*|b|n|bs", re.IGNORECASE)
_ATTENTION = ("GroupQueryAttention", "MultiHeadAttention", "Attention")
_RECURRENT = ("LSTM", "GRU", "RNN")


class FirstState:
    """What a model's declarations and its graph say about the sizes of its state. Forks share it."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines
        self._types = engines.signature.inputs | engines.signature.overridable
        self.outputs: Mapping[str, str] = {}  # The output that feeds each state input.
        self._growing: dict[str, int | None] = {}

    @cached_property
    def graph(self) -> GraphProto:
        """The nodes and the inferred types, without the weights."""
        stored = self._engines.loaded()[0]
        if stored.is_ort_format:
            return GraphProto()
        model = stored.parse()
        annotate_types(model)
        return GraphProto(node=model.graph.node, value_info=typed_values(model.graph).values())

    @cached_property
    def _readers(self) -> dict[str, list[NodeProto]]:
        return consumers(self.graph)

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        """The sizes that are known of each value, and 0 for the others."""
        return {
            each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim]
            for each in self.graph.value_info
        }

    def is_time_major(self) -> bool:
        """Whether an input goes straight into a recurrent operator, which takes the time axis first."""
        nodes = (node for node in self.graph.node if node.op_type in _RECURRENT)
        return any(node.input[0] in self._types and not attribute(node, "layout") for node in nodes)

    def growing_axis(self, name: str) -> int | None:
        if name not in self._growing:
            info = self._types[name]
            shape = info.shape or () if isinstance(info, TensorInfo) else ()
            free = [axis for axis, dim in enumerate(shape) if fixed_size(dim) is None]
            signs = self._growth_signs(name, shape) if free else ()
            self._growing[name] = next((axis for axis in signs if axis in free), None)
        return self._growing[name]

    def _growth_signs(self, name: str, shape: tuple[Dim, ...]) -> Iterator[int]:
        after = getattr(self._engines.signature.outputs[self.outputs[name]], "shape", None) or shape
        for axis, (dim, later) in enumerate(zip(shape, after, strict=False)):
            expression = parse_expression(later) if isinstance(later, str) and later != dim else None
            if isinstance(dim, str) and (_LENGTH.search(dim) or (expression and dim in expression.names)):
                yield axis
        for node in self._users(name, ("Identity", "Cast")):
            if node.op_type == "Concat":
                yield attribute(node, "axis", 0) % len(shape)
            elif node.op_type in _ATTENTION:
                yield len(shape) - 2
        if re.search("past|cache", name, re.IGNORECASE) and len(shape) >= 4:
            yield len(shape) - 2

    def _users(self, name: str, through: tuple[str, ...]) -> Iterator[NodeProto]:
        for value in derived_values(name, self._readers, through):
            yield from self._readers.get(value, ())

    def make(self, name: str, feeds: Mapping[str, Any] | None, sizes: dict[str, int]) -> Any:
        """The first value of an input. `sizes` gains the names that it had to find.

        Without `feeds`, a size that only a call can tell is 1.
        """
        info = self._types[name]
        if isinstance(info, OptionalInfo):
            return None
        if isinstance(info, SequenceInfo | MapInfo):
            return [] if isinstance(info, SequenceInfo) else {}
        if not isinstance(info, TensorInfo) or info.shape is None:
            raise _unknown(name, "its rank is not declared")
        growing = self.growing_axis(name)
        shape = [0 if axis == growing else _declared_size(dim, sizes) for axis, dim in enumerate(info.shape)]
        open_axes = [axis for axis, size in enumerate(shape) if size is None]
        for axis in reversed(open_axes):
            size = (
                1
                if feeds is None
                else self._found_size(name, info.shape, axis, axis == open_axes[0], feeds, sizes)
            )
            shape[axis] = size
            dim = info.shape[axis]
            if isinstance(dim, str) and not is_anonymous(dim):
                sizes[dim] = size
        dtype = info.element_type.dtype
        return np.full([size or 0 for size in shape], "" if dtype.hasobject else 0, dtype)

    def _found_size(
        self,
        name: str,
        shape: tuple[Dim, ...],
        axis: int,
        is_first_open: bool,
        feeds: Mapping[str, Any],
        sizes: Mapping[str, int],
    ) -> int:
        dim = shape[axis]
        batch = next((size for each, size in sizes.items() if _BATCH.fullmatch(each)), None)
        has_other_batch = any(_BATCH.fullmatch(str(each)) for each in shape if each != dim)
        may_be_batch = is_first_open and not has_other_batch and (axis < len(shape) - 1 or axis == 0)
        if may_be_batch and batch is not None and not any(each in sizes for each in shape):
            return batch
        size = self._size_in_graph(name, len(shape), axis, may_be_batch, feeds)
        if size is not None:
            return size
        leading = [value.shape[0] for value in feeds.values() if getattr(value, "shape", ())]
        if may_be_batch and leading:
            return int(leading[0])
        raise _unknown(name, f"nothing tells the size of axis {axis} ({dim or 'free'})")

    def _size_in_graph(
        self, name: str, rank: int, axis: int, may_be_batch: bool, feeds: Mapping[str, Any]
    ) -> int | None:
        """The size that follows from what the state is joined to."""
        direct = derived_values(name, self._readers, ("Identity", "Cast"))
        for node in self._users(name, ("Identity", "Cast")):
            if node.op_type == "Concat":
                partner = next((each for each in node.input if each not in direct), "")
                return self._size_of(partner, axis, feeds)
            if node.op_type in _ATTENTION and axis == rank - 1:
                return self._head_size(node, feeds)
            if node.op_type in _ATTENTION and axis == rank - 3:
                return attribute(node, "kv_num_heads") or attribute(node, "num_heads")  # type: ignore[no-any-return]
        for node in self._users(name, RESHAPING):
            if node.op_type in _RECURRENT:
                if may_be_batch:
                    return self._size_of(node.input[0], 0 if attribute(node, "layout") else 1, feeds)
                return attribute(node, "hidden_size") if axis == rank - 1 else None
        return None

    def _head_size(self, node: NodeProto, feeds: Mapping[str, Any]) -> int | None:
        heads = attribute(node, "num_heads") or attribute(node, "q_num_heads")
        if node.op_type == "GroupQueryAttention" and not operand(node, 1):  # Packed with the key and value.
            heads += 2 * attribute(node, "kv_num_heads")
        width = self._size_of(node.input[0], -1, feeds)
        return width and width // (heads or 1)

    def _size_of(self, value: str, axis: int, feeds: Mapping[str, Any]) -> int | None:
        """A size of an inner value: as it is recorded, or else as the first call makes it."""
        known = self._shapes.get(value, [])
        if -len(known) <= axis < len(known) and known[axis] > 0:
            return known[axis]
        if value in feeds:
            return int(feeds[value].shape[axis])
        try:
            part = self._engines.for_part(prune(self._engines.loaded()[0].parse(), [value]))
        except OnnxBindError:
            return None
        try:
            given = {name: feeds[name] for name in part.signature.inputs if name in feeds}
            if len(given) < len(part.signature.inputs):
                return None
            return int(Call(part, tuple(given), (value,), ()).run(given)[0].shape[axis])
        finally:
            part.close()


def _declared_size(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    if not isinstance(dim, str) or is_anonymous(dim):
        return fixed_size(dim)
    expression = parse_expression(dim)
    size = expression.evaluate(sizes) if expression else None
    return sizes.get(dim) if size is None else int(size)


def _unknown(name: str, cause: str) -> ValidationError:
    return ValidationError(Problem(name, "a first state", "none", f"{cause}; assign stream.state[{name!r}]"))
