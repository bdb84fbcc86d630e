import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxbind import FormatError, ValidationError
from onnxbind.typeinfo import parse
from onnxbind.values import NamedValues, SparseTensor, clone, compare, infer
from tests.values.oracles import arrays_in, fingerprint, typed_values

f32 = np.float32


def texts(*items):
    return np.array(items, object)


@given(typed_values)
def test_a_clone_is_equal_and_shares_nothing(typed):
    info, value = typed
    copy = clone(value)
    assert fingerprint(copy) == fingerprint(value)
    assert not any(map(np.shares_memory, arrays_in(copy), arrays_in(value)))
    assert compare(copy, value, info, rtol=0, atol=0) == compare(copy, value, rtol=0, atol=0) == []


@given(st.floats(width=32), st.floats(width=32), st.sampled_from([0, 1e-3, 2]), st.sampled_from([0, 1e-7, 5]))
def test_floats_follow_numpys_isclose(actual, expected, rtol, atol):
    close = np.isclose(actual, expected, rtol, atol, equal_nan=True)
    assert (compare(f32([actual]), f32([expected]), rtol=rtol, atol=atol) == []) == close


@pytest.mark.parametrize(
    ("actual", "expected", "path", "message"),
    [
        (np.array([100050]), np.array([100000]), "", "is 100050 and should be 100000"),
        (np.array([2**62 + 1]), np.array([2**62]), "", "1 of 1"),
        (np.array([1], ml_dtypes.int4), np.array([2], ml_dtypes.int4), "", "1 of 1"),
        (
            f32([[1, 2], [3, 9]]),
            f32([[1, 3], [3, 4]]),
            "",
            "2 of 4 elements differ; the worst, at [1, 1], is 9.0",
        ),
        (f32([3e38]), f32([np.inf]), "", "should be inf"),
        (f32([-np.inf]), f32([np.inf]), "", "is -inf"),
        (f32([1]), f32([np.nan]), "", "should be nan"),
        (np.complex64([complex(np.nan, 1)]), np.complex64([complex(np.nan, 2)]), "", "1 of 1"),
        (np.ones(2), f32([1, 1]), "", "expected float[2], got double[2]: the element types differ"),
        (f32([1]), f32([1, 1]), "", "the shapes differ"),
        (f32([1]), f32(1), "", "the shapes differ"),
        (texts("a"), texts("a\0"), "", "should be 'a\\x00'"),
        (texts(None), texts("None"), "", "1 of 1"),
        (np.ma.masked_array([1], [True]), np.array([1]), "", "masked"),
        ([], [f32([1])], "", "length is 0, not 1"),
        ([f32([1])], f32([[1]]), "", "it is a sequence, and should be a tensor"),
        (None, [], "", "absent"),
        (f32([]), None, "", "should be absent"),
        ([{"cat": 1.0}], [{"cat": 2.0}], "[0]['cat']", "should be 2.0"),
        ({"a": 1.0}, {"a": 1.0, "b": 2.0}, "", "missing keys: 'b'"),
        ({True: 1.0}, {1: 1.0}, "", "missing keys: 1"),
        ({1: 1}, {1: 1.0}, "[1]", "element types differ"),
        ({1: 2**64 - 1}, {1: 2**64 - 2}, "[1]", "1 of 1"),
        (SparseTensor(f32([1]), [0], [9]), SparseTensor(f32([1]), [1], [9]), "", "2 of 2"),
    ],
)
def test_differences_are_found_and_explained(actual, expected, path, message):
    mismatch = compare(actual, expected)[0]
    assert mismatch.path == path
    assert message in str(mismatch)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({"b": 2.0, "a": 1.0001}, {"a": 1.0, "b": 2.0}),
        ({"a": np.array(1, f32)}, {"a": 1.0}),
        (f32(1), np.array(1, f32)),
        (np.array([1, 2], ">f4"), f32([1, 2])),
        (SparseTensor(f32([0, 5]), [0, 5], (2, 2**40)), SparseTensor(f32([5]), [[0, 5]], (2, 2**40))),
    ],
)
def test_equal_values_in_other_forms(actual, expected):
    assert compare(actual, expected) == []


def test_the_declared_type_decides_a_map_scalars_dtype():
    assert compare({"a": np.array(1.0)}, {"a": 1.0}, parse("map(string, float)"))[0].actual == "double"


def test_the_worst_element_is_found_in_any_chunk():
    actual, expected = np.zeros((2, 600_000), f32)
    actual[[5, 550_000]] = 1, 2
    assert "2 of 600000 elements differ; the worst, at [550000]" in compare(actual, expected)[0].message


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (f32([[1, 2]]), "float[1,2]"),
        (1, "int64"),
        ("a", "string"),
        ([f32([[1]]), f32([[1, 2]])], "seq(float[1,?])"),
        ([f32([1]), f32(1)], "seq(float[])"),
        ([[], [f32([1])]], "seq(seq(float[1]))"),
        ([None, {"a": 0.5}], "seq(optional(map(string, double)))"),
        ({2**63: True}, "map(uint64, bool)"),
        (SparseTensor(f32([1]), [0], [4]), "sparse_tensor(float[4])"),
    ],
)
def test_infer(value, text):
    assert infer(value) == parse(text)


@pytest.mark.parametrize(
    "value",
    [None, [], {}, [f32([1]), np.ones(1)], {1: 1, "a": 1}, texts(1), 2**70, object(), np.zeros(1, "M8[s]")],
)
def test_infer_refuses_what_is_ambiguous_or_foreign(value):
    with pytest.raises(ValidationError):
        infer(value)


def test_infer_stops_at_a_list_that_holds_itself():
    loop = []
    loop += [loop, loop]
    with pytest.raises(FormatError, match="depth"):
        infer(loop)


def test_named_values_by_position():
    first, second = np.ones(1), np.zeros(1)
    named = NamedValues(b=first, a=None)
    named.set_at(-1, second)
    assert named.at(0) is first
    assert named["a"] is second
    assert list(clone(named)) == ["b", "a"]
    assert type(clone(named)) is type(named.copy()) is NamedValues
    with pytest.raises(IndexError, match="there are 2"):
        named.at(2)


def test_sparse_tensors_densify():
    assert SparseTensor([2, 1], [5, 0], (2, 3)).to_dense().tolist() == [[1, 0, 0], [0, 0, 2]]
    assert SparseTensor(["x"], [[1]], (2,)).to_dense().tolist() == ["", "x"]
    assert SparseTensor(f32([]), [], (0, 2)).to_dense().shape == (0, 2)
    with pytest.raises(FormatError, match="dense_bytes limit"):
        SparseTensor(f32([1]), [0], (2**20, 2**20)).to_dense()
