"""Rewrites that keep the meaning of a graph, and suit onnxruntime's CPU kernels."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.graphs._attributes import attribute
from onnxbind.graphs._prune import dependencies
from onnxbind.graphs._walk import used_names
from onnxbind.training._builder import Builder, is_op, operand, replace_all, set_attribute
from onnxbind.training._checkpoint_format import Array

_WIDE = 256  # The shorter side of a matrix that no longer stays in the fastest caches.


def tune(model: ModelProto, arrays: Mapping[str, Array]) -> None:
    """Change `model` in place. `arrays` are those of its parameters and its gradients, by value name."""
    tuner = _Tuner(model, arrays)
    if tuner.op.opset >= 13:
        graph = model.graph
        for node in graph.node:
            rewrite = _REWRITES.get(node.op_type)
            if not (rewrite and is_op(node, node.op_type) and node.input and rewrite(tuner, node)):
                tuner.op.nodes.append(node)
        replace_all(graph.node, tuner.op.take())
        nodes, needed = dependencies(graph, [value.name for value in graph.output])
        replace_all(graph.node, nodes)
        for index in reversed(range(len(graph.initializer))):
            if graph.initializer[index].name not in needed:
                del graph.initializer[index]


class _Tuner:
    """Each rewrite tells whether it has emitted nodes to take the place of the one that it was given."""

    def __init__(self, model: ModelProto, arrays: Mapping[str, Array]) -> None:
        graph = model.graph
        self.op = Builder(model, "tuned")
        self._arrays = arrays
        self._producers = {name: node for node in graph.node for name in node.output}
        self._used = {name for node in graph.node for name in used_names(node)} | {
            v.name for v in graph.output
        }
        self._float_zeros = {
            tensor.name
            for tensor in graph.initializer
            if tensor.data_type == TensorProto.FLOAT
            and not tensor.dims
            and numpy_helper.to_array(tensor) == 0
        }
        self._transposes: dict[str, str] = {}

    def max_pool(self, node: NodeProto) -> bool:
        """With indices it takes five times as long."""
        if self._used.isdisjoint(node.output[1:]):
            del node.output[1:]
        return False

    def cross_entropy(self, node: NodeProto) -> bool:
        """onnxruntime would run ONNX's general definition: twice the nodes, and copies of the scores."""
        plain = attribute(node, "ignore_index") is None and attribute(node, "reduction", b"mean") == b"mean"
        if not plain or len(node.input) != 2:
            return False
        op = self.op
        logarithms = op("LogSoftmax", node.input[0], out=node.output[1] if node.output[1:] else None, axis=1)
        chosen = op("GatherElements", logarithms, op("Unsqueeze", node.input[1], op.constant([1])), axis=1)
        op("Neg", op("ReduceMean", chosen, keepdims=0), out=node.output[0])
        return True

    def step_function(self, node: NodeProto) -> bool:
        """Relu's mask in one pass: this slope takes every positive float, subnormal ones aside, past 1."""
        test = self._producers.get(node.input[0])
        if not test or not is_op(test, "Greater") or operand(test, 1) not in self._float_zeros:
            return False
        if attribute(node, "to") != TensorProto.FLOAT or not is_op(
            self._producers.get(test.input[0]), "Relu"
        ):
            return False
        self.op(
            "HardSigmoid", test.input[0], out=node.output[0], alpha=float(np.finfo(np.float32).max), beta=0.0
        )
        return True

    def gemm(self, node: NodeProto) -> bool:
        """Gemm streams its left operand as it lies, and repacks the right one on every call."""
        op, left, right = self.op, node.input[0], operand(node, 1)
        if attribute(node, "transA"):
            if self._is_wide(node.output[0], _WIDE + 1):
                # It would transpose the left one anew for each 128 columns of the right one.
                node.input[0] = self._transposed(left)
                set_attribute(node, "transA", 0)
            return False
        if (
            not attribute(node, "transB")
            or not self._is_wide(right, _WIDE)
            or attribute(node, "beta", 1) != 1
        ):
            return False
        if is_op(self._producers.get(left), "Flatten", "Reshape"):  # A row for each token: often many.
            return False
        # A batch is cheaper to repack than the weights.
        product = self._transposed(op("Gemm", right, left, transB=1, alpha=attribute(node, "alpha", 1.0)))
        bias = node.input[2:] if operand(node, 2) else []
        op("Add" if bias else "Identity", product, *bias, out=node.output[0])
        return True

    def _is_wide(self, name: str, least: int) -> bool:
        return name in self._arrays and min(self._arrays[name].shape, default=0) >= least

    def _transposed(self, matrix: str) -> str:
        """The third axis keeps the graph optimiser from folding the Transpose back into a Gemm."""
        if matrix not in self._transposes:
            op = self.op
            columns = op("Transpose", op("Unsqueeze", matrix, op.constant([0])), perm=[2, 0, 1])
            self._transposes[matrix] = op("Flatten", columns, axis=1)
        return self._transposes[matrix]


_REWRITES = {
    "Cast": _Tuner.step_function,
    "Gemm": _Tuner.gemm,
    "MaxPool": _Tuner.max_pool,
    "SoftmaxCrossEntropyLoss": _Tuner.cross_entropy,
}
