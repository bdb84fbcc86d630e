"""Changing what a model takes and returns, in place."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from onnxbind._protos import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from onnxbind.graphs._edit import ensure_standard_opset, remove_unused_nodes, replace_all
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._walk import every_name, fresh_name, nested_graphs
from onnxbind.typeinfo import Dim, TensorInfo, field, parse_expression


def rename_values(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename all at once, at every depth. An inner value that has one of the new names moves aside."""
    taken = every_name(graph)
    aside = [name for name in names.values() if name in taken and name not in names]
    taken.update(names.values())
    renamed = {**names, **{name: fresh_name(name, taken) for name in aside}}
    for scope in nested_graphs(graph):
        tensors = [*scope.initializer, *(sparse.values for sparse in scope.sparse_initializer)]
        named: list[Any] = [*scope.input, *scope.output, *scope.value_info, *tensors]
        for item in named:
            item.name = renamed.get(item.name, item.name)
        for note in scope.quantization_annotation:
            note.tensor_name = renamed.get(note.tensor_name, note.tensor_name)
        for node in scope.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]


def cast_at_boundary(model: ModelProto, name: str, element_type: int) -> None:
    """Give a tensor that is an input or an output, but not both, another element type."""
    graph = model.graph
    inner = fresh_name(f"{name}_uncast", every_name(graph))
    rename_values(graph, {name: inner})
    is_input = any(value.name == inner for value in graph.input)
    declarations = [value for value in (graph.input if is_input else graph.output) if value.name == inner]
    if is_input:
        cast = _cast(name, inner, declarations[0].type.tensor_type.elem_type)
        replace_all(graph.node, [cast, *graph.node])
    else:
        graph.node.append(_cast(inner, name, element_type))
    for value in declarations:
        value.name = name
        value.type.tensor_type.elem_type = element_type
    ensure_standard_opset(model)


def _cast(source: str, result: str, element_type: int) -> NodeProto:
    to = AttributeProto(name="to", type=AttributeProto.INT, i=element_type)
    return NodeProto(op_type="Cast", input=[source], output=[result], attribute=[to])


def replace_dimensions(graph: GraphProto, new: Mapping[str, Dim]) -> None:
    """Put a size or another name wherever a declaration has one of these names, all at once."""
    for scope in nested_graphs(graph):
        for value in (*scope.input, *scope.output, *scope.value_info):
            for dim in declared_dims(value.type):
                expression = parse_expression(dim.dim_param)
                if dim.dim_param in new:
                    set_dim(dim, new[dim.dim_param])
                elif expression is not None and (names := new.keys() & expression.names):
                    set_dim(dim, _substituted(dim.dim_param, {name: new[name] for name in names}))


def _substituted(text: str, new: Mapping[str, Dim]) -> Dim:
    """In arithmetic."""
    if None in new.values():
        return None
    spelt = {name: f"({dim})" if parse_expression(str(dim)) else str(dim) for name, dim in new.items()}
    names = "|".join(map(re.escape, new))
    text = re.sub(rf"(?<![\w.])({names})(?![\w.])", lambda found: spelt[found[0]], text)
    expression = parse_expression(text)
    size = expression.evaluate({}) if expression else None
    return text if size is None else int(size)


def set_dim(dim: TensorShapeProto.Dimension, new: Dim) -> None:
    dim.ClearField("value")
    if isinstance(new, int):
        dim.dim_value = new
    elif new is not None:
        dim.dim_param = new


def declared_dims(proto: TypeProto) -> Iterator[TensorShapeProto.Dimension]:
    match proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            yield from getattr(proto, kind).shape.dim
        case "sequence_type" | "optional_type" as kind:
            yield from declared_dims(getattr(proto, kind).elem_type)


def forget_inner_sizes(graph: GraphProto) -> None:
    """A runtime believes the sizes that were recorded for inner values, though an input has been freed."""
    for depth, scope in enumerate(nested_graphs(graph)):
        del scope.value_info[:]
        values: list[ValueInfoProto] = [*scope.input, *scope.output] if depth else []
        for dim in (dim for value in values for dim in declared_dims(value.type)):
            dim.ClearField("value")


def remove_zipmaps(model: ModelProto, outputs: Collection[str]) -> dict[str, list[str | int]]:
    """Make a matrix of each of `outputs` that a ZipMap gives, in place. Returns their keys, by output."""
    graph = model.graph
    index = GraphIndex(graph)
    keys: dict[str, list[str | int]] = {}
    for value in graph.output:
        name = value.name
        zipmap = index.producer(index.before(name, "Identity"))
        if zipmap is None or zipmap.op_type != "ZipMap" or name not in outputs or index.uses[name] > 1:
            continue
        texts = [text.decode(errors="replace") for text in field(zipmap, "classlabels_strings").strings]
        keys[name] = [*(texts or field(zipmap, "classlabels_int64s").ints)]
        last = index.nodes[index.places[name]]
        last.CopyFrom(NodeProto(op_type="Identity", input=zipmap.input[:1], output=[name], name=last.name))
        matrix = TensorInfo("float", (None, len(keys[name])))
        value.CopyFrom(ValueInfoProto(name=name, type=matrix.to_proto()))
    if keys:
        inner = remove_unused_nodes(graph) - keys.keys()
        replace_all(graph.value_info, [value for value in graph.value_info if value.name in inner])
        ensure_standard_opset(model)
    return keys
