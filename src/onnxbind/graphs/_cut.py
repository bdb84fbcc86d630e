"""Making a model of the part between some named values, or of the body of a control-flow node."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
    helper,
)
from onnx.shape_inference import InferenceError, infer_shapes

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._boundary import declared_dims
from onnxbind.graphs._extract import declarations, extract, require_values, without_graph
from onnxbind.graphs._walk import captured_names, defined_names, initializer_names, nested_graphs
from onnxbind.typeinfo import Signature, TypeInfo

# The node and attribute that hold a nested graph, at each level from the main graph down.
Location: TypeAlias = tuple[tuple[int, str], ...]

FIRST_IR_WITH_OVERRIDES = 4  # Before it, every initializer had to be listed as an input and was constant.
_LARGEST_SHAPE_DATA = 1024
_GENERATED_DIM = "unk__"


def annotate_types(model: ModelProto) -> None:
    """Record in `model` the type of every value that ONNX's inference can tell, at every depth."""
    try:
        inferred = infer_shapes(without_weights(model), data_prop=True)
    except InferenceError:  # The model loads, so what it declares itself is still good.
        return
    declared_dims = {dim.dim_param for dim in _dims(_declared_types(model.graph))}
    for dim in _dims(_declared_types(inferred.graph)):
        if dim.dim_param.startswith(_GENERATED_DIM) and dim.dim_param not in declared_dims:
            dim.Clear()
    pairs = zip(nested_graphs(model.graph), nested_graphs(inferred.graph), strict=True)
    for position, (graph, typed) in enumerate(pairs):
        found = declarations(typed)
        for value in (*graph.input, *graph.output):
            if value.name in found and (position > 0 or not has_type(value)):
                value.type.CopyFrom(found[value.name].type)
        del graph.value_info[:]
        graph.value_info.extend(typed.value_info)


def inferred_declarations(model: ModelProto) -> dict[str, ValueInfoProto]:
    """What `model` declares and ONNX's inference adds about the values of its main graph."""
    try:
        return declarations(infer_shapes(without_weights(model), data_prop=True).graph)
    except InferenceError:
        return declarations(model.graph)


def inferred_outputs(model: ModelProto) -> dict[str, TypeInfo | None]:
    """The types of a model's outputs, with what ONNX's inference adds to them."""
    declared = inferred_declarations(model)
    graph = GraphProto(output=[declared.get(value.name, value) for value in model.graph.output])
    return Signature.from_model(ModelProto(graph=graph)).outputs


def takes_overrides(signature: Signature) -> bool:
    """Whether a runtime lets a call override a default. An old model only lists its weights so."""
    return not 0 < signature.metadata.ir_version < FIRST_IR_WITH_OVERRIDES


def has_type(value: ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return kind is not None and (kind != "tensor_type" or value.type.tensor_type.elem_type != 0)


def typed_values(graph: GraphProto) -> dict[str, ValueInfoProto]:
    """The values of `graph` whose type is recorded, initializers included."""
    found = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer}
    for sparse in graph.sparse_initializer:
        name = sparse.values.name
        found[name] = helper.make_tensor_value_info(name, sparse.values.data_type, sparse.dims)
    return found | {v.name: v for v in (*graph.value_info, *graph.input, *graph.output) if has_type(v)}


def cut(
    model: ModelProto,
    inputs: Sequence[str] | None,
    outputs: Sequence[str],
    types: Mapping[str, TypeProto],
) -> ModelProto:
    """The part of `model` that computes `outputs` from `inputs`, or from the model's own if that is None.

    `types` come before those that the graph records; a value that has neither is declared without one.
    """
    require_values(model.graph, [*(inputs or ()), *outputs])
    known = typed_values(model.graph) | {name: helper.make_value_info(name, t) for name, t in types.items()}

    def declared(names: Iterable[str]) -> list[ValueInfoProto]:
        return [known.get(name, ValueInfoProto(name=name)) for name in names]

    part = extract(model, declared(outputs), declared(inputs or ()))
    if inputs is not None:
        allowed = initializer_names(part.graph).union(inputs)
        if missing := [value.name for value in part.graph.input if value.name not in allowed]:
            note = "the outputs depend on it, and the cut does not come between"
            raise ValidationError(Problem(name, "a place among the inputs", "none", note) for name in missing)
    return part


def bodies(graph: GraphProto, above: Location = ()) -> Iterator[tuple[Location, NodeProto, GraphProto]]:
    """Each nested graph, outermost first, with where it is and the node that holds it."""
    for index, node in enumerate(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                location = (*above, (index, attribute.name))
                yield location, node, attribute.g
                yield from bodies(attribute.g, location)


def lift_body(model: ModelProto, location: Location) -> ModelProto:
    """The nested graph at `location` as a model, whose inputs are its own and then what it captures.

    A captured initializer comes along, as an input that can be overridden.
    """
    scopes = [model.graph]
    for index, name in location:
        scopes.append(next(a.g for a in scopes[-1].node[index].attribute if a.name == name))
    result = without_graph(model)
    result.ir_version = max(model.ir_version, FIRST_IR_WITH_OVERRIDES)
    result.functions.extend(model.functions)
    graph = result.graph
    graph.CopyFrom(scopes.pop())
    visible = [(scope, defined_names(scope), typed_values(scope)) for scope in reversed(scopes)]
    for name in captured_names(graph):
        for scope, defined, types in visible:
            if name in defined:
                graph.input.append(types.get(name, ValueInfoProto(name=name)))
                graph.initializer.extend(t for t in scope.initializer if t.name == name)
                graph.sparse_initializer.extend(s for s in scope.sparse_initializer if s.values.name == name)
                break
    return result


def without_weights(model: ModelProto, *, trust_defaults: bool = False) -> ModelProto:
    """A copy with large initializers as inputs: inference needs only their types, and a 2 GiB message.

    An initializer that a call can override says nothing about shapes, unless we `trust_defaults`.
    """
    light = without_graph(model)
    light.functions.extend(model.functions)
    source = model.graph
    graph = light.graph
    graph.name = source.name
    for field in ("node", "input", "output", "value_info"):
        getattr(graph, field).extend(getattr(source, field))
    inputs = {value.name for value in source.input}
    overridable = inputs if model.ir_version >= FIRST_IR_WITH_OVERRIDES and not trust_defaults else set()
    graph.initializer.extend(t for t in source.initializer if _is_small(t) and t.name not in overridable)
    left_out = initializer_names(source) - initializer_names(graph) - inputs
    graph.input.extend(value for name, value in typed_values(source).items() if name in left_out)
    return light


def _is_small(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) <= _LARGEST_SHAPE_DATA and tensor.data_location != TensorProto.EXTERNAL


def _declared_types(graph: GraphProto) -> Iterator[TypeProto]:
    for scope in nested_graphs(graph):
        for value in (*scope.input, *scope.output, *scope.value_info):
            yield value.type


def _dims(types: Iterable[TypeProto]) -> Iterator[TensorShapeProto.Dimension]:
    return (dim for proto in types for dim in declared_dims(proto))
