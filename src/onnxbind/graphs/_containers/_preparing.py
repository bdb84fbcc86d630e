"""Changes that keep a model's meaning, and let its containers be lowered."""

from onnx import ModelProto, NodeProto, helper

from onnxbind.errors import UnsupportedError
from onnxbind.graphs._containers._builder import Obstacle, described, splice
from onnxbind.graphs._edit import graphs_of, replace_all, standard_opset
from onnxbind.graphs._inline import (
    FunctionKey,
    call_key,
    find_schema,
    instantiate,
    local_functions,
    opset_versions,
    standard_domain,
)
from onnxbind.graphs._walk import every_name, model_nodes, nested_nodes
from onnxbind.graphs.opsets import OLDEST, upgrade_node, value_types
from onnxbind.typeinfo import MapInfo, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo

MAP_OPERATORS = ("DictVectorizer", "CastMap", "ZipMap")


def needed_opset(model: ModelProto, info: TypeInfo) -> int:
    """The oldest opset that has the operators to lower a container."""
    match info:
        case OptionalInfo():
            return 16  # If gives an optional.
        case SequenceInfo(TensorInfo()):
            return 13  # Loop carries a sequence.
        case MapInfo() if any(node.op_type == "CastMap" for node in model_nodes(model)):
            return 11  # TopK sorts integers.
        case MapInfo():
            return 9  # Scatter.
    return standard_opset(model) or 9  # A model of classical operators need not import the standard ones.


def prepare(model: ModelProto, opset: int) -> None:
    """Bring `model` to `opset` or later, and the operators that know maps out of its functions."""
    _inline(model, everything=standard_opset(model) < opset)
    older = standard_opset(model)
    if older >= opset:
        return
    type_of = value_types(model)
    taken = every_name(model.graph)

    def upgraded(node: NodeProto) -> list[NodeProto]:
        if older < OLDEST and _version(node, older) != _version(node, OLDEST):
            raise Obstacle(f"it needs opset {opset}, which would change {described(node)}")
        try:
            nodes = upgrade_node(node, older, opset, type_of, taken)
        except UnsupportedError as error:
            raise Obstacle(f"it needs opset {opset}, and {error}") from None
        if any(_version(new, opset) is None for new in nodes if new is not node):
            raise Obstacle(f"it needs opset {opset}, and the input of {described(node)} has no known type")
        return nodes

    changes = []
    for graph in graphs_of(model.graph):
        pairs = [(node, upgraded(node)) for node in graph.node if not standard_domain(node.domain)]
        changes.append((graph, [(node, nodes) for node, nodes in pairs if nodes[0] is not node]))
    for graph, changed in changes:
        splice(graph, changed)
    others = [entry for entry in model.opset_import if standard_domain(entry.domain)]
    replace_all(model.opset_import, [helper.make_opsetid("", opset), *others])


def _version(node: NodeProto, opset: int) -> int | None:
    schema = find_schema(node.op_type, "", opset)
    return None if schema is None else schema.since_version


def _inline(model: ModelProto, *, everything: bool) -> None:
    functions = local_functions(model)
    wanted: set[FunctionKey] = set(functions) if everything else set()
    count = -1
    while count < len(wanted):  # Each round reaches the callers of those found before.
        count = len(wanted)
        for key, function in functions.items():
            nodes = nested_nodes(function.node)
            if any(node.op_type in MAP_OPERATORS or call_key(node) in wanted for node in nodes):
                wanted.add(key)
    taken = every_name(model.graph) | {node.name for node in model_nodes(model)}
    for _ in wanted:  # No chain of calls is longer, unless it is a circle.
        for graph in graphs_of(model.graph):
            calls = [node for node in graph.node if call_key(node) in wanted]
            splice(graph, [(call, instantiate(functions[call_key(call)], call, taken)) for call in calls])
    for place, function in reversed(list(enumerate(model.functions))):
        if (function.domain, function.name, function.overload) in wanted:
            for domain, version in opset_versions(function).items():
                if domain not in opset_versions(model):
                    model.opset_import.add(domain=domain, version=version)
            del model.functions[place]
