"""Rewrites that keep the meaning of a graph, and make its gradient cheaper or suit onnxruntime's kernels."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxbind.graphs import (
    GraphIndex,
    NodeBuilder,
    attribute,
    is_op,
    operand,
    pool_before_relu,
    remove_named,
    remove_unused_nodes,
    replace_all,
)
from onnxbind.training._artifacts._view import GraphView

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def rewrite_for_cpu(model: ModelProto) -> None:
    """Change `model` in place."""
    rewriter = _Rewriter(model)
    if rewriter.op.opset < 15:
        return
    graph = model.graph
    for node in graph.node:
        rewrite = _REWRITES.get(node.op_type) if is_op(node, node.op_type) and node.input else None
        if rewrite is None or not rewrite(rewriter, node):
            rewriter.op.nodes.append(node)
    replace_all(graph.node, rewriter.op.take())
    needed = remove_unused_nodes(graph)
    remove_named(graph.initializer, rewriter.index.initializers.keys() - needed)


class _Rewriter:
    """Each rewrite tells whether it has emitted nodes to take the place of the one that it was given."""

    def __init__(self, model: ModelProto) -> None:
        self.op = NodeBuilder(model, "cpu")
        self.index = GraphIndex(model.graph)

    def max_pool(self, node: NodeProto) -> bool:
        """Drop indices that nothing reads: with them, MaxPool takes five times as long."""
        if not any(self.index.uses[name] for name in node.output[1:]):
            del node.output[1:]
        return False

    def cross_entropy(self, node: NodeProto) -> bool:
        """Spell out the mean loss. ONNX's general definition, which onnxruntime runs, copies the scores."""
        if attribute(node, "reduction", b"mean") != b"mean" or len(node.input) != 2:
            return False
        op, labels, ignored = self.op, node.input[1], attribute(node, "ignore_index")
        logarithms = op("LogSoftmax", node.input[0], out=node.output[1] if node.output[1:] else None, axis=1)
        if ignored is None:
            op("Neg", op("ReduceMean", self._chosen(logarithms, labels), keepdims=0), out=node.output[0])
            return True
        labels = op("Cast", labels, to=TensorProto.INT64)
        is_ignored = op("Equal", labels, op.constant(ignored))
        chosen = self._chosen(logarithms, op("Where", is_ignored, op.constant(0), labels))
        zero = op.constant(0, np.float32)
        is_ignored_column = op("Unsqueeze", is_ignored, op.constant([1]))
        kept = op("Where", is_ignored_column, op("CastLike", zero, chosen), chosen)
        count = op("ReduceSum", op("Cast", op("Not", is_ignored), to=TensorProto.INT64), keepdims=0)
        mean = op("Div", op("ReduceSum", kept, keepdims=0), op("CastLike", count, kept))
        op("Neg", mean, out=node.output[0])
        return True

    def _chosen(self, logarithms: str, labels: str) -> str:
        column = self.op("Unsqueeze", labels, self.op.constant([1]))
        return self.op("GatherElements", logarithms, column, axis=1)

    def step_function(self, node: NodeProto) -> bool:
        """Relu's mask in one pass: this slope takes every positive float, subnormal ones aside, past 1."""
        test = self.index.made_by(node.input[0], "Greater")
        if test is None or attribute(node, "to") != TensorProto.FLOAT:
            return False
        rectified = operand(test, 0)
        limit = self.index.initializers.get(operand(test, 1))
        if limit is None or limit.data_type != TensorProto.FLOAT or limit.dims:
            return False
        if numpy_helper.to_array(limit) != 0 or not self.index.made_by(rectified, "Relu"):
            return False
        self.op("HardSigmoid", rectified, out=node.output[0], alpha=_LARGEST_FLOAT, beta=0.0)
        return True


_REWRITES = {
    "Cast": _Rewriter.step_function,
    "MaxPool": _Rewriter.max_pool,
    "SoftmaxCrossEntropyLoss": _Rewriter.cross_entropy,
}


def fuse(model: ModelProto) -> None:
    """Rewrite the main graph in place; its outputs keep their meaning."""
    pool_before_relu(model.graph)
    view = GraphView(model)
    for node in view.nodes:
        fused = _layer_norm(view, node)
        if fused is not None:
            node.CopyFrom(fused)
    remove_unused_nodes(model.graph)


def _layer_norm(view: GraphView, last: NodeProto) -> NodeProto | None:
    """The one node for `standardised * scale + bias`, if `last` ends that chain."""
    addition = _with_vector(view, last, "Add")
    if addition is None:
        return None
    scaled, bias = addition
    product = _with_vector(view, _inner_step(view, scaled, "Mul"), "Mul")
    if product is None:
        return None
    standardised, scale = product
    ratio = _inner_step(view, standardised, "Div")
    if ratio is None:
        return None
    centred, deviation = ratio.input
    difference = _inner_step(view, centred, "Sub", uses=2)
    epsilon = _epsilon_of(view, deviation, centred)
    if difference is None or not epsilon:
        return None
    x, mean = difference.input
    if _averaged(view, mean) != x:
        return None
    return helper.make_node("LayerNormalization", [x, scale, bias], last.output, last.name, epsilon=epsilon)


def _epsilon_of(view: GraphView, deviation: str, centred: str) -> float | None:
    """The epsilon, if `deviation` is `sqrt(mean(centred^2) + epsilon)`."""
    root = _inner_step(view, deviation, "Sqrt")
    if root is None:
        return None
    padded = _inner_step(view, root.input[0], "Add")
    if padded is None:
        return None
    power = _inner_step(view, _averaged(view, padded.input[0]), "Pow")
    if power is None or power.input[0] != centred or view.number(power.input[1]) != 2:
        return None
    return view.number(padded.input[1])


def _inner_step(view: GraphView, name: str, op_type: str, uses: int = 1) -> NodeProto | None:
    """The `op_type` node that makes `name`, if only the chain's own `uses` refer to that."""
    if view.uses[name] != uses:
        return None
    return view.made_by(name, op_type)


def _averaged(view: GraphView, name: str) -> str:
    """The value of which `name` is the mean along the last axis, kept; empty if there is none."""
    node = _inner_step(view, name, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1):
        return ""
    if attribute(node, "axes") != [-1] and view.number(operand(node, 1)) != -1:
        return ""
    return node.input[0]


def _with_vector(view: GraphView, node: NodeProto | None, op_type: str) -> tuple[str, str] | None:
    """The operands of a commutative node, with the one that is a float vector last."""
    if node is None or not is_op(node, op_type):
        return None
    for value, vector in (node.input, node.input[::-1]):
        if _is_float_vector(view, view.before(vector, "Identity")):
            return value, vector
    return None


def _is_float_vector(view: GraphView, name: str) -> bool:
    """A parameter is an input here, and any other weight an initializer."""
    if name in view.initializers:
        code = view.initializers[name].data_type
        sizes = list(view.initializers[name].dims)
    elif name in view.inputs:
        code = view.inputs[name].type.tensor_type.elem_type
        sizes = [dim.dim_value for dim in view.inputs[name].type.tensor_type.shape.dim]
    else:
        return False
    return code == TensorProto.FLOAT and len(sizes) == 1 and sizes[0] > 1
