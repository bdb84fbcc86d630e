"""The nodes that a call stands for: the body of a local function, or of an operator defined as a function."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from onnxbind._protos import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto
from onnxbind._util import printable
from onnxbind.graphs._walk import defined_names, fresh_name, subgraphs

if TYPE_CHECKING:
    from onnx import defs

TypeOf = Callable[[str], TypeProto | None]
"""Gives the type of a named value, where it is known."""

FunctionKey = tuple[str, str, str]


def standard_domain(domain: str) -> str:
    """`domain`, with both spellings of the default one as the empty string."""
    return "" if domain == "ai.onnx" else domain


def opset_versions(owner: ModelProto | FunctionProto) -> dict[str, int]:
    """The version that `owner` imports of each domain."""
    return {standard_domain(entry.domain): entry.version for entry in owner.opset_import}


def find_schema(op_type: str, domain: str, version: int | None) -> "defs.OpSchema | None":
    """The operator's definition at `version` of its domain, if the installed onnx has one."""
    from onnx import defs

    try:
        return None if version is None else defs.get_schema(op_type, version, standard_domain(domain))
    except defs.SchemaError:
        return None


def describe_node(op_type: str, domain: str, name: str, outputs: Iterable[str]) -> str:
    """The operator and the node, for a message. A node without a name is known by its first output."""
    operator = f"{domain}.{op_type}" if standard_domain(domain) else op_type
    where = repr(name) if name else f"with output {next(filter(None, outputs), '')!r}"
    return printable(f"{operator} (node {where})")


def local_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    """The model's functions, by the `call_key` of the nodes that call them."""
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def call_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def operator_function(node: NodeProto, versions: Mapping[str, int], type_of: TypeOf) -> FunctionProto | None:
    """The function that defines the operator of `node`, or None if ONNX gives none for this node."""
    from onnx import defs

    version = versions.get(standard_domain(node.domain))
    schema = find_schema(node.op_type, node.domain, version)
    if schema is None or version is None:
        return None
    plain = _newest(schema.function_opset_versions, version)  # type: ignore[attr-defined]
    contextual = _newest(schema.context_dependent_function_opset_versions, version)  # type: ignore[attr-defined]
    if contextual is not None:
        types = [(name and type_of(name)) or TypeProto() for name in node.input]
        try:
            body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                contextual, node.SerializeToString(), [item.SerializeToString() for item in types]
            )
        except (RuntimeError, ValueError, defs.SchemaError):
            return None
    elif plain is not None:
        body = schema.get_function_with_opset_version(plain)  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(body)
    if not function.node:
        return None
    for name, attribute in schema.attributes.items():
        if attribute.default_value.type:
            function.attribute_proto.append(attribute.default_value)
            function.attribute_proto[-1].name = name
    return function


def _newest(versions: Iterable[int], bound: int) -> int | None:
    return max((version for version in versions if version <= bound), default=None)


def instantiate(function: FunctionProto, call: NodeProto, taken: set[str]) -> list[NodeProto]:
    """The body of `function` with the values and attributes of `call`. New names are added to `taken`."""
    attributes = {attribute.name: attribute for attribute in [*function.attribute_proto, *call.attribute]}
    prefix = next(filter(None, call.output), call.op_type)
    names = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    copies = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:  # The function returns an input, or one value twice.
            copies.append(NodeProto(op_type="Identity", input=[names[formal]], output=[actual]))
        elif actual:
            names[formal] = actual
    names[""] = ""

    def rename(name: str) -> str:
        if name not in names:
            names[name] = fresh_name(f"{prefix}/{name}", taken)
        return names[name]

    def bind(node: NodeProto) -> None:
        node.input[:] = map(rename, list(node.input))
        node.output[:] = map(rename, list(node.output))
        node.name = fresh_name(f"{call.name}/{node.name or node.op_type}", taken) if call.name else ""
        for graph in subgraphs(node):
            _rename_declarations(graph, rename)
            for inner in graph.node:
                bind(inner)
        _resolve_references(node, attributes)

    body = FunctionProto(node=function.node).node
    for node in body:
        bind(node)
    return [*body, *copies]


def _rename_declarations(graph: GraphProto, rename: Callable[[str], str]) -> None:
    defined = defined_names(graph)
    for value in [*graph.input, *graph.output, *(item for item in graph.value_info if item.name in defined)]:
        value.name = rename(value.name)
    for tensor in [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]:
        tensor.name = rename(tensor.name)


def _resolve_references(node: NodeProto, given: Mapping[str, AttributeProto]) -> None:
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
