"""How results lie in a Parquet file."""

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from onnxbind.tables import write_table


def written(tmp_path, rows, rows_in_a_batch):
    table = pa.table({"id": np.arange(rows), "label": np.arange(rows) % 3, "score": np.ones(rows)})
    assert write_table(table.to_reader(rows_in_a_batch), tmp_path / "out.parquet") == rows
    assert parquet.read_table(tmp_path / "out.parquet") == table
    return parquet.read_metadata(tmp_path / "out.parquet")


def test_small_batches_share_a_row_group(tmp_path):
    assert written(tmp_path, 1000, 10).num_row_groups == 2


def test_large_batches_are_not_held_back(tmp_path):
    assert written(tmp_path, 150_000, 50_000).num_row_groups == 3


def test_only_integers_that_repeat_get_a_dictionary(tmp_path):
    group = written(tmp_path, 1000, 1000).row_group(0)
    assert [group.column(place).has_dictionary_page for place in range(3)] == [False, True, False]
