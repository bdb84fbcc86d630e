"""How results lie in a Parquet file."""

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from onnxbind.tables import write_table


def test_only_integers_that_repeat_get_a_dictionary(tmp_path):
    table = pa.table({"id": np.arange(1000), "label": np.arange(1000) % 3, "score": np.ones(1000)})
    write_table(table.to_reader(500), tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet") == table
    group = parquet.read_metadata(tmp_path / "out.parquet").row_group(0)
    assert [group.column(place).has_dictionary_page for place in range(3)] == [False, True, False]
