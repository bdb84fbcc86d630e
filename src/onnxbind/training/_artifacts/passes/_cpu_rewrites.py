"""Rewrites that keep the meaning of a graph, and suit onnxruntime's CPU kernels."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.graphs import (
    GraphIndex,
    NodeBuilder,
    attribute,
    is_op,
    operand,
    remove_named,
    remove_unused_nodes,
    replace_all,
)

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
