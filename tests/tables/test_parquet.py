"""Parquet files and folders, datasets, and other sources that give one frame after another."""

import gzip
import os
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import dataset, parquet

from onnxbind import FormatError, OnnxBindError, ValidationError, limits
from onnxbind.tables import write_table
from tests.tables.reading import both_ways, constrained, echo, in_batches
from tests.tables.sources import as_folder, as_parquet

X = "x: double[?]"
UNPACKED = {"compression": "none", "write_statistics": False}

pytestmark = pytest.mark.filterwarnings("error")


def damaged(table, path, old, new, **settings):
    parquet.write_table(table, path, **UNPACKED, **settings)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


@both_ways
@pytest.mark.parametrize(
    "table",
    [
        pa.table({"home.city": [1.0], "id": [1], "x": [5.0], "home": [{"city": 2.0}]}),
        pa.table([["p"], [1.0], [5.0], ["q"]], names=["note", "home.city", "x", "note"]),
        pa.table({"note": ["p"], "x": [5.0], "home.city": [1.0]}),
    ],
)
def test_a_column_is_found_by_its_whole_name(read, tmp_path, table):
    assert read(as_parquet(table, tmp_path), "home_city: double[?]; " + X) == {"home_city": [1], "x": [5]}


def test_two_columns_of_one_name_feed_a_matrix_in_order(tmp_path):
    path = as_parquet(pa.table([[1], [2]], names=["v", "v"]), tmp_path)
    assert in_batches(path, "X: float[?,2]") == {"X": [[1, 2]]}


@pytest.mark.parametrize("source", [str, dataset.dataset, lambda path: path.parent])
def test_a_page_that_fails_its_checksum_is_refused(tmp_path, source):
    numbers = [np.float64(each).tobytes() for each in (1.5, 1.75)]
    table = pa.table({"x": [1.5, 2.5], "y": [3.5, 4.5]})
    path = damaged(table, tmp_path / "t.parquet", *numbers, write_page_checksum=True)
    with pytest.raises(FormatError, match="checksum"):
        in_batches(source(path), X)


def test_the_options_of_a_dataset_are_left_as_they_are(tmp_path):
    source = dataset.dataset(as_parquet(pa.table({"x": [1.0]}), tmp_path))
    assert in_batches(source.filter(dataset.field("x") > 0), X, batch_size=10**12) == {"x": [1]}
    assert not source.format.default_fragment_scan_options.page_checksum_verification


def test_a_column_that_is_not_used_is_not_read(tmp_path):
    table = pa.table({"x": [1.5], "note": ["abcd"]})
    path = damaged(table, tmp_path / "t.parquet", b"abcd", b"abce", write_page_checksum=True)
    assert in_batches(path, X) == {"x": [1.5]}


def test_no_damage_to_the_footer_loses_rows_in_silence(tmp_path):
    path = tmp_path / "t.parquet"
    parquet.write_table(
        pa.table({"x": np.arange(15.0)}), path, row_group_size=8, store_schema=False, **UNPACKED
    )
    sound = path.read_bytes()
    messages = []
    for place in range(len(sound) - 8 - int.from_bytes(sound[-8:-4], "little"), len(sound) - 8):
        path.write_bytes(sound[:place] + b"\0" + sound[place + 1 :])
        try:
            rows = len(in_batches(path, X)["x"])
        except OnnxBindError as error:
            messages.append(str(error))
            if "8 are there" in messages[-1] and dataset.dataset(path).to_table().num_rows == 8:
                with pytest.raises(FormatError, match="footers state 15 rows, but 8 are there"):
                    in_batches(dataset.dataset(path), X)
        else:
            assert rows == parquet.read_metadata(path).num_rows
    assert f"{path}: its footer states 15 rows, but 8 are there" in messages


def test_text_that_is_not_utf_8_is_refused(tmp_path):
    path = damaged(pa.table({"s": ["abcd", None]}), tmp_path / "t.parquet", b"abcd", b"ab\xffd")
    with pytest.raises(FormatError, match="t.parquet: the column 's', in or after row 1, is damaged"):
        in_batches(path, "s: string[?]")


def test_a_gzipped_file_is_unpacked_once_and_within_the_limit(saved, tmp_path, monkeypatch):
    content = as_parquet(pa.table({"x": np.arange(30.0)}), tmp_path).read_bytes()
    path = saved(gzip.compress(content), "t.parquet.gz")
    monkeypatch.setattr(gzip.GzipFile, "seek", None)
    with limits.override(archive_bytes=len(content)):
        assert in_batches(path, X) == {"x": list(range(30))}
    with limits.override(archive_bytes=len(content) - 1), pytest.raises(FormatError, match="archive_bytes"):
        in_batches(path, X)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("content", ["parquet", b"x\n1\n", b'{"x": 1}\n', b'[{"x": 1}]'])
def test_a_table_may_come_through_a_pipe(tmp_path, content):
    if content == "parquet":
        content = as_parquet(pa.table({"x": [1.0]}), tmp_path).read_bytes()
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[content])
    writer.start()
    assert in_batches(tmp_path / "pipe", X) == {"x": [1]}
    writer.join()


@both_ways
def test_the_parts_of_a_folder_come_in_the_order_of_their_numbers(read, tmp_path):
    folder = as_folder(pa.table({"x": np.arange(25.0)}), tmp_path)
    (folder / "_SUCCESS").touch()
    (folder / ".part.0.parquet.crc").write_text("sum")
    (folder / "_temporary").mkdir()
    as_parquet(pa.table({"x": [99.0]}), folder / "_temporary")
    parquet.write_table(pa.table({"other": pa.nulls(0)}), folder / "empty.parquet")
    (folder / "rest").mkdir()
    as_parquet(pa.table({"x": [25.0]}), folder / "rest")
    assert read(folder, X) == {"x": list(range(26))}


def partitioned(folder, **columns):
    parquet.write_to_dataset(pa.table(columns), folder / "t", partition_cols=list(columns)[:1])
    return folder / "t"


def test_a_partition_is_a_column_of_text(tmp_path):
    folder = partitioned(tmp_path, _id=["007", "a/b c", None], x=[1.0, 2.0, 3.0])
    found = in_batches(folder, X, keep=["_id"])
    assert dict(zip(found["_id"], found["x"], strict=True)) == {"007": 1, "a/b c": 2, None: 3}


def test_a_partition_feeds_an_input_of_its_type(tmp_path):
    folder = partitioned(tmp_path, n=["007", "8.5"], x=[1.0, 2.0])
    assert in_batches(folder, "n: float[?]") == {"n": [7, 8.5]}
    assert in_batches(folder, "n: string[?]") == {"n": ["007", "8.5"]}
    with pytest.raises(ValidationError, match="n=8.5/.*, row 1, column 'n': .* not a whole number"):
        in_batches(folder, "n: int64[?]")


def test_a_partition_has_a_place_in_a_matrix_only_by_name(tmp_path):
    folder = partitioned(tmp_path, p=[1], q=[2])
    with pytest.raises(ValidationError, match="got the column 'p'; the table does not show its place"):
        in_batches(folder, "X: float[?,2]")
    scorer = constrained("g(float[n,2] X) => (float[n,2] y) { y = Identity(X) }", columns={"X": ["p", "q"]})
    assert scorer.run_table(folder).read_all().to_pydict() == {"y": [[1, 2]]}


def test_a_folder_that_is_no_plain_table_is_refused(tmp_path):
    with pytest.raises(FormatError, match="the folder holds no Parquet file"):
        in_batches(tmp_path, X)
    folder = as_folder(pa.table({"x": [1.0]}), tmp_path)
    (folder / "part.1.parquet").touch()
    with pytest.raises(FormatError, match="t.parts: part.1.parquet: it cannot be read as Parquet"):
        in_batches(folder, X)
    (folder / "_delta_log").mkdir()
    with pytest.raises(FormatError, match="this is a Delta Lake table"):
        in_batches(folder, X)


@pytest.mark.parametrize("source", [str, dataset.dataset])
def test_a_part_that_is_scored_is_not_written_over(tmp_path, source):
    folder = as_folder(pa.table({"x": [1.0]}), tmp_path)
    with pytest.raises(OnnxBindError, match="would overwrite the input"):
        write_table(echo(X).run_table(source(folder)), folder / "part.0.parquet")


@pytest.mark.parametrize("source", [str, dataset.dataset, parquet.read_table, pl.read_parquet])
@pytest.mark.parametrize("title", ["__index_level_0__", "__null_dask_index__"])
def test_a_stored_row_index_is_no_column(tmp_path, source, title):
    path = as_parquet(pa.table({"p": [1], "q": [2], title: [7]}), tmp_path)
    assert in_batches(source(path), "X: float[?,?]") == {"X": [[1, 2]]}


def test_an_iterator_is_read_only_as_far_as_the_results_are():
    frames = iter([pl.DataFrame({"x": [number]}) for number in range(10)])
    assert echo(X).run_table(frames).read_next_batch().to_pydict() == {"x": [0]}
    assert len(list(frames)) >= 8


def test_the_error_of_a_source_is_the_cause_of_ours(saved):
    chunks = pd.read_csv(saved("x\n1\n2\n3\nfour\n"), dtype=float, chunksize=2)
    with chunks, pytest.raises(FormatError, match="the table cannot be read after 2 rows") as caught:
        in_batches(chunks, X)
    assert type(caught.value.__cause__) is ValueError
    with pytest.raises(FormatError, match="the table cannot be read after 0 rows"):
        in_batches(pl.LazyFrame({"x": ["a"]}).cast(pl.Float64), X)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (iter([]), "expected at least one frame"),
        (iter([{"x": 1}]), "frames in turn, got an item"),
        ({"x": 1}, r"table\['x'\]: expected a column"),
        ({"x": "12"}, r"table\['x'\]: expected a column"),
        ({"x": np.array(1)}, r"table\['x'\]: expected a column"),
        (np.ones(2), "expected a path, a table or a list of records, got double"),
        (pl.DataFrame({"x": pl.Series([object()], dtype=pl.Object)}), "row 1, column 'x'"),
    ],
)
def test_what_holds_no_rows_gets_our_error(table, message):
    with pytest.raises(ValidationError, match=message):
        in_batches(table, X)


def test_a_list_of_json_values_is_no_table(saved):
    with pytest.raises(FormatError, match="its list holds something other than records"):
        in_batches(saved('[{"x": 1}, 2]', "t.json"), X)
