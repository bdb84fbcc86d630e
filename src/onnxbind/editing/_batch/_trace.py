"""The shapes that a graph's values have in one call.

They are seen by running the graph, as ONNX's inference loses them behind the arithmetic that exporters write.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from onnxbind.graphs import (
    NodeBuilder,
    inferred_declarations,
    initializer_names,
    lift_body,
    subgraphs,
    typed_values,
    used_names,
)
from onnxbind.values import infer
from onnxbind.workers import Values

Shape: TypeAlias = tuple[int, ...]
Runner: TypeAlias = Callable[[ModelProto, Values], Values]  # It raises `OnnxBindError` if the call fails.

# Their operands after the first are axes, sizes or other settings.
_WITH_SETTINGS = ("Reduce", "Reshape", "Expand", "Squeeze", "Unsqueeze", "Slice", "Pad", "Tile", "CumSum")


class Trace:
    """`shapes` has each tensor of the main graph, and the first item of each sequence that has one.

    `values` has the settings of its nodes, its containers, and what its subgraphs read. `types` is true only
    of kinds and element types. `model` must record those of its containers.
    """

    def __init__(self, model: ModelProto, feeds: Values, run: Runner) -> None:
        self.graph = model.graph
        self._model = model
        self._run = run
        self._fed = feeds.keys()
        self.types = {name: value.type for name, value in typed_values(self.graph).items()}
        made = [name for node in self.graph.node for name in node.output if name]
        containers = [name for name in made if self.is_container(name)]
        whole = [name for name in dict.fromkeys([*containers, *self._read_whole()]) if name not in feeds]
        probe = ModelProto()
        probe.CopyFrom(model)
        build = NodeBuilder(probe, "traced")
        measured = {name: build("Shape", name) for name in made if not self.is_container(name)}
        emptied = {name: _emptied(build, name) for name in measured if name not in self.types}
        probe.graph.node.extend(build.take())
        del probe.graph.output[:]
        probe.graph.output.extend(
            ValueInfoProto(name=name) for name in (*whole, *measured.values(), *emptied.values())
        )
        results = run(probe, feeds)
        self.types |= {name: infer(results[empty]).to_proto() for name, empty in emptied.items()}
        self.values: dict[str, Any] = {**feeds, **{name: results[name] for name in whole}}
        self.shapes = {tensor.name: tuple(tensor.dims) for tensor in self.graph.initializer}
        self.shapes |= {name: tuple(results[shape].tolist()) for name, shape in measured.items()}
        for name, value in self.values.items():
            first = value[0] if isinstance(value, list) and value else value
            if isinstance(first, np.ndarray):
                self.shapes[name] = first.shape

    def is_container(self, name: str) -> bool:
        return name in self.types and self.types[name].WhichOneof("value") not in ("tensor_type", None)

    def with_known_shapes(self, names: Collection[str]) -> set[str]:
        """Those of `names` whose shape follows from the shapes of the other values, and not from elements."""
        probe = ModelProto()
        probe.CopyFrom(self._model)
        graph = probe.graph
        del graph.value_info[:], graph.output[:]
        others = self.shapes.keys() - names - initializer_names(graph)
        known = {name for name in others if not self.is_container(name)}
        for value in (*graph.input, *(graph.value_info.add(name=name) for name in known - self._fed)):
            if value.name in known:
                element_type = self.types[value.name].tensor_type.elem_type
                value.type.CopyFrom(helper.make_tensor_type_proto(element_type, self.shapes[value.name]))
        return {
            name
            for name, value in inferred_declarations(probe).items()
            if name in names and has_fixed_shape(value)
        }

    def of_body(self, place: int, attribute: str, own: Values) -> "Trace":
        """The trace of a subgraph of the node at `place`. `own` has the subgraph's inputs."""
        body = lift_body(self._model, ((place, attribute),))
        weights = initializer_names(body.graph)
        known = {**self.values, **own}
        feeds = {}
        for value in body.graph.input:
            if value.name in weights:
                continue
            feeds[value.name] = known[value.name]
            if isinstance(known[value.name], np.ndarray) and not value.type.HasField("optional_type"):
                value.type.CopyFrom(infer(known[value.name]).to_proto())
        return Trace(body, feeds, self._run)

    def _read_whole(self) -> Iterator[str]:
        weights = initializer_names(self.graph)
        for node in self.graph.node:
            if _has_settings(node):
                yield from filter(None, node.input[1:])
            elif any(subgraphs(node)):
                yield from filter(None, node.input)
                yield from (name for name in used_names(node) if name not in weights)


def has_fixed_shape(value: ValueInfoProto) -> bool:
    tensor = value.type.tensor_type
    return tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)


def _emptied(build: NodeBuilder, name: str) -> str:
    """A tensor of no elements, which tells the type of a value that inference knows nothing of."""
    return build("Gather", build("Reshape", name, build.constant([-1])), build.constant([]))


def _has_settings(node: NodeProto) -> bool:
    return node.op_type.startswith(_WITH_SETTINGS)
