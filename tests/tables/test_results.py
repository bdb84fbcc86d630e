"""Outputs as columns, and the files that `write_table` and `onnxbind run --to` make of them."""

import csv
import json
import math

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

from onnxbind import ExecutionError, FormatError, OnnxBindError, Session, UnsupportedError, ValidationError
from onnxbind.tables import write_table
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import passing_through, session
from tests.tables.reading import echo

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"
ECHO = "g(float[n] a, int64[n] b) => (float[n] x, int64[n] y) { x = Identity(a) y = Identity(b) }"
READERS = {"parquet": pl.read_parquet, "CSV": pl.read_csv, "jsonl": pl.read_ndjson}


def csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("declared", "cells", "expected"),
    [
        ("float[?]", [1, 2], pa.array([1, 2], pa.float32())),
        ("int8[?,1]", [1, 2], pa.array([1, 2], pa.int8())),
        ("float16[?]", [0.5], pa.array([0.5], pa.float32())),
        ("bfloat16[?]", [0.5], pa.array([0.5], pa.float32())),
        ("int4[?]", [-8], pa.array([-8], pa.int8())),
        ("string[?,2]", [["a", "b"]], pa.array([["a", "b"]], pa.list_(pa.string(), 2))),
        ("bool[?,1,2]", [[[True, False]]], pa.array([[[True, False]]], pa.list_(pa.list_(pa.bool_(), 2), 1))),
    ],
)
def test_a_tensor_becomes_one_column(declared, cells, expected):
    found = session(passing_through(x=declared), "reference").run_table({"x": cells}).read_all()
    assert found.column_names == ["x"]
    assert found["x"].combine_chunks() == expected


def test_a_sequence_of_tensors_becomes_a_column_of_lists():
    found = session(passing_through(s="seq(int64[?])"), "reference").run_table({"s": [[1], [2, 3]]})
    assert found.read_all().to_pydict() == {"s": [[1], [2, 3]]}


def test_a_sequence_of_maps_becomes_a_column_for_each_key():
    scorer = session(passing_through(m="seq(map(string, float))"), "reference")
    found = scorer.run_table({"a": [1, 2], "b": [3, 4]}).read_all()
    assert found.to_pydict() == {"m.a": [1, 2], "m.b": [3, 4]}
    assert found.schema.types == [pa.float32()] * 2


def test_a_key_that_only_a_later_batch_has_is_refused():
    scorer = session(passing_through(m="seq(map(string, float))"), "reference")
    with pytest.raises(UnsupportedError, match="the column 'm.b' holds float only in a later batch"):
        scorer.run_table({"m": [{"a": 1}, {"b": 2}]}, batch_size=1).read_all()


@pytest.mark.parametrize("rows", [0, 9])
def test_a_zipmap_gives_a_column_for_each_class(rows):
    scorer = Session(IRIS)
    x = np.random.default_rng(0).uniform(0, 7, (9, 4)).astype(np.float32)
    found = scorer.run_table(dict(zip("abcd", x[:rows].T, strict=True))).read_all().to_pydict()
    maps = scorer.run([x])["output_probability"][:rows]
    assert list(found) == [
        "output_label",
        *(f"output_probability.{key}" for key in ("setosa", "versicolor", "virginica")),
    ]
    assert found["output_probability.virginica"] == [row["virginica"] for row in maps]


def test_the_results_of_a_zipmap_end_with_their_session():
    with Session(IRIS) as scorer:
        results = scorer.run_table(dict.fromkeys("abcd", (1, 2)), batch_size=1)
    with pytest.raises(ExecutionError, match="closed"):
        results.read_all()


@pytest.mark.parametrize(
    "graph",
    [
        "g(float[n] a) => (float y) { y = ReduceSum<keepdims = 0>(a) }",
        "g(float[n] a) => (float[m] y) { y = Concat<axis = 0>(a, a) }",
    ],
)
def test_an_output_that_has_no_item_for_each_row_is_refused(graph):
    with pytest.raises(UnsupportedError, match="the output 'y' is .* for 3 rows, so it is no column"):
        session(graph).run_table({"a": [1, 2, 3]})


def test_complex_numbers_are_refused():
    with pytest.raises(UnsupportedError, match="a table has no complex numbers"):
        session(passing_through(z="complex64[?]"), "reference").run_table({"z": [1j]})


@pytest.mark.parametrize("suffix", READERS)
def test_every_batch_is_written_and_counted(tmp_path, suffix):
    table = {"x": [0.5, 1.5, 2.5], "n": [2**53 + 1, 2, 3], "s": ["ä", 'a,"b"\nc', "d"]}
    results = echo("x: float[?]; n: int64[?]; s: string[?]").run_table(table, batch_size=2)
    assert write_table(results, str(tmp_path / f"out.{suffix}")) == 3
    assert READERS[suffix](tmp_path / f"out.{suffix}").to_dict(as_series=False) == table


def test_no_rows_still_give_a_header(tmp_path):
    results = echo("X: float[?,2]").run_table({"p": [], "q": []})
    assert write_table(results, tmp_path / "out.csv") == 0
    assert csv_rows(tmp_path / "out.csv") == [["X.0", "X.1"]]


def test_in_csv_a_list_is_spread_over_columns(tmp_path):
    write_table(echo("X: int64[?,2,2]").run_table({"X": [[[1, 2], [3, 4]]]}), tmp_path / "out.csv")
    assert csv_rows(tmp_path / "out.csv") == [["X.0.0", "X.0.1", "X.1.0", "X.1.1"], ["1", "2", "3", "4"]]


def test_csv_refuses_lists_of_any_length(tmp_path):
    with pytest.raises(UnsupportedError, match="'tags' holds list.* write .parquet or .jsonl"):
        write_table(pa.table({"tags": [[1], [2, 3]]}).to_reader(), tmp_path / "out.csv")


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_in_csv_no_text_is_a_formula(tmp_path, text_type):
    formulas = ["=1+1", "+a", "-1-1", "@x", "\tx"]
    harmless = ["-1", "+1,5", "-1e3", "a=b"]
    write_table(
        pa.table({"=title": pa.array(formulas + harmless, text_type)}).to_reader(), tmp_path / "out.csv"
    )
    cells = [cell for (cell,) in csv_rows(tmp_path / "out.csv")]
    assert cells == ["'=title", *(f"'{text}" for text in formulas), *harmless]


def test_in_csv_an_encoded_column_has_its_values(tmp_path):
    write_table(pa.table({"n": pa.array([7, 7]).dictionary_encode()}).to_reader(), tmp_path / "out.csv")
    assert csv_rows(tmp_path / "out.csv") == [["n"], ["7"], ["7"]]


def test_in_csv_a_number_has_no_quotes_or_apostrophe(tmp_path):
    write_table(pa.table({"x": [-1.5, -math.inf]}).to_reader(), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split()[1:] == ["-1.5", "-inf"]


def test_json_lines_spell_the_numbers_that_json_lacks(tmp_path):
    write_table(pa.table({"x": [[math.nan, -math.inf, 1.5]], "s": ["a"]}).to_reader(), tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"x": ["NaN", "-Infinity", 1.5], "s": "a"}


def test_the_file_that_is_scored_is_not_written_over(saved, tmp_path):
    source = saved("a,b\n0.5,1\n")
    (tmp_path / "link.csv").symlink_to(source)
    for target in (source, tmp_path / "link.csv"):
        with pytest.raises(OnnxBindError, match="would overwrite the input"):
            write_table(session(ECHO).run_table(source), target)
    assert source.read_text() == "a,b\n0.5,1\n"


def test_results_that_have_been_read_do_not_replace_a_file(saved, tmp_path):
    results = session(ECHO).run_table(saved("a,b\n0.5,1\n"))
    assert write_table(results, tmp_path / "out.csv") == 1
    with pytest.raises(ValidationError, match="one that has been read"):
        write_table(results, tmp_path / "out.csv")
    assert csv_rows(tmp_path / "out.csv") == [["x", "y"], ["0.5", "1"]]


def test_a_whole_table_is_written_and_anything_else_is_named(tmp_path):
    assert write_table(pa.table({"x": [1, 2]}), tmp_path / "out.csv") == 2
    with pytest.raises(ValidationError, match="results: expected a pyarrow RecordBatchReader or Table"):
        write_table({"x": [3]}, tmp_path / "out.csv")
    assert csv_rows(tmp_path / "out.csv") == [["x"], ["1"], ["2"]]


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(FormatError, match="out.xlsx: a table is written as .parquet, .csv or .jsonl"):
        write_table(pa.table({"x": [1]}).to_reader(), tmp_path / "out.xlsx")


@pytest.mark.parametrize("failing", [1, 2])
def test_a_batch_that_cannot_be_written_leaves_no_parquet_file(tmp_path, monkeypatch, failing):
    def write_batch(_writer, batch):
        if batch["x"][0].as_py() == failing:
            raise OSError("the disk is full")

    monkeypatch.setattr(parquet.ParquetWriter, "write_batch", write_batch)
    with pytest.raises(OSError, match="the disk is full"):
        write_table(pa.table({"x": [1, 2]}).to_reader(1), tmp_path / "out.parquet")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", READERS)
def test_the_command_writes_each_format(cli, model_file, saved, tmp_path, suffix):
    table = saved(f"id,a,b\np07,0.5,{2**53 + 1}\nq,,4\n")
    target = tmp_path / f"scores.{suffix}"
    result = cli("run", model_file(ECHO), table, "--to", target, "--keep", "id", "--fill", "a=9")
    assert result.stdout == f"wrote 2 rows to {target}\n"
    assert result.stderr == ""
    expected = {"id": ["p07", "q"], "x": [0.5, 9], "y": [2**53 + 1, 4]}
    assert READERS[suffix](target).to_dict(as_series=False) == expected


def test_the_command_scores_on_another_backend(cli, model_file, saved, tmp_path):
    table = saved("a,b\n0.5,1\n")
    assert (
        cli("run", model_file(ECHO), table, "--to", tmp_path / "out.csv", "--backend", "reference").exit_code
        == 0
    )
    assert csv_rows(tmp_path / "out.csv") == [["x", "y"], ["0.5", "1"]]


def test_the_command_passes_its_choices_on(cli, model_file, saved, tmp_path):
    graph = """g(float[n,2] X) => (float[n,2] x, int64[n] rows) {
        x = Neg(X)
        size = Shape<end = 1>(X)
        rows = Expand(size, size)
    }"""
    command = ["run", model_file(graph), saved("0;1\n1.500;2\n;\n3;4\n5;6"), "--to", tmp_path / "out.csv"]
    choices = ["--header", "--decimal", ",", "--blank-rows", "skip"]
    assert cli(*command, *choices, "--output", "x").stderr == ""
    assert csv_rows(tmp_path / "out.csv")[:2] == [["x.0", "x.1"], ["-1500", "-2"]]
    cli(*command, *choices, "--output", "rows", "--batch-size", "2")
    assert csv_rows(tmp_path / "out.csv") == [["rows"], ["2"], ["2"], ["1"]]


@pytest.mark.parametrize("arguments", [["check"], ["run"], ["run", "--to", "out.csv"]])
def test_each_command_prints_a_warning_once(cli, model_file, saved, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    saved("a,b\n,1\n")
    result = cli(*arguments, model_file(ECHO), "t.csv")
    assert result.exit_code == 0
    assert result.stderr == "warning: t.csv: column 'a', line 2: an empty cell, read as NaN\n"


def test_after_a_bad_row_the_old_file_stays(cli, model_file, saved, tmp_path):
    table = saved('{"a": 1, "b": 1}\n{"a": 1, "b": "two"}', "t.jsonl")
    result = cli("run", model_file(ECHO), table, "--to", saved("old", "out.csv"), "--batch-size", "1")
    assert result.exit_code == 1
    assert "t.jsonl: line 2, column 'b'" in result.stderr
    assert (tmp_path / "out.csv").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to", "t.csv"], "would overwrite the input"),
        (["--to", "out.txt"], "a table is written as"),
        (["--to", "out.csv", "--keep", "z"], "keep: expected one of the columns"),
        (["--to", "out.csv", "--keep", "x"], "keep: expected names that no result has"),
        (["--to", "out.csv", "--fill", "z=1"], "fill: expected one of the columns"),
        (["--to", "out.csv", "--fill", "b=1.5"], "not a whole number"),
        (["--to", "out.csv", "--record", "case"], "does not go with --to"),
        (["--keep", "x"], "--keep needs --to"),
        (["--output", "z"], "'z' is not among the outputs"),
    ],
)
def test_an_unusable_call_exits_with_2(cli, model_file, saved, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli("run", model_file(ECHO), saved("a,b,x\n1,2,3\n"), *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "t.csv"}


@pytest.mark.parametrize("name", ["keep", "filled", "options"])
@pytest.mark.parametrize("to_file", [False, True])
def test_an_input_that_does_not_fit_exits_with_1_whatever_its_name(
    cli, model_file, saved, tmp_path, name, to_file
):
    path = model_file(f"g(int64[n] {name}) => (int64[n] y) {{ y = Neg({name}) }}")
    arguments = ["--to", tmp_path / "out.csv"] if to_file else []
    assert cli("run", path, saved(f"{name}\n1.5\n"), *arguments).exit_code == 1
