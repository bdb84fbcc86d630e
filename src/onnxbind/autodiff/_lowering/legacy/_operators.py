"""The operators that only onnxruntime-training has, spelled with standard ones and our gradient formulas."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add
from typing import TypeAlias

import attrs

import onnxbind.autodiff._rules  # noqa: F401  (registers the rules)
from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._builder import Builder
from onnxbind.autodiff._node import Node
from onnxbind.autodiff._registry import Expansion
from onnxbind.autodiff._rules import _activations, _convolution, _indexing, _losses, _normalization, _pooling
from onnxbind.autodiff._rules._broadcasting import unbroadcast
from onnxbind.autodiff._value import INT64, Value, items
from onnxbind.errors import FormatError, UnsupportedError

Outputs: TypeAlias = Value | Sequence[Value | None] | None
_Lowering: TypeAlias = Callable[[Builder, Node], Outputs]

LOWERINGS: dict[tuple[str, str], Expansion] = {}


def lowering(*op_types: str, domain: str = "com.microsoft") -> Callable[[_Lowering], _Lowering]:
    def register(lower: _Lowering) -> _Lowering:
        LOWERINGS.update({(domain, op_type): lower for op_type in op_types})
        return lower

    return register


def _as(op: Builder, node: Node, op_type: str) -> Node:
    """`node` with the attribute defaults of the standard operator whose attributes it carries."""
    return attrs.evolve(node, schema=op.schema(op_type))


def maker_of(node: Node, index: int, op_type: str) -> Node:
    maker = node[index].producer
    if maker is None or maker.op_type != op_type:
        raise FormatError(f"input {index} of {node.label} does not come from its {op_type}")
    return maker


def _of_shape(shape: Value, like: Value) -> Value:
    """A tensor of `shape`, for formulas that only measure it."""
    maker = shape.producer
    if maker and maker.op_type == "Shape" and not maker.attr("start") and maker.attr("end") is None:
        return maker[0]
    return like.op.full(shape, 0, like)


def _input_gradient(node: Node, dy: Value, x: Value, *others: Value | None) -> Value | None:
    """The gradient of the first input of the standard operator that `node` is named after, by its rule."""
    op, op_type = dy.op, node.op_type.removesuffix("Grad")
    return pull_back(op, lambda x: op.call(op_type, x, *others, outputs=1, **node.attributes), [x], dy)[0]


# Forward operators.


@lowering("FusedMatMul")
def fused_matmul(op: Builder, node: Node) -> Outputs:
    def operand(index: int, letter: str) -> Value:
        value = node[index]
        if node.attr(f"transBatch{letter}"):
            value = value.move(0, -2)
        return value.swap() if node.attr(f"trans{letter}") and value.rank > 1 else value

    alpha: float = node.attr("alpha", 1.0)
    a, b = operand(0, "A"), node[1]
    if a.shape and len(a.shape) > 1 and b.shape and len(b.shape) == 2:
        flipped = node.attr("transB", 0)
        rows = op.Gemm(a.as_rows(), b, transB=flipped, alpha=alpha)
        return rows.reshape([*a.sizes()[:-1], b.size(0 if flipped else 1)])
    return (a @ operand(1, "B")) * alpha


def _with_bias(node: Node, at: int) -> Value:
    return node[at] + (node.get(at + 1) or 0)


@lowering("Gelu", "BiasGelu")
def gelu(op: Builder, node: Node) -> Outputs:
    x = _with_bias(node, 0)
    return x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5  # In the order that runtimes fuse.


@lowering("FastGelu")
def fast_gelu(op: Builder, node: Node) -> Outputs:
    x = _with_bias(node, 0)
    return (x * 0.5) * (op.Tanh((x + op.Pow(x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@lowering("QuickGelu")
def quick_gelu(op: Builder, node: Node) -> Outputs:
    return node[0] * op.Sigmoid(node[0] * node.attr("alpha", 1.702))


@lowering("SimplifiedLayerNormalization", domain="")
def rms_normalization(op: Builder, node: Node) -> Outputs:
    x = node[0]
    axes = _normalization._from_axis(x, node.attr("axis", -1))
    inverse = _normalization._inverse_rms(x, axes, node.attr("epsilon", 1e-5))
    return x * inverse * node[1], inverse


@lowering("BatchNormInternal")
def batch_normalization(op: Builder, node: Node) -> Outputs:
    epsilon, axes = node.attr("epsilon", 1e-5), _normalization._all_but_channels(node[0])
    settings = {"epsilon": epsilon, "momentum": node.attr("momentum"), "training_mode": 1}
    saved = [value.squeeze(*axes) for value in _normalization.statistics(node[0], axes, epsilon)]
    return *op.call("BatchNormalization", *node.inputs, outputs=3, **settings), *saved


@lowering("ConcatTraining")
def concat(op: Builder, node: Node) -> Outputs:
    axis = node.attr("axis", 0)
    return op.Concat(*node.operands, axis=axis), op.ints([part.size(axis) for part in node.operands])


@lowering("SplitTraining")
def split(op: Builder, node: Node) -> Outputs:
    return op.call("Split", node[0], node[1], outputs=len(node.output_names), axis=node.attr("axis", 0))


@lowering("Trilu")
def triangle(op: Builder, node: Node) -> Outputs:
    return op.Trilu(*node.inputs, **node.attributes)


@lowering("FakeQuant")
def fake_quantize(op: Builder, node: Node) -> Outputs:
    scale, zero = node[1].reshape([]), node[2].reshape([])
    level = op.Round(node[0] / scale) + zero
    kept = op.Clip(level, node.attr("quant_min", 0), node.attr("quant_max", 255))
    return (kept - zero) * scale, op.Equal(kept, level)


# The arithmetic of a backward pass.


@lowering("Scale")
def scale(op: Builder, node: Node) -> Outputs:
    factor = node[1].reshape([]).cast_like(node[0])
    return node[0] / factor if node.attr("scale_down") else node[0] * factor


@lowering("Sum", domain="")
def total(op: Builder, node: Node) -> Outputs:
    return reduce(add, node.operands[1:], node[0])


@lowering("ReduceSumTraining")
@lowering("ReduceSum", domain="")
def reduce_sum(op: Builder, node: Node) -> Outputs:
    axes = node.get(1)
    if node.attr("noop_with_empty_axes") and (axes is None or axes.shape == (0,)):
        return node[0]
    return op.ReduceSum(*node.inputs, **node.attributes)


@lowering("BroadcastGradientArgs")
def broadcast_axes(op: Builder, node: Node) -> Outputs:
    return _stretched_axes(node[0], node[1]), _stretched_axes(node[1], node[0])


def _stretched_axes(own: Value, other: Value) -> Value:
    """The axes along which a tensor of the shape `own` is broadcast against one of the shape `other`."""
    op, sizes, others = own.op, items(own), items(other)
    if sizes is not None and others is not None:
        rank = max(len(sizes), len(others))
        pairs = list(zip(*([1] * (rank - len(side)) + side for side in (sizes, others)), strict=True))
        if all(isinstance(size, int) or (size is not None and full in (1, size)) for size, full in pairs):
            extra = rank - len(sizes)
            return op.ints([at for at, (size, full) in enumerate(pairs) if at < extra or size == 1 != full])
    length = op.Max(op.Shape(own), op.Shape(other))
    aligned = op.Concat(op.full(length - op.Shape(own), 1, own), own, axis=0)
    return op.Compress(op.arange(length), op.Equal(aligned, 1), axis=0)


# Gradient operators.

_ELEMENTWISE: dict[str, Callable[[Node], Value]] = {
    "ReluGrad": lambda node: _activations.relu_gradient(node[0], node[1]),
    "LeakyReluGrad": lambda node: _activations.leaky_relu_gradient(
        node[0], node[1], node.attr("alpha", 0.01)
    ),
    "SigmoidGrad": lambda node: _activations.sigmoid_gradient(node[0], node[1]),
    "TanhGrad": lambda node: _activations.tanh_gradient(node[0], node[1]),
    "GeluGrad": lambda node: _activations.gelu_gradient(node[0], node[1]),
    "BiasGeluGrad_dX": lambda node: _activations.gelu_gradient(node[0], _with_bias(node, 1)),
    "FastGeluGrad": lambda node: _activations.tanh_gelu_gradient(node[0], node[1]),
    "BiasFastGeluGrad_dX": lambda node: _activations.tanh_gelu_gradient(node[0], _with_bias(node, 1)),
    "QuickGeluGrad": lambda node: _activations.swish_gradient(node[0], node[1], node.attr("alpha", 1.702)),
    "FakeQuantGrad": lambda node: node[0].masked(node[1]),
}


@lowering(*_ELEMENTWISE)
def elementwise_gradient(op: Builder, node: Node) -> Outputs:
    return _ELEMENTWISE[node.op_type](node)


@lowering("DivGrad")
def div_gradient(op: Builder, node: Node) -> Outputs:
    return pull_back(op, op.Div, [node[1], node[2]], node[0])


@lowering("DropoutGrad")
def dropout_gradient(op: Builder, node: Node) -> Outputs:
    training = node.get(3)
    return _activations.dropout_gradient(node[0], node[1], node.get(2), training) if training else node[0]


@lowering("SoftmaxGrad", "SoftmaxGrad_13", "LogSoftmaxGrad", "LogSoftmaxGrad_13")
def softmax_gradient(op: Builder, node: Node) -> Outputs:
    formula = _activations.log_softmax_gradient if "Log" in node.op_type else _activations.softmax_gradient
    if node.op_type.endswith("_13"):
        return formula(node[0], node[1], [node.attr("axis", -1)])
    return formula(node[0], node[1], _normalization._from_axis(node[1], node.attr("axis", 1)))


@lowering("SoftmaxCrossEntropyLossGrad")
def cross_entropy_gradient(op: Builder, node: Node) -> Outputs:
    return _losses.cross_entropy_gradient(node, node[0], node[1], node[2], node.get(3))


@lowering("ConvGrad")
def conv_gradients(op: Builder, node: Node) -> Outputs:
    return _convolution.conv_gradients(_as(op, node, "Conv"), node[0], node[1], node[2])


@lowering("ConvTransposeGrad")
def conv_transpose_gradients(op: Builder, node: Node) -> Outputs:
    return _convolution.conv_transpose_gradients(_as(op, node, "ConvTranspose"), node[0], node[1], node[2])


@lowering("MaxPoolGrad", domain="")
def max_pool_gradient(op: Builder, node: Node) -> Outputs:
    if node.attr("storage_order"):
        raise UnsupportedError("its indices are in column-major order")
    return _pooling.max_pool_gradient(node[0], node[1], maker_of(node, 1, "MaxPool")[0])


@lowering("AveragePoolGrad", domain="")
def average_pool_gradient(op: Builder, node: Node) -> Outputs:
    return _pooling.average_pool_gradient(_as(op, node, "AveragePool"), node[0], node[1])


@lowering("ResizeGrad")
def resize_gradient(op: Builder, node: Node) -> Outputs:
    dy, scales = node[0], node.get(3)
    target = [scales] if scales and scales.shape != (0,) else [None, dy.shape_tensor()]
    return [_input_gradient(node, dy, node[1], node.get(2), *target)]


@lowering("BatchNormalizationGrad")
def batch_norm_gradients(op: Builder, node: Node) -> Outputs:
    return _normalization.batch_norm_gradients(node[0], node[1], node[2], node[3], node[4])


@lowering("LayerNormalizationGrad")
def layer_norm_gradients(op: Builder, node: Node) -> Outputs:
    dy, x, gain, mean, inverse = (node[at] for at in range(5))
    found = _normalization.layer_norm_gradients(dy, x, gain, mean, inverse, node.attr("axis", -1))
    return *found, unbroadcast(dy, gain)


@lowering("SimplifiedLayerNormalizationGrad")
def rms_norm_gradients(op: Builder, node: Node) -> Outputs:
    return _normalization.layer_norm_gradients(
        node[0], node[1], node[2], None, node[3], node.attr("axis", -1)
    )


@lowering("GatherGrad")
def gather_gradient(op: Builder, node: Node) -> Outputs:
    return _indexing.gather_gradient(node[2], node[1], _of_shape(node[0], node[2]), node.attr("axis", 0))


@lowering("GatherElementsGrad")
def gather_elements_gradient(op: Builder, node: Node) -> Outputs:
    return [_input_gradient(node, node[0], _of_shape(node[1], node[0]), node[2])]


@lowering("GatherNDGrad")
def gather_nd_gradient(op: Builder, node: Node) -> Outputs:
    return [_input_gradient(node, node[2], _of_shape(node[0], node[2]), node[1].cast(INT64))]


@lowering("SliceGrad")
def slice_gradient(op: Builder, node: Node) -> Outputs:
    like = _of_shape(node[1], node[0])
    return _indexing.slice_gradient(node[0], like, node[2], node[3], node.get(4), node.get(5))
