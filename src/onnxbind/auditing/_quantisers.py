"""A copy of a model whose dynamic quantisers have fixed scales.

Such a quantiser takes its scale from the whole batch, so each row moves the others a little. With the scales
fixed that is gone, and whatever still passes between the rows has another cause.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper
from onnx.inliner import inline_local_functions

from onnxbind.graphs import GraphIndex, NodeBuilder, graphs_of, is_op, model_nodes, operand, replace_all
from onnxbind.workers import Values

_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# For a quantiser whose scale cannot be seen from outside, as in a subgraph: it covers -8 to 8.
_USUAL_SCALE = np.array(1 / 16, np.float32)
_USUAL_ZERO = np.array(128, np.uint8)


def dynamic_quantisers(model: ModelProto) -> list[NodeProto]:
    return [*(node for node in model_nodes(model) if node.op_type in _DYNAMIC), *_spelled_out(model.graph)]


def _spelled_out(graph: GraphProto) -> Iterator[NodeProto]:
    """The static quantisers that are given a computed scale."""
    index = GraphIndex(graph)
    return (node for node in graph.node if is_op(node, "QuantizeLinear") and not index.stored(node.input[1]))


def unfused(model: ModelProto) -> ModelProto:
    """A copy in which no quantiser hides in another operator or in a function."""
    copy = inline_local_functions(model)
    build = NodeBuilder(copy, "unfused")
    for graph in graphs_of(copy.graph):
        for node in graph.node:
            if node.op_type == "DynamicQuantizeMatMul":
                _unfuse_product(node, build)
            elif node.op_type == "DynamicQuantizeLSTM":
                _unfuse_lstm(node, build)
            else:
                build.nodes.append(node)
        replace_all(graph.node, build.take())
    return copy


def _unfuse_product(node: NodeProto, build: NodeBuilder) -> None:
    steps, scale, zero = (build.fresh(f"{node.output[0]}_{part}") for part in ("steps", "scale", "zero"))
    build.nodes.append(helper.make_node("DynamicQuantizeLinear", node.input[:1], [steps, scale, zero]))
    inputs = [steps, node.input[1], scale, node.input[2], zero, operand(node, 3), operand(node, 4)]
    product = helper.make_node("MatMulIntegerToFloat", inputs, node.output, node.name, domain=node.domain)
    build.nodes.append(product)


def _unfuse_lstm(node: NodeProto, build: NodeBuilder) -> None:
    """The weights get their mean scale, which is near enough: only the paths between rows matter."""
    inputs = list(node.input[:8])
    for place, scale, zero in ((1, 8, 9), (2, 10, 11)):
        steps = build("Cast", node.input[place], to=TensorProto.FLOAT)
        mean_zero = build("ReduceMean", build("Cast", node.input[zero], to=TensorProto.FLOAT))
        weights = build("Mul", build("Sub", steps, mean_zero), build("ReduceMean", node.input[scale]))
        inputs[place] = build("Transpose", weights, perm=[0, 2, 1])
    lstm = helper.make_node("LSTM", inputs, node.output, node.name)
    lstm.attribute.extend(node.attribute)
    build.nodes.append(lstm)


def fix_scales(model: ModelProto, seen: Values) -> None:
    """Give each quantiser of an unfused model the scale and the zero point that were `seen` in one call."""
    build = NodeBuilder(model, "fixed")
    computed = {name for node in _spelled_out(model.graph) for name in node.input[1:]}
    computed = {name for name in computed if name in seen and seen[name].size == 1}
    for graph in graphs_of(model.graph):
        for node in graph.node:
            if is_op(node, "DynamicQuantizeLinear"):
                steps, scale, zero = node.output
                _define(scale, seen.get(scale, _USUAL_SCALE), build)
                _define(zero, seen.get(zero, _USUAL_ZERO), build)
                build("QuantizeLinear", node.input[0], scale, zero, out=steps)
            elif len(node.output) == 1 and node.output[0] in computed:
                _define(node.output[0], seen[node.output[0]], build)
            else:
                build.nodes.append(node)
        replace_all(graph.node, build.take())


def _define(name: str, value: np.typing.NDArray[np.generic], build: NodeBuilder) -> None:
    build("Identity", build.constant(value, value.dtype), out=name)
