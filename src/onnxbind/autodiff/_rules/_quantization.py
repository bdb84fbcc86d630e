"""Quantisation, and the operators that compute on its integers.

An integer that stands for a real number has a gradient like any other value. Rounding passes it on
unchanged, which is the straight-through estimate, except where the number was out of range.

onnxruntime also has operators on weights of 2, 4 or 8 bits with a scale for each block. Those nodes stay as
they are. The backward pass makes floats of one layer at a time, and of a large layer a few rows at a time.
"""

from collections.abc import Callable

import attrs
import ml_dtypes
from onnx import TensorProto, helper

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import (
    CONTRIB,
    FLOAT,
    FLOATING,
    Builder,
    Gradients,
    Node,
    Type,
    Value,
    dim_product,
    output_types,
    require_known,
    rule,
)
from onnxbind.errors import UnsupportedError

_MOST_EXPANDED = 2**20  # Weights that are floats at one time.


def _spread(node: Node, parameter: Value) -> Value:
    """A scale or a zero point, shaped to broadcast against the node's first input."""
    op, x = parameter.op, node[0]
    if parameter.shape in ((), (1,)):
        return parameter.reshape([])
    axis = node.attr("axis", 1)
    if block := node.attr("block_size"):
        return op.Gather(parameter, op.arange(x.size(axis)) // block, axis=axis)
    return parameter.along(axis, x.rank)


def _as_float(levels: Value) -> Value:
    return levels if levels.dtype == FLOAT else levels.cast(FLOAT)


def _offset(node: Node) -> Value | float:
    zero = node.get(2)
    return 0 if zero is None else _spread(node, _as_float(zero))


def _rounded(dy: Value, levels: Value, dtype: int) -> Value:
    """The cotangent of real `levels`, given that of their nearest values of type `dtype`."""
    op, kind = dy.op, helper.tensor_dtype_to_np_dtype(dtype)
    if dtype in FLOATING:
        return dy.masked(op.LessOrEqual(op.Abs(levels), float(ml_dtypes.finfo(kind).max)))  # type: ignore[no-untyped-call]
    bounds, nearest = ml_dtypes.iinfo(kind), op.Round(levels)  # type: ignore[no-untyped-call]
    return dy.masked(op.Equal(op.Clip(nearest, int(bounds.min), int(bounds.max)), nearest))


@rule("QuantizeLinear", quantizes=True)
@rule("QuantizeLinear", domain=CONTRIB, quantizes=True)
def quantize(op: Builder, node: Node, dy: Value) -> Gradients:
    def levels(x: Value, scale: Value) -> Value:
        return _as_float(x) / _spread(node, _as_float(scale)) + _offset(node)

    dtype = (node.original or node).result.dtype
    passed = _rounded(dy, levels(node[0], node[1]), dtype)
    return pull_back(op, levels, [node[0], node[1]], passed)


@rule("DequantizeLinear")
@rule("DequantizeLinear", domain=CONTRIB)
def dequantize(op: Builder, node: Node, dy: Value) -> Gradients:
    def real(levels: Value, scale: Value) -> Value:
        return (levels - _offset(node)) * _spread(node, scale)

    return pull_back(op, real, [_as_float(node[0]), _as_float(node[1])], dy)


@output_types("QuantizeLinear", domain=CONTRIB)
def _quantized_type(node: Node) -> list[Type]:
    zero = node.get(2)
    return [Type(TensorProto.UINT8 if zero is None else zero.dtype, node[0].shape)]


@output_types("DequantizeLinear", domain=CONTRIB)
def _dequantized_type(node: Node) -> list[Type]:
    return [Type(node[1].dtype, node[0].shape)]


@rule("DynamicQuantizeLinear", quantizes=True)
def dynamic_quantize(
    op: Builder, node: Node, dy: Value | None, d_scale: Value | None = None, d_zero: Value | None = None
) -> Gradients:
    """Where the integers are used, the scale counts as a constant: it cancels when they are made real."""
    if dy is not None:
        return dy / op.output(node, 1)

    def scale(x: Value) -> Value:
        highest, lowest = op.ReduceMax(x, keepdims=0), op.ReduceMin(x, keepdims=0)
        return (op.Relu(highest) + op.Relu(-lowest)) / 255

    return pull_back(op, scale, [node[0]], d_scale)


_Fit = Callable[[Value], Value]


def _product_of(node: Node) -> tuple[Callable[[Value, Value], Value], _Fit, _Fit]:
    """The node's product on real numbers, and for each operand how a scale or zero point is shaped for it."""
    op = node[0].op
    if "Conv" in node.op_type:
        return (
            lambda x, weights: op.Conv(x, weights, **node.attributes),
            lambda parameter: parameter,
            lambda parameter: parameter.along(0, node[0].rank) if parameter.rank else parameter,
        )
    return (
        lambda a, b: a @ b,
        lambda parameter: parameter.unsqueeze(1) if parameter.rank == 1 else parameter,
        lambda parameter: parameter,
    )


def _centred(levels: Value, zero: Value | None, fit: _Fit, cotangent: Value) -> Value:
    """Weights become floats only once the `cotangent` is there, so one layer at a time is that large."""
    if not levels.active:
        levels = levels.after(cotangent)
    return _as_float(levels) - (0 if zero is None else fit(_as_float(zero)))


@rule("MatMulInteger", "ConvInteger")
def integer_product(op: Builder, node: Node, dy: Value) -> Gradients:
    multiply, fit_first, fit_second = _product_of(node)
    operands = [_centred(node[0], node.get(2), fit_first, dy), _centred(node[1], node.get(3), fit_second, dy)]
    return pull_back(op, multiply, operands, dy)


@rule("QLinearMatMul", "QLinearConv", settings=(1, 4, 6))
def quantized_product(op: Builder, node: Node, dy: Value) -> Gradients:
    multiply, fit_first, fit_second = _product_of(node)
    first_scale, second_scale, bias = node[1], node[4], node.get(8)

    def levels(first: Value, second: Value) -> Value:
        total = multiply(first * fit_first(first_scale), second * fit_second(second_scale))
        if bias is not None:
            total += (_as_float(bias) * first_scale * second_scale).along(1, total.rank)
        return total / fit_first(node[6]) + fit_first(_as_float(node[7]))

    operands = [_centred(node[0], node[2], fit_first, dy), _centred(node[3], node[5], fit_second, dy)]
    passed = _rounded(dy, levels(*operands), (node.original or node).result.dtype)
    d_first, d_second = pull_back(op, levels, operands, passed)
    return d_first, None, None, d_second


def _bit_planes(packed: Value, bits: int) -> list[Value]:
    """The numbers that bytes hold, lowest bits first, each as a tensor of the bytes' shape."""
    planes = []
    for _ in range(8 // bits - 1):
        higher = packed.op.BitShift(packed, bits, direction="RIGHT")
        planes.append(packed - higher * 2**bits)  # Several times as fast as BitwiseAnd.
        packed = higher
    return [*planes, packed]


def _interleaved(planes: list[Value]) -> Value:
    """The first row of each matrix, then the second of each, and so on."""
    first = planes[0]
    return first.op.Concat(*planes, axis=1).reshape([first.size(0) * len(planes), first.size(1)])


@attrs.frozen
class _Weights:
    """The weights of a MatMulNBits. Each tensor has a row for each output feature."""

    bits: int
    packed: Value
    scales: Value
    zeros: Value | None
    groups: Value | None  # The block of each input feature, where the blocks are not runs.

    @classmethod
    def of(cls, node: Node, first: int, last: int, after: Value) -> "_Weights":
        """Those of the output features from `first` to `last`, to be read only `after` that value."""

        def rows(value: Value) -> Value:
            matrix = value.after(after, [node.attr("N"), _row_length(node, value)])
            return matrix if last - first == node.attr("N") else matrix.slice(0, first, last)

        zeros = node.get(3)
        return cls(node.attr("bits", 4), rows(node[1]), rows(node[2]), zeros and rows(zeros), node.get(4))

    def planes(self) -> list[Value]:
        """The real weights as [inputs, outputs], apart by the place of each input feature in its byte.

        With the output features last, a scale is multiplied along long rows, which is far faster.
        """
        op = self.packed.op
        scales, zeros = self.scales.swap(), self._zero_points()
        blocks, width = scales.sizes()
        length = self.packed.size(1)
        levels = _bit_planes(self.packed.swap(), self.bits)
        found = []
        for at, plane in enumerate(levels):
            plane = plane.cast(FLOAT)
            if self.groups is None:
                plane = plane.reshape([blocks, length // blocks, width])
                own_scales, own_zeros = scales.unsqueeze(1), zeros and zeros.unsqueeze(1)
            else:
                padded = self.groups.pad([0], [0], [length * len(levels) - self.groups.size(0)])
                chosen = padded.slice(0, at, step=len(levels))
                own_scales, own_zeros = op.Gather(scales, chosen), zeros and op.Gather(zeros, chosen)
            centred = plane - (own_zeros or 2 ** (self.bits - 1))
            found.append((centred * own_scales).reshape([length, width]))
        return found

    def _zero_points(self) -> Value | None:
        if self.zeros is None:
            return None
        if self.zeros.dtype in FLOATING:
            return self.zeros.swap()
        unpacked = _interleaved(_bit_planes(self.zeros.swap(), self.bits))
        return unpacked.slice(0, 0, self.scales.size(1)).cast(FLOAT)


def _row_length(node: Node, value: Value) -> int:
    """How many elements an input of a MatMulNBits has for each output feature."""
    bits, block = node.attr("bits", 4), node.attr("block_size")
    blocks: int = -(-node.attr("K") // block)
    if value is node[1]:
        return int(blocks * block * bits // 8)
    return blocks if value.dtype in FLOATING else int(-(-blocks * bits // 8))


@rule("MatMulNBits", domain=CONTRIB)
def matmul_nbits(op: Builder, node: Node, dy: Value) -> Gradients:
    require_known(node, 6, "K N bits block_size accuracy_level weight_prepacked")
    if node.attr("weight_prepacked") or node.attr("bits", 4) not in (2, 4, 8):
        raise UnsupportedError("its weights are not packed as plain runs of 2, 4 or 8 bits")
    x, inputs, outputs = node[0], node.attr("K"), node.attr("N")
    rows = dy.reshape([-1, outputs])
    step = max(1, _MOST_EXPANDED // inputs)
    columns = None
    for first in range(0, outputs, step):
        last = min(first + step, outputs)
        planes = _Weights.of(node, first, last, after=columns or rows).planes()
        own = rows if step >= outputs else rows.slice(1, first, last)
        found = _interleaved([op.Gemm(plane, own, transB=1) for plane in planes])
        columns = found + (columns or 0)
    dx = columns and columns.slice(0, 0, inputs).swap().reshape_like(x)
    d_scales, d_zeros = _parameter_gradients(op, node, rows)
    return dx, None, d_scales, d_zeros, None, rows.sum([0])


def _parameter_gradients(op: Builder, node: Node, rows: Value) -> list[Value | None]:
    """Of the scales and of the zero points, which are floats in some models."""
    if not (node.wants(2) or node.wants(3)):
        return [None, None]
    inputs, weights = node.attr("K"), _Weights.of(node, 0, node.attr("N"), after=rows)

    def product(scales: Value, zeros: Value | None = weights.zeros) -> Value:
        planes = attrs.evolve(weights, scales=scales, zeros=zeros).planes()
        return node[0].reshape([-1, inputs]) @ _interleaved(planes).slice(0, 0, inputs)

    parameters = [weights.scales]
    if weights.zeros is not None and node.wants(3):
        parameters.append(weights.zeros)
    found = pull_back(op, product, parameters, rows)
    return [*(value and value.reshape_like(node[2 + at]) for at, value in enumerate(found)), None][:2]


@output_types("MatMulNBits", "MatMulBnb4", domain=CONTRIB)
def _product_type(node: Node) -> list[Type]:
    x = node[0]
    return [Type(x.dtype, x.shape and (*x.shape[:-1], node.attr("N")))]


@output_types("GatherBlockQuantized", domain=CONTRIB)
def _gathered_type(node: Node) -> list[Type]:
    """Its other inputs are frozen weights, so a gradient only has to know what comes out of it."""
    table, indices, scales = node[0], node[1], node[2]
    if table.shape is None or indices.shape is None:
        return [Type(scales.dtype)]
    shape = list(table.shape)
    if table.dtype == TensorProto.UINT8:
        shape[-1] = dim_product([shape[-1], 8 // node.attr("bits", 4)])
    axis = node.attr("gather_axis", 0) % len(shape)
    return [Type(scales.dtype, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))]
