"""A listed case: enough to choose it and hand it to a worker, with nothing heavy imported or read."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from onnxbind.errors import OnnxBindError

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

    from onnxbind.testdata_loader import Case

_DEFAULT_DOMAINS = ("", "ai.onnx")


@attrs.frozen
class Facts:
    """What filters and reports ask about a model."""

    operators: tuple[str, ...] = ()
    element_types: tuple[str, ...] = ()
    opset: int | None = None

    @classmethod
    def of(cls, model: "ModelProto") -> "Facts":
        from onnx import TensorProto

        from onnxbind.graphs._walk import model_nodes

        operators = {
            node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
            for node in model_nodes(model)
        }
        values = [*model.graph.input, *model.graph.output]
        codes = {code for value in values for code in _element_codes(value.type)}
        known = [code for code in sorted(codes) if code and code in TensorProto.DataType.values()]
        opsets = [entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS]
        return cls(
            tuple(sorted(map(str, operators))),
            tuple(TensorProto.DataType.Name(code).lower() for code in known),
            max(opsets, default=None),
        )

    @classmethod
    def of_case(cls, case: "Case") -> "Facts":
        from onnxbind.graphs._models import load_model

        _ = case.signature  # If the case is broken, this says how.
        return cls.of(load_model(case.model_path, external_data=False) if case.model_path else case.model)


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
