import pickle

import attrs
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, TypeProto, helper

from onnxbind import FormatError, limits, testing
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    from_proto,
    parse,
)

shapes = st.none() | st.lists(st.none() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=6), max_size=4)
any_types = st.recursive(
    st.builds(TensorInfo, testing.element_types(), shapes)
    | st.builds(SparseTensorInfo, testing.element_types(), shapes)
    | st.builds(OpaqueInfo, st.text(max_size=4), st.text(max_size=4)),
    lambda inner: (
        st.builds(SequenceInfo, inner)
        | st.builds(OptionalInfo, inner)
        | st.builds(MapInfo, st.sampled_from(["string", "int8", "uint64"]), inner)
    ),
    max_leaves=3,
)


def test_element_types_agree_with_onnx():
    assert len(ElementType) == 28
    for name, code in TensorProto.DataType.items():
        if code:
            member = ElementType(code)
            assert (member.name, member.code, member.dtype) == (
                name,
                code,
                helper.tensor_dtype_to_np_dtype(code),
            )
            assert ElementType.from_dtype(member.dtype) is member


@pytest.mark.parametrize(
    ("name", "bits"), [("INT2", 2), ("FLOAT4E2M1", 4), ("FLOAT6E3M2", 6), ("BOOL", 8), ("STRING", None)]
)
def test_bit_widths(name, bits):
    assert ElementType[name].bits == bits


def test_dtypes_of_other_byte_orders_and_strings():
    assert ElementType.from_dtype(">f4") is ElementType.FLOAT
    assert {ElementType.from_dtype(dtype) for dtype in ("U3", "S3", np.dtypes.StringDType())} == {
        ElementType.STRING
    }
    with pytest.raises(ValueError, match="datetime64"):
        ElementType.from_dtype("M8[s]")


@given(any_types)
def test_text_proto_and_pickle_round_trip(info):
    for copy in (parse(str(info)), from_proto(info.to_proto()), pickle.loads(pickle.dumps(info))):
        assert copy == info
        assert hash(copy) == hash(info)


@pytest.mark.skipif("FLOAT6E2M3" not in TensorProto.DataType.keys(), reason="older parsers lack some syntax")  # noqa: SIM118
@given(testing.type_infos() | st.sampled_from([OpaqueInfo("a.b", "c"), TensorInfo(1, [-1, 'q"\\', "", "3"])]))
def test_onnx_parses_our_text_to_our_proto(info):
    assert onnx.parser.parse_graph(f"g ({info} x) => () {{}}").input[0].type == info.to_proto()


@pytest.mark.parametrize(
    ("text", "info"),
    [
        ("float", TensorInfo(ElementType.FLOAT, ())),
        ("float[]", TensorInfo(ElementType.FLOAT, None)),
        ('float[?,3,batch,"past + seq"]', TensorInfo(ElementType.FLOAT, (None, 3, "batch", "past + seq"))),
        ('int4[-1,"?",0]', TensorInfo(ElementType.INT4, (-1, "?", 0))),
        ("seq(map(string, float))", SequenceInfo(MapInfo("string", TensorInfo("float", ())))),
        ("optional(bfloat16[3])", OptionalInfo(TensorInfo("bfloat16", (3,)))),
        ("sparse_tensor(float[3,4])", SparseTensorInfo("float", (3, 4))),
    ],
)
def test_text_forms(text, info):
    assert parse(f" {text} ") == info
    assert str(info) == text


def test_denotations_are_kept_but_not_compared():
    proto = helper.make_tensor_type_proto(1, ["n", 3], shape_denotation=["DATA_BATCH", "DATA_CHANNEL"])
    proto.denotation = "IMAGE"
    nested = helper.make_sequence_type_proto(proto)
    assert from_proto(nested).to_proto() == nested
    assert from_proto(nested) == parse("seq(float[n,3])")


def test_types_are_frozen_and_distinct_by_kind():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        parse("float").shape = (1,)
    assert parse("float[2]") != parse("sparse_tensor(float[2])")
    assert parse("seq(float)") != parse("optional(float)")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected a type at column 1"),
        ("float32", "expected a type"),
        ("float[2", "expected ']'"),
        ("float[2,]", "a name or '\\?'"),
        ("float[9223372036854775808]", "64-bit size"),
        ('float["a]', "a name"),
        ("float x", "expected the end"),
        ("map(float, float)", "key type"),
        ("seq(" * 5000, "depth limit"),
        ("float[" + "1," * 5000, "rank limit"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text(text, cause):
    with pytest.raises(FormatError, match=cause):
        parse(text)


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (TypeProto(), "what kind"),
        (helper.make_tensor_type_proto(0, [1]), "UNDEFINED"),
        (helper.make_tensor_type_proto(99, [1]), "99"),
        (helper.make_map_type_proto(1, helper.make_tensor_type_proto(1, [])), "key type"),
    ],
)
def test_bad_protos(proto, cause):
    with pytest.raises(FormatError, match=cause):
        from_proto(proto)


def test_the_depth_limit_is_adjustable():
    text = "seq(" * 40 + "float" + ")" * 40
    with limits.override(depth=40):
        proto = parse(text).to_proto()
    with pytest.raises(FormatError, match="ONNXBIND_MAX_DEPTH"):
        from_proto(proto)
