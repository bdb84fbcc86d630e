"""A file or a table in memory, as blocks of rows."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from onnxbind._util import naming, parse_json, text_pieces, unzipped
from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.tables._arrow._block import Block
from onnxbind.tables._arrow._csv_blocks import csv_blocks
from onnxbind.tables._uses import ColumnUses, CsvChoices, TableRequest, column_uses
from onnxbind.typeinfo import ElementType
from onnxbind.values import column_names, describe, from_items, holds_lists, table_columns

_CHUNK = 2 << 20

# Each column by its title, as an Arrow array or a list, and how to name a row.
_Rows = tuple[list[tuple[str, Any]], Callable[[int], str]]


class TableSource:
    """The rows of a table. `progress` is the share of it that has been read, where that can be told."""

    def __init__(
        self,
        table: object,
        request: TableRequest,
        choices: CsvChoices,
        rows_at_a_time: int,
        note: Callable[[str], None],
    ) -> None:
        self._table = table
        self._request = request
        self._choices = choices
        self._size = rows_at_a_time
        self._note = note
        self._noted: set[int] = set()
        self.progress = 0.0

    def blocks(self) -> Iterator[Block]:
        """At least one block, which may be empty."""
        if not isinstance(self._table, str | os.PathLike):
            yield from self._blocks_of(self._in_memory(self._table))
            return
        with open(self._table, "rb") as file, naming(self._table), unzipped(file) as stream:
            yield from self._file_blocks(Path(self._table), stream, file)

    def _file_blocks(self, path: Path, stream: Any, file: IO[bytes]) -> Iterator[Block]:
        head = stream.peek(8)[:8]
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if head.startswith(b"PAR1") or suffix == ".parquet":
            return self._blocks_of(self._parquet(stream))
        if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x93NUMPY", b"ARROW1")) or suffix == ".onnx":
            raise FormatError(
                "this is no table that can be read in parts; give a .csv, .parquet or .jsonl file"
            )
        pieces = text_pieces(self._chunks(stream, file), self._choices.encoding)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return self._blocks_of(self._json_lines(pieces), from_json=True)
        return csv_blocks(pieces, self._request, self._choices, self._note)

    def _chunks(self, stream: IO[bytes], file: IO[bytes]) -> Iterator[bytes]:
        size = os.fstat(file.fileno()).st_size
        while chunk := stream.read(_CHUNK):
            self.progress = file.tell() / size if size else 0.0
            yield chunk

    def _parquet(self, stream: IO[bytes]) -> Iterator[_Rows]:
        from pyarrow import parquet

        try:
            file = parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_CHUNK)
            names = _without_index(file.schema_arrow)
            schema = pa.schema([file.schema_arrow.field(name) for name in names])
            batches = file.iter_batches(self._size, columns=names, use_threads=False)
            yield from self._arrow(schema, batches, file.metadata.num_rows)
        except (pa.ArrowException, OSError) as error:
            raise FormatError(f"it cannot be read as Parquet: {error}") from None

    def _in_memory(self, table: Any) -> Iterator[_Rows]:
        if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
            titles = self._titles(table)
            for rows in self._slices(len(table)):
                yield _columns_of(table[rows], titles), _numbered(rows.start)
            return
        if isinstance(table, pa.RecordBatchReader):
            yield from self._arrow(table.schema, table, 0)
            return
        columns = list(table.items()) if isinstance(table, Mapping) else table_columns(table)
        if columns is None:
            raise ValidationError(Problem("table", "a path, a table or a list of records", describe(table)))
        arrays = [(title, _as_arrow(column)) for title, column in columns]
        lengths = {len(column) for _, column in arrays}
        if len(lengths) > 1:
            raise ValidationError(Problem("table", "columns of one length", f"lengths {sorted(lengths)}"))
        for rows in self._slices(max(lengths, default=0)):
            yield [(title, column[rows]) for title, column in arrays], _numbered(rows.start)

    def _slices(self, rows: int) -> Iterator[slice]:
        """At least one, so that a table with no rows shows its columns."""
        rows = max(rows, 1)
        for start in range(0, rows, self._size):
            stop = min(start + self._size, rows)
            self.progress = stop / rows
            yield slice(start, stop)

    def _arrow(self, schema: Any, batches: Iterable[Any], total: int) -> Iterator[_Rows]:
        start = 0
        for batch in batches:
            self.progress = (start + batch.num_rows) / total if total else 0.0
            yield list(zip(schema.names, batch.columns, strict=True)), _numbered(start)
            start += batch.num_rows
        if not start:
            yield [(field.name, pa.array([], field.type)) for field in schema], _numbered(0)

    def _titles(self, records: Iterable[Mapping[str, Any]]) -> list[str]:
        """A record may leave out a missing value, so a column with a fill need not show in the first ones."""
        titles = dict.fromkeys(title for record in records for title in record)
        expected = set(column_names(self._request.signature))
        if not titles:
            return [*expected, *(name for name in self._request.keep if name not in expected)]
        return [*titles, *(name for name in self._request.fill if name in expected and name not in titles)]

    def _json_lines(self, pieces: Iterable[str]) -> Iterator[_Rows]:
        titles: list[str] | None = None
        rest = ""
        first = 1
        for piece in chain(pieces, ["\n"]):
            *lines, rest = (rest + piece).split("\n")
            numbers = [number for number, line in enumerate(lines, first) if line.strip()]
            records = [_record(lines[number - first], number) for number in numbers]
            first += len(lines)
            if records:
                titles = titles or self._titles(records)
                columns = _columns_of(records, titles)
                yield columns, lambda row, numbers=numbers: f"line {numbers[row]}"  # type: ignore[misc]
        if titles is None:
            raise FormatError("the file is empty")

    def _blocks_of(self, parts: Iterable[_Rows], from_json: bool = False) -> Iterator[Block]:
        uses = None
        for columns, place in parts:
            if uses is None:
                uses = self._uses_of(columns)
                if uses.plan.problems:
                    raise ValidationError(uses.plan.problems)
            values = {column: self._filled(columns[column][1], column, uses, place) for column in uses.types}
            if from_json:
                values = {column: _from_json(cells, uses.types[column]) for column, cells in values.items()}
            kept = [_kept(*columns[column]) for column in uses.kept]
            yield Block(uses, len(columns[0][1]) if columns else 0, values, kept, place)

    def _uses_of(self, columns: list[tuple[str, Any]]) -> ColumnUses:
        header = [title for title, _ in columns]
        return column_uses(header, self._request, lambda column: holds_lists(columns[column][1]))

    def _filled(self, cells: Any, column: int, uses: ColumnUses, place: Callable[[int], str]) -> Any:
        """The cells, with a stand-in for each missing one where there is any."""
        stand_in = uses.stand_in(column)
        is_given = column in uses.fills
        if stand_in is None or holds_lists(cells):
            return cells
        if not isinstance(cells, list):
            cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
            missing = pc.is_null(cells, nan_is_null=is_given)
            if not pc.any(missing).as_py():
                return cells
            if pa.types.is_floating(cells.type) and isinstance(stand_in, float):
                self._note_missing(column, uses, place(pc.index(missing, True).as_py()))
                return pc.if_else(missing, stand_in, cells.cast(pa.float64()))
            cells = cells.to_pylist()
        gaps = [cell is None or (is_given and isinstance(cell, float) and math.isnan(cell)) for cell in cells]
        if not any(gaps):
            return cells
        self._note_missing(column, uses, place(gaps.index(True)))
        return [stand_in if is_gap else cell for cell, is_gap in zip(cells, gaps, strict=True)]

    def _note_missing(self, column: int, uses: ColumnUses, place: str) -> None:
        if column not in uses.fills and column not in self._noted:
            self._noted.add(column)
            meaning = "empty text" if uses.types[column] is ElementType.STRING else "NaN"
            self._note(
                f"column {uses.header[column]!r}, first in {place}: a missing value, read as {meaning}"
            )


def _columns_of(records: Sequence[Mapping[str, Any]], titles: list[str]) -> list[tuple[str, Any]]:
    return [(title, [record.get(title) for record in records]) for title in titles]


def _from_json(cells: list[Any], element_type: ElementType | None) -> Any:
    return cells if element_type is None else from_items(cells, element_type)


def _numbered(start: int) -> Callable[[int], str]:
    return lambda row: f"row {start + row + 1}"


def _without_index(schema: Any) -> list[str]:
    """pandas stores an index that has no name as a column of this form."""
    return [name for name in schema.names if not name.startswith("__index_level_")]


def _as_arrow(column: Any) -> Any:
    """An Arrow array, or a list for a column of mixed Python objects, whose cells are then judged alone."""
    if hasattr(column, "to_arrow"):
        column = column.to_arrow()
    if isinstance(column, list | tuple):
        return list(column)
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        is_plain = getattr(getattr(column, "dtype", None), "kind", "O") in "biuf"
        try:
            column = pa.array(column, from_pandas=not is_plain)
        except (pa.ArrowException, OverflowError):
            return list(column)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _kept(title: str, cells: Any) -> Any:
    try:
        return pa.array(cells) if isinstance(cells, list) else cells
    except (pa.ArrowException, OverflowError) as error:
        raise ValidationError(
            Problem(f"column {title!r}", "values of one type, to keep", "others", str(error))
        ) from None


def _record(line: str, number: int) -> dict[str, Any]:
    record = parse_json(line, first_line=number)
    if not isinstance(record, dict):
        raise FormatError(f"line {number} is no JSON object; a table has one record on each line")
    return record
