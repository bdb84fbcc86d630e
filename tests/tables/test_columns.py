"""DataFrames and CSV text as feeds."""

import csv
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import FormatError, ValidationError
from onnxbind.tables import CsvChoices, TableRequest, feeds_from_csv
from onnxbind.values import feeds_from_table, validate
from tests.notation import signature

COLUMNS = "age: int64[?,1]; fare__EUR_: float[?,1]; city: string[?]"
CLEAN = {"age": [[31], [4]], "fare__EUR_": [[1234.5], [0.25]], "city": ["São Paulo", "007"]}
MATRIX = "X: float[?,2]"


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def as_lists(feeds):
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in feeds.items()}


def from_table(table, text):
    return as_lists(feeds_from_table(table, signature(text)))


def test_columns_go_by_name_in_any_order_and_from_any_library(pd):
    pa = pytest.importorskip("pyarrow")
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
        ({"a": [1], "A": [2]}, "A: int8[?]; a: int8[?]", {"A": [2], "a": [1]}),
        ({"a": [1], "b": [2]}, "m: map(string, float)", {"m": {"a": 1, "b": 2}}),
        ({"a": [1, 2]}, "m: seq(map(string, float))", {"m": [{"a": 1}, {"a": 2}]}),
    ],
)
def test_layouts(pd, columns, text, expected):
    assert from_table(pd.DataFrame(columns), text) == expected


@pytest.mark.parametrize(
    ("titles", "text", "message"),
    [
        (["a.b", "a b", "c"], "a_b: int8[?]; c: int8[?]", "columns 'a.b', 'a b'; the match is ambiguous"),
        (["c", "c", "d"], "c: int8[?]; d: int8[?]", "ambiguous"),
        (["a b", "c", "d"], "AB: int8[?]; Ab: int8[?]", "ambiguous among inputs 'AB', 'Ab'"),
        (["X", "Y", "Z"], "X: float[?,?]", "it could take the column 'X', or all of them"),
        (["a", "b", "c"], MATRIX, "got 3 columns .* it takes 2 columns"),
        (["a", "wieght", "c"], "a: int8[?]; weight: int8[?]", "column is missing; did you mean 'wieght'"),
        (["a", "a", "c"], "m: seq(map(string, float))", "two columns have the same name"),
    ],
)
def test_a_table_that_does_not_settle_the_match_is_refused(pd, titles, text, message):
    with pytest.raises(ValidationError, match=message):
        from_table(pd.DataFrame([[1, 2, 3]], columns=titles), text)


def test_all_faults_of_a_table_come_in_one_error(pd):
    with pytest.raises(ValidationError) as caught:
        validate(pd.DataFrame({"age": [1.5], "city": [None]}), signature(COLUMNS))
    assert sorted(problem.path for problem in caught.value.problems) == ["age", "city", "fare__EUR_"]


def read_csv(text, signature, **choices):
    notes = []
    feeds, problems = feeds_from_csv(text, TableRequest(signature), CsvChoices(**choices), notes.append)
    return feeds, problems, notes


def from_csv(text, declared, **options):
    feeds, problems, _ = read_csv(text, signature(declared), **options)
    if problems:
        raise ValidationError(problems)
    return as_lists(feeds)


@pytest.mark.parametrize(
    "text",
    [
        "age,fare (EUR),city\n31,1234.5,São Paulo\n4,0.25,007\n",
        "age;fare (EUR);city\n31;1.234,5;São Paulo\n4;0,25;007",
        'age,fare (EUR),city\n31,"1,234.5",São Paulo\n4.0,2.5E-1,007',
        'age,fare (EUR),city\n31,"1\u202f234,5",São Paulo\n+4,",25",007',
        "sep=;\nage;fare (EUR);city\n31;1'234.50;São Paulo\n4;0.25;007",
        "city\t AGE \tFare EUR\tid\nSão Paulo\t31\t1234.5\tx\n007\t4\t0.25\t\n",
        "Age, by city,,\n\n,,\nage,fare (EUR),city,\n\n31,1234.5,São Paulo,\n,,\n4,0.25,007,\n\n",
        'age, fare (EUR), city\n31, 1234.5, "São Paulo"\n4, 0.25, "007"',
        "age | fare (EUR) | city     \n31  | 1234.5 | São Paulo\n4   | 0.25   | 007      ",
        ",age,fare (EUR),city\n0,31,1234.5,São Paulo\n,age,fare (EUR),city\n0,4,0.25,007",
    ],
)
def test_csv_as_people_save_it(text):
    assert from_csv(text, COLUMNS) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,4.125",
        "a,b\n1.5,2\n3,4.125",
        "1,5;2\n3;4,125",
        "Measurements 2024\n\nlength, cm;width, cm\n1,5;2\n3;4,125",
        "Measurements\n1.5,2\n3,4.125",
        ",a,b\n0,1.5,2\n1,3,4.125",
        ",0,1\n0,1.5,2\n1,3,4.125",
        ",1.5,2,\n,3,4.125,",
        "a,b\n1.5,2\n3,4.125,,",
    ],
)
def test_a_matrix_with_or_without_a_header(text):
    assert from_csv(text, MATRIX) == {"X": [[1.5, 2], [3, 4.125]]}


def test_text_keeps_its_commas_quotes_spaces_and_lines():
    assert from_csv('text\n"a, ""b""\nc"\n d \nNA', "text: string[?]") == {"text": ['a, "b"\nc', " d ", "NA"]}
    assert from_csv("text\ngood, not great\nbad", "text: string[?]") == {"text": ["good, not great", "bad"]}


@pytest.mark.parametrize("text", [" Oslo", "New\xa0York", "Ko\u0308ln", "Oslo\0"])
def test_text_that_only_looks_like_another_is_kept_and_pointed_out(text):
    feeds, _, (note,) = read_csv(f"city\nRome\n{text}", signature("city: string[?]"))
    assert (feeds["city"][1], note.startswith("column 'city', line 3: text with")) == (text, True)


def test_a_cell_may_hold_a_long_document():
    assert from_csv("text\n" + "a" * 200_000, "text: string[?]") == {"text": ["a" * 200_000]}


def test_integers_are_read_exactly_and_words_as_numbers():
    feeds = from_csv(
        "n,b,f\n9007199254740993,TRUE,-inf\n\u2212\uff11,0,NaN", "n: int64[?]; b: bool[?]; f: double[?]"
    )
    np.testing.assert_equal(feeds, {"n": [2**53 + 1, -1], "b": [True, False], "f": [-math.inf, math.nan]})


def test_what_is_assumed_is_said():
    feeds, problems, notes = read_csv("Title\nage,fare (EUR),city\n1,,\n", signature(COLUMNS))
    assert (np.isnan(feeds["fare__EUR_"]).all(), feeds["city"].tolist(), problems) == (True, [""], [])
    assert notes == [
        "line 1 above the table taken as a title",
        "column 'fare (EUR)', line 3: an empty cell, read as NaN",
        "column 'city', line 3: an empty cell, read as empty text",
    ]


@pytest.mark.parametrize(
    ("text", "message", "option", "expected"),
    [
        ('a,b\n"1,500",2', "'1,500' in line 2 is ambiguous", {"decimal": "."}, [[1500, 2]]),
        ("a;b\n1.500;2", "'1.500' in line 2 is ambiguous", {"decimal": ","}, [[1500, 2]]),
        ("a;b\n1,500;2", "'1,500' in line 2 is ambiguous", {"decimal": ","}, [[1.5, 2]]),
        ("0,1\n2,3", "line 1 may be a header or data", {"header": True}, [[2, 3]]),
        ("0,1\n2,3", "line 1 may be a header or data", {"header": False}, [[0, 1], [2, 3]]),
        ("size,2024\n2,3", "line 1 may be a header or data", {"header": True}, [[2, 3]]),
    ],
)
def test_an_ambiguous_file_asks_for_the_option_that_settles_it(text, message, option, expected):
    with pytest.raises(FormatError, match=message):
        from_csv(text, MATRIX)
    assert from_csv(text, MATRIX, **option) == {"X": expected}


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ("1.5,2,x", ValidationError, "in line 2, 1.5 is not a whole number"),
        ("1,2,x\n,2,x", ValidationError, "in line 3, the cell is empty"),
        ("1,€2,x", ValidationError, "'€2' is not a number"),
        ("1_0,2,x", ValidationError, "'1_0' is not a number"),
        ("1,1e999,x", ValidationError, "too large for float"),
        ("1,2,x\n1,1e39,x", ValidationError, "in line 3, .* outside the range of float"),
        ("1,2,5,x", FormatError, "line 2 has 4 cells under a header of 3"),
        ("1,2", FormatError, "line 2 ends after cell 2 of 3"),
        ('1,2,"x\n3,4,y', FormatError, "line 2 is not valid CSV"),
        ('1,"2,5",x\n1,2.5,x', FormatError, "mixes decimal points and commas"),
    ],
)
def test_a_bad_row_is_named_by_its_line(rows, error, message):
    with pytest.raises(error, match=message):
        from_csv(f"age,fare (EUR),city\n{rows}", COLUMNS)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from([*',,;\n\n"\t .01', "age", "city", "fare EUR", "1,5", "sep=", "\0"]), max_size=14
    ),
    st.sampled_from([COLUMNS, MATRIX, "city: string[?]", "m: map(string, float)", "x:", "s: seq(float)", ""]),
    st.sampled_from([None, True, False]),
)
def test_any_text_is_read_or_refused_with_our_error(pieces, declared, header):
    try:
        feeds, problems, _ = read_csv("".join(pieces), signature(declared), header=header)
    except FormatError:
        return
    assert problems or feeds.keys() == signature(declared).inputs.keys()


def test_a_long_cell_is_read_and_the_csv_module_left_as_it_was():
    before = csv.field_size_limit()
    cell = "x" * (before + 1)
    assert from_csv(f"text\n{cell}\n", "text: string[?]") == {"text": [cell]}
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [
        ('text\na\n""\nb\n', "text: string[?]", ["a", "", "b"]),
        ("x\n1\n\n3\n\n", "x: float[?]", [1, math.nan, 3]),
        ("a,b\n1,2\n,\n3,4\n", MATRIX, [[1, 2], [math.nan, math.nan], [3, 4]]),
    ],
)
def test_a_row_of_missing_values_keeps_its_place(text, declared, expected):
    feeds, _, notes = read_csv(text, signature(declared))
    np.testing.assert_equal(next(iter(feeds.values())).tolist(), expected)
    assert notes[0].startswith("line 3: a blank row, read as missing values; --blank-rows skip")
    feeds, _, notes = read_csv(text, signature(declared), blank_rows="skip")
    assert (next(iter(feeds.values())).tolist(), notes) == (expected[::2], [])


@pytest.mark.parametrize(("text", "declared"), [("a,b\n1,2\n,\n", MATRIX), ("n\n1\n\n2", "n: int64[?]")])
def test_a_blank_row_that_is_left_out_is_pointed_out(text, declared):
    assert read_csv(text, signature(declared))[2] == [
        "line 3: a blank row, left out; --blank-rows keep reads it as missing values"
    ]


@pytest.mark.parametrize("odd", ["10", "Text!", "text"])
@pytest.mark.parametrize("header", [None, True])
def test_no_cell_of_a_text_column_makes_the_rows_above_it_a_title(odd, header):
    rows = ["good film", "too long", odd, "awful"]
    assert from_csv("\n".join(["review", *rows]), "text: string[?]", header=header) == {"text": rows}
