"""Rewriting a forward graph into an equal one whose gradient is cheaper."""

from collections import Counter

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxbind.graphs._attributes import attribute
from onnxbind.graphs._prune import dependencies
from onnxbind.graphs._walk import used_names
from onnxbind.training._builder import is_op, operand, replace_all


class _Graph:
    """What a pattern needs to know about the values of a graph."""

    def __init__(self, model: ModelProto) -> None:
        graph = model.graph
        self._producers = {name: node for node in graph.node for name in node.output}
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name: value.type.tensor_type for value in graph.input}
        self.uses = Counter(name for node in graph.node for name in used_names(node))
        self.uses.update(value.name for value in graph.output)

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
    graph, view = model.graph, _Graph(model)
    _pool_before_relu(model, view)
    fused = {index: new for index, node in enumerate(graph.node) if (new := _layer_norm(view, node))}
    if fused:
        for index, node in fused.items():
            graph.node[index].CopyFrom(node)
        replace_all(graph.node, dependencies(graph, [value.name for value in graph.output])[0])


def _pool_before_relu(model: ModelProto, view: _Graph) -> None:
    """The two commute, and Relu and its gradient then have a quarter of the elements to go through."""
    between = set()
    for pool in model.graph.node:
        if (
            is_op(pool, "MaxPool")
            and len(pool.output) == 1
            and (relu := view.producer(pool.input[0], "Relu"))
        ):
            between.add(pool.input[0])
            relu.op_type, pool.op_type = pool.op_type, relu.op_type
            relu.name, pool.name = pool.name, relu.name
            relu.attribute.extend(pool.attribute)
            del pool.attribute[:]
    replace_all(
        model.graph.value_info, [value for value in model.graph.value_info if value.name not in between]
    )


def _layer_norm(graph: _Graph, last: NodeProto) -> NodeProto | None:
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon) * scale + bias"""
    if not is_op(last, "Add") or not (biased := graph.split_vector(last)):
        return None
    if not (scaled := graph.split_vector(graph.producer(biased[0], "Mul"))):
        return None
    if not (ratio := graph.producer(scaled[0], "Div")) or not (
        root := graph.producer(ratio.input[1], "Sqrt")
    ):
        return None
    if not (padded := graph.producer(root.input[0], "Add")) or not (
        squares := graph.mean_of(padded.input[0])
    ):
        return None
    centred, epsilon = ratio.input[0], graph.number(padded.input[1])
    power, difference = graph.producer(squares, "Pow"), graph.producer(centred, "Sub", uses=2)
    if (
        not (power and difference and epsilon)
        or power.input[0] != centred
        or graph.number(power.input[1]) != 2
    ):
        return None
    if graph.mean_of(difference.input[1]) != difference.input[0]:
        return None
    inputs = [difference.input[0], scaled[1], biased[1]]
    return helper.make_node("LayerNormalization", inputs, last.output, name=last.name, epsilon=epsilon)
