"""Writing Arrow batches as Parquet, CSV or JSON Lines."""

import json
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from onnxbind._util import StrPath, atomic_write
from onnxbind.errors import FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.tables._arrow._results import refuse_losing_rows
from onnxbind.values import describe

_FORMULA = r"^[=+\-@\t\r]"  # A spreadsheet would run a cell that starts so.
_NUMBER = r"^[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?$"


def write_table(results: "pa.RecordBatchReader | pa.Table", path: StrPath) -> int:
    """Write the results of `Session.run_table` as `onnxbind run --to` does, and give the number of rows.

    The suffix of `path` chooses the format: `.parquet`, `.csv` or `.jsonl`. The file appears only when it is
    whole, and never replaces the file that is being scored. In CSV, a list is spread over columns, and text
    that a spreadsheet would run gets an apostrophe.
    """
    if isinstance(results, pa.Table):
        results = results.to_reader()
    if not isinstance(results, pa.RecordBatchReader):
        raise ValidationError(Problem("results", "a pyarrow RecordBatchReader or Table", describe(results)))
    refuse_losing_rows(results, path)
    writers = {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_json_lines}
    write = writers.get(Path(path).suffix.lower())
    if write is None:
        raise FormatError(f"{Path(path)}: a table is written as .parquet, .csv or .jsonl")
    rows = 0

    def counted() -> Iterator[Any]:
        nonlocal rows
        for batch in results:
            rows += batch.num_rows
            yield batch

    with atomic_write(path) as file:
        write(file, results.schema, counted())
    return rows


def _write_parquet(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    from pyarrow import parquet

    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    with (
        parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
        ThreadPoolExecutor(1) as thread,
    ):
        writing = thread.submit(lambda: None)
        for batch in batches:  # Each is written while the next is made.
            writing.result()
            writing = thread.submit(writer.write_batch, batch)
        writing.result()


def _write_csv(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    empty = _for_spreadsheets(pa.RecordBatch.from_pylist([], schema))
    with csv.CSVWriter(file, empty.schema) as writer:
        for batch in batches:
            writer.write_batch(_for_spreadsheets(batch))


def _for_spreadsheets(batch: Any) -> Any:
    columns = [
        flat for pair in zip(batch.schema.names, batch.columns, strict=True) for flat in _flattened(*pair)
    ]
    titles = _inert(pa.array([title for title, _ in columns], pa.string())).to_pylist()
    return pa.RecordBatch.from_arrays([_inert(column) for _, column in columns], titles)


def _flattened(title: str, column: Any) -> Iterator[tuple[str, Any]]:
    if pa.types.is_fixed_size_list(column.type):
        for index in range(column.type.list_size):
            yield from _flattened(f"{title}.{index}", pc.list_element(column, index))
    elif pa.types.is_nested(column.type):
        raise UnsupportedError(
            f"the column {title!r} holds {column.type}, which CSV cannot; write .parquet or .jsonl"
        )
    else:
        yield title, column


def _inert(column: Any) -> Any:
    """Text that a spreadsheet would take for a formula, behind an apostrophe."""
    if "string" not in str(column.type):
        return column
    column = column.cast(pa.string())
    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


def _write_json_lines(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False, default=str).encode
    for batch in batches:
        lines = []
        for record in batch.to_pylist():
            try:
                lines.append(encode(record))
            except ValueError:
                lines.append(encode(_spelt(record)))
        file.write("".join(f"{line}\n" for line in lines).encode())


def _spelt(value: Any) -> Any:
    """With the numbers that JSON lacks as the texts that `to_json` gives them."""
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
