"""Rewriting a forward graph into an equal one whose gradient is cheaper."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxbind.graphs import (
    attribute,
    dependencies,
    is_op,
    operand,
    pool_before_relu,
    producers,
    replace_all,
    use_counts,
)


class _Graph:
    """What a pattern needs to know about the values of a graph."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._producers = producers(graph.node)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name: value.type.tensor_type for value in graph.input}
        self.uses = use_counts(graph)

    def producer(self, name: str, op_type: str, uses: int = 1) -> NodeProto | None:
        """The `op_type` node that makes `name`, if just `uses` operands refer to that."""
        node = self._producers.get(name)
        return node if is_op(node, op_type) and self.uses[name] == uses else None

    def _source(self, name: str) -> str:
        node = self._producers.get(name)
        return self._source(node.input[0]) if node and is_op(node, "Identity") else name

    def number(self, name: str) -> float | None:
        """The value of a constant that has one element and at most one axis."""
        node = self._producers.get(name := self._source(name))
        tensor = attribute(node, "value") if node and is_op(node, "Constant") else self._tensors.get(name)
        if tensor is None or list(tensor.dims) not in ([], [1]) or tensor.data_type == TensorProto.STRING:
            return None
        return float(np.real(numpy_helper.to_array(tensor).item()))

    def is_float_vector(self, name: str) -> bool:
        if (name := self._source(name)) in self._tensors:
            code, sizes = self._tensors[name].data_type, list(self._tensors[name].dims)
        elif name in self._inputs:
            code, sizes = (
                self._inputs[name].elem_type,
                [dim.dim_value for dim in self._inputs[name].shape.dim],
            )
        else:
            return False
        return code == TensorProto.FLOAT and len(sizes) == 1 and sizes[0] > 1

    def split_vector(self, node: NodeProto | None) -> tuple[str, str] | None:
        """The operands of a commutative node, with the one that is a float vector last."""
        for value, vector in (node.input, node.input[::-1]) if node else ():
            if self.is_float_vector(vector):
                return value, vector
        return None

    def mean_of(self, name: str) -> str | None:
        """The value of which `name` is the mean along the last axis, kept."""
        node = self.producer(name, "ReduceMean")
        if node is None or not attribute(node, "keepdims", 1):
            return None
        return (
            node.input[0] if attribute(node, "axes") == [-1] or self.number(operand(node, 1)) == -1 else None
        )


def fuse(model: ModelProto) -> None:
    """Rewrite the main graph in place; its outputs keep their meaning."""
    graph = model.graph
    pool_before_relu(graph)
    view = _Graph(model)
    fused = {index: new for index, node in enumerate(graph.node) if (new := _layer_norm(view, node))}
    if fused:
        for index, node in fused.items():
            graph.node[index].CopyFrom(node)
        replace_all(graph.node, dependencies(graph, [value.name for value in graph.output])[0])


def _layer_norm(graph: _Graph, last: NodeProto) -> NodeProto | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) * scale + bias"""
    biased = graph.split_vector(last) if is_op(last, "Add") else None
    scaled = biased and graph.split_vector(graph.producer(biased[0], "Mul"))
    ratio = scaled and graph.producer(scaled[0], "Div")
    root = ratio and graph.producer(ratio.input[1], "Sqrt")
    padded = root and graph.producer(root.input[0], "Add")
    squares = padded and graph.mean_of(padded.input[0])
    if not (biased and scaled and ratio and padded and squares):
        return None
    centred, epsilon = ratio.input[0], graph.number(padded.input[1])
    power, difference = graph.producer(squares, "Pow"), graph.producer(centred, "Sub", uses=2)
    if not (power and difference and epsilon):
        return None
    if power.input[0] != centred or graph.number(power.input[1]) != 2:
        return None
    if graph.mean_of(difference.input[1]) != difference.input[0]:
        return None
    inputs = [difference.input[0], scaled[1], biased[1]]
    return helper.make_node("LayerNormalization", inputs, last.output, name=last.name, epsilon=epsilon)
