"""The reader that needs no protobuf, against protobuf."""

import onnx
import pytest

from onnxbind import FormatError, Signature, limits
from onnxbind._util import MessageSchema
from onnxbind.typeinfo import from_proto, parse
from onnxbind.typeinfo._boundary import MODEL, TYPE
from onnxbind.typeinfo._types import IncompleteType, from_serialized
from tests.encodings import delimited

WIRE_KINDS = {"int32": 5, "int64": 3, "text": 9, "serialized": 11}


def rules_with_fields(schema, descriptor, seen):
    for number, rule in schema.rules.items():
        field = descriptor.fields_by_number[number]
        yield rule, field
        if isinstance(rule.kind, MessageSchema) and field.full_name not in seen:
            yield from rules_with_fields(rule.kind, field.message_type, {*seen, field.full_name})


@pytest.mark.parametrize(("schema", "message"), [(MODEL, onnx.ModelProto), (TYPE, onnx.TypeProto)])
def test_the_schemas_are_onnxs(schema, message):
    for rule, field in rules_with_fields(schema, message.DESCRIPTOR, set()):
        assert rule.name == field.name
        assert WIRE_KINDS.get(rule.kind, 11) == field.type
        assert (rule.occurs == "repeated") == (not field.has_presence)
        assert (rule.occurs == "choice") == (field.containing_oneof is not None)


def test_every_kind_of_type_is_known():
    assert set(TYPE.rules) == set(onnx.TypeProto.DESCRIPTOR.fields_by_number)


def bytes_of(text):
    return parse(text).to_proto().SerializeToString()


def with_dimension(content):
    return delimited(1, b"\x08\x01" + delimited(2, delimited(1, content)))


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (bytes_of("float[2]") + bytes_of("int8[n]"), "int8[2,n]"),
        (bytes_of("float[2]") + bytes_of("seq(bool)") + bytes_of("int8[n]"), "int8[n]"),
        (bytes_of("seq(float[2])") + bytes_of("seq(int8[])"), "seq(int8[2])"),
        (bytes_of("float[-1,9223372036854775807]"), "float[-1,9223372036854775807]"),
        (with_dimension(b"\x08\x05\x12\x01n"), "float[n]"),
        (with_dimension(b"\x12\x01n\x08\x05"), "float[5]"),
        (with_dimension(b"\x08\x05\x10\x07"), "float[5]"),  # A name of the wrong wire type.
        (delimited(1, b"\x08\x87\x80\x80\x80\x10"), "int64[]"),  # Only 32 bits count.
        (b"\x53\x08\x01\x54" + bytes_of("float"), "float"),  # An unknown group.
    ],
)
def test_odd_encodings_are_read_as_protobuf_reads_them(data, text):
    assert from_serialized(data) == from_proto(onnx.TypeProto.FromString(data)) == parse(text)


@pytest.mark.parametrize("data", [delimited(4, b""), delimited(5, b"\x08\x07"), delimited(1, b"")])
def test_an_absent_part_of_a_type_reads_as_an_empty_one(data):
    with pytest.raises(IncompleteType):
        from_proto(onnx.TypeProto.FromString(data))
    with pytest.raises(IncompleteType):
        from_serialized(data)


def test_endless_nesting_is_refused():
    data = bytes_of("float")
    for _ in range(2000):
        data = delimited(4, delimited(1, data))
    with limits.override(depth=10_000), pytest.raises(FormatError, match="nested more than 100"):
        from_serialized(data)


def test_what_is_no_model_at_all_is_a_type_error():
    with pytest.raises(TypeError, match="not int"):
        Signature.from_model(3)
