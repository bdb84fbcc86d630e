"""What stands far down in a file is treated as it would be at the top."""

import itertools
import json
import math
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from onnxbind import FormatError, ValidationError
from onnxbind.tables import CsvChoices, TableRequest, TableSource, one_block
from tests.notation import signature
from tests.tables.reading import both_ways, echo, in_batches, with_notes

TYPES = "n: int64[?]; x: float[?]; s: string[?]"
NOTE = "p" * 60
PLAIN = f"1,2.5,a,{NOTE}\n"
ROWS = 1500  # More than the layout is found on.
LINE = ROWS + 2
MEGABYTES = 3 << 20  # More than is read at a time.

pytestmark = pytest.mark.filterwarnings("error")


def among_plain_rows(row, header="n,x,s,note", plain=PLAIN):
    return f"{header}\n{plain * ROWS}{row}\n{plain * ROWS}"


def odd_rows(values):
    """Those between the plain ones."""
    return [list(row) for row in zip(*values.values(), strict=True)][ROWS:-ROWS]


@pytest.mark.parametrize(
    ("row", "expected", "note"),
    [
        ("7,1e-1,007,", [[7, np.float32(0.1), "007"]], None),
        ('7,"1,234.5","b,""c""\n\nd",', [[7, 1234.5, 'b,"c"\n\nd']], None),
        ("7.0, 3 ,b,", [[7, 3, "b"]], None),
        ("TRUE,nan,b,", [[1, math.nan, "b"]], None),
        ("9007199254740993,-inf,b,", [[2**53 + 1, -math.inf, "b"]], None),
        ("7,3,b,,,", [[7, 3, "b"]], None),
        ("", [], None),
        ("7,,b,", [[7, math.nan, "b"]], f"column 'x', line {LINE}: an empty cell, read as NaN"),
        ("7,3,,", [[7, 3, ""]], f"column 's', line {LINE}: an empty cell, read as empty text"),
        ("7,3,b ,", [[7, 3, "b "]], f"column 's', line {LINE}: text with outer spaces"),
        (",,,", [], f"line {LINE}: a blank row, left out"),
        ("n,x,s,note", [], f"line {LINE}: the header again"),
    ],
)
def test_an_odd_row_among_plain_ones(saved, row, expected, note):
    values, notes = with_notes(in_batches, saved(among_plain_rows(row)), TYPES)
    np.testing.assert_equal(odd_rows(values), expected)
    assert len(notes) == (0 if note is None else 1)
    assert all(each.startswith(note) for each in notes)


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ("0x10,3,b,", ValidationError, "'0x10' is not a number"),
        ("0X10,3,b,", ValidationError, "'0X10' is not a number"),
        (",3,b,", ValidationError, "the cell is empty"),
        ("1.5,3,b,", ValidationError, "1.5 is not a whole number"),
        ("7,1e39,b,", ValidationError, "outside the range of float"),
        ("7,1e999,b,", ValidationError, "too large for float"),
        ("7,nan(1),b,", ValidationError, "is not a number"),
        ('7,"2,5",b,', FormatError, "mixes decimal points and commas"),
        ('7,3,"b"c,', FormatError, "is not valid CSV"),
        ("7,3,b", FormatError, "ends after cell 3 of 4"),
        ("7,3,b,c,d", FormatError, "has 5 cells under a header of 4"),
    ],
)
def test_a_bad_row_among_plain_ones_is_named(saved, row, error, message):
    with pytest.raises(error, match=message) as caught:
        in_batches(saved(among_plain_rows(row)), TYPES)
    assert f"line {LINE}" in str(caught.value)


def test_a_late_value_under_no_title_is_refused(saved):
    text = among_plain_rows("7,lost,3,b,", "n,,x,s,note", f"1,,2.5,a,{NOTE}\n")
    with pytest.raises(FormatError, match=f"line {LINE} has a value in column 2, which has no title"):
        in_batches(saved(text), TYPES)


def test_a_kind_of_oddity_is_warned_of_once(saved):
    text = among_plain_rows("n,x,s,note") + "n,x,s,note\n"
    _, notes = with_notes(in_batches, saved(text), TYPES)
    assert len(notes) == 1


def test_a_late_header_above_text_alone_is_left_out(saved):
    values, notes = with_notes(in_batches, saved(among_plain_rows("n,x,s,note")), "s: string[?]")
    assert values == {"s": ["a"] * 2 * ROWS}
    assert len(notes) == 1


@pytest.mark.parametrize(("cell", "expected"), [("3,25", 3.25), ("1.500", 1500), ("1,500", 1.5)])
def test_decimal_commas_hold_to_the_end(saved, cell, expected):
    text = among_plain_rows(f"7;{cell};b;", "n;x;s;note", f"1;2,5;a;{NOTE}\n")
    assert in_batches(saved(text), TYPES)["x"] == [2.5] * ROWS + [expected] + [2.5] * ROWS


def test_a_late_mark_that_would_change_the_rows_above_is_refused(saved):
    text = among_plain_rows("7\t2,5\tb\t", "n\tx\ts\tnote", f"1\t1.500\ta\t{NOTE}\n")
    with pytest.raises(FormatError, match=f"'2,5' in line {LINE} has another decimal mark.*--decimal"):
        in_batches(saved(text), TYPES)


def test_a_late_decimal_point_among_decimal_commas_is_refused(saved):
    text = among_plain_rows("7;2.5;b;", "n;x;s;note", f"1;2,5;a;{NOTE}\n")
    with pytest.raises(FormatError, match=f"mixes decimal points and commas.*'2.5' in line {LINE}"):
        in_batches(saved(text), TYPES)


@pytest.mark.parametrize(("blank_rows", "count"), [("skip", 0), ("keep", 1)])
def test_a_late_empty_line_in_a_table_of_one_column(saved, blank_rows, count):
    path = saved(among_plain_rows("", "s", f"{NOTE}\n"))
    values, _ = with_notes(in_batches, path, "s: string[?]", blank_rows=blank_rows)
    assert len(odd_rows(values)) == count


def test_a_late_number_that_could_be_read_either_way_is_refused(saved):
    text = among_plain_rows("7;1.500;b;", "n;x;s;note", f"1;2;a;{NOTE}\n")
    with pytest.raises(FormatError, match=f"'1.500' in line {LINE} is ambiguous"):
        in_batches(saved(text), TYPES)


def test_empty_cells_all_the_way_down_have_one_warning_for_each_column(saved):
    path = saved(among_plain_rows("7,3,b,", plain=f"1,,,{NOTE}\n"))
    values, notes = with_notes(in_batches, path, TYPES)
    np.testing.assert_equal(values["x"], [math.nan] * ROWS + [3] + [math.nan] * ROWS)
    assert values["s"] == [""] * ROWS + ["b"] + [""] * ROWS
    assert len(notes) == 2


@pytest.mark.parametrize("declared", ["x: float[?]", "s: string[?]"])
@pytest.mark.parametrize(("blank_rows", "count"), [("skip", 0), ("keep", 1)])
def test_a_blank_row_among_rows_with_gaps(saved, declared, blank_rows, count):
    path = saved(among_plain_rows(",,,", plain=f"1,,,{NOTE}\n"))
    values, _ = with_notes(in_batches, path, declared, blank_rows=blank_rows)
    assert len(odd_rows(values)) == count


def test_a_fill_reaches_every_row(saved):
    path = saved(among_plain_rows("7,nan,b,", plain=f",,,{NOTE}\n"))
    values = in_batches(path, TYPES, fill={"n": 4, "x": 0.5, "s": "none"})
    assert values["n"] == [4] * ROWS + [7] + [4] * ROWS
    assert values["x"] == [0.5] * (2 * ROWS + 1)
    assert values["s"] == ["none"] * ROWS + ["b"] + ["none"] * ROWS


def test_a_kept_column_stays_beside_its_row(saved):
    ids = [f"{row:060}" for row in range(ROWS)]
    text = "x,id\n" + "".join(f"{row}.5,{each}\n" for row, each in enumerate(ids))
    values = in_batches(saved(text), "x: float[?]", keep=["id"], batch_size=700)
    assert values == {"id": ids, "x": [row + 0.5 for row in range(ROWS)]}


@pytest.mark.parametrize("cell", ['"a,""b""\n\n{}\n,\n"', '"{}\nb"', '5" {}'])
def test_quoted_lines_survive_wherever_the_file_is_cut(saved, cell):
    cell = cell.format("w" * 2000)
    rows = MEGABYTES // len(cell)
    path = saved("n,s\n" + "".join(f"{row},{cell}\n" for row in range(rows)))
    values, _ = with_notes(in_batches, path, "n: int64[?]; s: string[?]")
    assert values["n"] == list(range(rows))
    assert set(values["s"]) == {cell[1:-1].replace('""', '"') if cell.startswith('"') else cell}


def test_a_cell_may_be_longer_than_what_is_read_at_a_time(saved):
    document = ("w" * 999 + "\n") * 5000 + "end"
    path = saved(f'n,s\n1,a\n2,"{document}"\n3,b\n')
    assert in_batches(path, "n: int64[?]; s: string[?]") == {"n": [1, 2, 3], "s": ["a", document, "b"]}


def test_a_quote_left_open_in_the_header_of_a_long_file_is_named(saved):
    with pytest.raises(FormatError, match="line 1 is not valid CSV"):
        in_batches(saved('"s\n' + "a\n" * ROWS), "s: string[?]")


def test_long_rows_do_not_hide_the_layout(saved):
    path = saved("n,s,,t\n" + f"1,{'w' * 100_000},,a\n" * 30 + "2,b,late,c\n")
    assert in_batches(path, "n: int64[?]; t: string[?]")["t"] == ["a"] * 30 + ["c"]


def test_blank_rows_that_end_a_long_file_are_left_out(saved):
    path = saved("a,b\n" + "1,2\n" * 1100 + ("," + " " * 4000 + "\n") * (MEGABYTES // 4000))
    values, notes = with_notes(in_batches, path, "X: float[?,2]")
    assert values == {"X": [[1, 2]] * 1100}
    assert len(notes) == 1


def long_file(saved, name, last, megabytes=MEGABYTES):
    """The path, and the line of the last row."""
    note = "p" * 1000
    rows = megabytes // len(note)
    if name == "t.csv":
        return saved("n,note\n" + f"1,{note}\n" * rows + f"{last},\n"), rows + 2
    record = json.dumps({"n": 1, "note": note})
    return saved("\n" + f"{record}\n" * rows + f'{{"n": {last}}}', name), rows + 2


@both_ways
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_every_row_of_a_long_file_arrives(read, saved, name):
    path, line = long_file(saved, name, "7")
    assert read(path, "n: int64[?]") == {"n": [1] * (line - 2) + [7]}


@both_ways
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_a_bad_cell_at_the_end_of_a_long_file_is_named(read, saved, name):
    path, line = long_file(saved, name, "1.5")
    with pytest.raises(ValidationError, match=f"line {line}, .*1.5 is not a whole number"):
        read(path, "n: int64[?]")


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_memory_stays_flat(saved, name):
    peaks = []
    for megabytes in (8 << 20, 24 << 20):
        path, _ = long_file(saved, name, "7", megabytes)
        tracemalloc.start()
        try:
            for _ in echo("n: int64[?]").run_table(path):
                pass
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def python_calls(table, declared, **choices):
    """A measure of the work that is done in Python, which unlike time is the same on every machine."""
    events = itertools.count()
    before = sys.getprofile()
    sys.setprofile(lambda *_: next(events))
    try:
        with_notes(in_batches, table, declared, **choices)
    finally:
        sys.setprofile(before)
    return next(events)


@pytest.mark.parametrize(
    ("header", "row", "declared", "choices"),
    [
        ("n,x,s,note", '1,2.5,"a,b",{}', TYPES, {}),
        ("n;x;s;note", "1;2,5;a;{}", TYPES, {}),
        ("n,x,s,note", "1,,,{}", TYPES, {}),
        ("n,x,s,note", ",,,{}", TYPES, {"fill": {"n": 1, "x": 2, "s": "a"}}),
        ("n, x, s, note", "1, 2, a, {}", TYPES, {}),
        ("n,x,s  ,note", "1,2,a  ,{}", TYPES, {}),
        (",a,{}", ",a,{}", "X: string[?,2]", {"header": False}),
    ],
)
def test_an_ordinary_row_costs_no_work_in_python(saved, header, row, declared, choices):
    row = row.format("p" * 300)
    few, many = (
        python_calls(saved(f"{header}\n" + f"{row}\n" * rows), declared, **choices) for rows in (1100, 4400)
    )
    assert many - few < 3300


@pytest.mark.parametrize("frame", [pa.table, pl.DataFrame, pd.DataFrame])
def test_a_row_of_a_frame_costs_no_work_in_python(frame):
    tables = [frame({"x": [None, 1.5] * rows, "n": [1, 2] * rows}) for rows in (10, 1000)]
    few, many = (python_calls(table, "x: float[?]; n: int64[?]", fill={"x": 0, "n": 0}) for table in tables)
    assert many - few < 1000


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, None] * 4),
        pa.array([1.5, math.nan] * 4),
        pa.array([1.5, 2] * 4).dictionary_encode(),
        np.arange(8.0),
        pd.Series([1, None] * 4, dtype="Int64"),
        pd.Series(pd.Categorical([1, 2] * 4)),
        pl.Series([1, None] * 4),
    ],
)
def test_a_column_of_numbers_never_becomes_python_objects(column):
    request = TableRequest(signature("x: float[?]"), fill={"x": 0})
    block = one_block(list(TableSource({"x": column}, request, CsvChoices(), 4, print).blocks()))
    assert not isinstance(block.values[0], list)
    assert np.asarray(block.values[0]).dtype != object


@pytest.mark.parametrize(
    ("header", "row", "declared"),
    [
        ("n,x,note", "{0},{0}.5e-3,a", "n: int64[?]; x: float[?]"),
        ("n;x", "-{0};{0},25", "n: int64[?]; x: float[?]"),
        ("n, x", "{0} , 1.{0:04}", "n: int64[?]; x: float[?]"),
        ("x,note", "{1}.{2:03},a", "x: float[?]"),
        ('"x","note"', '"{0}.5","a ""b"""', "x: float[?]"),
        (",x,,note,", "{0},{0},,a,", "x: float[?]"),
    ],
)
def test_numbers_that_all_differ_cost_no_work_in_python(saved, header, row, declared):
    def calls(count):
        rows = (row.format(number, 1 + number // 1000, number % 1000) for number in range(count))
        return python_calls(saved("\n".join([header, *rows])), declared)

    re.purge()  # A cache that other tests have filled would drop a pattern between the calls.
    calls(2)
    assert calls(5100) - calls(1100) < 1000


def test_a_file_is_scored_without_pandas(saved, model_file, tmp_path):
    program = """
import sys
from onnxbind import Session
from onnxbind.tables import write_table
write_table(Session(sys.argv[1]).run_table(sys.argv[2], keep=["x"]), sys.argv[3])
print("pandas" in sys.modules)
"""
    graph = "g(float[n] x, string[n] s) => (float[n] y, string[n] t) { y = Neg(x) t = Identity(s) }"
    paths = model_file(graph), saved("x,s\n1.5,a\n"), tmp_path / "out.parquet"
    assert subprocess.check_output([sys.executable, "-c", program, *paths], text=True).strip() == "False"


def test_progress_rises_to_the_whole_file(saved):
    path, line = long_file(saved, "t.jsonl", "7")
    reports = []
    in_batches(path, "n: int64[?]", progress=lambda rows, share: reports.append((rows, share)))
    assert 0 < reports[0][1] < 1
    assert reports[-1] == (line - 1, 1)
