"""The schema of outputs, which allows a value in the one spelling that `to_json` gives it."""

import contextlib
import json

import attrs
import pytest
from hypothesis import given, settings
from jsonschema import Draft202012Validator

from onnxbind import ValidationError
from onnxbind.typeinfo import Constraints, parse
from onnxbind.values import from_json, json_schema, to_json
from tests.notation import signature
from tests.paths import EXPORTED_MODELS
from tests.values.oracles import typed_values
from tests.values.test_json import JSON, TYPES, strictly


def validator(info):
    schema = strictly(json_schema(info, outputs=True))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@settings(max_examples=150)
@given(typed_values)
def test_all_that_is_written_fits(typed):
    info, value = typed
    Draft202012Validator(json_schema(info, outputs=True)).validate(strictly(to_json(value, info)))


VALIDATORS = [validator(info) for info in TYPES]


@settings(max_examples=200)
@given(JSON)
def test_what_fits_and_is_read_is_written_back_alike(data):
    for info, written in zip(TYPES, VALIDATORS, strict=True):
        if written.is_valid(data):
            with contextlib.suppress(ValidationError):  # No schema can refuse ragged rows.
                assert to_json(from_json({"x": data}, {"x": info})["x"], info) == data, info


@pytest.mark.parametrize(
    ("text", "written", "only_read"),
    [
        ("float[1,2]", [[1, "NaN"]], [[1, True]]),
        ("float[1,2]", [[1, 2]], {"shape": [1, 2], "data": [1, 2]}),
        ("float[n,2]", {"shape": [0, 2], "data": []}, {"shape": [1, 2], "data": []}),
        ("float[n,2]", [[1, 2]], []),
        ("float[2,0]", {"shape": [2, 0], "data": []}, [[], []]),
        ("float[n]", [], {"shape": [0], "data": []}),
        ("float[]", [], {"shape": [0], "data": []}),
        ("float[]", {"shape": [1, 0], "data": []}, [[]]),
        ("bool", True, 1),
        ("int32", 1, True),
        ("int32", 1, str(2**60)),
        ("int64", str(2**60), 2**60),
        ("int64", str(-(2**60)), -(2**60)),
        ("complex64", {"re": 1, "im": 0}, 1),
        ("map(int64, float)", {"1": 1}, [[1, 1]]),
        ("map(string, float[1])", {"a": 1, "b": [1]}, {"a": [[1]]}),
        ("map(string, seq(bool))", [[{"base64": "/w=="}, [True]]], {"a": [1]}),
        ("seq(float[1])", [[1]], [[1, 2]]),
    ],
)
def test_a_spelling_that_is_never_written_does_not_fit(text, written, only_read):
    assert validator(parse(text)).is_valid(written)
    assert not validator(parse(text)).is_valid(only_read)


def schema_of_y(text, **constraints):
    subject = attrs.evolve(signature(text), constraints=Constraints(**constraints))
    return json_schema(subject, outputs=True)["properties"]["y"]


def test_a_tensor_that_cannot_be_empty_is_plain_lists():
    assert schema_of_y("-> y: bool[2,3]")["type"] == "array"
    assert schema_of_y("-> y: bool[n,3]", ranges={"n": (1, 8)})["maxItems"] == 8


def test_the_range_of_an_input_is_not_that_of_a_dimension():
    assert "maxItems" not in schema_of_y("n: int64 -> y: bool[n]", ranges={"n": (1, 8)})


def test_an_absent_output_is_written_as_null():
    outputs = validator(signature("-> y: optional(float)"))
    assert outputs.is_valid({"y": None})
    assert not outputs.is_valid({})


@pytest.mark.parametrize(
    ("text", "labels", "is_plain"),
    [
        ("int64", [0, 1], True),
        ("int64", [0, 2**60], False),
        ("int64", ["a"], False),
        ("float", [0, 1], False),
    ],
)
def test_labels_need_no_special_spelling(text, labels, is_plain):
    assert ("anyOf" not in schema_of_y(f"-> y: {text}", labels={"y": labels})) is is_plain


def test_a_classifiers_answer_has_no_unions_but_for_nan(cli):
    printed = cli(
        "schema", EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx", "--outputs"
    ).stdout
    schema = json.loads(printed)
    assert schema["properties"]["output_label"]["items"] == {"type": "string"}
    assert schema["properties"]["output_probability"]["items"]["type"] == "object"
    assert not Draft202012Validator(schema).is_valid({"output_label": [], "output_probability": [{"a": [1]}]})
