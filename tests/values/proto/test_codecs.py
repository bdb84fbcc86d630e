import math

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import MapProto, OptionalProto, TensorProto, helper, numpy_helper

from onnxbind import ElementType, TensorInfo, UnsupportedError, ValidationError, values
from onnxbind.typeinfo import parse
from onnxbind.values import SparseTensor
from onnxbind.values._proto._io import load_guessing
from tests.encodings import encodings
from tests.values.oracles import arrays_in, fingerprint, typed_values

KNOWN_TO_ONNX = [member for member in ElementType if member.code in TensorProto.DataType.values()]
NUMERIC = [member for member in KNOWN_TO_ONNX if member is not ElementType.STRING]


def any_bits(element_type, shape, seed=0):
    bits = 1 if element_type is ElementType.BOOL else min(element_type.bits, 8)
    size = math.prod(shape) * element_type.dtype.itemsize
    return (
        np.random.default_rng(seed)
        .integers(0, 2**bits, size, np.uint8)
        .view(element_type.dtype)
        .reshape(shape)
    )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (
        expected.dtype,
        expected.shape,
        expected.tobytes(),
    )


@given(typed_values)
def test_nested_values_round_trip(tmp_path, typed):
    info, value = typed
    values.save(tmp_path / "value.pb", value, info)
    owned = [
        values.from_proto(values.to_proto(value, info), info),
        values.from_proto(values.to_proto(value, info)),
        values.loads(values.dumps(value, info), info),
        values.load(tmp_path / "value.pb", info),
    ]
    viewed = values.loads(values.dumps(value, info), info, copy=False)
    for copy in [*owned, viewed]:
        assert fingerprint(copy) == fingerprint(value)
    assert all(array.flags.writeable and array.flags.aligned for array in arrays_in(owned))
    assert not any(array.flags.writeable for array in arrays_in(viewed))


@given(st.data())
def test_reading_by_outline_equals_protobufs_parse_on_any_encoding(data):
    info, value = data.draw(typed_values)
    message = values.to_proto(value, info, name="v")
    encoded = data.draw(encodings(message))
    expected = fingerprint(values.from_proto(type(message).FromString(encoded), info))
    assert expected == fingerprint(value)
    for copy in (True, False):
        assert fingerprint(values.loads(encoded, info, copy=copy)) == expected


@settings(max_examples=25)
@given(st.data(), st.sampled_from(["raw_data", "float_data", "double_data", "int64_data"]), st.booleans())
def test_large_fields_equal_protobufs_parse_on_any_encoding(data, field, copy):
    dtype = {"double_data": np.float64, "int64_data": np.int64}.get(field, np.float32)
    array = (np.arange(-4200, 4200) ** 3).astype(dtype)
    payload = array.tobytes() if field == "raw_data" else array.tolist()
    message = TensorProto(dims=array.shape, data_type=ElementType.from_dtype(dtype), **{field: payload})
    assert_same_bits(values.loads(data.draw(encodings(message)), copy=copy), array)


def test_integers_of_every_length_across_batches():
    array = np.random.default_rng(0).integers(-(2**63), 2**63, 60_000) >> np.arange(60_000) % 64
    assert_same_bits(
        values.loads(helper.make_tensor("", 7, array.shape, array.tolist()).SerializeToString()), array
    )


@pytest.mark.parametrize("element_type", NUMERIC, ids=str)
@settings(max_examples=15)
@given(shape=st.lists(st.integers(0, 5), max_size=3).map(tuple), seed=st.integers(0, 99))
def test_tensors_agree_with_numpy_helper_both_ways(element_type, shape, seed):
    array = any_bits(element_type, shape, seed)
    theirs = numpy_helper.from_array(array, "t")
    assert_same_bits(values.from_proto(theirs, TensorInfo(element_type)), array)
    assert_same_bits(numpy_helper.to_array(values.to_proto(array)), array)
    assert values.dumps(array, name="t") == theirs.SerializeToString()


@pytest.mark.parametrize("element_type", [member for member in NUMERIC if member.bits < 8], ids=str)
def test_packing_across_chunks(element_type):
    array = any_bits(element_type, (600_001,))
    assert values.to_proto(array).raw_data == numpy_helper.from_array(array).raw_data
    assert_same_bits(values.loads(values.dumps(array)), array)


@pytest.mark.parametrize("element_type", NUMERIC, ids=str)
def test_typed_fields_agree_with_numpy_helper(element_type):
    numbers = np.array(
        [1, 1, 0, 1, 0] if element_type.bits == 2 or element_type is ElementType.BOOL else [1, 2, 4, 1, 2]
    )
    array = numbers.astype(np.float32 if element_type.is_floating else np.int8).astype(element_type.dtype)
    message = helper.make_tensor("t", element_type.code, [5], array)
    assert not message.raw_data
    assert_same_bits(values.from_proto(message), array)
    assert_same_bits(values.loads(message.SerializeToString(), copy=False), array)


@given(
    st.lists(st.text(max_size=4) | st.binary(max_size=3) | st.just("x" * 200), max_size=5),
    st.sampled_from([1, 200]),
)
def test_strings_are_stored_as_their_utf8(items, repeats):
    stored = [item if isinstance(item, bytes) else item.encode() for item in items] * repeats
    expected = TensorProto(dims=[len(stored)], data_type=TensorProto.STRING, string_data=stored, name="s")
    assert values.dumps(np.array(items * repeats, object), name="s") == expected.SerializeToString()


@pytest.mark.parametrize(
    ("message", "text", "expected"),
    [
        (TensorProto(dims=[2], data_type=16, raw_data=bytes.fromhex("803e003f")), "bfloat16[2]", [0.25, 0.5]),
        (TensorProto(dims=[2], data_type=10, int32_data=[0x3C00, 0xC000]), "float16[2]", [1, -2]),
        (TensorProto(dims=[2], data_type=22, int32_data=[-52]), "int4[2]", [-4, -4]),
        (TensorProto(dims=[2], data_type=22, int32_data=[204]), "int4[2]", [-4, -4]),
        (TensorProto(dims=[2], data_type=4, raw_data=bytes.fromhex("803e003f")), "bfloat16[2]", [0.25, 0.5]),
        (TensorProto(dims=[1], data_type=4, int32_data=[0x3E80]), "bfloat16[1]", [0.25]),
        (
            TensorProto(dims=[3], data_type=8, string_data=[b"a\0b", b"c\0", b"\xff"]),
            "string[3]",
            ["a\0b", "c\0", b"\xff"],
        ),
        (TensorProto(dims=[2], data_type=1, float_data=[1, 2]), "float[7,7]", [1, 2]),
    ],
)
def test_encodings_met_in_the_field(message, text, expected):
    info = parse(text)
    for array in (values.from_proto(message, info), values.loads(message.SerializeToString(), info)):
        assert (array.dtype, array.tolist()) == (info.element_type.dtype, expected)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.array([1, 2], ">f4"), [1, 2]),
        (np.array([1 + 2j], ">c8"), [1 + 2j]),
        (np.arange(4).reshape(2, 2).T, [[0, 2], [1, 3]]),
        (np.arange(20_000)[::-2], list(range(19_999, 0, -2))),
        (np.array([[1, 2], [3, -4]], ml_dtypes.int4).T, [[1, 3], [2, -4]]),
        (np.array([b"ab", b"cd", b"e"]), ["ab", "cd", "e"]),
        (np.array(["é"], np.dtypes.StringDType()), ["é"]),
        (np.array([np.inf], ml_dtypes.float8_e5m2), [np.inf]),
        (np.array([0, 2], np.uint8).view(bool), [False, True]),
        (np.float32(3), 3),
    ],
)
def test_arrays_of_any_layout_are_written_right_and_left_untouched(array, expected):
    before = array.tolist()
    assert values.loads(values.dumps(array)).tolist() == expected
    assert array.tolist() == before


def test_a_map_takes_its_declared_types():
    info = parse("map(int64, float)")
    message = values.to_proto({0: 0.1, 1: np.array(2, np.float32)}, info)
    assert [tensor.data_type for tensor in message.values.tensor_values] == [TensorProto.FLOAT] * 2
    assert fingerprint(values.from_proto(message, info)) == fingerprint({0: float(np.float32(0.1)), 1: 2.0})
    assert values.loads(values.dumps({}, info), info) == {}


def test_containers_agree_with_numpy_helper():
    items = [np.ones((2, 1), np.float32), np.zeros(0, np.float32)]
    entries = {3: np.arange(2), -1: np.arange(3)}
    for text, value, write, read in (
        ("seq(float[])", items, numpy_helper.from_list, numpy_helper.to_list),
        ("map(int64, int64[])", entries, numpy_helper.from_dict, numpy_helper.to_dict),
        ("optional(seq(float[]))", items, numpy_helper.from_optional, numpy_helper.to_optional),
    ):
        assert fingerprint(values.from_proto(write(value), parse(text))) == fingerprint(value)
        assert fingerprint(read(values.to_proto(value, parse(text)))) == fingerprint(value)


def test_an_absent_optional_agrees_with_numpy_helper():
    info = parse("optional(float[])")
    assert values.from_proto(numpy_helper.from_optional(None), info) is None
    # Compared as messages, because onnx 1.19 cannot read back an absent optional that has a tag.
    assert values.to_proto(None, info) == OptionalProto(elem_type=OptionalProto.TENSOR)


def test_a_sparse_tensor_passes_onnxs_checker():
    message = values.to_proto(SparseTensor(np.float32([1, 2]), [[1, 0], [0, 2]], (2, 3)), name="s")
    onnx.checker.check_sparse_tensor(message)
    assert values.from_proto(message).to_dense().tolist() == [[0, 0, 2], [1, 0, 0]]


def test_the_declared_type_picks_the_message():
    data = numpy_helper.from_optional(np.ones(1, np.float32)).SerializeToString()
    assert isinstance(values.loads(data, parse("optional(float[1])")), np.ndarray)
    assert isinstance(values.loads(data, parse("seq(float[1])")), list)
    with pytest.raises(ValueError, match="ambiguous"):
        values.loads(data)


@pytest.mark.parametrize("tag", range(6))
def test_an_optional_without_a_value_is_none_whatever_its_tag(tag):
    assert values.from_proto(OptionalProto(elem_type=tag), parse("optional(float[3])")) is None


def test_the_upper_half_of_uint64_keys():
    info = parse("map(uint64, bool)")
    message = MapProto.FromString(values.dumps({2**64 - 1: True}, info))
    assert list(message.keys) == [-1]
    assert values.from_proto(message, info) == {2**64 - 1: True}


@pytest.mark.parametrize(
    ("value", "text", "path", "cause"),
    [
        (np.ones(2), "float[2]", "", "expected float\\[2\\], got double\\[2\\]"),
        ([1.0], "float[1]", "", "coerce"),
        (np.ma.masked_array(np.float32([1]), [True]), "float[1]", "", "masked"),
        (np.array([None]), "string[1]", "", "got None; at item 0"),
        (np.array(["a"] * 9000 + ["\ud800"], object), "string[]", "", "at item 9000"),
        ([{"cat": 1.5}], "seq(map(string, int64))", "[0]['cat']", "whole number"),
        ({300: 1}, "map(uint8, int64)", "", "uint8 keys"),
        ({True: 1}, "map(int64, int64)", "", "int64 keys"),
        ({"a": 1, b"a": 2}, "map(string, int64)", "", "distinct"),
        (np.ones(2, np.float32), "seq(float)", "", "expected seq"),
        (None, "float", "", "got None"),
    ],
)
def test_a_value_that_does_not_fit_is_not_written(value, text, path, cause):
    with pytest.raises(ValidationError, match=cause) as caught:
        values.dumps(value, parse(text))
    assert caught.value.problems[0].path == path


def test_opaque_values_have_no_message():
    with pytest.raises(UnsupportedError, match="opaque"):
        values.dumps([], parse("seq(opaque(a,b))"))


def test_an_optional_scalar_in_a_map_is_a_python_scalar(tmp_path):
    info, value = parse("map(string, optional(float))"), {"a": None, "b": 0.5}
    values.save(tmp_path / "map.pb", value, info)
    loaded = values.load(tmp_path / "map.pb", info)
    assert loaded == value
    assert type(loaded["b"]) is float
    assert load_guessing(tmp_path / "map.pb")[2] == info


def test_loads_takes_any_buffer():
    data = values.dumps(np.float32([1, 2]))
    assert values.loads(np.frombuffer(data, np.uint8), parse("float[]")).tolist() == [1, 2]


@pytest.mark.parametrize(
    "text", ["float", "double", "bfloat16", "int8", "uint64", "complex64", "int4", "bool"]
)
def test_a_maps_scalars_are_written_as_its_rank_0_arrays_are(text):
    info, entries = parse(f"map(string, {text})"), {"a": 1, "b": 0.0, "c": 1.0}
    arrays = {key: np.array(int(item)).astype(info.value.element_type.dtype) for key, item in entries.items()}
    assert values.dumps(entries, info) == values.dumps(arrays, info)
