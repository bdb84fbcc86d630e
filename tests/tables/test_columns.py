"""Which column of a table in memory feeds which input."""

import attrs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from onnxbind import ValidationError
from onnxbind.typeinfo import Constraints
from onnxbind.values import feeds_from_table, validate
from tests.notation import signature

COLUMNS = "age: int64[?,1]; fare__EUR_: float[?,1]; city: string[?]"
CLEAN = {"age": [[31], [4]], "fare__EUR_": [[1234.5], [0.25]], "city": ["São Paulo", "007"]}
MATRIX = "X: float[?,2]"


def as_lists(feeds):
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in feeds.items()}


def from_table(table, text):
    return as_lists(feeds_from_table(table, signature(text)))


def test_columns_go_by_name_in_any_order_and_from_any_library():
    table = pd.DataFrame(
        {
            "survived": [None, None],
            "City": pd.Categorical(["São Paulo", "007"]),
            "fare (EUR)": [1234.5, 0.25],
            "age": pd.array([31, 4], "Int8"),
        },
        index=[7, 3],
    )
    for each in (table, pa.Table.from_pandas(table), table.to_records(index=False)):
        assert list(from_table(each, COLUMNS).items()) == list(CLEAN.items())
    assert validate(table, signature("age: int64[n,1]; city: string[n]; note: optional(string[n])")) == {
        "n": 2
    }


@pytest.mark.parametrize(
    ("columns", "text", "expected"),
    [
        ({"x": [1], "y": [0.5]}, MATRIX, {"X": [[1, 0.5]]}),
        ({"b": [1], "a": [2]}, "X: int8[]", {"X": [[1, 2]]}),
        ({"review": ["good"]}, "text: string[?]", {"text": ["good"]}),
        ({"id": [1], "Text": ["good"]}, "text: string[?,1]", {"text": [["good"]]}),
        ({"id": [1], "X": [[3, 4]]}, MATRIX, {"X": [[3, 4]]}),
        ({"vector": [[3, 4]]}, MATRIX, {"X": [[3, 4]]}),
        ({"a_b": [1], "a b": [2], "2nd": [3]}, "a_b: int8[?]; _2nd: int8", {"a_b": [1], "_2nd": 3}),
        ({"2a": [1], "2 a": [2]}, "_2a: int8[?]; _2_a: int8[]", {"_2a": [1], "_2_a": [2]}),
        ({"x": [1], "y": [2]}, "X: optional(float[?,2])", {"X": [[1, 2]]}),
        ({"m": [1], "b": [2]}, "m: map(string, float)", {"m": {"m": 1, "b": 2}}),
        ({"a": [1], "A": [2]}, "A: int8[?]; a: int8[?]", {"A": [2], "a": [1]}),
        ({"a": [1], "b": [2]}, "m: map(string, float)", {"m": {"a": 1, "b": 2}}),
        ({"a": [1, 2]}, "m: seq(map(string, float))", {"m": [{"a": 1}, {"a": 2}]}),
    ],
)
def test_layouts(columns, text, expected):
    assert from_table(pd.DataFrame(columns), text) == expected


@pytest.mark.parametrize(
    ("titles", "text", "message"),
    [
        (["a.b", "a b", "c"], "a_b: int8[?]; c: int8[?]", "columns 'a.b', 'a b'; the match is ambiguous"),
        (["c", "c", "d"], "c: int8[?]; d: int8[?]", "ambiguous"),
        (["a b", "c", "d"], "AB: int8[?]; Ab: int8[?]", "ambiguous among inputs 'AB', 'Ab'"),
        (["X", "Y", "Z"], "X: float[?,?]", "it could take the column 'X', or all of them"),
        (["a"], MATRIX, r"got 1 column \('a'\); it takes 2 columns"),
        (["a", "b", "c"], MATRIX, "got 3 columns .* it takes 2 columns"),
        (["a", "wieght", "c"], "a: int8[?]; weight: int8[?]", "column is missing; did you mean 'wieght'"),
        (["a", "a", "c"], "m: seq(map(string, float))", "two columns have the same name"),
    ],
)
def test_a_table_that_does_not_settle_the_match_is_refused(titles, text, message):
    with pytest.raises(ValidationError, match=message):
        from_table(pd.DataFrame([[1] * len(titles)], columns=titles), text)


def test_all_faults_of_a_table_come_in_one_error():
    with pytest.raises(ValidationError) as caught:
        validate(pd.DataFrame({"age": [1.5], "city": [None]}), signature(COLUMNS))
    assert sorted(problem.path for problem in caught.value.problems) == ["age", "city", "fare__EUR_"]


@pytest.mark.parametrize("value", [7, [], [1, 2], {"a": [1]}])
def test_what_is_no_table_is_refused(value):
    with pytest.raises(ValidationError, match="expected a table"):
        from_table(value, MATRIX)


def test_records_are_a_table_unless_each_is_the_value_of_an_input():
    assert from_table([{"a": 1, "b": 2}, {"b": 4, "a": 3}], MATRIX) == {"X": [[1, 2], [3, 4]]}
    assert from_table([{"m": {"a": 1}}], "m: seq(map(string, float))") == {"m": [{"a": 1}]}
    assert validate([{"a": 1}], signature("m: map(string, float)")) == {}
    with pytest.raises(ValidationError, match="expected a table"):
        from_table([{"a": 1}], "m: map(string, float)")
    with pytest.raises(ValidationError, match="a map takes one row"):
        from_table([{"a": 1}, {"a": 2}], "m: map(string, float)")


def with_columns(text, *titles):
    return attrs.evolve(signature(text), constraints=Constraints(columns={"X": titles}))


@pytest.mark.parametrize(
    "columns",
    [
        {"B": [2], "other": [0], "a": [1]},
        {"X": [0], "a": [1], "b": [2]},
        {"X": [[1, 2]], "a": [0], "b": [0]},
    ],
)
def test_stated_columns_are_found_by_name_unless_a_column_holds_the_rows(columns):
    feeds = feeds_from_table(pa.table(columns), with_columns(MATRIX, "a", "b"))
    assert as_lists(feeds) == {"X": [[1, 2]]}


@pytest.mark.parametrize(
    ("titles", "message"),
    [
        (["height", "wdith"], "X: expected the column 'width', got none; did you mean 'wdith'"),
        (["height", "z"], "X: expected the column 'width', got none; the columns are 'height', 'z'"),
        (["height", "Width", "WIDTH"], "X: expected one column for 'width', got columns 'Width', 'WIDTH'"),
    ],
)
def test_a_stated_column_that_is_not_found_is_the_one_problem(titles, message):
    table = pd.DataFrame([[1] * len(titles)], columns=titles)
    with pytest.raises(ValidationError, match=f"^{message}"):
        feeds_from_table(table, with_columns(MATRIX, "width", "height"))


def test_the_value_of_a_matrix_input_may_be_a_table_of_its_stated_columns():
    stated = with_columns("X: float[n,2]; w: float[?]", "a", "b")
    assert validate({"X": pa.table({"b": [2], "c": [0], "a": [1]}), "w": [1]}, stated) == {"n": 1}
