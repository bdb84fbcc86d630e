"""The values that onnxruntime corrupts or refuses, and the errors."""

import enum
import json
import pickle

import ml_dtypes
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import onnxbind
from onnxbind import Cancelled, ExecutionError, FormatError, OnnxBindError, UnsupportedError, ValidationError
from tests.sessions.drop_in.models import assert_same_form, both, identity, ours, serialized, vectorizer
from tests.sessions.models import AFFINE, built, floats, model, passing_through, strings

Colour = enum.Enum("Colour", {"RED": "red"}, type=str)
HALF = np.array([1.5, -2], ml_dtypes.bfloat16)
ADD = "g(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"


def cast(source, target):
    node = helper.make_node("Cast", ["x"], ["y"], to=onnxbind.ElementType[target.upper()])
    return built([node], {"x": f"{source}[n]"}, {"y": f"{target}[n]"})


@pytest.mark.parametrize(
    ("graph", "value", "expected"),
    [
        (identity("float[n]"), floats(1, 2).astype(">f4"), floats(1, 2)),
        (identity("int64[n]"), np.array([1], ">i8"), np.int64([1])),
        (identity("optional(float[1])"), floats(1).astype(">f4"), floats(1)),
        (identity("seq(float[1])"), [floats(1).astype(">f4")], [floats(1)]),
        (identity("string[n]"), np.array([b"ab", b"c"]), strings("ab", "c")),
        (identity("string[n]"), strings(b"ab", "c", 5), strings("ab", "c", "5")),
        (identity("string[n]"), strings(b"\xff"), strings(b"\xff")),
        (identity("string[n]"), [b"ab"], strings("ab")),
        (identity("string[n]"), np.array(["a\0b"]), strings("a\0b")),
        (identity("string[n]"), strings(Colour.RED), strings("red")),
    ],
)
def test_what_onnxruntime_corrupts_comes_through(graph, value, expected):
    theirs, session = both(graph)
    assert_same_form(session.run(None, {"x": value}), [expected])
    assert onnxbind.values.compare(theirs.run(None, {"x": value}), [expected])


@pytest.mark.parametrize(
    ("graph", "value", "expected"),
    [
        (identity("float[n]"), np.float64([1]), floats(1)),
        (identity("float[n]"), (1, 2), floats(1, 2)),
        (identity("float[n]"), pd.Series([1.0]), floats(1)),
        (identity("float[n,2]"), [], np.empty((0, 2), np.float32)),
        (identity("float"), 1.5, np.array(1.5, np.float32)),
        (identity("bfloat16[n]"), HALF, HALF),
        (identity("bfloat16[n]"), [1.5, -2], HALF),
        (cast("bfloat16", "float"), HALF, floats(1.5, -2)),
        (cast("float", "bfloat16"), onnxruntime.OrtValue.ortvalue_from_numpy(floats(1.5, -2)), HALF),
        (identity("seq(float[1])"), (floats(1),), [floats(1)]),
        (vectorizer("string"), {}, np.float32([[0, 0]])),
        (vectorizer("string", "int64"), {"a": 2**60 + 1}, np.int64([[2**60 + 1, 0]])),
    ],
)
@pytest.mark.parametrize("options", [None, onnxruntime.RunOptions()])
def test_what_onnxruntime_refuses_comes_through(graph, value, expected, options):
    theirs, session = both(graph)
    with pytest.raises(Exception, match="."):
        theirs.run(None, {"x": value})
    for _ in range(2):
        assert_same_form(session.run(None, {"x": value}, options), [expected])


@pytest.mark.parametrize("text", ["float[n]", "optional(float[n])", "seq(float[n])"])
def test_a_converted_input_that_is_passed_through_outlives_the_call(text):
    x = np.full(1000, 7.0)
    (result,) = ours(passing_through(x=text)).run(None, {"x": [x] if "seq" in text else x})
    reusing_the_memory = [np.full(1000, -1, np.float32) for _ in range(100)]
    assert np.unique(result).tolist() == [7]
    assert len(reusing_the_memory) == 100


def test_a_float8_output_has_its_type():
    results = ours(cast("float", "float8e4m3fn")).run(None, {"x": floats(1, 2)})
    assert_same_form(results, [np.array([1, 2], ml_dtypes.float8_e4m3fn)])


def test_four_bit_values_go_in_and_out():
    session = ours("""g(int4[n] x) => (int4[n] y, float[n] wide) <float one = {1}> {
        wide = DequantizeLinear(x, one)
        minus = Neg(wide)
        y = QuantizeLinear<output_dtype = 22>(minus, one)
    }""")
    x = np.array([-7, 0, 5], ml_dtypes.int4)
    assert_same_form(session.run(None, {"x": x}), [np.array([7, 0, -5], ml_dtypes.int4), floats(-7, 0, 5)])
    assert_same_form(session.run([b"y"], {"x": x}), [np.array([7, 0, -5], ml_dtypes.int4)])
    assert_same_form(session.run(["wide"], {"x": x}), [floats(-7, 0, 5)])


def test_names_from_an_iterator_beside_an_output_that_numpy_lacks():
    session = ours("g(float[1] x) => (bfloat16[1] y, float[1] z) { y = Cast<to = 16>(x) z = Neg(x) }")
    assert session.run((name for name in "z"), {"x": floats(1)}) == [-1]


def test_what_is_no_model_is_an_error_of_both():
    with pytest.raises(ValidationError, match="Unable to load from type") as caught:
        onnxbind.InferenceSession(3)
    assert isinstance(caught.value, TypeError)


def test_an_output_that_is_not_utf8_comes_as_bytes():
    text = 'g(float[1] x) => (string[1] y) { y = Constant<value = string[1] {"QQ"}>() }'
    session = onnxbind.InferenceSession(serialized(text).replace(b"QQ", b"\xffQ"))
    assert_same_form(session.run(None, {"x": floats(1)}), [strings(b"\xffQ")])


@pytest.mark.parametrize(
    ("type_text", "value", "cause"),
    [
        ("int64[n]", [1.5], "not a whole number"),
        ("int64[n]", ["3", 1.5], "the text '3'"),
        ("uint8[n]", [np.int64(300)], "outside the range"),
        ("string[n]", strings("a", None), "missing value"),
        ("string[n]", [5, pd.NA], "<NA>|NAType"),
        ("string[n]", [1.0, None], "None is a missing value"),
        ("float[n,2]", [np.ma.array(floats(1, 2), mask=[0, 1])], "missing"),
        ("float[n,1,2]", [[np.ma.array(floats(1, 2), mask=[0, 1])]], "missing"),
        ("float[n,2]", [[1, 2], np.ma.array(floats(1, 2), mask=[0, 1])], "missing"),
        ("string[n]", np.ma.array(strings("a", "b"), mask=[0, 1]), "missing"),
        ("float[n]", np.ma.array(floats(1, 2), mask=[0, 1]), "missing"),
    ],
)
def test_what_would_be_lost_is_refused(type_text, value, cause):
    theirs, session = both(identity(type_text))
    theirs.run(None, {"x": value})
    with pytest.raises(ValidationError, match=f"^x: .*{cause}") as caught:
        session.run(None, {"x": value})
    assert isinstance(caught.value, InvalidArgument)
    assert [problem.path for problem in caught.value.problems] == ["x"]


def test_unsigned_integers_that_may_be_bits_are_refused():
    session = ours(identity("bfloat16[n]"))
    with pytest.raises(ValidationError, match="numbers or bits.*ml_dtypes.bfloat16"):
        session.run(None, {"x": np.uint16([0x3F80])})
    for numbers in (np.uint8([3]), np.int16([3])):
        assert session.run(None, {"x": numbers})[0] == 3
    assert ours(identity("float16[n]")).run(None, {"x": np.uint16([3])})[0] == 3


@pytest.mark.parametrize("form", [np.int64, list, lambda x: onnxbind.values.to_ort(np.int64(x))])
def test_stated_constraints_hold(form):
    bounded = model(identity("int64[n]"))
    bounded.metadata_props.add(key="onnxbind.constraints", value=json.dumps({"ranges": {"x": [0, 9]}}))
    session = ours(bounded)
    assert session.run(None, {"x": form([9])}) == [9]
    with pytest.raises(ValidationError, match="0 to 9, got 10"):
        session.run(None, {"x": form([10])})


ROW = np.float32([[1, 2, 3]])
WIDE = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([[1, 2]]))


@pytest.mark.parametrize(
    ("graph", "call", "kind", "words"),
    [
        (AFFINE, (None, {"x": ROW[:, :2]}), ValidationError, "axis 1 must have size 3"),
        (AFFINE, (None, {"x": ROW[0]}), ValidationError, "the rank must be 2"),
        (AFFINE, (None, {"x": [[1], [1, 2]]}), ValidationError, "rows differ"),
        (AFFINE, (None, {"x": ROW * 1j}), ValidationError, "complex"),
        (AFFINE, (None, {"x": object()}), ValidationError, "got object"),
        (AFFINE, (None, {"x": 1.5}), ValidationError, "the rank must be 2"),
        (AFFINE, (None, {"x": None}), ValidationError, "missing"),
        (AFFINE, (None, {}), ValidationError, "x: .*missing"),
        (AFFINE, (None, {"X": ROW}), ValidationError, "did you mean 'x'"),
        (AFFINE, (["Y"], {"x": ROW}), ValidationError, "did you mean 'y'"),
        (AFFINE, ("y", {"x": ROW}), ValidationError, "a list of names"),
        (AFFINE, (5, {"x": ROW}), ValidationError, "a list of names"),
        (identity("float"), (["z"], {"x": floats(1)}), ValidationError, "^z: expected one of"),
        (AFFINE, (None, [ROW]), ValidationError, "a mapping of names"),
        (AFFINE, (None, {"x": WIDE}), ExecutionError, "invalid dimensions"),
        (identity("optional(float[2])"), (None, {"x": floats(1)}), ValidationError, "must have size 2"),
        (identity("string[n]"), (None, {"x": strings("\ud800")}), ValidationError, "lone surrogate"),
        (identity("bfloat16[n]"), (["z"], {"x": HALF}), ValidationError, "one of the outputs"),
        (identity("bfloat16[n]"), (None, {"x": HALF, "z": HALF}), ValidationError, "one of the inputs"),
        (identity("bfloat16[n]"), (None, {}), ValidationError, "missing"),
        (ADD, (None, {"a": floats(1, 2), "b": floats(1, 2, 3)}), ExecutionError, "likely cause: b: .*n is 2"),
    ],
)
def test_an_error_of_a_call_is_ours_and_onnxruntimes(graph, call, kind, words):
    theirs, session = both(graph)
    with pytest.raises(Exception, match=".") as expected:
        theirs.run(*call)
    with pytest.raises(kind, match=words) as caught:
        session.run(*call)
    assert isinstance(caught.value, expected.type)
    again = pickle.loads(pickle.dumps(caught.value))
    assert type(again) is caught.type
    assert str(again) == str(caught.value)
    assert getattr(again, "problems", None) == getattr(caught.value, "problems", None)


@pytest.mark.parametrize("element", ["float", "bfloat16"])
def test_run_options_reach_the_runtime(element):
    options = onnxruntime.RunOptions()
    options.terminate = True
    session = ours(identity(f"{element}[n]"))
    with pytest.raises(Cancelled) as caught:
        session.run(None, {"x": (1,)}, options)
    assert isinstance(caught.value, Fail)
    assert isinstance(caught.value.__cause__, Fail)
    assert session.run(None, {"x": (1,)})[0] == 1


def test_an_error_of_another_way_to_run_is_ours_too():
    with pytest.raises(ExecutionError, match="invalid dimensions") as caught:
        ours(AFFINE).run_with_ort_values(None, {"x": WIDE})
    assert isinstance(caught.value, InvalidArgument)


@pytest.mark.parametrize(
    ("content", "keywords", "kind", "words"),
    [
        (None, {}, FileNotFoundError, "m.onnx: there is no such file"),
        (b"version https://git-lfs.github.com/spec/v1", {}, FormatError, "m.onnx: .*git lfs pull"),
        (serialized(AFFINE)[:50], {}, FormatError, "m.onnx: .*cut short"),
        (serialized("g(float x) => (float y) { y = Unheard(x) }"), {}, UnsupportedError, "Unheard"),
        (serialized(AFFINE), {"sess_options": 3}, OnnxBindError, "onnxruntime"),
    ],
)
def test_an_error_of_loading_is_ours_and_onnxruntimes(content, keywords, kind, words, tmp_path):
    path = tmp_path / "m.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Exception, match=".") as expected:
        onnxruntime.InferenceSession(path, **keywords)
    with pytest.raises(kind, match=words) as caught:
        onnxbind.InferenceSession(path, **keywords)
    assert isinstance(caught.value, expected.type)
    assert isinstance(caught.value, OnnxBindError)


@pytest.mark.filterwarnings("error")
def test_a_warning_that_was_made_an_error_stays_one():
    with pytest.raises(UserWarning, match="NoProvider") as caught:
        ours(AFFINE, providers=["NoProvider"])
    assert not isinstance(caught.value, OnnxBindError)
    odd = model(identity("float[n]"))
    odd.metadata_props.add(key="onnxbind.constraints", value="[]")
    with pytest.raises(onnxbind.SignatureWarning) as caught:
        ours(odd).run(None, {"x": floats(1)})
    assert not isinstance(caught.value, OnnxBindError)
