"""Writing Arrow batches as Parquet, CSV or JSON Lines."""

import datetime
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any
from uuid import UUID

import pyarrow as pa

from onnxbind._util import StrPath, atomic_write
from onnxbind.errors import FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.tables._arrow._arrays import ARROW_ERRORS
from onnxbind.tables._arrow._results import refuse_losing_rows
from onnxbind.values import describe

_FORMULA = r"^[=+\-@\t\r]"  # A spreadsheet would run a cell that starts so.
_NUMBER = r"^[-+]?[0-9]*[.,]?[0-9]+([eE][-+]?[0-9]+)?$"
_FEW_CATEGORIES = 1000
_TEXTS = (
    "string",
    "large_string",
    "string_view",
    "binary",
    "large_binary",
    "binary_view",
    "fixed_size_binary",
)
# The extension types that mean what they store.
_PLAIN_EXTENSIONS = ("arrow.json", "arrow.fixed_shape_tensor")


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


@contextmanager
def _holding(title: str, kind: Any, form: str) -> Iterator[None]:
    try:
        yield
    except ARROW_ERRORS as error:
        remedy = {"CSV": "; write .parquet or .jsonl", "JSON Lines": "; write .parquet"}.get(form, "")
        raise UnsupportedError(
            f"the column {title!r} holds {kind}, which {form} cannot ({error}){remedy}"
        ) from None


def _write_parquet(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    from pyarrow import parquet

    for field in schema:
        if not pa.types.is_primitive(field.type) or pa.types.is_interval(field.type):
            with _holding(field.name, field.type, "Parquet"):
                parquet.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
    batches = iter(batches)
    opening = list(islice(batches, 1))
    repeating = [
        name for place, name in enumerate(schema.names) if opening and _may_repeat(opening[0][place])
    ]
    with (
        parquet.ParquetWriter(file, schema, use_dictionary=repeating) as writer,
        ThreadPoolExecutor(1) as thread,
    ):

        def write(batch: Any) -> None:
            try:
                writer.write_batch(_compact(batch))
            except pa.ArrowException as error:
                raise UnsupportedError(f"the results cannot be written as Parquet: {error}") from None

        writing = thread.submit(lambda: None)
        for batch in chain(opening, batches):  # Each is written while the next is made.
            writing.result()
            writing = thread.submit(write, batch)
        writing.result()


def _may_repeat(column: Any) -> bool:
    """Whether a dictionary is worth trying. For ids it would take most of the time, and add to the file."""
    if pa.types.is_integer(column.type):
        return len(column.unique()) <= len(column) // 2
    return not pa.types.is_floating(column.type)


def _compact(batch: Any) -> Any:
    """Parquet stores all categories with each batch. Where they are many, the unused ones are left out."""
    columns = batch.columns
    for place, column in enumerate(columns):
        if pa.types.is_dictionary(column.type) and len(column.dictionary) > max(len(column), _FEW_CATEGORIES):
            import pyarrow.compute as pc

            used = column.indices.drop_null().unique().sort()
            codes = pc.index_in(column.indices, used).cast(column.indices.type)
            ordered = column.type.ordered
            columns[place] = pa.DictionaryArray.from_arrays(
                codes, column.dictionary.take(used), ordered=ordered
            )
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema)


def _plain(column: Any) -> Any:
    """A column in a type that text can spell whole. Bytes become the text that they encode."""
    import pyarrow.compute as pc

    if pa.types.is_dictionary(column.type):
        if hasattr(column.type.value_type, "extension_name"):  # pyarrow 16 crashes on decoding them.
            raise TypeError("its meaning would be lost")
        return _plain(column.dictionary_decode())
    extension = getattr(column.type, "extension_name", None)
    if extension == "arrow.uuid":
        return pa.array([cell and str(UUID(bytes=cell)) for cell in column.storage.to_pylist()], pa.string())
    if extension in _PLAIN_EXTENSIONS:
        return _plain(column.storage)
    if extension is not None:
        raise TypeError("its meaning would be lost")
    if str(column.type).partition("[")[0] in _TEXTS:
        # pyarrow 16 crashes on casting a slice of bytes of one length, and joining makes a whole array.
        return (pa.concat_arrays([column]) if column.offset else column).cast(pa.string())
    if pa.types.is_duration(column.type):  # As a number, it would lose its unit.
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    if pa.types.is_temporal(column.type) and pc.any(pc.starts_with(column.cast(pa.string()), "<")).as_py():
        raise ValueError("a value is out of range")  # Arrow would write those words in its place.
    return column


def _write_csv(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    from pyarrow import csv

    empty = _for_spreadsheets(schema.names, [pa.nulls(0, kind) for kind in schema.types])
    with csv.CSVWriter(file, empty.schema) as writer:
        for batch in batches:
            writer.write_batch(_for_spreadsheets(schema.names, batch.columns))


def _for_spreadsheets(titles: list[str], columns: list[Any]) -> Any:
    spread: list[tuple[str, Any]] = []
    for title, column in zip(titles, columns, strict=True):
        with _holding(title, column.type, "CSV"):
            spread += _spread(title, column)
    titles = _inert(pa.array([title for title, _ in spread], pa.string())).to_pylist()
    for title, count in Counter(titles).items():
        if count > 1:
            raise UnsupportedError(f"two columns of the CSV file would have the title {title!r}")
    return pa.RecordBatch.from_arrays([column for _, column in spread], titles)


def _spread(title: str, column: Any) -> Iterator[tuple[str, Any]]:
    import pyarrow.compute as pc

    column = _plain(column)
    if pa.types.is_fixed_size_list(column.type):
        for index in range(column.type.list_size):
            yield from _spread(f"{title}.{index}", pc.list_element(column, index))
    elif pa.types.is_nested(column.type):
        raise TypeError("a cell has one value")
    elif column.type == pa.string():
        yield title, _inert(column)
    else:
        column[:1].cast(pa.string())  # The writer would raise the same, and name no column.
        yield title, column


def _inert(column: Any) -> Any:
    """Text that a spreadsheet would take for a formula, behind an apostrophe."""
    import pyarrow.compute as pc

    risky = pc.and_not(pc.match_substring_regex(column, _FORMULA), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


def _write_json_lines(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    encode = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
    titles = schema.names
    for batch in batches:
        lines = []
        for cells in zip(*map(_json_cells, titles, batch.columns), strict=True):
            record = dict(zip(titles, cells, strict=True))
            try:
                lines.append(encode(record))
            except ValueError:
                lines.append(encode(_spelt(record)))
        file.write("".join(f"{line}\n" for line in lines).encode())


def _json_cells(title: str, column: Any) -> list[Any]:
    with _holding(title, column.type, "JSON Lines"):
        column = _plain(column)
        kind = column.type
        if getattr(kind, "unit", None) == "ns":
            return list(column.cast(pa.string()).to_pylist())  # Python's own types end at microseconds.
        if "time64[ns]" in str(kind):
            raise TypeError("its nanoseconds would be lost")
        cells: list[Any] = column.to_pylist()
        while pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        is_number = pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64())
        return cells if is_number or kind == pa.string() else _spelt(cells)


def _spelt(value: Any) -> Any:
    """With texts for what JSON lacks. Those for numbers are as `to_json` gives them."""
    if isinstance(value, dict):
        return {key: _spelt(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_spelt(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Decimal | UUID | datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"it has no spelling for {type(value).__name__}")
