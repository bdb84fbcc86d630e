"""Writing what a builder holds as a model, without the nodes that no output needs."""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxbind.autodiff._graph._dims import Declared, Symbol
from onnxbind.autodiff._graph._inference import type_proto
from onnxbind.autodiff._graph._ir import Node, Scope, Subgraph, Value
from onnxbind.autodiff._graph._reading import Reader
from onnxbind.graphs import summarise, without_graph
from onnxbind.graphs.opsets import set_opsets


def write_model(
    reader: Reader, outputs: Mapping[str, Value], inputs: Sequence[Value] | None = None
) -> ModelProto:
    """A model with the metadata of the one read, those `outputs`, and its inputs unless others are given.

    An input or output that the model read had under the same name keeps its declaration.
    """
    source = reader.model.graph
    inputs = reader.inputs if inputs is None else inputs
    model = without_graph(reader.model)
    model.ir_version = max(model.ir_version, 4)
    graph = model.graph
    graph.name, graph.doc_string = source.name or "graph", source.doc_string
    declared = {item.name: item for item in [*source.output, *source.input]}

    def declare(name: str, value: Value) -> ValueInfoProto:
        if name in declared and reader.values.get(name) is value and _has_rank_of(declared[name], value):
            return declared[name]
        return helper.make_value_info(name, type_proto(value.type, declared_name))

    graph.input.extend(declare(value.name, value) for value in inputs)
    graph.output.extend(declare(name, value) for name, value in outputs.items())
    writer = _GraphWriter(graph, inputs, outputs)
    writer.write(graph, reader.op.main, list(outputs.items()))
    used = {domain: version for domain, version in reader.op.versions.items() if domain in writer.domains}
    set_opsets(model, used)
    return model


def _has_rank_of(declared: ValueInfoProto, value: Value) -> bool:
    """False where a declaration is known to be untrue."""
    tensor = declared.type.tensor_type
    return value.shape is None or not tensor.HasField("shape") or len(tensor.shape.dim) == value.rank


def declared_name(dim: Symbol) -> str | None:
    """The name that the model gives this size in one of its inputs."""
    key = dim.atom and dim.atom.key
    return key.name if isinstance(key, Declared) else None


class _NameSupply:
    """Hands out each name once."""

    def __init__(self, taken: set[str]) -> None:
        self._taken = taken
        self._uses: Counter[str] = Counter()

    def claim(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._taken.add(name)
        return name


class _GraphWriter:
    def __init__(self, main: GraphProto, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> None:
        self.domains = {""}
        self._main = main
        self._names = {value: value.name for value in inputs}
        self._value_names = _NameSupply({*self._names.values(), *outputs})
        self._node_names = _NameSupply(set())
        for value in inputs:
            self._store(value)

    def write(self, graph: GraphProto, scope: Scope, outputs: Sequence[tuple[str, Value]]) -> None:
        nodes, _ = _live(scope, [value for _, value in outputs])
        for name, value in outputs:
            if value.root.producer is not None and value.root.scope is scope:
                self._names.setdefault(value.root, name)
        for node in nodes:
            self._write_node(graph, node)
        for name, value in outputs:
            if self._name(value) != name:
                graph.node.append(helper.make_node("Identity", [self._name(value)], [name]))

    def _write_node(self, graph: GraphProto, node: Node) -> None:
        self.domains.add(node.domain)
        proto = graph.node.add(op_type=node.op_type, domain=node.domain or None)
        proto.input.extend("" if value is None else self._name(value) for value in node.inputs)
        proto.output.extend("" if value is None else self._name(value) for value in node.outputs)
        proto.name = self._node_names.claim(node.name or self._name(node.result))
        proto.attribute.extend(node.attributes.values())
        for name, body in node.bodies.items():
            proto.attribute.append(helper.make_attribute(name, self._subgraph(name, body)))
        if node.summary is not None:
            inputs = [self._name(value) for value in node.summary.operands]
            attributes = node.summary.attributes.values()
            summarise(proto, NodeProto(op_type=node.summary.op_type, input=inputs, attribute=attributes))

    def _subgraph(self, name: str, body: Subgraph) -> GraphProto:
        graph = GraphProto(name=name)
        for value in body.inputs:
            graph.input.append(helper.make_value_info(self._name(value), type_proto(value.type)))
        outputs = [(self._value_names.claim(value.name), value) for value in body.outputs]
        graph.output.extend(helper.make_value_info(name, type_proto(value.type)) for name, value in outputs)
        self.write(graph, body.scope, outputs)
        return graph

    def _name(self, value: Value) -> str:
        value = value.root
        if value not in self._names:
            self._names[value] = self._value_names.claim(value.name)
            self._store(value)
        return self._names[value]

    def _store(self, value: Value) -> None:
        if isinstance(value.stored, TensorProto):
            self._main.initializer.add().CopyFrom(value.stored)
            self._main.initializer[-1].name = self._names[value]
        elif value.stored is not None:
            self._main.sparse_initializer.add().CopyFrom(value.stored)
            self._main.sparse_initializer[-1].values.name = self._names[value]


def _live(scope: Scope, outputs: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes of `scope` that `outputs` need, in order, and every value that those nodes read."""
    values = {value.root for value in outputs}
    nodes = []
    for node in reversed(scope.nodes):
        if not node.virtual and not values.isdisjoint(node.results):
            nodes.append(node)
            values.update(value.root for value in node.operands)
            for body in node.bodies.values():
                values |= _live(body.scope, body.outputs)[1]
    return nodes[::-1], values
