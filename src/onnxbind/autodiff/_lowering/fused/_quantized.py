"""Fused 8-bit operators, spelt in the standard ones that have straight-through rules."""

from onnxbind.autodiff._graph import Builder, Node, Outputs, Value, fused
from onnxbind.autodiff._lowering.fused._attention import COMMON_ATTRIBUTES, self_attention


def _real(levels: Value, scale: Value, bias: Value | None) -> Value:
    return levels.cast_like(scale) * scale + (bias or 0)


@fused("DynamicQuantizeMatMul", inputs=5)
def dynamic_quantize_matmul(op: Builder, node: Node) -> Outputs:
    levels, scale, zero = op.call("DynamicQuantizeLinear", node[0], outputs=3)
    return _real(op.MatMulInteger(levels, node[1], zero, node.get(3)), scale * node[2], node.get(4))


@fused("MatMulIntegerToFloat", inputs=7)
def matmul_integer_to_float(op: Builder, node: Node) -> Outputs:
    return _real(op.MatMulInteger(node[0], node[1], node.get(4), node.get(5)), node[2] * node[3], node.get(6))


@fused("QAttention", inputs=9, attributes=f"{COMMON_ATTRIBUTES} do_rotary past_present_share_buffer")
def quantized_attention(op: Builder, node: Node) -> Outputs:
    levels = op.MatMulInteger(node[0], node[1], node.get(6), node.get(7))
    return self_attention(node, _real(levels, node[3] * node[4], node[2]), node.get(5), node.get(8), None)
