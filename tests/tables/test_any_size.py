"""A table gives the same values from every source, in any batches, and wherever its blocks end."""

import csv
import io
import sys
import warnings
from functools import cache
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import FormatError, ValidationError
from onnxbind.tables._csv._marking import CsvDialect
from onnxbind.tables._csv._rows import split_rows
from onnxbind.testdata_loader import read_feeds
from tests.sessions.models import session
from tests.tables.reading import in_batches, in_small_blocks, whole, with_notes
from tests.tables.sources import SOURCES

TEXTS = st.text(',;"\r\n\t\0 |0.aé\U0001f600', max_size=5).map("<{}>".format)
INT64 = st.integers(-(2**63), 2**63 - 1)
# Each kind of column: the input's type, and the Arrow type and the cells of a column that feeds it.
COLUMNS = [
    ("float", pa.float32(), st.floats(width=32)),
    ("float", pa.int64(), INT64),
    ("double", pa.float64(), st.floats()),
    ("double", pa.uint64(), st.integers(0, 2**64 - 1)),
    ("int64", pa.int64(), INT64),
    ("uint64", pa.uint64(), st.integers(0, 2**64 - 1)),
    ("int8", pa.int8(), st.integers(-128, 127)),
    ("bool", pa.bool_(), st.booleans()),
    ("string", pa.string(), TEXTS),
]
BLOCK_SIZES = st.integers(1, 12)


@cache
def copying(types, first_axis, rest):
    inputs = ", ".join(f"{name}[{first_axis}{rest}] c{place}" for place, name in enumerate(types))
    outputs = inputs.replace(" c", " y")
    nodes = " ".join(f"y{place} = Identity(c{place})" for place in range(len(types)))
    return session(f"g({inputs}) => ({outputs}) {{ {nodes} }}")


@pytest.mark.filterwarnings("ignore:.*invisible characters")
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=15)
@given(
    data=st.data(),
    kinds=st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=3),
    rows=st.integers(1, 9),
    batch_size=st.integers(1, 10),
    block_size=BLOCK_SIZES,
    first_axis=st.sampled_from(["n", "n", "4"]),
    rest=st.sampled_from(["", ",1"]),
)
def test_run_table_equals_run(tmp_path, source, data, kinds, rows, batch_size, block_size, first_axis, rest):
    def drawn(cells):
        return data.draw(st.lists(cells, min_size=rows, max_size=rows))

    ids = drawn(TEXTS | st.just("007"))
    columns = {f"c{place}": pa.array(drawn(cells), kind) for place, (_, kind, cells) in enumerate(kinds)}
    table = pa.table({"id": ids, **columns}).select(data.draw(st.permutations(["id", *columns])))
    types = tuple(name for name, _, _ in kinds)
    at_once = copying(types, "n", rest)
    given = SOURCES[source](table, tmp_path)

    with in_small_blocks(block_size), mock.patch("onnxbind.tables._records._PART", block_size):
        batches = list(copying(types, first_axis, rest).run_table(given, keep=["id"], batch_size=batch_size))
        outputs = at_once.run(read_feeds(given, at_once.signature) if hasattr(given, "suffix") else table)
    found = pa.Table.from_batches(batches)
    assert max(batch.num_rows for batch in batches) <= batch_size
    assert found.column_names == ["id", *outputs]
    assert found["id"].to_pylist() == ids
    for (name, value), column in zip(outputs.items(), columns.values(), strict=True):
        cells = column.to_pylist()
        expected = np.array(list(map(float, cells)) if value.dtype.kind == "f" else cells, value.dtype)
        np.testing.assert_array_equal(value.ravel(), expected, strict=True)
        np.testing.assert_array_equal(found[name].to_numpy(), expected, strict=True)


@settings(max_examples=400)
@given(
    pieces=st.lists(
        st.sampled_from([*'aé\0 """\n', "\r\n", "\ra", "|", "|", '|"', '"|', '"\n']), max_size=16
    ),
    delimiter=st.sampled_from(",\t§"),
    size=BLOCK_SIZES,
)
def test_rows_and_their_lines_are_those_of_the_csv_module(pieces, delimiter, size):
    text = "".join(pieces).replace("|", delimiter)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    expected = []
    line = 1
    try:
        for cells in reader:
            expected.append((line, cells or [""]))
            line = reader.line_num + 1
    except csv.Error:
        with pytest.raises(FormatError, match=f"line {line} is not valid CSV"):
            list(split_rows([text], CsvDialect(delimiter, False), size))
    else:
        assert [
            row for rows in split_rows([text], CsvDialect(delimiter, False), size) for row in rows
        ] == expected


def outcome(read, path, declared, **choices):
    try:
        return with_notes(read, path, declared, **choices)[0]
    except (FormatError, ValidationError):
        return "refused"


@settings(max_examples=150)
@given(
    pieces=st.lists(st.sampled_from([*',,;\n\n\r"\t .01', "age", "city", "1,5", "sep="]), max_size=14),
    declared=st.sampled_from(["age: int64[?]; city: string[?]", "X: float[?,2]", "city: string[?]"]),
    header=st.sampled_from([None, True, False]),
    size=BLOCK_SIZES,
)
def test_any_text_is_read_alike_both_ways_or_refused_with_our_error(tmp_path, pieces, declared, header, size):
    (tmp_path / "t.csv").write_bytes("".join(pieces).encode())
    expected = outcome(whole, tmp_path / "t.csv", declared, header=header)
    with in_small_blocks(size):
        np.testing.assert_equal(outcome(in_batches, tmp_path / "t.csv", declared, header=header), expected)


NUMBERS = st.sampled_from(["1", "2", "1.500", "1.500", "1,500", "2,5", "2.5", "1.234,5", ""])
ODD_LINES = st.sampled_from(["", "\t\t", "a\tb\ts", "1\t2\tx\t", "1\t2\tx"])
ROWS = st.tuples(NUMBERS, NUMBERS, st.sampled_from([" x", " x", " x", "y", ""])).map("\t".join)


@settings(max_examples=300)
@given(
    lines=st.lists(st.one_of(ROWS, ROWS, ODD_LINES), max_size=7),
    blank_rows=st.sampled_from([None, "keep", "skip"]),
    size=BLOCK_SIZES | st.integers(13, 40),
)
def test_rows_past_the_opening_are_read_as_they_would_be_in_it_or_refused(tmp_path, lines, blank_rows, size):
    (tmp_path / "t.csv").write_text("\n".join(["sep=\t", "a\tb\ts", *lines]))
    arguments = tmp_path / "t.csv", "a: double[?]; b: double[?]; s: string[?]"
    with in_small_blocks(1000, opening_rows=3):
        expected = outcome(whole, *arguments, blank_rows=blank_rows)
    with in_small_blocks(size, opening_rows=3):
        np.testing.assert_equal(outcome(in_batches, *arguments, blank_rows=blank_rows), expected)
    if expected != "refused":
        with_all_in_view = outcome(whole, *arguments, blank_rows=blank_rows)
        np.testing.assert_equal(with_all_in_view["a"], expected["a"])
        np.testing.assert_equal(with_all_in_view["b"], expected["b"])


@pytest.mark.parametrize("modules", [{}, {"pyarrow": None}], ids=["with pyarrow", "without"])
@pytest.mark.parametrize(("declared", "kind"), [("x: double[?]", float), ("x: int64[?]", int)])
@settings(max_examples=80)
@given(
    cell=st.text("0123456789+-.eE", min_size=1, max_size=5)
    | st.floats(-1e300, 1e300).map(repr)
    | INT64.map(str)
)
def test_a_plain_number_is_what_python_reads(tmp_path, modules, declared, kind, cell):
    (tmp_path / "t.csv").write_text(f"x,note\n7,a\n{cell},b\n")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        found = outcome(whole, tmp_path / "t.csv", declared)
    try:
        number = float(cell)
    except ValueError:
        assert found == "refused"
        return
    if np.isinf(number):
        assert found == "refused"
    elif kind is float or cell.lstrip("+-").isdigit():
        assert found == {"x": [7, kind(cell)]}
