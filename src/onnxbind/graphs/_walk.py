"""Traversal of graphs, the subgraphs nested in their nodes, and the names that they use."""

import heapq
from collections.abc import Iterable, Iterator

from onnxbind._protos import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs in the attributes of `node`, without those nested deeper."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Each of `nodes`, followed by the nodes of its subgraphs at every depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node of the graph, of the model's functions, and of their subgraphs."""
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def nested_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph`, followed by its subgraphs at every depth."""
    yield graph
    for node in nested_nodes(graph.node):
        yield from subgraphs(node)


def initializer_names(graph: GraphProto) -> set[str]:
    """The names of the dense and the sparse initializers."""
    return {tensor.name for tensor in graph.initializer} | {
        sparse.values.name for sparse in graph.sparse_initializer
    }


def defined_names(graph: GraphProto) -> set[str]:
    """The values that `graph` itself defines: its inputs, its initializers and its nodes' outputs."""
    names = initializer_names(graph) | {value.name for value in graph.input}
    for node in graph.node:
        names.update(node.output)
    return names - {""}


def captured_names(graph: GraphProto) -> list[str]:
    """The values that `graph` takes from the scopes around it, in order of first use."""
    used = [name for node in graph.node for name in used_names(node)]
    used += [value.name for value in graph.output]
    defined = defined_names(graph)
    return [name for name in dict.fromkeys(used) if name and name not in defined]


def used_names(node: NodeProto) -> list[str]:
    """The values that `node` depends on: its inputs, then what its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += captured_names(graph)
    return names


def sorted_nodes(graph: GraphProto) -> list[NodeProto]:
    """The nodes in an order that they can run in, which is the graph's own where that allows it.

    ONNX demands such an order, but runtimes do not, and some exporters break it. Nodes on a cycle come last.
    """
    nodes = list(graph.node)
    index_of = {name: index for index, node in enumerate(nodes) for name in node.output}
    awaited = [{index_of[name] for name in used_names(node) if name in index_of} for node in nodes]
    followers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(awaited):
        for source in sources:
            followers[source].append(index)
    ready = [index for index, sources in enumerate(awaited) if not sources]
    result = []
    while ready:
        index = heapq.heappop(ready)
        result.append(nodes[index])
        for follower in followers[index]:
            awaited[follower].remove(index)
            if not awaited[follower]:
                heapq.heappush(ready, follower)
    return result + [node for node, sources in zip(nodes, awaited, strict=True) if sources]


def computed_from(graph: GraphProto, sources: Iterable[str]) -> set[str]:
    """`sources`, and every value of the graph that depends on one."""
    reached = set(sources)
    for node in sorted_nodes(graph):
        if not reached.isdisjoint(used_names(node)):
            reached.update(filter(None, node.output))
    return reached


def every_name(graph: GraphProto) -> set[str]:
    """The values defined in `graph` or in any subgraph, which a new name must avoid."""
    return set().union(*map(defined_names, nested_graphs(graph)))


def fresh_name(stem: str, taken: set[str]) -> str:
    """A name made from `stem` that is not in `taken`, and is added to it."""
    name, count = stem, 0
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor in the model: initializers and attribute values, dense or sparse, at every depth."""
    yield from _initializers(model.graph)
    for node in model.graph.node:
        yield from _in_attributes(node.attribute)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        for node in function.node:
            yield from _in_attributes(node.attribute)


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _sparse_parts(graph.sparse_initializer)


def _sparse_parts(tensors: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    for sparse in tensors:
        yield sparse.values
        yield sparse.indices


_PLAIN_ATTRIBUTES = frozenset(
    getattr(AttributeProto, kind) for kind in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS")
)


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        if attribute.type in _PLAIN_ATTRIBUTES:
            continue
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from _sparse_parts([attribute.sparse_tensor])
        yield from attribute.tensors
        yield from _sparse_parts(attribute.sparse_tensors)
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _initializers(graph)
            for node in graph.node:
                yield from _in_attributes(node.attribute)


def node_title(node: NodeProto) -> str:
    """What messages call a node: its name, or else its first output."""
    return node.name or next(filter(None, node.output), node.op_type)


def node_phrase(node: NodeProto) -> str:
    """A node in the middle of a sentence."""
    return f"the {node.op_type} node {node_title(node)!r}"
