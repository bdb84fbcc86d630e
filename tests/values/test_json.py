import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from onnxbind import ExecutionError, Signature, UnsupportedError, ValidationError, testing
from onnxbind.typeinfo import parse
from onnxbind.values import SparseTensor, from_json, json_schema, open_inference, to_json
from tests.values.oracles import fingerprint, typed_values

SIGNATURE = Signature(
    {"ids": parse("int64[n,2]"), "text": parse("string[n]"), "bias": parse("optional(float[1])")},
    {"score": parse("float[n]")},
    {"scale": parse("float")},
)


def strictly(data):
    return json.loads(json.dumps(data, allow_nan=False))


def accepts(info, data):
    schema = strictly(json_schema(info))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema).is_valid(data)


@given(typed_values)
def test_any_value_survives_strict_json_and_fits_its_schema(typed):
    info, value = typed
    data = strictly(to_json(value, info))
    assert fingerprint(from_json(data, info)) == fingerprint(value)
    assert accepts(info, data)


@given(testing.signatures().flatmap(lambda found: testing.feeds(found).map(lambda feeds: (found, feeds))))
def test_any_call_survives(call):
    signature, feeds = call
    assert fingerprint(from_json(strictly(to_json(feeds, signature)), signature)) == fingerprint(feeds)


@pytest.mark.parametrize(
    ("value", "text", "data"),
    [
        (np.float32([[1, 0.5]]), "float[1,2]", [[1.0, 0.5]]),
        (np.array(3), "int64", 3),
        (np.array([2**53 - 1, -(2**63)]), "int64[2]", [2**53 - 1, "-9223372036854775808"]),
        (np.array([np.nan, np.inf, -np.inf]), "double[3]", ["NaN", "Infinity", "-Infinity"]),
        (np.complex64([1 + 2j]), "complex64[1]", [{"re": 1.0, "im": 2.0}]),
        (np.array(["NaN", b"\xff"], object), "string[2]", ["NaN", {"base64": "/w=="}]),
        (np.zeros(0, bool), "bool[n]", []),
        (np.zeros((0, 3), bool), "bool[n,m]", {"shape": [0, 3], "data": []}),
        ({-7: 0.5}, "map(int64, float)", {"-7": 0.5}),
        ({b"\xff": 1}, "map(string, int8)", [[{"base64": "/w=="}, 1]]),
        ([None], "seq(optional(float))", [None]),
        (
            SparseTensor(np.int8([5]), [[0, 1]], (2, 2)),
            "sparse_tensor(int8[2,2])",
            {"shape": [2, 2], "indices": [[0, 1]], "values": [5]},
        ),
    ],
)
def test_spellings(value, text, data):
    assert to_json(value, parse(text)) == data
    assert fingerprint(from_json(data, parse(text))) == fingerprint(value)
    assert accepts(parse(text), data)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ([1.9], "int64[1]"),
        (["7"], "int64[1]"),
        (["1.5"], "float[1]"),
        ([None], "float[1]"),
        ([300], "uint8[1]"),
        ([1e39], "float[1]"),
        (["Infinity"], "float8e4m3fn[1]"),
        ([7], "string[1]"),
        ([{"base64": "!"}], "string[1]"),
        ([{"re": 1}], "complex64[1]"),
        ({"x": 1}, "map(int64, float)"),
        ({"01": 1}, "map(int64, float)"),
        ({"shape": [2, 2], "data": []}, "float[n,m]"),
        ({"shape": [-1], "data": []}, "float[]"),
        ({"a": 1}, "seq(float)"),
        ([1], "sparse_tensor(float[1])"),
    ],
)
def test_reader_and_schema_both_refuse(data, text):
    with pytest.raises(ValidationError):
        from_json(data, parse(text))
    assert not accepts(parse(text), data)


def test_without_a_type_only_plain_tensors_are_read():
    assert fingerprint(from_json([[1, 2.5]])) == fingerprint(np.array([[1, 2.5]]))
    for data in ([], {"a": 1}, [1, "NaN"], None):
        with pytest.raises(ValidationError, match="ambiguous"):
            from_json(data)


def test_one_error_lists_every_problem_of_a_call():
    with pytest.raises(ValidationError) as caught:
        from_json({"ids": [[1, 2, 3]], "txt": ["a"], "bias": {"shape": "1", "data": []}}, SIGNATURE)
    assert sorted(problem.path for problem in caught.value.problems) == ["bias", "ids", "text", "txt"]


ITEMS = st.sampled_from([0, 1, -1, 2.0, 0.5, True, "NaN", "a", "1", str(2**60), None, {"re": 1, "im": 0}, {}])
JSON = st.recursive(
    ITEMS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.fixed_dictionaries({"shape": st.lists(st.integers(0, 2), max_size=2), "data": inner})
        | st.dictionaries(st.sampled_from(["1", "a"]), inner, max_size=2)
    ),
    max_leaves=4,
)
TYPES = [
    parse(form % element)
    for form in (
        "%s",
        "%s[]",
        "%s[n]",
        "%s[1,n]",
        "%s[n,2]",
        "seq(%s[n])",
        "map(int64, %s)",
        "map(string, %s[])",
    )
    for element in ("bool", "uint8", "int64", "float", "complex64", "string")
]
VALIDATORS = [Draft202012Validator(json_schema({"x": info})) for info in TYPES]


@settings(max_examples=400)
@given(JSON)
def test_the_schema_accepts_all_that_is_read(data):
    for info, validator in zip(TYPES, VALIDATORS, strict=True):
        with contextlib.suppress(ValidationError):
            from_json({"x": data}, {"x": info})
            assert validator.is_valid({"x": data}), info


def test_the_schema_of_a_signature():
    good = {"ids": [[1, 2]], "text": ["a"]}
    assert accepts(SIGNATURE, good)
    assert accepts(SIGNATURE, good | {"bias": None, "scale": 2})
    for bad in ({"ids": [[1, 2]]}, good | {"extra": 1}, good | {"ids": [[1]]}, good | {"ids": [1, 2]}):
        assert not accepts(SIGNATURE, bad)


REQUEST = {
    "id": "42",
    "inputs": [
        {"name": "ids", "shape": [2, 2], "datatype": "INT64", "data": [1, 2, 3, 2**62]},
        {"name": "text", "shape": [2], "datatype": "BYTES", "data": ["a", "é"]},
    ],
    "outputs": [{"name": "score"}],
}


def test_protocol_metadata():
    metadata = open_inference.model_metadata(SIGNATURE, "ranker")
    assert (metadata["name"], metadata["platform"]) == ("ranker", "onnx_onnxv1")
    assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, 2]}
    assert metadata["outputs"] == [{"name": "score", "datatype": "FP32", "shape": [-1]}]
    with pytest.raises(UnsupportedError, match="'p' has the type seq"):
        open_inference.model_metadata(Signature({}, {"p": parse("seq(map(string, float))")}), "m")


def test_protocol_requests():
    feeds = {"ids": [[1, 2], [3, 2**62]], "text": ["a", "é"]}
    assert open_inference.request_to_json(feeds, SIGNATURE, outputs=["score"], id="42") == REQUEST
    nested = REQUEST | {"inputs": [REQUEST["inputs"][0] | {"data": feeds["ids"]}, REQUEST["inputs"][1]]}
    for body in (REQUEST, nested):
        request = open_inference.request_from_json(body, SIGNATURE)
        assert (request.id, request.outputs, request.inputs["bias"]) == ("42", ["score"], None)
        assert request.inputs["ids"].tolist() == feeds["ids"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": [1, 2, 3]}, "4 items"),
        ({"data": [[1], [2], [3], [4]]}, "4 items"),
        ({"datatype": "FP32", "data": [1.5, 2, 3, 4]}, "whole number"),
        ({"datatype": "LONG"}, "a datatype"),
        ({"shape": [4]}, "rank"),
        ({"name": "id"}, "did you mean 'ids'"),
    ],
)
def test_bad_protocol_requests(change, cause):
    body = {"inputs": [REQUEST["inputs"][0] | change, REQUEST["inputs"][1]], "outputs": [{"name": "scores"}]}
    with pytest.raises(ValidationError, match=f"(?s){cause}.*did you mean 'score'"):
        open_inference.request_from_json(body, SIGNATURE)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [({}, "a list of 'inputs'"), ([7], "with a 'name'"), ([{"name": 7}], "with a 'name'")],
)
def test_a_request_without_named_inputs_is_refused(inputs, cause):
    with pytest.raises(ValidationError, match=cause):
        open_inference.request_from_json({"inputs": inputs}, SIGNATURE)


def test_an_element_type_that_the_protocol_lacks_is_refused():
    with pytest.raises(UnsupportedError, match="cannot carry"):
        open_inference.model_metadata(Signature({"x": parse("complex64[1]")}, {}), "m")


def test_a_response_is_read_in_the_types_of_a_signature():
    body = open_inference.response_to_json({"score": np.float64([0.5])}, Signature({}, {"score": None}), "m")
    assert body["outputs"][0]["datatype"] == "FP64"
    assert open_inference.response_from_json(body, SIGNATURE)["score"].dtype == np.float32


def test_protocol_responses():
    outputs = {"score": np.float32([0.5, np.nan])}
    body = strictly(open_inference.response_to_json(outputs, SIGNATURE, "ranker", id="42"))
    entry = {"name": "score", "shape": [2], "datatype": "FP32", "data": [0.5, "NaN"]}
    assert body == {"model_name": "ranker", "id": "42", "outputs": [entry]}
    assert fingerprint(open_inference.response_from_json(body)) == fingerprint(outputs)
    with pytest.raises(ExecutionError, match="no such model"):
        open_inference.response_from_json({"error": "no such model"})
