"""The INPUTS of `run` and `check`, and `read_feeds`, which reads them."""

import gzip
import io
import json
import math
import sys

import numpy as np
import pyarrow as pa
import pytest
from onnx import numpy_helper
from pyarrow import parquet

from onnxbind import FormatError, Session, SignatureWarning, ValidationError
from onnxbind.testdata_loader import read_feeds
from tests.notation import signature
from tests.tables.reading import both_ways, whole

TYPES = "a: float[n]; b: int64[n]"
SUM = "g(float[n] a, int64[n] b) => (float[n] y) { c = Cast<to = 1>(b) y = Add(a, c) }"
VALUES = {"a": [0.5, 1.5], "b": [1, 2]}
CSV = b"a,b\n0.5,1\n1.5,2\n"
JSON_LINES = b'{"a": 0.5, "b": 1}\n\n{"b": 2, "a": 1.5}'


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


PARQUET = written(lambda file: parquet.write_table(pa.table(VALUES), file))
TABLES = {
    "t.csv": CSV,
    "t.TSV": CSV.replace(b",", b"\t"),
    "t.txt": CSV,
    "t.csv.gz": gzip.compress(CSV),
    "t.jsonl": JSON_LINES,
    "t.ndjson": JSON_LINES,
    "t.JSONL.GZ": gzip.compress(JSON_LINES),
    "t.parquet": PARQUET,
    "t.gz": gzip.compress(PARQUET),
}
CALLS = {
    "by_name.json": json.dumps(VALUES),
    "records.json": '[{"a": 0.5, "b": 1, "id": "x"}, {"b": 2, "a": 1.5}]',
    "json.txt": " " + json.dumps(VALUES),
    "named.npz": written(lambda file: np.savez(file, b=[1, 2], a=[0.5, 1.5])),
    "unnamed.npz": written(lambda file: np.savez(file, [0.5, 1.5], [1, 2])),
}


@both_ways
@pytest.mark.parametrize("name", TABLES)
def test_each_kind_of_table_is_read(read, saved, name):
    assert read(saved(TABLES[name], name), TYPES) == VALUES


@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_call_is_read(saved, name):
    assert whole(saved(CALLS[name], name), TYPES) == VALUES


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl"])
def test_a_table_of_text_needs_no_pyarrow(saved, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "onnxbind.tables._arrow", None)
    assert whole(saved(TABLES[name], name), TYPES) == VALUES


def test_a_data_sets_folder_is_read(saved, tmp_path):
    with pytest.raises(FormatError, match="it has no input_N.pb files"):
        whole(tmp_path, TYPES)
    saved(numpy_helper.from_array(np.float32(VALUES["a"])).SerializeToString(), "input_0.pb")
    saved(numpy_helper.from_array(np.int64(VALUES["b"])).SerializeToString(), "input_1.pb")
    assert whole(tmp_path, TYPES) == VALUES


@pytest.mark.parametrize("text", [CSV, json.dumps(VALUES)])
def test_standard_input_holds_csv_or_json(cli, model_file, text):
    assert json.loads(cli("run", model_file(SUM), "-", input=text).stdout) == {"y": [1.5, 3.5]}


def test_a_session_runs_what_is_read_for_its_model(saved, model_file):
    path = model_file(SUM)
    feeds = read_feeds(str(saved(CSV)), str(path))
    assert Session(path).run(feeds)["y"].tolist() == [1.5, 3.5]


def test_a_model_allows_the_indices_that_onnx_counts_from_the_end(saved, model_file):
    path = model_file("g(int64[n] i) => (float[n] y) <float[3] w = {1, 2, 3}> { y = Gather(w, i) }")
    assert read_feeds(saved("i\n-3\n2"), path)["i"].tolist() == [-3, 2]
    with pytest.raises(ValidationError, match="values of -3 to 2, got -4"):
        read_feeds(saved("i\n-4"), path)


def test_a_csv_file_may_start_with_a_bracket(saved):
    assert whole(saved("[a],[b]\n0.5,1\n1.5,2"), TYPES) == VALUES


def test_a_list_is_the_value_of_the_only_input(saved):
    assert whole(saved("[[1, 2], [3, 4]]", "t.json"), "X: float[?,2]") == {"X": [[1, 2], [3, 4]]}
    assert whole(saved("[]", "t.json"), "x: float[?]") == {"x": []}
    with pytest.raises(ValidationError, match="got list"):
        whole(saved("[1, 2]", "t.json"), TYPES)


def test_records_are_the_rows_of_a_lone_matrix(saved):
    assert whole(saved('[{"a": 1, "b": 2}]', "t.json"), "X: float[?,2]") == {"X": [[1, 2]]}


def test_one_json_line_is_a_map(saved):
    assert read_feeds(saved('{"a": 1}', "t.jsonl"), signature("m: map(string, float)"))["m"] == {"a": 1}


def test_the_maps_of_a_long_table_are_one_sequence(saved):
    path = saved(('{"a": 1}' + " " * 10_000 + "\n") * 300, "t.jsonl")
    assert read_feeds(path, signature("m: seq(map(string, float))"))["m"] == [{"a": 1}] * 300


def test_records_keep_their_own_keys_for_a_sequence_of_maps(saved):
    feeds = read_feeds(saved('[{"a": 1}, {"b": 2}]', "t.json"), signature("m: seq(map(string, float))"))
    assert feeds["m"] == [{"a": 1}, {"b": 2}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", '[{"a": NaN, "b": "9007199254740993"}, {"a": "-Infinity", "b": 2.0}]'),
        ("t.jsonl", '{"a": NaN, "b": "9007199254740993"}\n{"a": "-Infinity", "b": 2.0}'),
    ],
)
def test_records_may_use_the_spellings_of_json_values(saved, name, text):
    np.testing.assert_equal(
        whole(saved(text, name), TYPES), {"a": [math.nan, -math.inf], "b": [2**53 + 1, 2]}
    )


@pytest.mark.parametrize(
    ("name", "text"), [("t.json", '[{"z": {"re": 1, "im": 2}, "n": 3}]'), ("t.jsonl", '{"z": 1.5, "n": 3}')]
)
def test_records_may_feed_an_input_that_has_no_column_type(saved, name, text):
    with pytest.raises(ValidationError, match="z"):
        whole(saved(text, name), "z: seq(string[?]); n: int64[?]")


def test_a_table_with_no_rows_is_no_map(saved):
    with pytest.raises(ValidationError, match="a map takes one row"):
        read_feeds(
            saved(gzip.compress(b"a,b\n"), "t.csv.gz"), signature("m: map(string, float)"), header=True
        )


def test_sizes_that_disagree_are_an_error_a_warning_or_nothing(saved):
    path = saved('{"a": [1], "b": [1, 2]}', "t.json")
    with pytest.raises(ValidationError, match="n is 1, set by input 'a'"):
        whole(path, TYPES, dims="error")
    with pytest.warns(SignatureWarning, match="n is 1, set by input 'a'"):
        whole(path, TYPES)
    assert whole(path, TYPES, dims="ignore") == {"a": [1], "b": [1, 2]}


def test_strict_refuses_an_array_of_another_dtype(saved):
    with pytest.raises(ValidationError, match="strict mode does not convert float64"):
        whole(saved(CALLS["named.npz"], "t.npz"), TYPES, strict=True)


@both_ways
@pytest.mark.parametrize("choice", [{"decimal": ";"}, {"blank_rows": "drop"}, {"header": 0}])
def test_a_choice_that_does_not_exist_is_refused(read, saved, choice):
    with pytest.raises(ValidationError, match=f"{next(iter(choice))}: expected"):
        read(saved(CSV), TYPES, **choice)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", '{"a": [1], "a": [2]}', "the key 'a' is given twice"),
        ("t.json", CSV, "not valid JSON at line 1, column 1: expecting value"),
        ("t.npy", "1,2", "it is not text"),
        ("t.bin", b"\1\2\3\4" * 10, "it is not text"),
        ("t.xlsx", b"PK\3\4", "a workbook or an archive"),
        ("t.npz", written(lambda file: np.savez(file, a=np.array([{}]))), "pickle"),
    ],
)
def test_a_file_that_holds_no_call_is_refused_by_name(saved, name, content, message):
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        whole(saved(content, name), TYPES)


@both_ways
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", "\n", "the file is empty"),
        ("t.jsonl", '{"a": 1, "b": 1}\n[1, 2]', "line 2 is no JSON object"),
        ("t.jsonl", '{"a": 1, "b": 1}\n\n{"a": }', "not valid JSON at line 3"),
        ("t.parquet", CSV, "it cannot be read as Parquet"),
        ("t.parquet", PARQUET[:-20], "it cannot be read as Parquet"),
        ("t.csv.gz", gzip.compress(CSV)[:-6], "gzip, but cut short or damaged"),
        ("t.xlsx.gz", gzip.compress(b"PK\3\4"), "no table that can be read in parts"),
        ("t.onnx.gz", gzip.compress(CSV), "no table that can be read in parts"),
        ("t.csv", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS"),
    ],
)
def test_a_damaged_table_is_refused_by_name(read, saved, name, content, message):
    with pytest.raises(FormatError, match=f"{name}: .*{message}"):
        read(saved(content, name), TYPES)
