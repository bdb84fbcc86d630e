"""Moving a model to another version of the default opset without changing what it computes."""

import copy
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    checker,
    helper,
    shape_inference,
    version_converter,
)

from onnxbind import limits
from onnxbind._util import printable
from onnxbind.errors import UnsupportedError
from onnxbind.graphs._cut import without_weights
from onnxbind.graphs._edit import remove_named, replace_all
from onnxbind.graphs._inline import (
    TypeOf,
    call_key,
    describe_node,
    instantiate,
    local_functions,
    operator_function,
    opset_versions,
    standard_domain,
)
from onnxbind.graphs._walk import (
    every_name,
    initializer_names,
    nested_graphs,
    nested_nodes,
    sorted_nodes,
    subgraphs,
)
from onnxbind.graphs.opsets._downgrades import downgrade_node, earlier_spelling
from onnxbind.graphs.opsets._upgrades import OLDEST, upgrade_node

_Rewrite = Callable[[NodeProto], list[NodeProto]]


def default_opset(model: ModelProto) -> int | None:
    """The version of the default domain that `model` imports."""
    return opset_versions(model).get("")


def combined_opsets(model: ModelProto, at_least: int) -> dict[str, int]:
    """The versions that the graph needs once its local functions are inlined."""
    versions = {"": at_least}
    for imports in [opset_versions(model), *map(opset_versions, model.functions)]:
        versions |= {domain: max(version, versions.get(domain, 0)) for domain, version in imports.items()}
    return versions


def raise_opset(model: ModelProto, at_least: int) -> ModelProto:
    """A copy of `model` without local functions, at opset `at_least` (15 or more) or its own if later."""
    model = from_oldest_opsets(model)
    result = copy.deepcopy(model)
    versions = combined_opsets(model, at_least)
    inliner = _Inliner(model, versions[""], value_types(model))
    nodes = inliner.expand(sorted_nodes(result.graph), default_opset(model) or versions[""])
    _set_nodes(result.graph, nodes)
    del result.functions[:]
    called = {standard_domain(node.domain) for node in nested_nodes(result.graph.node)} | {""}
    # onnxruntime runs a model that forgot to import a domain.
    set_opsets(result, {domain: versions.get(domain, 1) for domain in sorted(called)})
    return result


def lower_opset(model: ModelProto, at_most: int) -> ModelProto:
    """`model` itself if its opset is `at_most` or older, else a copy at `at_most` that means the same.

    An operator that came later is replaced by its definition. Raises UnsupportedError where there is none.
    """
    newer = combined_opsets(model, 0)[""]
    if newer <= at_most:
        return model
    result = raise_opset(model, newer)
    # A definition may depend on its input types, which are known only once the one around it is in place.
    while True:
        step = _LoweringRound(result, newer, at_most)
        _rewrite(result.graph, step.expand)
        if not step.changed:
            break
    _rewrite(result.graph, step.respell)
    result.ir_version = 0
    set_opsets(result, opset_versions(result) | {"": at_most})
    return result


def from_oldest_opsets(model: ModelProto) -> ModelProto:
    """`model` at an opset that `upgrade_node` reads; onnx's converter brings older ones that far."""
    version = default_opset(model)
    if version is None or version >= OLDEST:
        return model
    # The converter serialises the model, and wants sorted nodes and every initializer among the inputs.
    light = without_weights(model, trust_defaults=True)
    replace_all(light.graph.node, sorted_nodes(light.graph))
    listed = {value.name for value in light.graph.input}
    light.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in light.graph.initializer
        if tensor.name not in listed
    )
    try:
        result = version_converter.convert_version(light, OLDEST)
    except (RuntimeError, version_converter.ConvertError, shape_inference.InferenceError) as error:
        message = f"cannot convert this model from opset {version}: {error}"
        raise UnsupportedError(printable(message)) from None
    graph = result.graph
    del graph.value_info[:]  # The converter declares the values that it adds without a type.
    kept = initializer_names(light.graph)
    graph.initializer.extend(tensor for tensor in model.graph.initializer if tensor.name not in kept)
    remove_named(graph.input, initializer_names(graph) - {value.name for value in model.graph.input})
    return result


def set_opsets(model: ModelProto, versions: Mapping[str, int]) -> None:
    """Make `model` import `versions`, and raise its IR version to one that has them."""
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in versions.items())
    if 0 < model.ir_version < 4:  # Until IR 4 every initializer had to be listed as an input too.
        remove_named(model.graph.input, initializer_names(model.graph))
    needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)


def value_types(model: ModelProto) -> TypeOf:
    """Gives the types of a model's values, which are inferred when the first is asked for."""
    inferred = cache(partial(_inferred_types, model))
    return lambda name: inferred().get(name)


def _inferred_types(model: ModelProto) -> dict[str, TypeProto]:
    light = without_weights(model, trust_defaults=True)
    replace_all(light.graph.node, sorted_nodes(light.graph))
    # On a fault the declared types still serve, and the runtime will name it better.
    with suppress(shape_inference.InferenceError, checker.ValidationError):
        light = shape_inference.infer_shapes(light, data_prop=True)
    types = {}
    for graph in nested_graphs(light.graph):
        for tensor in graph.initializer:
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        types |= {item.name: item.type for item in [*graph.output, *graph.value_info, *graph.input]}
    return types


class _Inliner:
    """Replaces calls by their bodies, and brings every node to one opset."""

    def __init__(self, model: ModelProto, target: int, type_of: TypeOf) -> None:
        self._functions = local_functions(model)
        self._target = target
        self._type_of = type_of
        self._taken = every_name(model.graph)

    def expand(self, nodes: Iterable[NodeProto], version: int, depth: int = 0) -> list[NodeProto]:
        result = []
        for node in nodes:
            for graph in subgraphs(node):
                _set_nodes(graph, self.expand(sorted_nodes(graph), version, depth))
            if function := self._functions.get(call_key(node)):
                result += self.body(function, node, depth)
            else:
                result += upgrade_node(node, version, self._target, self._type_of, self._taken)
        return result

    def body(self, function: FunctionProto, call: NodeProto, depth: int = 0) -> list[NodeProto]:
        limits.check("depth", depth + 1, "the nesting of function calls")
        version = opset_versions(function).get("", self._target)
        return self.expand(instantiate(function, call, self._taken), version, depth + 1)


class _LoweringRound:
    """One round of lowering, with the types of the model as it stands."""

    def __init__(self, model: ModelProto, newer: int, older: int) -> None:
        self.changed = False
        self._versions = opset_versions(model)
        self._newer, self._older = newer, older
        self._type_of = value_types(model)
        self._inliner = _Inliner(model, newer, self._type_of)

    def _downgrade(self, node: NodeProto) -> NodeProto | None:
        # onnxruntime has a few operators of its own in the default domain, which no opset changes.
        if standard_domain(node.domain) or node.op_type == "SimplifiedLayerNormalization":
            return node
        return downgrade_node(node, self._newer, self._older, self._type_of)

    def expand(self, node: NodeProto) -> list[NodeProto]:
        if self._downgrade(node) is None:
            function = earlier_spelling(node, self._type_of)
            if function := function or operator_function(node, self._versions, self._type_of):
                self.changed = True
                return self._inliner.body(function, node)
        return [node]

    def respell(self, node: NodeProto) -> list[NodeProto]:
        if (result := self._downgrade(node)) is None:
            label = describe_node(node.op_type, node.domain, node.name, node.output)
            raise UnsupportedError(f"opset {self._older} cannot express {label} of opset {self._newer}")
        return [result]


def _rewrite(graph: GraphProto, rewrite: _Rewrite) -> None:
    nodes = []
    for node in graph.node:
        for inner in subgraphs(node):
            _rewrite(inner, rewrite)
        nodes += rewrite(node)
    _set_nodes(graph, nodes)


def _set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    copies = GraphProto(node=nodes).node  # `nodes` may be the graph's own, which the next line removes.
    del graph.node[:]
    graph.node.extend(copies)
