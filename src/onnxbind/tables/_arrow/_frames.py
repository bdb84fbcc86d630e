"""Tables in memory, and whatever gives one frame after another, as parts."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import numpy as np
import pyarrow as pa

from onnxbind._util import StrPath
from onnxbind.errors import FormatError, OnnxBindError, Problem, ValidationError
from onnxbind.tables._arrow._arrays import ARROW_ERRORS
from onnxbind.tables._part import Part, numbered
from onnxbind.typeinfo import ElementType
from onnxbind.values import describe, is_from, records_of, table_columns

_TABLES = "a path, a table or a list of records"


class Frames(NamedTuple):
    """`rows` is 0 if it cannot be told beforehand. `files` are those that are read."""

    parts: Iterator[Part]
    rows: int = 0
    files: Sequence[StrPath] = ()


@attrs.define
class Frame(Part):
    """Columns as their library holds them. Only those that are used are converted."""

    columns: Sequence[Any]
    _converted: dict[int, Any] = attrs.field(factory=dict, init=False)

    def column(self, place: int) -> Any:
        if place not in self._converted:
            self._converted[place] = self._checked(_as_arrow(self.columns[place]), place)
        return self._converted[place]

    def maps(self, span: slice, without: Sequence[str], element_type: ElementType | None) -> list[Any]:
        places = [place for place, title in enumerate(self.titles) if title not in without]
        columns = [(self.titles[place], self._sliced(place, span, element_type)) for place in places]
        return records_of(columns, span.stop - span.start)

    def _sliced(self, place: int, span: slice, element_type: ElementType | None) -> Any:
        if is_from(self.columns[place], "pandas", "Series"):  # Only there is NaN a missing value.
            return self.columns[place].iloc[span]
        return self.cells(place, element_type)[span]

    def _checked(self, column: Any, place: int) -> Any:
        """Arrow takes a file's word that text is UTF-8, and that a dictionary has an entry."""
        try:
            if not isinstance(column, list):
                column.validate(full=True)
        except pa.ArrowInvalid as error:
            where = f"the column {self.titles[place]!r}, in or after {self.place(0)}"
            raise FormatError(f"{where}, is damaged: {error}") from None
        return column


def frames_of(table: Any, size: int) -> Frames:
    """A source that is read as it is needed gives about `size` rows at a time."""
    if isinstance(table, Mapping) or table_columns(table) is not None:
        frame = _frame(table, 0)
        return Frames(iter([frame]), frame.rows)
    if is_from(table, "pyarrow.dataset", "Dataset"):
        return Frames(_parts(_scanned(table, size)), files=getattr(table, "files", ()))
    if is_from(table, "polars", "LazyFrame"):
        return Frames(_parts(_collected(table, size)))
    if isinstance(table, pa.RecordBatchReader):
        return Frames(_parts(_batches(table)))
    if isinstance(table, Iterable) and not isinstance(table, bytes | bytearray | np.ndarray):
        return Frames(_parts(table))
    raise ValidationError(Problem("table", _TABLES, describe(table)))


def _batches(reader: Any) -> Iterator[Any]:
    """The schema stands in for a reader that has no batch."""
    yield reader.schema.empty_table()
    yield from reader


def _scanned(dataset: Any, size: int) -> Iterator[Any]:
    is_parquet = is_from(getattr(dataset, "format", None), "pyarrow.dataset", "ParquetFileFormat")
    options = _checking(dataset.format.default_fragment_scan_options) if is_parquet else None
    # With threads, it reads ahead of a slow model without bound.
    scanner = dataset.scanner(
        batch_size=size,
        batch_readahead=1,
        fragment_readahead=1,
        use_threads=False,
        fragment_scan_options=options,
    )
    rows = 0
    for batch in _batches(scanner.to_reader()):
        rows += batch.num_rows
        yield batch
    if is_parquet and rows != (stated := dataset.count_rows()):
        raise FormatError(f"the dataset's footers state {stated:,} rows, but {rows:,} are there")


def _checking(options: Any) -> Any:
    """A copy of a dataset's options that checks each page. A copy would lose the keys of encrypted files."""
    with suppress(NotImplementedError):
        if options.parquet_decryption_config or getattr(options, "decryption_properties", None):
            return options
    checking = copy.copy(options)
    checking.page_checksum_verification = True
    checking.pre_buffer = False
    return checking


def _collected(lazy: Any, size: int) -> Iterator[Any]:
    yield lazy.clear().collect()
    # Before 1.34, polars gives a query's rows only all at once.
    yield from lazy.collect_batches(chunk_size=size) if hasattr(lazy, "collect_batches") else [lazy.collect()]


def _parts(tables: Iterable[Any]) -> Iterator[Part]:
    """A frame with no rows may not know its types, and so counts only if there is no other."""
    start = 0
    frame = None
    try:
        for table in tables:
            if table_columns(table) is None:
                raise ValidationError(
                    Problem("table", f"{_TABLES}, or frames in turn", f"an item {describe(table)}")
                )
            frame = _frame(table, start)
            start += frame.rows
            if frame.rows:
                yield frame
    except OnnxBindError:
        raise
    except Exception as error:  # It may be any library's.
        raise FormatError(f"the table cannot be read after {start:,} rows: {error}") from error
    if frame is None:
        raise ValidationError(Problem("table", "at least one frame", "none"))
    if not start:
        yield frame


def _frame(table: Any, start: int) -> Frame:
    named = list(table.items()) if isinstance(table, Mapping) else table_columns(table) or []
    for title, column in named:
        is_sized = hasattr(column, "__len__") and getattr(column, "ndim", 1) > 0
        if not is_sized or isinstance(column, str | bytes | Mapping | set | frozenset):
            raise ValidationError(Problem(f"table[{title!r}]", "a column", describe(column)))
    lengths = {len(column) for _, column in named}
    if len(lengths) > 1:
        raise ValidationError(Problem("table", "columns of one length", f"lengths {sorted(lengths)}"))
    titles = [str(title) for title, _ in named]
    return Frame(titles, max(lengths, default=0), numbered(start), [column for _, column in named])


def _as_arrow(column: Any) -> Any:
    """An Arrow array, or a list of Python objects, which Arrow would change to make them of one type."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    is_pandas = is_from(column, "pandas", "Series")
    dtype = getattr(column, "dtype", None)
    kind = dtype.kind if isinstance(dtype, np.dtype) else None
    try:
        if is_from(column, "polars", "Series") and not dtype.is_object():  # type: ignore[union-attr]
            return column.to_arrow()
        if is_from(dtype, "pandas", "CategoricalDtype"):  # A later frame may have more categories.
            encoded = pa.array(column)
            return encoded.cast(pa.dictionary(pa.int32(), encoded.type.value_type, encoded.type.ordered))
        if kind in ("b", "i", "u", "f", "m", "M") or (is_pandas and kind is None):
            return pa.array(column, from_pandas=kind != "f")
    except ARROW_ERRORS:
        pass
    if is_pandas:
        return [None if is_gap else cell for cell, is_gap in zip(column, column.isna(), strict=True)]
    if kind in ("U", "S", "T"):
        return column.tolist()
    return list(column)
