"""A serialized model without its weights, which are stepped over unread."""

from collections.abc import Callable
from typing import cast

from onnxbind._protos import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto
from onnxbind._util import DELIMITED, Buffer, Field, Source, field_head, parse_message
from onnxbind.typeinfo._boundary import read_boundary, read_model

_MODEL_BULK = frozenset({ModelProto.FUNCTIONS_FIELD_NUMBER, ModelProto.TRAINING_INFO_FIELD_NUMBER})
_GRAPH_BULK = frozenset(
    {
        GraphProto.VALUE_INFO_FIELD_NUMBER,
        GraphProto.QUANTIZATION_ANNOTATION_FIELD_NUMBER,
    }
)
_TENSOR_BULK = frozenset(field.number for field in TensorProto.DESCRIPTOR.fields if field.name != "name")

# For each message on the way to a tensor: the fields to drop, and those that lead further.
_Plan = tuple[frozenset[int], dict[int, "_Plan"]]
_TENSOR: _Plan = (_TENSOR_BULK, {})
_SPARSE_TENSOR: _Plan = (
    frozenset({SparseTensorProto.INDICES_FIELD_NUMBER}),
    {SparseTensorProto.VALUES_FIELD_NUMBER: _TENSOR},
)
_SIZED_TENSOR: _Plan = (
    _TENSOR_BULK - {TensorProto.DIMS_FIELD_NUMBER, TensorProto.DATA_TYPE_FIELD_NUMBER},
    {},
)
_ATTRIBUTE: _Plan = (
    frozenset({AttributeProto.FLOATS_FIELD_NUMBER, AttributeProto.G_FIELD_NUMBER}),
    {AttributeProto.T_FIELD_NUMBER: _SIZED_TENSOR},
)
_NODE: _Plan = (frozenset(), {NodeProto.ATTRIBUTE_FIELD_NUMBER: _ATTRIBUTE})
_GRAPH: _Plan = (
    _GRAPH_BULK,
    {
        GraphProto.NODE_FIELD_NUMBER: _NODE,
        GraphProto.INITIALIZER_FIELD_NUMBER: _SIZED_TENSOR,
        GraphProto.SPARSE_INITIALIZER_FIELD_NUMBER: _SPARSE_TENSOR,
    },
)
_MODEL: _Plan = (_MODEL_BULK, {ModelProto.GRAPH_FIELD_NUMBER: _GRAPH})

# All that a model says, but for the elements of its larger initializers.
_ELEMENTS = _TENSOR_BULK - {
    TensorProto.DIMS_FIELD_NUMBER,
    TensorProto.DATA_TYPE_FIELD_NUMBER,
    TensorProto.EXTERNAL_DATA_FIELD_NUMBER,
}
_WEIGHTLESS_GRAPH: _Plan = (frozenset(), {GraphProto.INITIALIZER_FIELD_NUMBER: (_ELEMENTS, {})})
_WEIGHTLESS_MODEL: _Plan = (frozenset(), {ModelProto.GRAPH_FIELD_NUMBER: _WEIGHTLESS_GRAPH})

_INDICES = 8192  # Bytes. A list of integers up to this size may pick columns, or be a model's classes.
_SMALL = 256  # Protobuf parses a message of this size sooner than we look into it.


def read_outline(source: Source) -> ModelProto:
    """The model with its nodes, and with the type and sizes of each tensor.

    What is kept stays in its order and goes to protobuf, so repeated and shuffled fields merge as they
    do in a full parse.
    """
    if source.is_ort_format():
        return cast(ModelProto, read_boundary(source))
    return parse_model(source, lambda: _without_bulk(source, 0, source.size, _MODEL))


def read_without_weights(source: Source) -> ModelProto:
    """The whole model, whose larger initializers only lack their elements."""
    return parse_model(source, lambda: _without_bulk(source, 0, source.size, _WEIGHTLESS_MODEL))


def parse_model(source: Source, kept: Callable[[], bytes]) -> ModelProto:
    """Parse the bytes that are `kept` of `source`."""
    return read_model(source, lambda: parse_message(ModelProto, kept()))


def _without_bulk(source: Source, start: int, end: int, plan: _Plan) -> bytes:
    bulk, children = plan
    return b"".join(_kept(source, field, children) for field in source.fields(start, end, bulk))


def _kept(source: Source, field: Field, children: dict[int, _Plan]) -> Buffer:
    if field.wire_type == DELIMITED and field.number in children and field.end - field.payload > _SMALL:
        plan = children[field.number]
        if not _is_needed_whole(source, field, plan):
            inner = _without_bulk(source, field.payload, field.end, plan)
            return field_head(field.number, len(inner)) + inner
    return source.read(field.start, field.end)


def _is_needed_whole(source: Source, message: Field, plan: _Plan) -> bool:
    """Whether this is a node of classical machine learning, or a short tensor of integers."""
    if plan is _NODE:
        return _last(source, message, NodeProto.DOMAIN_FIELD_NUMBER) == b"ai.onnx.ml"
    if plan is _SIZED_TENSOR and message.end - message.payload <= _INDICES:
        code = _last(source, message, TensorProto.DATA_TYPE_FIELD_NUMBER)
        return code in (bytes([TensorProto.INT32]), bytes([TensorProto.INT64]))
    return False


def _last(source: Source, message: Field, number: int) -> bytes | None:
    """The payload of a message's field. If it is there twice, the last one counts."""
    found = [field for field in source.fields(message.payload, message.end) if field.number == number]
    return bytes(source.read(found[-1].payload, found[-1].end)) if found else None
