"""Tables of any length: `run_table` and `onnxbind run --to`."""

import gzip
import json

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from onnxbind import Session, ValidationError
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import model, session

PASSENGERS = EXPORTED_MODELS / "sklearn_column_transformer" / "model.onnx"
IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"
ECHO = "g(float[n] a, int64[n] b) => (float[n] x, int64[n] y) { x = Identity(a) y = Identity(b) }"


def passengers(rows):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"{row:05}" for row in range(rows)],
            "age": random.integers(1, 90, rows),
            "fare (EUR)": random.integers(0, 9000, rows) / 100,
            "weight": random.integers(400, 999, rows) / 10,
            "home.city": random.choice(["Oslo", "Köln", 'a "b", c'], rows),
            "class": random.integers(1, 4, rows),
        }
    )


def saved(write, name):
    def save(table, folder):
        write(table, folder / name)
        return folder / name

    return save


def untidy(table, path):
    text = "Export of 2026\r\n\r\n" + table.to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    path.write_bytes(text.encode("utf-16"))


SOURCES = {
    "csv": saved(lambda table, path: table.to_csv(path, index=False), "t.csv"),
    "csv.gz": saved(lambda table, path: table.to_csv(path, index=False), "t.csv.gz"),
    "untidy": saved(untidy, "t.csv"),
    "parquet": saved(pd.DataFrame.to_parquet, "t.parquet"),
    "jsonl": saved(lambda table, path: table.to_json(path, orient="records", lines=True), "t.jsonl"),
    "pandas": lambda table, _: table,
    "polars": lambda table, _: pl.from_pandas(table),
    "arrow": lambda table, _: pa.table(table),
    "reader": lambda table, _: pa.table(table).to_reader(700),
    "records": lambda table, _: table.to_dict("records"),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
pytestmark = pytest.mark.filterwarnings("ignore:.*(title|above the header)")


@every_source
def test_every_source_gives_what_one_call_gives(source, tmp_path):
    table, scorer = passengers(2500), Session(PASSENGERS)
    batches = list(scorer.run_table(source(table, tmp_path), keep=["id"], batch_size=1000))
    found, expected = pa.Table.from_batches(batches).to_pydict(), scorer.run(table)
    assert max(batch.num_rows for batch in batches) <= 1000
    assert found["id"] == table["id"].tolist()
    assert found["label"] == expected["label"].tolist()
    assert_allclose(found["probabilities"], expected["probabilities"], rtol=1e-5)


@every_source
def test_fill_is_alike_for_every_source(source, tmp_path):
    table = pd.DataFrame({"a": [1.5, None, 3.5], "b": pd.array([None, 2, 3], "Int64"), "id": list("pqr")})
    found = session(ECHO).run_table(source(table, tmp_path), fill={"a": -1, "b": 7}).read_all()
    assert found.to_pydict() == {"x": [1.5, -1, 3.5], "y": [7, 2, 3]}


@every_source
def test_a_missing_integer_is_named_by_its_place(source, tmp_path):
    table = pd.DataFrame({"a": [1.5, 2.5, 3.5], "b": pd.array([1, None, 3], "Int64")})
    with pytest.raises(ValidationError, match=r"(?s)(?=.*\bb\b)(?=.*(row 2|line [235]))"):
        session(ECHO).run_table(source(table, tmp_path)).read_all()


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("cell", ["µm", "señor", "café", "£", "5 €", "Größe"])
def test_a_short_text_is_not_taken_for_another_encoding(cell, encoding, tmp_path):
    (tmp_path / "rows.csv").write_bytes(f"name\n{cell}\n".encode(encoding))
    echo = session("g(string[n] name) => (string[n] same) { same = Identity(name) }")
    [batch] = echo.run_table(tmp_path / "rows.csv")
    assert batch.to_pydict() == {"same": [cell]}


def test_a_zipmap_gives_a_column_for_each_key():
    scorer, x = Session(IRIS), np.random.default_rng(0).uniform(0, 7, (9, 4)).astype(np.float32)
    found = scorer.run_table(pd.DataFrame(x, columns=list("abcd"))).read_all().to_pydict()
    maps = scorer.run([x])["output_probability"]
    assert list(found) == ["output_label", *(f"output_probability.{key}" for key in maps[0])]
    assert found["output_probability.setosa"] == [row["setosa"] for row in maps]


def test_a_fixed_batch_is_padded_and_cut_again():
    fixed = session("g(float[4,1] a) => (float[4,1] y) { y = Neg(a) }")
    assert fixed.run_table(pa.table({"a": range(6)})).read_all()["y"].to_pylist() == [0, -1, -2, -3, -4, -5]


def test_no_rows_give_the_schema():
    found = Session(PASSENGERS).run_table(passengers(0), keep=["id"]).read_all()
    assert (found.num_rows, found.column_names) == (0, ["id", "label", "probabilities"])


@pytest.fixture
def echo(tmp_path):
    onnx.save(model(ECHO), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_the_command_writes_each_format(cli, echo, tmp_path, suffix):
    (tmp_path / "t.csv").write_text(f"id,a,b\n=1+1,0.5,{2**53 + 1}\nq,,4\n")
    target = tmp_path / f"scores.{suffix}"
    result = cli("run", echo, tmp_path / "t.csv", "--to", target, "--keep", "id", "--fill", "a=9")
    assert (result.exit_code, result.stderr) == (0, "")
    read = {"parquet": pl.read_parquet, "csv": pl.read_csv, "jsonl": pl.read_ndjson}[suffix]
    formula = "'=1+1" if suffix == "csv" else "=1+1"
    assert read(target).to_dict(as_series=False) == {"id": [formula, "q"], "x": [0.5, 9], "y": [2**53 + 1, 4]}


def test_a_bad_cell_far_down_is_named_and_the_old_file_stays(cli, echo, tmp_path):
    rows = ["a,b", *["1.5,2"] * 500_000, "1.5,two", "1,1"]
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress("\n".join(rows).encode()))
    (tmp_path / "out.csv").write_text("old")
    result = cli("run", echo, tmp_path / "t.csv.gz", "--to", tmp_path / "out.csv")
    assert result.exit_code == 1
    assert all(word in result.stderr for word in ("line 500002", "'b'", "'two'"))
    assert (tmp_path / "out.csv").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3


def test_a_streamed_csv_equals_one_that_is_read_whole(cli, echo, tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n" + "1,5;2\n" * 9000 + " 1 234,5 ;3\nnan;4\na;b\n1e3;5\n")
    whole = json.loads(cli("run", echo, tmp_path / "t.csv").stdout)
    cli("run", echo, tmp_path / "t.csv", "--to", tmp_path / "out.jsonl")
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["x"], row["y"]) for row in records] == list(zip(whole["x"], whole["y"], strict=True))
    assert whole["x"][-3:] == [1234.5, "NaN", 1000]


def test_the_table_is_not_overwritten(cli, echo, tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,2\n")
    assert cli("run", echo, tmp_path / "t.csv", "--to", tmp_path / "t.csv").exit_code == 2
    assert (tmp_path / "t.csv").read_text() == "a,b\n1,2\n"


def test_records_are_feeds():
    table, scorer = passengers(3), Session(PASSENGERS)
    assert scorer.run(table.to_dict("records"))["label"].tolist() == scorer.run(table)["label"].tolist()
