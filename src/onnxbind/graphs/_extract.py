"""Removing the part of a model that some of its values do not depend on."""

from collections.abc import Collection, Iterable, Sequence

from onnxbind._protos import GraphProto, ModelProto, NodeProto, ValueInfoProto
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._inline import call_key, local_functions
from onnxbind.graphs._walk import defined_names, every_name, fresh_name, nested_nodes


def prune(model: ModelProto, outputs: Sequence[str]) -> ModelProto:
    """A new model that computes only `outputs`, in that order; `model` is left as it is.

    Nodes, initializers, functions and inputs that they do not need are left out. An output may be any
    value of the main graph; one whose type the graph does not record is declared without a type.
    """
    require_values(model.graph, outputs)
    declared = declarations(model.graph)
    return extract(model, [declared.get(name, ValueInfoProto(name=name)) for name in outputs])


def require_values(graph: GraphProto, names: Iterable[str]) -> None:
    """Raise `ValidationError` for each of `names` that is not a value of `graph`."""
    known = defined_names(graph)
    if unknown := [name for name in names if name not in known]:
        raise ValidationError(
            Problem(name, "the name of a value in the graph", "an unknown name") for name in unknown
        )


def declarations(graph: GraphProto) -> dict[str, ValueInfoProto]:
    """What the graph declares about each of its values."""
    return {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}


def dependencies(
    graph: GraphProto, outputs: Iterable[str], given: Collection[str] = ()
) -> tuple[list[NodeProto], set[str]]:
    """The nodes that compute `outputs` from `given` values, in graph order, and every value on the way."""
    return GraphIndex(graph).dependencies(outputs, given)


def extract(
    model: ModelProto, outputs: Sequence[ValueInfoProto], inputs: Sequence[ValueInfoProto] = ()
) -> ModelProto:
    """The part of `model` between `inputs` and `outputs`; the model's own inputs follow where needed."""
    source = model.graph
    given = {value.name for value in inputs}
    nodes, needed = dependencies(source, (value.name for value in outputs), given)
    needed -= given
    result = without_graph(model)
    graph = result.graph
    graph.name = source.name
    graph.node.extend(nodes)
    if given:
        _rename_outputs(graph, given, every_name(source))
    graph.input.extend(inputs)
    graph.input.extend(value for value in source.input if value.name in needed)
    graph.output.extend(outputs)
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(s for s in source.sparse_initializer if s.values.name in needed)
    inner = {name for node in nodes for name in node.output} - given - {value.name for value in outputs}
    graph.value_info.extend(value for value in source.value_info if value.name in inner)
    _add_called_functions(model, result)
    return result


def _rename_outputs(graph: GraphProto, names: set[str], taken: set[str]) -> None:
    """A node that is kept for one output must not define another that has become an input."""
    for node in graph.node:
        for index, name in enumerate(node.output):
            if name in names:
                node.output[index] = fresh_name(f"{name}_unused", taken)


def without_graph(model: ModelProto) -> ModelProto:
    """A model with the versions and metadata of `model`, and neither graph nor functions."""
    return ModelProto(
        **{
            field.name: value
            for field, value in model.ListFields()
            if field.name not in ("graph", "functions", "training_info")
        }
    )


def _add_called_functions(source: ModelProto, result: ModelProto) -> None:
    functions = local_functions(source)
    called = set()
    pending = [result.graph.node] if functions else []
    while pending:
        for node in nested_nodes(pending.pop()):
            key = call_key(node)
            if key in functions and key not in called:
                called.add(key)
                pending.append(functions[key].node)
    result.functions.extend(function for key, function in functions.items() if key in called)
