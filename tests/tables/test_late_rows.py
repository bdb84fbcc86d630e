"""What the first rows settle, a later row does not overturn in silence."""

import json
import math
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from onnxbind import FormatError, Session, ValidationError
from tests.sessions.models import passing_through
from tests.tables.reading import both_ways, in_batches, in_small_blocks, whole, with_notes

PAIR = "a: double[?]; b: double[?]"

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True, params=[1, 1000])
def short_opening(request):
    """The opening is a header and two rows of CSV, or one line of JSON."""
    with in_small_blocks(request.param, opening_rows=3), mock.patch("onnxbind.tables._records._PART", 1):
        yield


@both_ways
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1.500|1 1|2,5 1|1", [1500, 1, 1]),
        ("1|1 1|1 1|2,5 1.500|1", [1, 1, 1, 1500]),
        ("1|1 1|1 1.500|2,5", [1, 1, 1500]),
        ("1|1 1|1 2,5|1 1.500|1", [1, 1, 2.5, 1500]),
        ("1.500|1 1|1 1|2.5 2.5|1", [1.5, 1, 1, 2.5]),
        ("1.500|1 1|2.5 1|1 1,500|1", [1.5, 1, 1, 1500]),
        ("1|2,5 1|1 2.5|1 1.500|1", [1, 1, 2.5, 1.5]),
        ("1|2，5 1．500|1", [1, 1500]),
    ],
)
def test_a_doubtful_number_is_read_by_the_opening_and_the_rows_above(read, saved, rows, expected):
    assert read(saved("a|b\n" + rows.replace(" ", "\n")), PAIR)["a"] == expected


@both_ways
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.500|1 1|1 1|2,5", "'2,5' in line 4 has another decimal mark than '1.500' in line 2 .*--decimal"),
        ("1.500|1 1|1 2,5|1", "'2,5' in line 4 has another decimal mark than '1.500' in line 2"),
        ("1.500|2,5 1|1 2.5|1", "'2.5' in line 4 has another decimal mark than '1.500' in line 2"),
        ("1|1 1|1 1.500|1 1,500|1 2.5|1", "'1,500' in line 5 is ambiguous"),
    ],
)
def test_a_number_that_would_change_one_above_asks_for_the_mark(read, saved, rows, message):
    with pytest.raises(FormatError, match=message):
        read(saved("a|b\n" + rows.replace(" ", "\n")), PAIR)


@both_ways
def test_a_given_mark_is_not_overturned(read, saved):
    assert read(saved("a|b\n1.500|1\n1|1\n1|2,5"), PAIR, decimal=",") == {"a": [1500, 1, 1], "b": [1, 1, 2.5]}
    with pytest.raises(ValidationError, match="in line 3, '2.5' is not a number"):
        read(saved("a|b\n2,5|1\n2.5|1"), PAIR, decimal=",")


@both_ways
def test_spaces_are_padding_only_if_every_row_has_them(read, saved):
    text = 'n,s\n1, a\n2, b\n3, c \n4,\n,\n5," d"\n'
    assert with_notes(read, saved(text), "s: string[?]")[0] == {"s": ["a", "b", "c", "", "", " d"]}
    with pytest.raises(FormatError, match="line 8 has no space before its cell in the column 's'"):
        with_notes(read, saved(text + "6,e\n"), "s: string[?]")


@both_ways
def test_a_late_value_in_a_blank_first_column_is_refused(read, saved):
    with pytest.raises(FormatError, match="line 4 has a value in column 1, which has no title"):
        read(saved(",1,2\n,3,4\n,5,6\n7,8,9\n"), "X: float[?,2]")


@both_ways
def test_the_header_of_a_joined_file_may_have_quotes_and_a_byte_order_mark(read, saved):
    text = 's,t\na,b\n\ufeffs,t\nc,d\n"s","t"\ns,u\n'
    assert with_notes(read, saved(text), "s: string[?]")[0] == {"s": ["a", "c", "s"]}


@both_ways
def test_a_row_of_no_break_spaces_is_blank(read, saved):
    assert with_notes(read, saved("a,b\n1,2\n\xa0,\u3000\n"), PAIR)[0] == {"a": [1], "b": [2]}


@both_ways
@pytest.mark.parametrize("ending", ["", "\x1a", "\n\0\0", "\r\n\x1a"])
def test_a_nul_that_ends_the_last_cell_stays(read, saved, ending):
    assert with_notes(read, saved("s\n\0\0\na\0" + ending), "s: string[?]")[0] == {"s": ["\0\0", "a\0"]}


@both_ways
def test_a_fence_is_left_out_however_long_the_table(read, saved):
    assert read(saved("```csv\ns\n" + "`a`\n" * 300 + "```\n"), "s: string[?]") == {"s": ["`a`"] * 300}


@both_ways
def test_a_row_past_the_limit_is_refused(read, saved):
    path = saved('s\na\n"' + "b\n" * 2000)
    with (
        mock.patch("onnxbind.tables._csv._rows._LONGEST_ROW", 100),
        pytest.raises(FormatError, match="line 3 does not end within .* is a quote left open"),
    ):
        read(path, "s: string[?]")


def json_lines(saved, *records):
    return saved("\r".join(map(json.dumps, records)), "t.jsonl")


@both_ways
def test_a_late_key_that_no_input_takes_is_left_out(read, saved):
    path = json_lines(saved, {"a": 1, "b": 2}, {"note": "x", "b": 4, "a": 3})
    assert read(path, PAIR) == {"a": [1, 3], "b": [2, 4]}


@both_ways
@pytest.mark.parametrize(
    ("declared", "late", "key"),
    [
        ("X: float[?,?]", {"a": 3, "b": 4, "c": 5}, "c"),
        (PAIR, {"note": "x", "A": 3, "b": 4}, "A"),
    ],
)
def test_a_late_key_that_the_model_would_take_is_refused(read, saved, declared, late, key):
    path = json_lines(saved, {"a": 1, "b": 2}, late)
    with pytest.raises(ValidationError, match=f"line 2: expected the columns .* got the new column '{key}'"):
        read(path, declared)


def test_a_late_key_of_an_optional_input_is_refused(saved):
    path = json_lines(saved, {"a": 1}, {"a": 3, "c": 5})
    with pytest.raises(ValidationError, match="got the new column 'c'"):
        whole(path, "a: float[?]; c: optional(float[?])")


def test_a_late_key_is_named_by_its_own_line(saved):
    path = json_lines(saved, {"a": 1, "note": "-" * 99}, {"a": 2}, {"a": 3}, {"A": 4})
    with mock.patch("onnxbind.tables._records._PART", 99), pytest.raises(ValidationError, match="line 4: "):
        in_batches(path, "a: float[?]")


def test_a_late_key_with_a_fill_reaches_the_model(saved):
    path = json_lines(saved, {"a": 1}, {"a": 2, "b": 5})
    assert in_batches(path, PAIR, fill={"b": 0}) == {"a": [1, 2], "b": [0, 5]}


def test_the_fullest_record_gives_the_order_of_a_matrix():
    fill = {"a": 0, "b": 0}
    assert in_batches([{"b": 2}, {"a": 3, "b": 4}], "X: float[?,2]", fill=fill) == {"X": [[0, 2], [3, 4]]}
    with pytest.raises(ValidationError, match="got the column 'a'; the table does not show its place"):
        in_batches([{"b": 2}, {"a": 3}], "X: float[?,2]", fill=fill)


def test_a_fill_does_not_hide_a_key_in_another_case():
    assert in_batches([{"a": 1, "B": 5}, {"a": 2}], PAIR, fill={"b": 0})["b"] == [5, 0]


@both_ways
def test_a_key_that_a_late_record_lacks_is_missing(read, saved):
    values, notes = with_notes(read, json_lines(saved, {"a": 1, "b": 2}, {"a": 3}), PAIR)
    np.testing.assert_equal(values["b"], [2, math.nan])
    assert notes == ["column 'b', first in line 2: a missing value, read as NaN"]


@both_ways
def test_a_fault_in_a_line_of_json_names_the_line(read, saved):
    with pytest.raises(FormatError, match="t.jsonl: line 2: the key 'a' is given twice"):
        read(saved('{"a": 1, "b": 2}\n{"a": 1, "a": 2}', "t.jsonl"), PAIR)


def test_frames_are_matched_by_title():
    frames = [pd.DataFrame({"p": [1], "q": [2]}), pd.DataFrame(), pa.table({"q": [4], "p": [3.5]})]
    assert in_batches(iter(frames), "X: float[?,2]") == {"X": [[1, 2], [3.5, 4]]}


@pytest.mark.parametrize(("titles", "count"), [(["a"], "none"), (["a", "b", "b"], "2")])
def test_a_frame_needs_each_column_once(titles, count):
    frames = [pa.table({"a": [1], "b": [2]}), pa.table([[1]] * len(titles), names=titles)]
    with pytest.raises(ValidationError, match=f"^row 2: expected one column 'b', .* got {count}"):
        in_batches(frames, PAIR)


@pytest.mark.parametrize("table", [{"X": [None, [1]]}, pa.table({"X": [None, [1]]})])
def test_a_missing_first_cell_does_not_hide_a_column_of_lists(table):
    with pytest.raises(ValidationError, match="^row 1, "):
        Session(passing_through(X="float[?,1]")).run_table(table, batch_size=1)
