"""What the choices and rewrites here ask about a model's main graph."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from onnxbind.graphs import attribute, consumers, graphs_of, is_op, producers, replace_all, use_counts
from onnxbind.training._artifacts._weights import Weights

FLOATING = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class GraphView:
    """An index of a graph as it is now. Make a new one after a change."""

    def __init__(self, model: ModelProto, weights: Weights | None = None) -> None:
        graph = model.graph
        self.model = model
        self.weights = weights or Weights()
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name: value for value in graph.input if value.name not in self.tensors}
        self.producers = producers(graph.node)

    @functools.cached_property
    def consumers(self) -> dict[str, list[NodeProto]]:
        return consumers(self.model.graph)

    @functools.cached_property
    def uses(self) -> Mapping[str, int]:
        return use_counts(self.model.graph)

    @functools.cached_property
    def types(self) -> dict[str, TypeProto]:
        from onnxbind.autodiff import infer_types  # A device that only trains never loads it.

        return infer_types(self.model)

    def freeze(self) -> None:
        """Work out now what is otherwise left until it is asked for, as the graph is about to change."""
        _ = self.consumers, self.uses, self.types

    def made_by(self, name: str, *op_types: str) -> NodeProto | None:
        """The node that computes `name`, if it is one of these standard operators."""
        node = self.producers.get(name)
        return node if is_op(node, *op_types) else None

    def before(self, name: str, *op_types: str) -> str:
        """The value from which a chain of these operators, through their first inputs, makes `name`."""
        for _ in self.producers:  # A damaged graph may have a cycle.
            node = self.made_by(name, *op_types)
            if node is None or not node.input:
                break
            name = node.input[0]
        return name

    def stored(self, name: str) -> TensorProto | None:
        """The initializer or Constant that `name` is."""
        name = self.before(name, "Identity")
        node = self.made_by(name, "Constant")
        return self.tensors.get(name) if node is None else attribute(node, "value")

    def array(self, name: str) -> NDArray[Any] | None:
        tensor = self.stored(name)
        return None if tensor is None else self.weights.array(tensor)

    def number(self, name: str) -> float | None:
        """The value of a constant that has one element and at most one axis."""
        tensor = self.stored(name)
        if tensor is None or list(tensor.dims) not in ([], [1]) or tensor.data_type == TensorProto.STRING:
            return None
        return float(np.real(self.weights.array(tensor).item()))

    def shape(self, name: str) -> list[int | None] | None:
        """The sizes of a value, with None for a free one; None if even the rank is unknown."""
        tensor_type = self.types.get(name, TypeProto()).tensor_type
        if not tensor_type.HasField("shape"):
            return None
        return [dim.dim_value if dim.HasField("dim_value") else None for dim in tensor_type.shape.dim]

    def padding_mask(self) -> str | None:
        """The input that tells tokens from padding."""
        masks = (name for name in self.inputs if "mask" in name.lower())
        return next((name for name in masks if len(self.inputs[name].type.tensor_type.shape.dim) == 2), None)

    def element_type(self, name: str) -> int:
        return int(self.types.get(name, TypeProto()).tensor_type.elem_type)


def rename(model: ModelProto, names: Mapping[str, str]) -> None:
    """Give values new names, wherever they are defined, declared or used."""
    for graph in graphs_of(model.graph):
        for node in graph.node:
            for field in (node.input, node.output):
                if any(name in names for name in field):
                    replace_all(field, [names.get(name, name) for name in field])
        for values in (graph.input, graph.output, graph.value_info, graph.initializer):
            for value in values:
                value.name = names.get(value.name, value.name)


def remove_named(field: Any, names: Iterable[str]) -> None:
    """Remove the initializers or declarations of these names from a repeated field."""
    names = set(names)
    for index in reversed(range(len(field))):
        if field[index].name in names:
            del field[index]
