"""The numbers in a graph that could bound an axis, and so have to be tried.

Most numbers cannot: the width of a layer meets no size. One pass over the nodes finds which values are
counted from sizes, and a number is kept where it meets such a value, or cuts a value of the call.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.graphs import (
    Moving,
    attribute,
    call_key,
    every_name,
    instantiate,
    is_op,
    local_functions,
    node_title,
    operand,
    sorted_nodes,
    subgraphs,
)
from onnxbind.typeinfo import TO_THE_END, NameHint

_MOST_READ = 1 << 16

_LOOKUPS = ("Slice", "Gather", "GatherElements", "GatherND", "GatherBlockQuantized")
_SCATTERS = ("ScatterND", "ScatterElements")
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
_CLAMPS = ("Min", "Max", "Clip", "Sub", "Mod", *_COMPARISONS)
_COUNTERS = ("CumSum", "NonZero", "ReduceSum")  # Positions and lengths are also counted from a mask.
# The operands that fix how much of a value is taken, or how long a result is.
_AMOUNTS = {
    **dict.fromkeys(("TopK", "OneHot", "Split", "SplitToSequence", "CenterCropPad", "DFT"), (1,)),
    "Range": (0, 1),
    "Loop": (0,),
}
# The operands of fused operators that are tables with a row for each position.
_POSITION_TABLES = {
    "EmbedLayerNormalization": (3,),
    "RotaryEmbedding": (1, 2),
    "GroupQueryAttention": (7,),
}


class Constant(NamedTuple):
    """`stride` is how many elements of an input make one at the node. `is_shifted` if others joined them."""

    number: int
    stride: int
    node: str
    op_type: str
    is_shifted: bool = False

    @property
    def length(self) -> int:
        return self.number * self.stride

    def __str__(self) -> str:
        return f"the {self.number} of the {self.op_type} node {self.node!r}"


class _Value(NamedTuple):
    """What is known of a value. Of the stored tensors behind it, the largest number and axis are kept."""

    is_given: bool = False  # It depends on the elements of an input.
    is_counted: bool = False  # It depends on a size.
    is_whole: bool = False
    number: int = 0
    length: int = 0
    stride: int = 1
    is_shifted: bool = False

    @property
    def is_fixed(self) -> bool:
        return not self.is_given and not self.is_counted


def constants_of(model: ModelProto) -> list[Constant]:
    """The constants of the graph, its subgraphs and its functions, smallest first."""
    finder = _Finder(model)
    finder.read(model.graph, _Value(is_given=True))
    return sorted(finder.found)


class _Finder:
    def __init__(self, model: ModelProto) -> None:
        self.found: list[Constant] = []
        self._values: dict[str, _Value] = {}
        self._functions = local_functions(model)
        self._taken = every_name(model.graph)

    def read(self, graph: GraphProto, each_input: _Value) -> None:
        for value in graph.input:
            is_counted = each_input.is_counted or NameHint.LENGTH.fits(value.name)
            self._values[value.name] = each_input._replace(is_counted=is_counted)
        self._values.update((tensor.name, _stored(tensor)) for tensor in graph.initializer)
        self._read_nodes(sorted_nodes(graph))

    def _read_nodes(self, nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            if call_key(node) in self._functions:
                self._read_nodes(instantiate(self._functions[call_key(node)], node, self._taken))
                continue
            operands = [self._value(name) for name in node.input]
            for graph in subgraphs(node):
                self.read(graph, _Value(is_given=True, is_counted=True))
                operands += [self._value(value.name) for value in graph.output]
            is_shifted = _lengthens(node, operands) or any(each.is_shifted for each in operands)
            result = _result(node, operands)._replace(is_shifted=is_shifted)
            self._values.update((name, result) for name in node.output if name)
            stride = max((each.stride for each in operands), default=1)
            for number in set(self._numbers(node)) - {0}:
                self.found.append(Constant(number, stride, node_title(node), node.op_type, is_shifted))

    def _value(self, name: str) -> _Value:
        return self._values.get(name, _Value())

    def _at(self, node: NodeProto, places: Iterable[int]) -> list[_Value]:
        return [self._value(operand(node, place)) for place in places]

    def _numbers(self, node: NodeProto) -> Iterator[int]:
        operands = self._at(node, range(len(node.input)))
        if node.op_type in (*_LOOKUPS, *_SCATTERS):
            yield from _lookup_numbers(node, operands[0], operands[1:3])
        if is_op(node, *_CLAMPS):
            counted = [each for each in operands if each.is_counted]
            is_size = any(not each.is_given for each in counted)
            yield from (each.number for each in operands if counted and (each.is_whole or is_size))
        yield from (each.number for each in self._at(node, _AMOUNTS.get(node.op_type, ())))
        yield from (each.length for each in self._at(node, _POSITION_TABLES.get(node.op_type, ())))


def _lookup_numbers(node: NodeProto, source: _Value, places: list[_Value]) -> Iterator[int]:
    if not source.is_fixed:
        yield from (each.number for each in places)
        yield _largest(attribute(node, "starts", []) + attribute(node, "ends", []))  # Before opset 10.
    if not source.is_given and any(each.is_counted for each in places):
        yield source.length
        if source.is_whole:
            yield source.number


def _lengthens(node: NodeProto, operands: list[_Value]) -> bool:
    return is_op(node, "Concat", "Pad") and any(each.is_given for each in operands)


def _result(node: NodeProto, operands: list[_Value]) -> _Value:
    if is_op(node, "Constant"):
        return _constant(node)
    stride = max((each.stride for each in operands), default=1)
    if is_op(node, "Shape", "Size"):
        return _Value(is_counted=not operands[0].is_fixed, number=operands[0].length, stride=stride)
    stride *= _stride_of(node, operands)
    length = max((each.length for each in operands), default=0)
    if is_op(node, "Range", "ConstantOfShape", "Expand", "Tile", "Reshape"):  # A table may be computed.
        length = max([length, *(each.number for each in operands if each.is_whole)])
    if is_op(node, *Moving.RESHAPES, *Moving.REPEATS):
        operands = operands[:1]
    is_given = any(each.is_given for each in operands)
    is_counted = any(each.is_counted for each in operands) or (is_given and is_op(node, *_COUNTERS))
    if is_given:
        return _Value(is_given, is_counted, stride=stride)
    number = 0 if is_counted else _computed(node, [each.number for each in operands])
    is_whole = any(each.is_whole for each in operands[:1])
    return _Value(is_given, is_counted, is_whole, number, length, stride)


def _stride_of(node: NodeProto, operands: list[_Value]) -> int:
    if is_op(node, "ConvTranspose"):
        return 1
    if is_op(node, "STFT"):
        return operands[1].number or 1
    if is_op(node, "Slice") and len(operands) > 4:
        return operands[4].number or 1
    return int(max(attribute(node, "strides") or [1]))


def _computed(node: NodeProto, numbers: list[int]) -> int:
    """About the largest number that a node can make of these."""
    if is_op(node, "Add"):
        return _largest(sum(numbers))
    if is_op(node, "Mul"):
        return _largest(math.prod(numbers))
    return max(numbers, default=0)


def _constant(node: NodeProto) -> _Value:
    tensor = attribute(node, "value")
    if tensor is not None:
        return _stored(tensor)
    for name in ("value_int", "value_ints", "value_float", "value_floats"):
        numbers = attribute(node, name)
        if numbers is not None:
            return _Value(is_whole="int" in name, number=_largest(numbers), length=np.size(numbers))
    return _Value()


def _stored(tensor: TensorProto) -> _Value:
    is_whole = tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
    count = math.prod(tensor.dims)
    is_readable = count <= _MOST_READ and not tensor.external_data
    is_amount = is_whole or (count == 1 and tensor.data_type in (TensorProto.FLOAT, TensorProto.DOUBLE))
    number = 0
    if is_readable and is_amount:
        numbers = numpy_helper.to_array(tensor)
        number = _largest(numbers if is_whole else numbers.clip(min=0))  # A mask's -10000 is no size.
    return _Value(is_whole=is_whole, number=number, length=max(tensor.dims, default=0))


def _largest(numbers: object) -> int:
    magnitudes = np.abs(np.asarray(numbers, np.float64))
    return int(magnitudes[magnitudes < TO_THE_END].max(initial=0))
