"""What a service refuses though a session would take it."""

import attrs
import pytest

from onnxbind.typeinfo import Constraints
from onnxbind.values import from_json, request_problems
from tests.notation import signature


def problems(declared, data, **constraints):
    subject = attrs.evolve(signature(f"x: {declared} ->"), constraints=Constraints(**constraints))
    return [str(each) for each in request_problems(from_json({"x": data}, subject), subject)]


@pytest.mark.parametrize(
    ("declared", "data"),
    [
        ("string", "oslo"),
        ("seq(string[?])", [["Oslo"], ["oslo", "oslo"]]),
        ("map(int64, string)", {"1": "oslo"}),
        ("optional(string[?])", ["oslo"]),
    ],
)
def test_a_misspelling_is_found_once_in_any_container(declared, data):
    (found,) = problems(declared, data, categories={"x": ["Oslo"]}, lenient=["x"])
    assert "expected the category 'Oslo', got 'oslo'" in found


def test_categories_may_differ_by_case_alone():
    assert problems("string[?]", ["a", "A"], categories={"x": ["a", "A"]}, lenient=["x"]) == []


def test_numbers_have_no_spelling():
    assert (
        problems("map(int64, int64)", {"7": 7}, categories={"x": [1]}, keys={"x": [1]}, lenient=["x"]) == []
    )


def test_the_keys_of_each_map_in_a_sequence_are_read():
    (found,) = problems("seq(map(string, float))", [{"age": 1}, {"Age": 1}], keys={"x": ["age"]})
    assert "expected the key 'age', got 'Age'" in found


def test_each_column_has_its_own_spellings():
    columns = {0: {"categories": ["no"], "lenient": True}, 1: {"categories": ["NO"], "lenient": True}}
    constraints = {"column_categories": {"x": columns}, "categories": {"x": ["no", "NO"]}, "lenient": ["x"]}
    assert problems("string[?,2]", [["no", "NO"]], **constraints) == []
    (found,) = problems("string[?,2]", [["no", "no"]], columns={"x": ["first", "second"]}, **constraints)
    assert "expected the category 'NO', got 'no' in the column 'second'" in found


@pytest.mark.parametrize(
    ("declared", "shape", "is_refused"),
    [
        ("float[n,m]", [2**20, 0], False),
        ("float[n,m]", [2**20 + 1, 0], True),
        ("optional(float[])", [2**11, 0, 2**11], True),
        ("float[n,4096,m,4096]", [64, 4096, 0, 4096], False),
    ],
)
def test_an_empty_tensor_claims_only_so_many_rows(declared, shape, is_refused):
    assert bool(problems(declared, {"shape": shape, "data": []})) is is_refused


def test_rows_that_are_sent_are_not_counted():
    assert problems("bool[n]", [True] * (2**20 + 1)) == []
