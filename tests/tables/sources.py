"""An Arrow table in each form that `run_table` takes."""

import csv
import gzip
import io
import json
import shutil

import pandas as pd
import polars as pl
import pytest
from pyarrow import dataset, parquet


def as_csv(table, folder, name="t.csv", pack=bytes):
    text = io.StringIO()
    csv.writer(text).writerows([table.column_names, *(row.values() for row in table.to_pylist())])
    (folder / name).write_bytes(pack(text.getvalue().encode()))
    return folder / name


def as_json_lines(table, folder):
    (folder / "t.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table.to_pylist()))
    return folder / "t.jsonl"


def as_parquet(table, folder):
    parquet.write_table(table, folder / "t.parquet", row_group_size=3)
    return folder / "t.parquet"


def as_json(table, folder):
    (folder / "t.json").write_text(json.dumps(table.to_pylist()))
    return folder / "t.json"


def as_gzipped_parquet(table, folder):
    (folder / "t.parquet.gz").write_bytes(gzip.compress(as_parquet(table, folder).read_bytes()))
    return folder / "t.parquet.gz"


def in_twos(table):
    return [table.slice(start, 2) for start in range(0, max(table.num_rows, 1), 2)]


def as_folder(table, folder):
    shutil.rmtree(folder / "t.parts", ignore_errors=True)
    (folder / "t.parts").mkdir()
    for number, part in enumerate(in_twos(table)):
        parquet.write_table(part, folder / "t.parts" / f"part.{number}.parquet")
    return folder / "t.parts"


SOURCES = {
    "csv": as_csv,
    "csv.gz": lambda table, folder: as_csv(table, folder, "t.csv.gz", gzip.compress),
    "jsonl": as_json_lines,
    "json": as_json,
    "parquet": as_parquet,
    "parquet.gz": as_gzipped_parquet,
    "folder": as_folder,
    "dataset": lambda table, folder: dataset.dataset(as_parquet(table, folder)),
    "lazy": lambda table, _: pl.from_arrow(table).lazy(),
    "frames": lambda table, _: iter(in_twos(table)),
    "pandas": lambda table, _: table.to_pandas(integer_object_nulls=True),
    "pandas on arrow": lambda table, _: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda table, _: pl.from_arrow(table),
    "arrow": lambda table, _: table,
    "reader": lambda table, _: table.to_reader(2),
    "records": lambda table, _: table.to_pylist(),
    "columns": lambda table, _: table.to_pydict(),
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
TYPED_SOURCES = {name: source for name, source in SOURCES.items() if "csv" not in name}
every_typed_source = pytest.mark.parametrize("source", TYPED_SOURCES.values(), ids=TYPED_SOURCES)
