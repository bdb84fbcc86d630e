"""What makes two outputs `same` or `different`, for each kind of value."""

import numpy as np
import pytest

from onnxbind.conformance import compare_models
from tests.comparing.backends import named
from tests.comparing.models import EPSILON, ON_REFERENCE, Optional, compared, difference, giving, texts

ONES = np.ones(2, np.float32)
SIX = np.arange(6, dtype=np.float32)
PETS = {"cat": 0.25, "dog": 0.75}


def test_equal_values_of_every_kind_are_the_same():
    values = {
        "floats": SIX,
        "halves": SIX.astype(np.float16),
        "scalar": np.array(1.5),
        "empty": np.zeros((0, 3), np.float32),
        "integers": np.int64([2**62 + 1, -1]),
        "flags": np.array([True, False]),
        "words": texts("cat", ""),
        "sequence": [ONES, SIX],
        "maps": [PETS, PETS],
        "present": Optional(ONES),
        "absent": Optional(),
    }
    result = compare_models(giving(**values), giving(**values), inputs={})
    assert result.verdict == "same"
    assert {output.name: output.verdict for output in result.outputs} == dict.fromkeys(values, "same")
    assert {output.problem for output in result.outputs} == {""}
    assert result.notes == ()
    assert result.random == ()


def test_one_other_string_is_different():
    output = difference(texts("cat", "dog", "eel"), texts("cat", "Dog", "eel"))
    assert output.verdict == "different"
    assert output.problem == "1 of 3 strings differ, such as 'dog' and 'Dog'"


def test_no_tolerance_excuses_a_string_or_a_shape():
    assert difference(texts("a"), texts("b"), atol=1e9).verdict == "different"
    assert difference(SIX, SIX.reshape(1, 6), atol=1e9).verdict == "different"


@pytest.mark.parametrize(
    ("dtype", "number"),
    [("int8", 126), ("int32", 10**9), ("int64", 2**53), ("int64", 2**63 - 2), ("uint64", 2**64 - 2)],
)
def test_an_integer_that_is_off_by_one_is_different(dtype, number):
    output = difference(np.array([7, number + 1], dtype), np.array([7, number], dtype))
    assert output.verdict == "different"
    assert output.problem == "1 of 2 whole numbers differ"


def test_one_other_boolean_is_different():
    assert difference(np.array([True, True]), np.array([True, False])).verdict == "different"


def test_a_stated_tolerance_holds_for_integers_too():
    near = difference(np.int64([11]), np.int64([10]), atol=1)
    assert near.verdict == "rounding"
    assert near.problem == ""
    assert difference(np.int64([12]), np.int64([10]), atol=1).verdict == "different"


def test_large_integers_within_a_tolerance_are_not_called_the_same():
    assert difference(np.int64([2**53 + 1]), np.int64([2**53]), atol=1).verdict == "rounding"


def test_a_fraction_is_not_cut_off_to_match_an_integer():
    assert difference(np.int64([1]), np.float32([1.5])).verdict == "different"
    assert difference(np.float32([1.5]), np.int64([1])).verdict == "different"


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        (SIX.reshape(2, 3), SIX.reshape(3, 2), "float[2,3] against float[3,2]"),
        (SIX.reshape(1, 6), SIX, "float[1,6] against float[6]"),
        (ONES[:1], ONES, "float[1] against float[2]"),
        (np.array(1, np.float32), ONES[:1], "float against float[1]"),
        (np.zeros((0, 3)), np.zeros((3, 0)), "double[0,3] against double[3,0]"),
        (texts("a"), texts("a", "a"), "string[1] against string[2]"),
        (texts("1", "1"), ONES, "string[2] against float[2]"),
    ],
)
def test_the_same_elements_in_another_shape_are_different(actual, expected, problem):
    output = difference(actual, expected)
    assert output.verdict == "different"
    assert output.problem == problem
    assert output.passing_tolerance is None


@pytest.mark.parametrize(
    ("actual", "expected"), [(np.nan, 1), (1, np.nan), (np.inf, 3e38), (np.inf, -np.inf), (np.nan, np.inf)]
)
def test_a_nan_or_an_infinity_on_one_side_is_different(actual, expected):
    output = difference(np.float32([1, actual]), np.float32([1, expected]))
    assert output.verdict == "different"
    assert output.problem == f"NaN or infinity differs in 1 of 2 elements: {actual:g} against {expected:g}"
    assert output.passing_tolerance is None


def test_what_is_not_finite_on_both_sides_gets_a_note():
    both = giving(y=np.float32([1, np.nan, np.inf, -np.inf]), z=ONES)
    result = compare_models(both, inputs={})
    assert result.verdict == "same"
    assert result.outputs[0].elements == 1
    assert result.notes == ("both sides give NaN or infinity in 'y'",)


def test_a_shared_nan_does_not_hide_the_other_elements():
    output = difference(np.float32([np.nan, 2]), np.float32([np.nan, 1]))
    assert output.verdict == "different"
    assert output.max_abs == 1


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([ONES], [ONES, ONES], "against"),
        ([ONES, ONES, ONES], [ONES, ONES], "against"),
        ([ONES, SIX], [ONES, ONES], "at [1], float[6] against float[2]"),
        ([SIX, SIX], [ONES, ONES], "at [0], "),
        ([ONES], ONES, "against float[2]"),
        (ONES, [ONES], "float[2] against"),
        ([PETS], [ONES], "at [0], "),
        ([ONES], [PETS], "at [0], "),
        ([PETS], [{"cat": 0.25, "eel": 0.75}], "at [0], keys on one side only: 'dog', 'eel'"),
        ([{"cat": 0.25}], [PETS], "keys on one side only: 'dog'"),
        (Optional(), Optional(ONES), "None against float[2]"),
        (Optional(ONES), Optional(), "float[2] against None"),
    ],
)
def test_containers_of_another_form_are_different(actual, expected, problem):
    output = difference(actual, expected)
    assert output.verdict == "different"
    assert problem in output.problem


@pytest.mark.parametrize(
    "holding",
    [
        lambda number: [ONES, np.float32([1, number])],
        lambda number: [{"cat": 1, "dog": 1}, {"cat": 1, "dog": number}],
        lambda number: Optional(np.float32([1, number])),
    ],
    ids=["sequence", "map", "optional"],
)
def test_the_last_number_in_a_container_is_judged(holding):
    assert difference(holding(1 + EPSILON), holding(1)).verdict == "rounding"
    assert difference(holding(1.01), holding(1)).verdict == "different"


def test_maps_are_compared_by_key_and_not_by_place():
    reversing = named("ReversesMaps")
    assert difference([PETS], [PETS], backend=reversing).verdict == "same"
    assert difference([{"cat": 0.75, "dog": 0.25}], [PETS], backend=reversing).verdict == "different"


@pytest.mark.parametrize(
    ("kind", "entries", "problem"),
    [
        ("string", {1: "a", 2: "b"}, "at [1], 1 of 1 strings differ, such as 'b' and 'a'"),
        ("int64", {1: 2**53, 2: 2**53 + 1}, "2 of 2 whole numbers differ"),
    ],
)
def test_maps_of_strings_and_of_integers_are_compared(kind, entries, problem):
    echo = f"g(map(int64,{kind}) x) => (map(int64,{kind}) y) {{ y = Identity(x) }}"
    options = {"against": "reference", "inputs": {"x": entries}}
    assert compared(echo, backend="reference", **options).verdict == "same"
    (output,) = compared(echo, backend=named("SwapsMapValues"), **options).outputs
    assert output.verdict == "different"
    assert output.problem == problem


def test_both_parts_of_a_complex_number_count():
    one = np.complex64([1 + 1j])
    assert difference(one, one, **ON_REFERENCE).verdict == "same"
    assert difference(np.complex64([1 + 1.000001j]), one, **ON_REFERENCE).verdict == "rounding"
    assert difference(one.conj(), one, **ON_REFERENCE).max_abs == 2
    assert difference(one.real, one, **ON_REFERENCE).problem == "float[1] against complex64[1]"


@pytest.mark.parametrize(("last", "verdict"), [(1, "same"), (1 + EPSILON, "rounding"), (2, "different")])
def test_the_worst_output_gives_the_verdict(last, verdict):
    tested = giving(first=ONES, second=ONES * last, third=ONES)
    result = compare_models(tested, giving(first=ONES, second=ONES, third=ONES), inputs={})
    assert result.verdict == verdict
    assert [output.verdict for output in result.outputs] == ["same", verdict, "same"]
