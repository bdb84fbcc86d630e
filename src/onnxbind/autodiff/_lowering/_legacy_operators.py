"""The operators that only onnxruntime-training has, spelled with standard ones and our gradient formulas."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import TypeAlias

import attrs
from onnx import GraphProto

from onnxbind.autodiff import _rules as formulas
from onnxbind.autodiff._backward import backward, pull_back
from onnxbind.autodiff._graph import (
    CONTRIB,
    EXPANSIONS,
    INT64,
    Builder,
    Expansion,
    Node,
    Outputs,
    Value,
    items,
)
from onnxbind.autodiff._lowering import _fused  # noqa: F401  (registers the expansions of `_FUSED`)
from onnxbind.errors import FormatError, UnsupportedError

_Lowering: TypeAlias = Callable[[Builder, Node], Outputs]

_FUSED = ("BiasGelu", "FastGelu", "FusedMatMul", "Gelu", "QuickGelu")

LOWERINGS: dict[tuple[str, str], Expansion] = {}

_TAPE = "RecurrentTape"
_RESULTS = {"LSTM": 3, "GRU": 2}
_GATES = {"LSTMGrad": 8, "GRUGrad": 7}  # The input that takes them; a cotangent for each result follows.
_LENGTHS = 4  # The input that has no place among the gradients.


def lowering(*op_types: str, domain: str = CONTRIB) -> Callable[[_Lowering], _Lowering]:
    def register(lower: _Lowering) -> _Lowering:
        LOWERINGS.update({(domain, op_type): lower for op_type in op_types})
        return lower

    return register


def _as(op: Builder, node: Node, op_type: str) -> Node:
    """`node` with the attribute defaults of the standard operator whose attributes it carries."""
    return attrs.evolve(node, schema=op.schema(op_type))


def _maker_of(node: Node, index: int, op_type: str) -> Node:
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


def _input_gradient(op: Builder, node: Node, dy: Value, x: Value, *others: Value | None) -> Value | None:
    """The gradient of the first input of the standard operator that `node` is named after, by its rule."""
    op_type = node.op_type.removesuffix("Grad")
    return pull_back(op, lambda x: op.call(op_type, x, *others, outputs=1, **node.attributes), [x], dy)[0]


# Forward operators.


for _key in [("", "SimplifiedLayerNormalization"), *((CONTRIB, name) for name in _FUSED)]:
    LOWERINGS[_key] = EXPANSIONS[_key]


@lowering("BatchNormInternal")
def batch_normalization(op: Builder, node: Node) -> Outputs:
    epsilon, axes = node.attr("epsilon", 1e-5), formulas.all_but_channels(node[0])
    settings = {"epsilon": epsilon, "momentum": node.attr("momentum"), "training_mode": 1}
    saved = [value.squeeze(*axes) for value in formulas.statistics(node[0], axes, epsilon)]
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
    "ReluGrad": lambda node: formulas.relu_gradient(node[0], node[1]),
    "LeakyReluGrad": lambda node: formulas.leaky_relu_gradient(node[0], node[1], node.attr("alpha", 0.01)),
    "SigmoidGrad": lambda node: formulas.sigmoid_gradient(node[0], node[1]),
    "TanhGrad": lambda node: formulas.tanh_gradient(node[0], node[1]),
    "GeluGrad": lambda node: formulas.gelu_gradient(node[0], node[1]),
    "BiasGeluGrad_dX": lambda node: formulas.gelu_gradient(node[0], node[1] + (node.get(2) or 0)),
    "FastGeluGrad": lambda node: formulas.tanh_gelu_gradient(node[0], node[1]),
    "BiasFastGeluGrad_dX": lambda node: formulas.tanh_gelu_gradient(node[0], node[1] + (node.get(2) or 0)),
    "QuickGeluGrad": lambda node: formulas.swish_gradient(node[0], node[1], node.attr("alpha", 1.702)),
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
    return formulas.dropout_gradient(node[0], node[1], node.get(2), training) if training else node[0]


@lowering("SoftmaxGrad", "SoftmaxGrad_13", "LogSoftmaxGrad", "LogSoftmaxGrad_13")
def softmax_gradient(op: Builder, node: Node) -> Outputs:
    formula = formulas.log_softmax_gradient if "Log" in node.op_type else formulas.softmax_gradient
    if node.op_type.endswith("_13"):
        return formula(node[0], node[1], [node.attr("axis", -1)])
    return formula(node[0], node[1], formulas.from_axis(node[1], node.attr("axis", 1)))


@lowering("SoftmaxCrossEntropyLossGrad")
def cross_entropy_gradient(op: Builder, node: Node) -> Outputs:
    return formulas.cross_entropy_gradient(node, node[0], node[1], node[2], node.get(3))


@lowering("ConvGrad")
def conv_gradients(op: Builder, node: Node) -> Outputs:
    return formulas.conv_gradients(_as(op, node, "Conv"), node[0], node[1], node[2])


@lowering("ConvTransposeGrad")
def conv_transpose_gradients(op: Builder, node: Node) -> Outputs:
    return formulas.conv_transpose_gradients(_as(op, node, "ConvTranspose"), node[0], node[1], node[2])


@lowering("MaxPoolGrad", domain="")
def max_pool_gradient(op: Builder, node: Node) -> Outputs:
    if node.attr("storage_order"):
        raise UnsupportedError("its indices are in column-major order")
    return formulas.max_pool_gradient(node[0], node[1], _maker_of(node, 1, "MaxPool")[0])


@lowering("AveragePoolGrad", domain="")
def average_pool_gradient(op: Builder, node: Node) -> Outputs:
    return formulas.average_pool_gradient(_as(op, node, "AveragePool"), node[0], node[1])


@lowering("ResizeGrad")
def resize_gradient(op: Builder, node: Node) -> Outputs:
    dy, scales = node[0], node.get(3)
    target = [scales] if scales and scales.shape != (0,) else [None, dy.shape_tensor()]
    return [_input_gradient(op, node, dy, node[1], node.get(2), *target)]


@lowering("BatchNormalizationGrad")
def batch_norm_gradients(op: Builder, node: Node) -> Outputs:
    return formulas.batch_norm_gradients(node[0], node[1], node[2], node[3], node[4])


@lowering("LayerNormalizationGrad")
def layer_norm_gradients(op: Builder, node: Node) -> Outputs:
    dy, x, gain, mean, inverse = (node[at] for at in range(5))
    found = formulas.layer_norm_gradients(dy, x, gain, mean, inverse, node.attr("axis", -1))
    return *found, formulas.unbroadcast(dy, gain)


@lowering("SimplifiedLayerNormalizationGrad")
def rms_norm_gradients(op: Builder, node: Node) -> Outputs:
    return formulas.layer_norm_gradients(node[0], node[1], node[2], None, node[3], node.attr("axis", -1))


@lowering("GatherGrad")
def gather_gradient(op: Builder, node: Node) -> Outputs:
    return formulas.gather_gradient(node[2], node[1], _of_shape(node[0], node[2]), node.attr("axis", 0))


@lowering("GatherElementsGrad")
def gather_elements_gradient(op: Builder, node: Node) -> Outputs:
    return [_input_gradient(op, node, node[0], _of_shape(node[1], node[0]), node[2])]


@lowering("GatherNDGrad")
def gather_nd_gradient(op: Builder, node: Node) -> Outputs:
    return [_input_gradient(op, node, node[2], _of_shape(node[0], node[2]), node[1].cast(INT64))]


@lowering("SliceGrad")
def slice_gradient(op: Builder, node: Node) -> Outputs:
    like = _of_shape(node[1], node[0])
    return formulas.slice_gradient(node[0], like, node[2], node[3], node.get(4), node.get(5))


# Recurrent layers. The forward node hands the gates to its gradient node. Here that output carries, instead,
# the inputs and outputs of our own expansion of the layer, which the gradient node then walks backwards.


def restore_frozen_layers(graph: GraphProto) -> None:
    """A layer that no gradient passes through is left to the runtime's kernel, which is faster."""
    used = {name for node in graph.node for name in node.input if name}
    for node in graph.node:
        layer = node.op_type.removesuffix("Training")
        if layer != node.op_type and layer in _RESULTS and used.isdisjoint(node.output[_RESULTS[layer] :]):
            node.op_type, node.domain = layer, ""
            del node.output[_RESULTS[layer] :]


@lowering("LSTMTraining", "GRUTraining")
def recurrent(op: Builder, node: Node) -> Outputs:
    layer = node.op_type.removesuffix("Training")
    handles = [value and op.alias(value) for value in node.inputs]
    for handle in filter(None, handles):
        handle.active, handle.contents = handle.may_be_floating, None
    standard = attrs.evolve(node, op_type=layer, inputs=handles, schema=op.schema(layer))
    results = formulas.recurrent(op, standard)
    tape = op.alias(results[0], as_if=Node(_TAPE, [*results, *handles]))
    outputs = [*map(op.alias, results), tape, tape]
    for output in outputs:  # The rest of the graph has its gradient nodes already.
        output.active = False
    return outputs


@lowering(*_GATES)
def recurrent_gradients(op: Builder, node: Node) -> Outputs:
    gates, count = _GATES[node.op_type], _RESULTS[node.op_type.removesuffix("Grad")]
    taped = _maker_of(node, gates, _TAPE).inputs
    seeds = [(result, node.get(gates + 1 + at)) for at, result in enumerate(taped[:count])]
    inputs = [value for at, value in enumerate(taped[count:]) if at != _LENGTHS]
    targets = list(filter(None, inputs))
    found = dict(zip(targets, backward(op, list(op.scope.nodes), seeds, targets), strict=True))
    return [value and (found[value] or value.full_like(0)) for value in inputs]
