"""Whole calls against signatures."""

import types
import warnings

import numpy as np
import pytest

from onnxbind import FormatError, Session, Signature, SignatureWarning, TensorInfo, ValidationError
from onnxbind.values import validate
from onnxbind.values._validate import FeedChecker
from tests.notation import signature
from tests.real_models import minilm


def zeros(*shape):
    return np.zeros(shape, np.float32)


def problems(feeds, text, **options):
    with pytest.raises(ValidationError) as caught:
        validate(feeds, signature(text), **options)
    return [str(problem) for problem in caught.value.problems]


def test_one_error_lists_every_problem():
    feeds = {"ids": [[1, 2]], "mask": zeros(2, 2), "scale": np.full(2, 0.5), "Bais": 1, "y": 0, 3: 0}
    inputs = "one of the inputs ('ids', 'mask', 'scale', 'bias')"
    assert problems(feeds, "ids: int64[b,s]; mask: bool[b,s]; scale: int8; bias: float -> y: float") == [
        "scale: expected int8, got double[2]; at [0], 0.5 is not a whole number (and 1 more)",
        "scale: expected int8, got int8[2]; the rank must be 0, not 1",
        "bias: expected float, got nothing; this input is missing",
        f"Bais: expected {inputs}, got an unknown name; did you mean 'bias'?",
        f"y: expected {inputs}, got an unknown name; it is an output",
        f"3: expected {inputs}, got an unknown name",
        "mask: expected bool[b,s], got bool[2,2]; b is 1, set by input 'ids'",
    ]


def test_feeds_are_a_mapping_or_a_list():
    declared = signature("x: float[n]; bias: optional(float[n]); w= float[m]")
    assert validate([[1, 2]], declared) == validate(([1, 2], None), declared) == {"n": 2}
    assert validate(types.MappingProxyType({"x": [1], "w": []}), declared) == {"n": 1, "m": 0}
    assert FeedChecker(declared).check({"x": [1]}).values["bias"] is None
    assert problems([1, 2], "x: float") == ["expected one value for each input ('x'), got 2 values"]
    assert "a mapping, a list or a table" in problems(zeros(1), "x: float[1]")[0]


@pytest.mark.parametrize("anonymous", ["?", '""', '"?"', '"None"', "-1", '"-1"'])
def test_anonymous_dimensions_tie_nothing(anonymous):
    assert validate([zeros(2, 3)], signature(f"x: float[{anonymous},{anonymous}]")) == {}


def test_arithmetic_waits_for_names_that_later_inputs_bind():
    text = 'mask: float["past + seq"]; ids: float[seq]; cache: float[past]'
    assert validate([zeros(5), zeros(2), zeros(3)], signature(text)) == {"seq": 2, "past": 3}
    assert problems([zeros(4), zeros(2), zeros(3)], text) == [
        'mask: expected float["past + seq"], got float[4]; past + seq is 5; '
        "past is 3, set by input 'cache'; seq is 2, set by input 'ids'"
    ]


def test_arithmetic_on_unbound_names_is_a_name():
    text = 'a: float["batch-size"]; b: float["batch-size"]'
    assert validate([zeros(2), zeros(2)], signature(text)) == {"batch-size": 2}
    assert "batch-size is 2, set by input 'a'" in problems([zeros(2), zeros(1)], text)[0]


def test_a_result_that_is_not_whole_matches_both_neighbours():
    text = 'a: float[n]; b: float["n/2"]'
    assert [validate([zeros(5), zeros(half)], signature(text)) for half in (2, 3)] == [{"n": 5}] * 2
    assert "n/2 is 5/2" in problems([zeros(5), zeros(4)], text)[0]


def test_arithmetic_past_the_limit_is_a_format_error():
    with pytest.raises(FormatError, match="expression_length"):
        validate([zeros(1)], Signature({"x": TensorInfo("float", ["1+" * 10**6 + "1"])}, {}))


@pytest.mark.parametrize(
    ("feeds", "text", "path"),
    [
        ([zeros(3), zeros(1)], "a: float[n]; b: float[n]", "b"),
        ([[zeros(2), zeros(3)]], "s: seq(float[2])", "s[1]"),
        ([[zeros(2), zeros(2, 1)]], "s: seq(float[?])", "s[1]"),
        ([[{"k": zeros(3)}]], "s: seq(map(string, float[2]))", "s[0]['k']"),
    ],
)
def test_names_and_sequence_elements_follow_dims(feeds, text, path):
    (problem,) = problems(feeds, text)
    assert problem.startswith(f"{path}: ")
    with pytest.warns(SignatureWarning) as caught:
        validate(feeds, signature(text), dims="warn")
    assert [(str(each.message), each.filename) for each in caught] == [(problem, __file__)]
    with warnings.catch_warnings(action="error"):
        validate(feeds, signature(text), dims="ignore")


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (zeros(2), "float"),
        (zeros(2), "float[0]"),
        (zeros(2), "optional(float[3])"),
        ({1: 0.5}, "map(int8, float[2])"),
    ],
)
def test_rank_and_fixed_sizes_are_enforced_in_every_mode(value, declared):
    assert len(problems([value], f"x: {declared}", dims="ignore")) == 1


def test_a_remembered_verdict_is_for_those_shapes_and_dtypes_only():
    checker = FeedChecker(signature("a: float[n]; b: float[n]"))
    a, b = zeros(2), zeros(2)
    for _ in range(2):
        checked = checker.check({"b": b, "a": a})
        assert [(name, id(value)) for name, value in checked.values.items()] == [("a", id(a)), ("b", id(b))]
        assert checked.sizes == {"n": 2}
        for wrong in ({"a": a, "b": zeros(3)}, {"a": a, "c": b}, {"a": a, "b": np.ma.array(b, mask=True)}):
            with pytest.raises(ValidationError):
                checker.check(wrong)
        assert checker.check({"a": a, "b": np.zeros(2)}).values["b"].dtype == np.float32


def test_outputs_are_checked_against_the_sizes_of_the_inputs():
    checker = FeedChecker(signature('x: float[n] -> y: float["n + 1",1]'))
    assert checker.check_outputs({"y": zeros(3, 1)}, {"n": 2}) == []
    notes = [problem.note for problem in checker.check_outputs({"y": zeros(2, 3)}, {"n": 2})]
    assert notes == ["axis 1 must have size 1", "n + 1 is 3; n is 2, set by the inputs"]


def test_control_characters_stay_out_of_messages():
    assert "\x1b" not in "".join(problems({"\x1b[2J": 0, "x": "\x1b[2J"}, "x: float"))


@pytest.mark.slow
def test_minilm_takes_token_lists_and_names_both_sides_of_a_mismatch():
    path = minilm()
    ids = [[101, 7592, 2088, 999, 102], [101, 2204, 2851, 999, 102]]
    feeds = {"input_ids": ids, "attention_mask": [[1] * 5] * 2, "token_type_ids": [[0] * 5] * 2}
    with Session(path, threads=1) as session:
        assert session.run(feeds).at(0).shape == (2, 5, 384)
    with pytest.raises(ValidationError) as caught:
        validate(feeds | {"attention_mask": [[1] * 5]}, session.signature)
    assert str(caught.value) == (
        "attention_mask: expected int64[batch_size,sequence_length], got int64[1,5]; "
        "batch_size is 2, set by input 'input_ids'"
    )
