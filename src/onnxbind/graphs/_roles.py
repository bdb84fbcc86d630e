"""What a model's inputs are for, and on what evidence.

A signature gives an input's type, but not whether it is a mask or a cache, nor which axis is its batch.
There are three sources for that, and each answer says which one it came from. The strongest is a node that
reads the input: an LSTM's sixth operand is its state, whatever it is called. Next comes the declared shape.
The weakest is a name, of the input or of a dimension, which decides only what the other two leave open.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, Literal, NamedTuple, TypeAlias, TypeVar

from onnxbind._protos import NodeProto
from onnxbind.graphs._cut import has_type
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._inline import standard_domain
from onnxbind.typeinfo import (
    Dim,
    ElementType,
    Moving,
    NameHint,
    TensorInfo,
    TypeInfo,
    attribute,
    fixed_size,
    from_proto,
    is_op,
    operand,
)

Purpose: TypeAlias = Literal[
    "tokens", "mask", "positions", "segments", "length", "cache", "cache switch", "recurrent state"
]
# Gives the size of an axis of any value of the graph, or None if it lacks that axis or its size is unknown.
Measure: TypeAlias = Callable[[str, int], int | None]
_T = TypeVar("_T")

RECURRENT = ("LSTM", "GRU", "RNN")
# For each operator that has state: the place of each state input, and that of its next value.
_STATE_PLACES = {
    ("", "LSTM"): {5: 1, 6: 2},
    ("", "GRU"): {5: 1},
    ("", "RNN"): {5: 1},
    ("", "Attention"): {4: 1, 5: 2},
    ("", "TensorScatter"): {0: 0},
    **{(domain, "CausalConvWithState"): {3: 1} for domain in ("", "com.microsoft")},
    **{(domain, "LinearAttention"): {3: 1} for domain in ("", "com.microsoft")},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "QAttention"): {8: 1},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
}
_MOVES = (*Moving.KEEP_ELEMENTS, *Moving.SELECTS)
_CACHE_RANK = 4  # Batch, heads, length and head size.


class Reading(NamedTuple, Generic[_T]):
    """An answer with its evidence. `node` is the node that shows it, if one does."""

    value: _T
    evidence: Literal["node", "shape", "name"]
    node: NodeProto | None = None


class InputRoles:
    """Answers about the inputs of an indexed graph. `inputs` has their types, if the graph does not."""

    def __init__(self, index: GraphIndex, inputs: Mapping[str, TypeInfo | None] | None = None) -> None:
        if inputs is None:
            inputs = {name: from_proto(value.type) for name, value in index.inputs.items() if has_type(value)}
        self.index = index
        self.inputs = inputs

    def shape(self, name: str) -> Sequence[Dim]:
        """The declared dimensions of an input; none if it is no tensor, or has no declared rank."""
        return _dims(self.inputs[name])

    def purpose(self, name: str) -> Reading[Purpose] | None:
        for node, _ in self._state_readers(name, _MOVES):
            if is_attention(node) or is_op(node, "TensorScatter"):
                return Reading("cache", "node", node)
            return Reading("recurrent state", "node", node)
        named = self._named_purpose(name)
        if named is not None:
            return Reading(named, "name")
        if self._holds_indices(name) and len(self.shape(name)) == 2:
            return Reading("tokens", "shape")
        return None

    def _named_purpose(self, name: str) -> Purpose | None:
        rank = len(self.shape(name))
        if NameHint.TOKENS.fits(name):
            return "tokens"
        if NameHint.MASK.fits(name):
            return "mask"
        if NameHint.POSITIONS.fits(name) or (NameHint.PERHAPS_POSITIONS.fits(name) and rank == 2):
            return "positions"
        if NameHint.SEGMENTS.fits(name) and rank == 2:
            return "segments"
        if NameHint.LENGTH.fits(name) and self._holds_indices(name):
            return "length"
        if NameHint.CACHE_SWITCH.fits(name):
            return "cache switch"
        if NameHint.CACHE.fits(name) and rank >= _CACHE_RANK:
            return "cache"
        return None

    def _holds_indices(self, name: str) -> bool:
        info = self.inputs[name]
        return isinstance(info, TensorInfo) and info.element_type in (ElementType.INT64, ElementType.INT32)

    def having(self, purpose: Purpose) -> list[str]:
        """The inputs that serve `purpose`, in the model's order."""
        readings = {name: self.purpose(name) for name in self.inputs}
        return [name for name, reading in readings.items() if reading and reading.value == purpose]

    def tokens(self) -> str | None:
        """The input that holds a text's tokens. Among several of their shape, a name breaks the tie."""
        candidates = self.having("tokens")
        named = [name for name in candidates if NameHint.TOKENS.fits(name)]
        return next(iter(named or candidates), None)

    def padding_mask(self) -> str | None:
        """The input that tells tokens from padding: a mask with an element for each token."""
        return next((name for name in self.having("mask") if len(self.shape(name)) == 2), None)

    def next_values(self, name: str) -> set[str] | None:
        """The values that hold what follows the state `name`; None if no operator computes that."""
        made = [node.output[at] for node, at in self._state_readers(name, _MOVES) if at < len(node.output)]
        if not made:
            return None
        return {value for start in made for value in self.index.after(start, *_MOVES, "Concat")}

    def growing_axis(self, name: str) -> Reading[int] | None:
        """The free axis along which the input `name` seems to grow. `StateAxes` says whether it does."""
        shape = self.shape(name)
        free = [axis for axis, dim in enumerate(shape) if fixed_size(dim) is None]
        if not free:
            return None
        return next((sign for sign in self._signs_of_growth(name) if sign.value in free), None)

    def _signs_of_growth(self, name: str) -> Iterator[Reading[int]]:
        shape = self.shape(name)
        for node in self._attention_readers(name):
            yield Reading(len(shape) - 2, "node", node)
        for node, _ in self._concats(name):
            yield Reading(attribute(node, "axis", 0) % len(shape), "node", node)
        for axis, dim in enumerate(map(str, shape)):
            if NameHint.PAST_LENGTH.fits(dim) or NameHint.WHOLE_LENGTH.fits(dim):
                yield Reading(axis, "name")
        if NameHint.CACHE.fits(name) and len(shape) >= _CACHE_RANK:
            yield Reading(len(shape) - 2, "name")

    def state_size(self, name: str, axis: int, measure: Measure, *, is_batch: bool = False) -> int | None:
        """The size that the nodes which read the state `name` demand of an axis, such as a head's size."""
        from_end = axis - len(self.shape(name))
        for _, partner in self._concats(name):
            return measure(partner, axis)
        for node in self._attention_readers(name):
            if is_op(node, "Attention"):
                is_key = operand(node, 4) in self.index.after(name, *Moving.KEEP_SHAPE)
                return _like_new_entries(node, node.input[1 if is_key else 2], from_end, measure)
            if from_end == -1:
                return _head_size(node, measure)
            if from_end == -3:
                heads: int | None = attribute(node, "kv_num_heads") or attribute(node, "num_heads")
                return heads
        for node, _ in self._state_readers(name, _MOVES):
            if is_op(node, *RECURRENT) and is_batch:
                return measure(node.input[0], recurrent_batch_axis(node))
            if from_end == -1:
                hidden_size: int | None = attribute(node, "hidden_size")
                return hidden_size
        return None

    def state_batch_axis(self, name: str, open_axes: Sequence[int]) -> int | None:
        """Which of the axes of a state that have no size yet is its batch, if one is."""
        shape = self.shape(name)
        first = open_axes[0]
        if any(sounds_like_batch(dim) for axis, dim in enumerate(shape) if axis != first):
            return None
        is_width = first == len(shape) - 1 and first > 0
        return None if is_width else first

    def _readers(self, values: Iterable[str]) -> list[NodeProto]:
        return [node for value in values for node in self.index.readers(value)]

    def _state_readers(self, name: str, through: Sequence[str]) -> Iterator[tuple[NodeProto, int]]:
        """The nodes that take `name` as their state, each with the place of the output that follows it."""
        reached = self.index.after(name, *through)
        for node in self._readers(reached):
            for given, made in state_places(node).items():
                if operand(node, given) in reached:
                    yield node, made

    def _attention_readers(self, name: str) -> list[NodeProto]:
        """The nodes that take `name` as their cache, in the shape that it has."""
        readers = self._state_readers(name, Moving.KEEP_SHAPE)
        return [node for node, _ in readers if is_attention(node)]

    def _concats(self, name: str) -> Iterator[tuple[NodeProto, str]]:
        """The nodes that join `name` to another value, each with that value."""
        same = self.index.after(name, *Moving.KEEP_SHAPE)
        for node in self._readers(same):
            partners = [value for value in node.input if value not in same]
            if is_op(node, "Concat") and partners:
                yield node, partners[0]


def may_be_batch(dim: str, inputs: Iterable[TypeInfo | None]) -> bool:
    """Whether a dimension is the first of several in one of `inputs`, or is named as a batch."""
    is_leading = any(len(shape) > 1 and shape[0] == dim for shape in map(_dims, inputs))
    return is_leading or NameHint.BATCH.fits(dim)


def state_places(node: NodeProto) -> Mapping[int, int]:
    """The place of each operand that is state, with that of the output which is its next value."""
    return _STATE_PLACES.get((standard_domain(node.domain), node.op_type), {})


def is_attention(node: NodeProto) -> bool:
    """Whether an operator attends to a cache of keys and values."""
    return (
        bool(state_places(node)) and node.op_type.endswith("Attention") and node.op_type != "LinearAttention"
    )


def _dims(info: TypeInfo | None) -> Sequence[Dim]:
    if isinstance(info, TensorInfo) and info.shape is not None:
        return info.shape
    return ()


def sounds_like_batch(dim: Dim) -> bool:
    return NameHint.BATCH.fits(str(dim)) or NameHint.PERHAPS_BATCH.fits(str(dim))


def recurrent_batch_axis(node: NodeProto) -> int:
    return 0 if attribute(node, "layout") else 1


def _like_new_entries(node: NodeProto, entries: str, from_end: int, measure: Measure) -> int | None:
    """A size of a cache of ONNX's Attention. Its new `entries` have an axis of heads, or are flat."""
    if measure(entries, -4) is not None:
        return measure(entries, from_end)
    heads: int | None = attribute(node, "kv_num_heads")
    if from_end == -3:
        return heads
    size = measure(entries, -1 if from_end == -1 else 0)
    if size is not None and from_end == -1:
        return size // (heads or 1)
    return size


def _head_size(node: NodeProto, measure: Measure) -> int | None:
    width = measure(node.input[0], -1)
    if width is None:
        return None
    heads: int = attribute(node, "num_heads") or 1
    if node.op_type == "GroupQueryAttention" and not operand(node, 1):  # The query holds the key and value.
        heads += 2 * attribute(node, "kv_num_heads")
    return width // heads
