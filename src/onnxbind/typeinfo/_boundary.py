"""A serialized model's inputs, outputs and metadata, read with neither onnx nor protobuf.

The schemas give the numbers that `onnx.proto` has for these fields. Nodes and weights are stepped over.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from onnxbind._util import DELIMITED, Decoded, Field, FieldRule, MessageSchema, Source, decode
from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from onnx import ModelProto

ModelMessage: TypeAlias = "ModelProto | Decoded"
_ModelT = TypeVar("_ModelT", "ModelProto", Decoded)

_GRAPH_NUMBER = 7
_INITIALIZER_NUMBER = 5
_RAW_DATA_NUMBER = 9

_DIMENSION = MessageSchema().reading(
    {
        1: FieldRule("dim_value", "int64", "choice"),
        2: FieldRule("dim_param", "text", "choice"),
        3: FieldRule("denotation", "text"),
    }
)
_SHAPE = MessageSchema().reading({1: FieldRule("dim", _DIMENSION, "repeated")})
_SHAPED = MessageSchema().reading({1: FieldRule("elem_type", "int32"), 2: FieldRule("shape", _SHAPE)})
_OPAQUE = MessageSchema().reading({1: FieldRule("domain", "text"), 2: FieldRule("name", "text")})
TYPE = MessageSchema()
_HOLDER = MessageSchema().reading({1: FieldRule("elem_type", TYPE)})
_MAP = MessageSchema().reading({1: FieldRule("key_type", "int32"), 2: FieldRule("value_type", TYPE)})
TYPE.reading(
    {
        1: FieldRule("tensor_type", _SHAPED, "choice"),
        4: FieldRule("sequence_type", _HOLDER, "choice"),
        5: FieldRule("map_type", _MAP, "choice"),
        6: FieldRule("denotation", "text"),
        7: FieldRule("opaque_type", _OPAQUE, "choice"),
        8: FieldRule("sparse_tensor_type", _SHAPED, "choice"),
        9: FieldRule("optional_type", _HOLDER, "choice"),
    }
)

_VALUE = MessageSchema().reading({1: FieldRule("name", "text"), 2: FieldRule("type", "serialized")})
_TENSOR = MessageSchema().reading({8: FieldRule("name", "text")})
_SPARSE_TENSOR = MessageSchema().reading({1: FieldRule("values", _TENSOR)})
_GRAPH = MessageSchema().reading(
    {
        2: FieldRule("name", "text"),
        _INITIALIZER_NUMBER: FieldRule("initializer", _TENSOR, "repeated"),
        11: FieldRule("input", _VALUE, "repeated"),
        12: FieldRule("output", _VALUE, "repeated"),
        15: FieldRule("sparse_initializer", _SPARSE_TENSOR, "repeated"),
    }
)
_OPSET = MessageSchema().reading({1: FieldRule("domain", "text"), 2: FieldRule("version", "int64")})
_ENTRY = MessageSchema().reading({1: FieldRule("key", "text"), 2: FieldRule("value", "text")})
MODEL = MessageSchema().reading(
    {
        1: FieldRule("ir_version", "int64"),
        2: FieldRule("producer_name", "text"),
        3: FieldRule("producer_version", "text"),
        4: FieldRule("domain", "text"),
        5: FieldRule("model_version", "int64"),
        6: FieldRule("doc_string", "text"),
        _GRAPH_NUMBER: FieldRule("graph", _GRAPH),
        8: FieldRule("opset_import", _OPSET, "repeated"),
        14: FieldRule("metadata_props", _ENTRY, "repeated"),
    }
)

_EXTERNAL_KEY = b"location"  # Every external tensor has this key, so most models need no parsing.
_LARGE_TENSOR = 8192  # Bytes. A smaller one is searched sooner than it is looked into.
_CHUNK = 1 << 20


def read_boundary(source: Source) -> ModelMessage:
    """The model's metadata, inputs, outputs and initializer names."""
    if source.is_ort_format():
        from onnxbind.typeinfo._ort_format import read_ort_outline

        return read_ort_outline(source.read(0, source.size))
    return read_model(source, lambda: decode(source, MODEL))


def read_model(source: Source, read: Callable[[], _ModelT]) -> _ModelT:
    """What `read` makes of `source`. Every reader refuses what is no model in these words."""
    source.refuse_other_formats()
    try:
        model = read()
    except FormatError:
        raise FormatError("not an ONNX model: it is cut short, damaged or of another kind") from None
    if not source.size:
        raise FormatError("not an ONNX model: it is empty, and so has no graph")
    if not model.HasField("graph"):
        raise FormatError("not an ONNX model: it has no graph")
    return model


def may_have_external_data(source: Source) -> bool:
    """Whether the model has to be parsed to find that out. One in the .ort format has none."""
    if source.is_ort_format():
        return False
    start = 0
    try:
        for weights in _large_weights(source):
            if _has_external_key(source, start, weights.payload):
                return True
            start = weights.end
    except FormatError:  # The damage is told where the model is read.
        pass
    return _has_external_key(source, start, source.size)


def _large_weights(source: Source) -> Iterator[Field]:
    """The fields that hold the bytes of the graph's larger initializers."""
    for graph in _numbered(source.fields(0, source.size), _GRAPH_NUMBER):
        parts = source.fields(graph.payload, graph.end, _GRAPH.skipped)
        for tensor in _numbered(parts, _INITIALIZER_NUMBER):
            if tensor.end - tensor.payload > _LARGE_TENSOR:
                fields = source.fields(tensor.payload, tensor.end, _TENSOR.skipped - {_RAW_DATA_NUMBER})
                yield from _numbered(fields, _RAW_DATA_NUMBER)


def _numbered(fields: Iterator[Field], number: int) -> Iterator[Field]:
    return (field for field in fields if field.number == number and field.wire_type == DELIMITED)


def _has_external_key(source: Source, start: int, end: int) -> bool:
    for first in range(start, end, _CHUNK):
        last = min(first + _CHUNK + len(_EXTERNAL_KEY), end)
        if _EXTERNAL_KEY in bytes(source.read(first, last)):
            return True
    return False
