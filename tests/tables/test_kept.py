"""A kept column comes out as it went in, or is refused."""

import csv
import datetime
import json
import math
import uuid
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from onnxbind import UnsupportedError, ValidationError
from onnxbind.tables import write_table
from tests.tables.reading import echo, in_batches

pytest.importorskip("pyarrow", "19", reason="older ones lack the UUID and JSON types")

X = "x: float[?]"
NOON = datetime.datetime(2024, 1, 2, 12)
EAST = datetime.timezone(datetime.timedelta(hours=1))
KEY = uuid.UUID(int=7)


def kept(table, **arguments):
    return in_batches(table, X, keep=["id"], **arguments)["id"]


def records(ids):
    return [{"x": 1, "id": each} for each in ids]


def frames(*columns):
    return iter([pa.table({"x": [1] * len(column), "id": column}) for column in columns])


@pytest.mark.parametrize(
    "ids",
    [
        [None, None, 7],
        [1, 2, 2.5],
        [math.nan, 1.5, None],
        [True, None],
        [b"\xff", b"a"],
        [[1], [], [2, None]],
        [{"a": 1}, {"a": None}],
        [Decimal("1.5"), Decimal("100.25")],
        [NOON.replace(tzinfo=EAST), None],
        [np.int64(1), np.int64(2)],
    ],
)
def test_a_column_of_python_objects_does_not_depend_on_the_batch_size(ids):
    np.testing.assert_equal(kept(records(ids), batch_size=1), ids)


def test_arrays_and_missing_markers_become_lists_and_nulls():
    assert kept(records([np.array([1, 2]), pd.NA])) == [[1, 2], None]
    assert kept(pd.DataFrame({"x": [1, 2], "id": pd.Series(["a", math.nan], dtype=object)})) == ["a", None]


def test_an_object_keeps_each_of_its_keys():
    assert kept(records([{"a": 1}, {"b": 2}]), batch_size=1) == [{"a": 1, "b": None}, {"a": None, "b": 2}]


@pytest.mark.parametrize(
    "ids",
    [
        [1, 2, "007"],
        [True, False, 2],
        [1.5, 2.5, True],
        [0.5, 1.5, 2**53 + 1],
        ["a", "b", b"c"],
        [NOON.date(), None, NOON],
        [NOON.replace(tzinfo=EAST), None, NOON.replace(tzinfo=datetime.UTC)],
        [[1], [2], {3}],
    ],
)
def test_a_cell_that_would_change_is_refused_by_its_row(ids):
    with pytest.raises(ValidationError, match=r"^row \d, column 'id': expected values of one type"):
        kept(records(ids))


@pytest.mark.parametrize("cell", ["\ud800", 2**70, object()])
def test_a_cell_that_arrow_cannot_hold_is_refused(cell):
    with pytest.raises(ValidationError, match="^row 2, column 'id': expected a value that a table can hold"):
        kept(records([None, cell, None]))


@pytest.mark.parametrize(
    ("first", "later"),
    [(1, "007"), (True, 2), (1, 2.0), ("a", 1), ({"a": 1}, {"a": 1, "b": 2}), ([1], [1.5]), ({"a": 1}, [1])],
)
def test_a_later_line_of_another_type_is_refused(saved, first, later):
    path = saved("\n".join(map(json.dumps, records([first, later]))), "t.jsonl")
    with (
        mock.patch("onnxbind.tables._records._PART", 1),
        pytest.raises(ValidationError, match="line 2, column 'id': expected values of one type"),
    ):
        kept(path)


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [
        (pa.array([1]), pa.array([2], pa.int8()), [1, 2]),
        (pa.array([1.5]), pa.array([2]), [1.5, 2]),
        (pa.array(["a"]), pa.array(["007"], pa.large_string()), ["a", "007"]),
        (pa.array([None]), pa.array(["007"]), [None, "007"]),
        (pa.array([1]), pa.array([None]), [1, None]),
    ],
)
def test_a_later_frame_may_hold_the_same_values_in_another_type(first, later, expected):
    assert kept(frames(first, later)) == expected


def test_a_later_frame_may_have_more_categories():
    ids = [["a"], list(map(str, range(200)))]
    assert kept(pd.DataFrame({"x": 1, "id": pd.Categorical(each)}) for each in ids) == ids[0] + ids[1]
    narrow = pa.array(ids[0], pa.dictionary(pa.int8(), pa.string()))
    with pytest.raises(ValidationError, match="column 'id': expected values of one type"):
        kept(frames(narrow, pa.array(ids[1])))


def test_a_later_frame_whose_values_do_not_fit_is_refused():
    with pytest.raises(ValidationError, match=r"^row 3, column 'id': .* \(int8\), to keep, got 300"):
        kept(frames(pa.array([1], pa.int8()), pa.array([2, 300, 4])))


def test_quoted_cells_keep_their_line_ends_and_spaces(saved):
    ids = ["a\r\nb", "p\rq", " r ", "s\0", " t"]
    text = "x,id\r\n" + "".join(f'1,"{each}"\r\n' for each in ids)
    assert kept(saved(text)) == ids
    assert kept(saved(text.replace("x,id", "x,id "))) == ids


def test_spaces_in_a_kept_column_are_padding_only_under_a_padded_title(saved):
    assert kept(saved("x,id\n1, 007\n2, 008\n")) == [" 007", " 008"]
    assert kept(saved("x, id\n1, 007 \n2,   \n3,008\n")) == ["007", "", "008"]


@pytest.mark.parametrize("dtype", ["U3", "S3", np.dtypes.StringDType()])
def test_numpy_text_keeps_its_nuls(dtype):
    table = {"s": np.array(["a\0b", "c"], dtype)}
    assert in_batches(table, "s: string[?]") == {"s": ["a\0b", "c"]}


def written(column, path):
    write_table(echo(X).run_table(pa.table({"x": [1], "id": column}), keep=["id"]), path)
    with open(path, newline="", encoding="utf-8") as file:
        return (next(csv.DictReader(file)) if path.suffix == ".csv" else json.load(file))["id"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(["a\r\n\0b"]), "a\r\n\0b"),
        (pa.array(["é".encode()]), "é"),
        (pa.array([b"ab"], pa.binary(2)), "ab"),
        (pa.array(["ab"], pa.string_view()), "ab"),
        (pa.array([b"ab"]).dictionary_encode(), "ab"),
        (pa.array([KEY.bytes], pa.uuid()), str(KEY)),
        (pa.array(["[1]"], pa.json_()), "[1]"),
        (pa.array([10**18 + 1], pa.timestamp("ns")), "2001-09-09 01:46:40.000000001"),
        (pa.array([1], pa.time64("ns")), "00:00:00.000000001"),
        (pa.array([datetime.timedelta(minutes=25)]), "0:25:00"),
        (pa.array([b"--", b"ab"], pa.binary(2))[1:], "ab"),
        (pa.array([NOON.date()]), "2024-01-02"),
        (pa.array([Decimal("1.10")]), "1.10"),
    ],
)
def test_a_kept_cell_is_written_as_its_text(tmp_path, name, column, expected):
    assert written(column, tmp_path / name) == expected


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(4), pa.string_view(), pa.json_()])
def test_no_kind_of_text_becomes_a_formula(tmp_path, kind):
    assert written(pa.array(["=1+1"], kind), tmp_path / "out.csv") == "'=1+1"


def test_json_lines_spell_what_a_nested_cell_holds(tmp_path):
    column = pa.array([{"raw": [b"a"], "on": NOON.date(), "n": math.inf, "t": datetime.timedelta(seconds=1)}])
    expected = {"raw": ["a"], "on": "2024-01-02", "n": "Infinity", "t": "0:00:01"}
    assert written(column, tmp_path / "out.jsonl") == expected
    pairs = pa.array([[("k", b"v")]], pa.map_(pa.string(), pa.binary()))
    assert written(pairs, tmp_path / "out.jsonl") == [["k", "v"]]


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (pa.array([b"\xff"]), ["out.csv", "out.jsonl"]),
        (pa.array([[b"\xff"]]), ["out.csv", "out.jsonl"]),
        (pa.array([[1]], pa.list_(pa.time64("ns"))), ["out.jsonl"]),
        (pa.array(pd.Series(pd.period_range("2024-01", periods=1, freq="M"))), ["out.csv", "out.jsonl"]),
        (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), ["out.csv", "out.jsonl", "out.parquet"]),
        (pa.array([{}]), ["out.parquet"]),
        (pa.array(pd.Series(pd.cut([1], 2))), ["out.csv", "out.jsonl"]),
        (pa.array([1_700_000_000_000], pa.timestamp("s")), ["out.csv", "out.jsonl"]),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_its_column(tmp_path, column, names):
    for name in names:
        with pytest.raises(UnsupportedError, match="the column 'id' holds"):
            written(column, tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_parquet_keeps_the_type_of_a_kept_column(tmp_path):
    columns = {"key": pa.array([KEY.bytes], pa.uuid()), "at": pa.array([1], pa.timestamp("ns", "UTC"))}
    table = pa.table({**columns, "x": pa.array([1], pa.float32())})
    write_table(echo(X).run_table(table, keep=list(columns)), tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet") == table


def test_each_batch_of_parquet_stores_only_its_own_categories(tmp_path):
    ids = [None, *(f"{number * 7919 % 4001:05}" for number in range(1, 4000))]
    sizes = []
    for column in (pd.Series(ids), pd.Categorical(ids, ordered=True)):
        results = echo(X).run_table(pd.DataFrame({"x": 1, "id": column}), keep=["id"], batch_size=200)
        write_table(results, tmp_path / "out.parquet")
        assert parquet.read_table(tmp_path / "out.parquet")["id"].to_pylist() == ids
        sizes.append((tmp_path / "out.parquet").stat().st_size)
    assert sizes[1] < 2 * sizes[0]


def test_a_json_number_that_a_double_would_change_is_refused(saved):
    assert kept(saved('{"x": 1, "id": 1e22}', "t.jsonl")) == [1e22]
    with pytest.raises(ValidationError, match="line 1, column 'id'"):
        kept(saved('{"x": 1, "id": 12345678901234567890.5}', "t.jsonl"))


def test_a_spread_list_does_not_take_the_title_of_a_kept_column(tmp_path):
    results = echo("X: float[?,2]").run_table({"X": [[1, 2]], "X.1": ["a"]}, keep=["X.1"])
    with pytest.raises(UnsupportedError, match="two columns of the CSV file would have the title 'X.1'"):
        write_table(results, tmp_path / "out.csv")
