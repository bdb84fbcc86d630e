"""Linear quantisation, and the operators that compute on its integers.

An integer that stands for a real number has a gradient like any other value. Rounding passes it on
unchanged, which is the straight-through estimate, except where the number was out of range.
"""

from collections.abc import Callable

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
    output_types,
    rule,
)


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
