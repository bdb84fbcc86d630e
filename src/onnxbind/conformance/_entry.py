"""A listed case: enough to choose it and hand it to a worker, with nothing heavy imported or read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs

from onnxbind.errors import OnnxBindError

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TypeProto

    from onnxbind.testdata_loader import Case

_DEFAULT_DOMAINS = ("", "ai.onnx")
_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
# From the most widely supported element type to the least. All others are rarer still.
_COMMONEST_FIRST = (
    *("float", "int64", "int32", "bool", "double", "float16", "uint8", "int8"),
    *("int16", "uint16", "uint32", "uint64", "string", "bfloat16"),
)


@attrs.frozen
class Facts:
    """What filters and reports ask about a model.

    `subject` is the operator that the model tests, if its graph has only one. `subject_type` is the element
    type that it is tested on. These two and `opset` place the case in the support matrix.
    """

    # Caches hold facts, so raise this whenever a model would get other ones.
    VERSION: ClassVar[int] = 2

    operators: tuple[str, ...] = ()
    element_types: tuple[str, ...] = ()
    opset: int | None = None
    subject: str = ""
    subject_type: str = ""

    @classmethod
    def of(cls, model: "ModelProto") -> "Facts":
        from onnxbind.graphs import model_nodes

        operators = {_operator_name(node) for node in model_nodes(model)}
        values = [*model.graph.input, *model.graph.output]
        codes = {code for value in values for code in _element_codes(value.type)}
        opsets = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
        facts = cls(tuple(sorted(operators)), type_names(sorted(codes)), max(opsets, default=None))
        node = subject_node(model)
        if node is None:
            return facts
        return attrs.evolve(facts, subject=_operator_name(node), subject_type=_tested_type(node, model))

    @classmethod
    def of_case(cls, case: "Case") -> "Facts":
        return cls.of(model_without_weights(case))

    def to_row(self) -> list[Any]:
        """The facts as JSON data."""
        return [self.operators, self.element_types, self.opset, self.subject, self.subject_type]

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "Facts":
        operators, element_types, opset, subject, subject_type = row
        return cls(tuple(operators), tuple(element_types), opset, subject, subject_type)


def model_without_weights(case: "Case") -> "ModelProto":
    """The case's model, with its external data left unread."""
    from onnxbind.graphs import load_model

    if case.model_path is None:
        return case.model
    _ = case.signature  # If the case is broken, this says how.
    return load_model(case.model_path, external_data=False)


def subject_node(model: "ModelProto") -> "NodeProto | None":
    """The first node, if all of the graph's nodes but its constants have one operator."""
    nodes = [node for node in model.graph.node if node.op_type != "Constant"] or list(model.graph.node)
    if model.functions or len({_operator_name(node) for node in nodes}) != 1:
        return None
    return nodes[0]


def _operator_name(node: "NodeProto") -> str:
    if node.domain in _DEFAULT_DOMAINS:
        return str(node.op_type)
    return f"{node.domain}.{node.op_type}"


def _tested_type(node: "NodeProto", model: "ModelProto") -> str:
    """The rarest element type among those that the operator leaves open, as it is the likeliest to fail."""
    graph = model.graph
    codes = {value.name: list(_element_codes(value.type)) for value in [*graph.input, *graph.output]}
    codes |= {tensor.name: [tensor.data_type] for tensor in graph.initializer}
    names = _open_values(node, model) or [*node.input, *node.output][:1]
    types = type_names([code for name in names for code in codes.get(name, ())])
    return max(types, key=_rarity, default="")


def _open_values(node: "NodeProto", model: "ModelProto") -> list[str]:
    """The node's inputs and outputs, without the indices and those that can have only one type."""
    from onnxbind.graphs import find_schema, opset_versions, standard_domain

    version = opset_versions(model).get(standard_domain(node.domain))
    readable = isinstance(node.op_type, str) and isinstance(node.domain, str)  # Else they are not UTF-8.
    schema = find_schema(node.op_type, node.domain, version) if readable else None
    if schema is None:
        return []
    pairs = [*zip(node.input, schema.inputs, strict=False), *zip(node.output, schema.outputs, strict=False)]
    return [name for name, formal in pairs if len(formal.types) > 1 and set(formal.types) != _INDEX_TYPES]


def _rarity(element_type: str) -> int:
    if element_type in _COMMONEST_FIRST:
        return _COMMONEST_FIRST.index(element_type)
    return len(_COMMONEST_FIRST)


def type_names(codes: Iterable[int]) -> tuple[str, ...]:
    from onnxbind._protos import TensorProto

    known = TensorProto.DataType.values()
    return tuple(TensorProto.DataType.Name(code).lower() for code in codes if code and code in known)


def _element_codes(type_proto: "TypeProto") -> Iterator[int]:
    match type_proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as kind:
            yield getattr(type_proto, kind).elem_type
        case "sequence_type" | "optional_type" as kind:
            yield from _element_codes(getattr(type_proto, kind).elem_type)
        case "map_type":
            yield type_proto.map_type.key_type
            yield from _element_codes(type_proto.map_type.value_type)


@attrs.frozen
class Entry:
    """`open` pickles, and gives the case. A case is in a `suite`, or is found by searching `path`."""

    name: str
    open: Callable[[], "Case"]
    suite: str = ""
    path: str = ""
    location: str = ""
    facts: Facts | None = None

    def read_facts(self) -> Facts:
        """The facts, from the model if the listing lacks them. An unreadable model has none."""
        if self.facts is not None:
            return self.facts
        try:
            return Facts.of_case(self.open())
        except (OnnxBindError, OSError):
            return Facts()
