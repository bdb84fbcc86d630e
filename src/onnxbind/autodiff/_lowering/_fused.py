"""onnxruntime's fused operators, spelt in standard ones where a gradient passes through them.

These are the activations, normalisations, embeddings, products and convolutions. Those on 8-bit integers are
spelt in the standard operators that have straight-through rules.
"""

import math
from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from onnxbind.autodiff._graph import (
    CONTRIB,
    Builder,
    Expansion,
    Node,
    Outputs,
    Value,
    expansion,
    require_known,
)
from onnxbind.autodiff._rules import from_axis, inverse_rms
from onnxbind.errors import UnsupportedError

_SKIP_EPSILON = 1e-12
# The parameters of each activation, in the order that FusedConv lists them.
_ACTIVATIONS = {
    "Clip": ("min", "max"),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "ParametricSoftplus": ("alpha", "beta"),
    "ScaledTanh": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
}


def fused(
    *op_types: str, inputs: int, attributes: str = "", domain: str = CONTRIB
) -> Callable[[Expansion], Expansion]:
    """Register a lowering that knows that many `inputs`, and the `attributes` named in a string.

    onnx has no schema to check such a node against.
    """

    def register(lower: Expansion) -> Expansion:
        @expansion(*op_types, domain=domain)
        def checked(op: Builder, node: Node) -> Outputs:
            require_known(node, inputs, attributes)
            return lower(op, node)

        return lower

    return register


@fused("Gelu", "BiasGelu", inputs=2)
def gelu(op: Builder, node: Node) -> Outputs:
    x = node[0] + (node.get(1) or 0)
    y = x * (op.Erf(x / math.sqrt(2)) + 1) * 0.5  # In the order that runtimes fuse.
    return op.as_operator(y, "Gelu", x)


@fused("FastGelu", inputs=2)
def fast_gelu(op: Builder, node: Node) -> Outputs:
    x = node[0] + (node.get(1) or 0)
    y = (x * 0.5) * (op.Tanh((x + op.Pow(x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return op.as_operator(y, "Gelu", x, approximate="tanh")


@fused("QuickGelu", inputs=1, attributes="alpha")
def quick_gelu(op: Builder, node: Node) -> Outputs:
    x, alpha = node[0], node.attr("alpha", 1.702)
    return op.as_operator(x * op.Sigmoid(x * alpha), "Swish", x, alpha=alpha)


def rms_normalized(x: Value, scale: Value, epsilon: float, axis: int = -1) -> tuple[Value, Value]:
    """The result, and the inverse of the root mean square. Squares would overflow in float16."""
    op = x.op
    wide, wide_scale = op.widen(x), op.widen(scale)
    inverse = inverse_rms(wide, from_axis(x, axis), epsilon)
    y = (wide * inverse).cast_like(wide_scale) * wide_scale
    y = op.as_operator(y, "RMSNormalization", wide, wide_scale, axis=axis, epsilon=epsilon)
    return y.cast_like(scale), inverse


@fused("SimplifiedLayerNormalization", domain="", inputs=2, attributes="axis epsilon stash_type")
def simplified_layer_normalization(op: Builder, node: Node) -> Outputs:
    return rms_normalized(node[0], node[1], node.attr("epsilon", 1e-5), node.attr("axis", -1))


@fused("SkipSimplifiedLayerNormalization", inputs=4, attributes="epsilon")
def skip_simplified_layer_normalization(op: Builder, node: Node) -> Outputs:
    total = node[0] + node[1] + (node.get(3) or 0)
    y, inverse = rms_normalized(total, node[2], node.attr("epsilon", _SKIP_EPSILON))
    return y, inverse.full_like(0), inverse, total


@fused("SkipLayerNormalization", inputs=5, attributes="epsilon")
def skip_layer_normalization(op: Builder, node: Node) -> Outputs:
    total = node[0] + node[1] + (node.get(4) or 0)
    epsilon = node.attr("epsilon", _SKIP_EPSILON)
    return *op.call("LayerNormalization", total, node[2], node.get(3), epsilon=epsilon, outputs=3), total


@fused("EmbedLayerNormalization", inputs=9, attributes="epsilon mask_index_type")
def embed_layer_normalization(op: Builder, node: Node) -> Outputs:
    words, segments, mask = node[0], node.get(1), node.get(7)
    positions = node.get(8) or op.arange(words.size(1))
    total = op.Gather(node[2], words) + op.Gather(node[3], positions)
    if segments is not None:
        total += op.Gather(node[4], segments)
    y = op.LayerNormalization(total, node[5], node[6], epsilon=node.attr("epsilon", _SKIP_EPSILON))
    if mask is None:
        lengths = op.full([words.size(0)], 0, words)
    else:
        lengths = op.Equal(mask, 1).cast(TensorProto.INT32).sum([1])
    return y, lengths, total


@fused("FusedMatMul", "TransposeMatMul", inputs=2, attributes="alpha transA transB transBatchA transBatchB")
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


def _activation_of(node: Node) -> tuple[str, tuple[str, ...]]:
    """The name of the node's activation, and those of its parameters."""
    name = node.attr("activation")
    if name and name not in _ACTIVATIONS:
        raise UnsupportedError(f"unknown activation {name!r}")
    return name, _ACTIVATIONS.get(name, ())


def _activated(x: Value, name: str, given: dict[str, float]) -> Value:
    op = x.op
    match name:
        case None | "":
            return x
        case "Clip":
            return op.Clip(x, given["min"], given["max"])
        case "ScaledTanh":
            return op.Tanh(x * given["beta"]) * given["alpha"]
        case "ParametricSoftplus":
            return op.Softplus(x * given["beta"]) * given["alpha"]
        case _:
            return op.call(name, x, outputs=1, **given)[0]


def _plain_attributes(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if not name.startswith("activation")}


@fused(
    "FusedGemm",
    inputs=3,
    attributes="alpha beta transA transB activation activation_alpha activation_beta activation_gamma",
)
def fused_gemm(op: Builder, node: Node) -> Outputs:
    name, parameters = _activation_of(node)
    given = {parameter: node.attr(f"activation_{parameter}") for parameter in parameters}
    return _activated(op.Gemm(*node.inputs, **_plain_attributes(node)), name, given)


@fused(
    "FusedConv",
    inputs=4,
    attributes="auto_pad dilations group kernel_shape pads strides activation activation_params",
)
def fused_conv(op: Builder, node: Node) -> Outputs:
    name, parameters = _activation_of(node)
    given = dict(zip(parameters, node.attr("activation_params", ()), strict=False))
    total = op.Conv(*node.inputs[:3], **_plain_attributes(node)) + (node.get(3) or 0)
    return _activated(total, name, given)


def as_real(levels: Value, scale: Value, bias: Value | None) -> Value:
    return levels.cast_like(scale) * scale + (bias or 0)


@fused("DynamicQuantizeMatMul", inputs=5)
def dynamic_quantize_matmul(op: Builder, node: Node) -> Outputs:
    levels, scale, zero = op.call("DynamicQuantizeLinear", node[0], outputs=3)
    return as_real(op.MatMulInteger(levels, node[1], zero, node.get(3)), scale * node[2], node.get(4))


@fused("MatMulIntegerToFloat", inputs=7)
def matmul_integer_to_float(op: Builder, node: Node) -> Outputs:
    levels = op.MatMulInteger(node[0], node[1], node.get(4), node.get(5))
    return as_real(levels, node[2] * node[3], node.get(6))
