"""Rewrites that keep the meaning of a graph, and suit onnxruntime's CPU kernels."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.graphs import (
    NodeBuilder,
    attribute,
    dependencies,
    is_op,
    operand,
    producers,
    replace_all,
    use_counts,
)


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
    nodes, needed = dependencies(graph, [value.name for value in graph.output])
    replace_all(graph.node, nodes)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


class _Rewriter:
    """Each rewrite tells whether it has emitted nodes to take the place of the one that it was given."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self.op = NodeBuilder(model, "cpu")
        self._producers = producers(graph.node)
        self._used = set(use_counts(graph))
        self._float_zeros = {
            tensor.name
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT
            and not tensor.dims
            and numpy_helper.to_array(tensor) == 0
        }

    def max_pool(self, node: NodeProto) -> bool:
        """Drop indices that nothing reads: with them, MaxPool takes five times as long."""
        if self._used.isdisjoint(node.output[1:]):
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
        kept = op(
            "Where", op("Unsqueeze", is_ignored, op.constant([1])), op("CastLike", zero, chosen), chosen
        )
        count = op("ReduceSum", op("Cast", op("Not", is_ignored), to=TensorProto.INT64), keepdims=0)
        op(
            "Neg",
            op("Div", op("ReduceSum", kept, keepdims=0), op("CastLike", count, kept)),
            out=node.output[0],
        )
        return True

    def _chosen(self, logarithms: str, labels: str) -> str:
        return self.op(
            "GatherElements", logarithms, self.op("Unsqueeze", labels, self.op.constant([1])), axis=1
        )

    def step_function(self, node: NodeProto) -> bool:
        """Relu's mask in one pass: this slope takes every positive float, subnormal ones aside, past 1."""
        test = self._producers.get(node.input[0])
        if not test or not is_op(test, "Greater") or operand(test, 1) not in self._float_zeros:
            return False
        source = self._producers.get(test.input[0])
        if attribute(node, "to") != TensorProto.FLOAT or not is_op(source, "Relu"):
            return False
        self.op(
            "HardSigmoid", test.input[0], out=node.output[0], alpha=float(np.finfo(np.float32).max), beta=0.0
        )
        return True


_REWRITES = {
    "Cast": _Rewriter.step_function,
    "MaxPool": _Rewriter.max_pool,
    "SoftmaxCrossEntropyLoss": _Rewriter.cross_entropy,
}
