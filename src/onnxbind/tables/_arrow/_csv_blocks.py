"""A CSV file of any length.

The text is cut into blocks where a row ends. Arrow reads a block if it is plain: if `CellReader` would give
the same values, and have nothing new to tell. Another block is halved until its oddity lies in a small part,
which `CellReader` reads.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from onnxbind.errors import FormatError, ValidationError
from onnxbind.tables._arrow._block import Block
from onnxbind.tables._csv import (
    EMPTY_NUMBER,
    EMPTY_TEXT,
    LOOKALIKE,
    CellReader,
    CsvDialect,
    after_lines,
    find_grid,
    has_lookalike,
    is_blank,
    read_rows,
)
from onnxbind.tables._uses import CsvChoices, TableRequest
from onnxbind.typeinfo import ElementType
from onnxbind.values import Array, Refusal, cast

_LAYOUT_ROWS = 1000
_LONGEST_ROW = 256 << 20
_SMALLEST_PART = 32 << 10  # Characters. A part that is not plain is halved down to this, to find the oddity.


class _NotPlain(Exception):
    """Arrow would read this part otherwise than our own reader, or there is something to tell."""


def csv_blocks(
    pieces: Iterator[str], request: TableRequest, choices: CsvChoices, note: Callable[[str], None]
) -> Iterator[Block]:
    """At least one block, which may be empty."""
    text = next(pieces, "")
    while text.count("\n") <= _LAYOUT_ROWS and len(text) < _LONGEST_ROW:
        piece = next(pieces, None)
        if piece is None:
            break
        text += piece
    is_whole = text.count("\n") <= _LAYOUT_ROWS
    grid = find_grid(text, request.signature, choices.header, None if is_whole else _LAYOUT_ROWS // 2)
    reader = _PartReader(CellReader(grid, request, choices, note))
    line = grid.first_line
    text = after_lines(text, line - 1)
    for piece in pieces:
        end = reader.end_of_rows(text)
        if end:
            yield reader.block(text[:end], line, at_end=False)
            line += text.count("\n", 0, end)
        elif len(text) > _LONGEST_ROW:
            raise FormatError(
                f"line {line} does not end within {_LONGEST_ROW >> 20} MiB; is a quote left open?"
            )
        text = text[end:] + piece
    yield reader.block(text, line, at_end=True)


def _row_patterns(dialect: CsvDialect) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Whole rows, and a row that is sound as far as it goes."""
    cell = dialect.cell_pattern()
    open_cell = dialect.cell_pattern(closing_quote='"?')
    leading = rf"(?:{cell}{re.escape(dialect.delimiter)})*+"
    return re.compile(rf"(?:{leading}{cell}\n)*+"), re.compile(rf"{leading}{open_cell}\Z")


class _PartReader:
    def __init__(self, cells: CellReader) -> None:
        self._cells = cells
        self._grid = cells.grid
        self._uses = cells.uses
        if self._uses.plan.problems:
            raise ValidationError(self._uses.plan.problems)
        self._whole_rows, self._open_row = _row_patterns(self._grid.dialect)
        blank = rf'[ \t"{re.escape(self._grid.dialect.delimiter)}]'
        self._blank_line = re.compile(rf"{blank}*\n?")
        self._blank_row = re.compile(
            rf"^{blank}+$" if len(self._grid.columns) > 1 else rf"^{blank}*\n", re.MULTILINE
        )

    def end_of_rows(self, text: str) -> int:
        """Where the last whole row that is not blank ends. Blank ones may turn out to end the file."""
        end = text.rfind("\n") + 1
        if '"' in text:
            sound = self._whole_rows.match(text).end()  # type: ignore[union-attr]
            if self._open_row.match(text, sound):
                end = sound
        while end and self._blank_line.fullmatch(text, start := text.rfind("\n", 0, end - 1) + 1, end):
            if text.count('"', start, end) % 2:  # It closes a cell of several lines.
                break
            end = start
        return end

    def block(self, text: str, line: int, *, at_end: bool) -> Block:
        parts = list(self._parts(text, line, at_end))
        values = {column: np.concatenate([part[0][column] for part in parts]) for column in self._uses.types}
        kept = [pa.concat_arrays(arrays) for arrays in zip(*(part[1] for part in parts), strict=True)]
        rows = sum(part[2] for part in parts)
        return Block(self._uses, rows, values, kept, partial(self._place, text, line, at_end))

    def _place(self, text: str, line: int, at_end: bool, row: int) -> str:
        rows = self._cells.table_rows(read_rows(text, self._grid.dialect, line), at_end=at_end)
        return f"line {rows[row].line}"

    def _parts(self, text: str, line: int, at_end: bool) -> Iterator[tuple[dict[int, Array], list[Any], int]]:
        try:
            yield self._by_arrow(text)
        except (_NotPlain, pa.ArrowInvalid, Refusal):
            middle = self.end_of_rows(text[: len(text) // 2]) if len(text) > _SMALLEST_PART else 0
            if middle:
                yield from self._parts(text[:middle], line, False)
                yield from self._parts(text[middle:], line + text.count("\n", 0, middle), at_end)
            else:
                yield self._by_cells(text, line, at_end)

    def _by_cells(self, text: str, line: int, at_end: bool) -> tuple[dict[int, Array], list[Any], int]:
        rows = self._cells.table_rows(read_rows(text, self._grid.dialect, line), at_end=at_end)
        values, problems = self._cells.columns(rows)
        if problems:
            raise ValidationError(problems)
        kept = [pa.array([row.cells[column] for row in rows], pa.string()) for column in self._uses.kept]
        return values, kept, len(rows)

    def _by_arrow(self, text: str) -> tuple[dict[int, Array], list[Any], int]:
        grid = self._grid
        uses = self._uses
        if grid.dialect.spaced or not grid.dialect.delimiter.isascii() or None in uses.types.values():
            raise _NotPlain
        if '"' in text and self._whole_rows.match(text).end() < len(text):  # type: ignore[union-attr]
            raise _NotPlain
        table = self._parsed(text)
        values = {}
        has_gaps = not uses.types or len(grid.columns) == 1
        for column, element_type in uses.types.items():
            cells = self._column(table, column)
            if element_type is ElementType.STRING:
                values[column], has_blank = self._texts(column, cells)
            else:
                assert element_type is not None
                values[column], has_blank = self._numbers(column, cells, element_type)
            has_gaps |= has_blank
        if has_gaps and self._blank_row.search(text):
            raise _NotPlain
        return values, [self._column(table, column) for column in uses.kept], table.num_rows

    def _parsed(self, text: str) -> Any:
        """Every cell as text. Arrow's own conversion is no faster, and less exact about what it refuses."""
        grid = self._grid
        names = [str(place) for place in range(len(grid.titles))]
        used = {grid.columns[column] for column in (*self._uses.types, *self._uses.kept)}
        untitled = set(range(grid.columns[0], len(names))).difference(grid.columns)
        data = text.encode()
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=grid.dialect.delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[str(place) for place in sorted(used | untitled)],
                check_utf8=False,
            ),
        )
        first = str(min(used, default=0))
        repeats_header = bool(used) and pc.any(pc.equal(table[first], grid.titles[int(first)])).as_py()
        if (repeats_header and grid.is_named) or text.startswith("\ufeff"):
            raise _NotPlain
        if any(pc.any(pc.not_equal(table[str(place)], "")).as_py() for place in untitled):
            raise _NotPlain
        return table

    def _column(self, table: Any, column: int) -> Any:
        place = self._grid.columns[column]
        cells = table[str(place)].combine_chunks()
        return pc.utf8_trim_whitespace(cells) if place in self._grid.padded else cells

    def _require_noted(
        self, column: int, what: str, distinct: Iterable[str], applies: Callable[[str], bool]
    ) -> None:
        if not self._cells.is_noted(column, what) and any(map(applies, distinct)):
            raise _NotPlain

    def _texts(self, column: int, cells: Any) -> tuple[Array, bool]:
        encoded = cells.dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        self._require_noted(column, LOOKALIKE, distinct, has_lookalike)
        has_blank = any(map(is_blank, distinct))
        if column in self._uses.fills:
            distinct = [self._uses.fills[column] if is_blank(cell) else cell for cell in distinct]
        else:
            self._require_noted(column, EMPTY_TEXT, distinct, is_blank)
        return np.array(distinct, object)[encoded.indices.to_numpy()], has_blank

    def _numbers(self, column: int, cells: Any, element_type: ElementType) -> tuple[Array, bool]:
        blank = pc.equal(pc.binary_length(cells), 0)
        has_blank = bool(pc.any(blank).as_py())
        stand_in = self._uses.stand_in(column)
        if has_blank:
            if stand_in is None or not (
                column in self._uses.fills or self._cells.is_noted(column, EMPTY_NUMBER)
            ):
                raise _NotPlain
            cells = pc.if_else(blank, "0", cells)
        characters = cells.buffers()[2].to_pybytes() if len(cells) else b""
        if b"x" in characters or b"X" in characters:  # Arrow reads hexadecimal integers.
            raise _NotPlain
        if b"." in characters or b"," in characters:
            mark = self._cells.marks.settled(column)
            if mark is None or (mark == "," and b"." in characters):
                raise _NotPlain
            if mark == ",":
                cells = pc.replace_substring(cells, ",", ".")
        numbers = pc.cast(cells, pa.float64() if element_type.is_floating else pa.int64()).to_numpy()
        if not np.isfinite(numbers).all():
            raise _NotPlain
        if has_blank:
            numbers = np.where(blank.to_numpy(zero_copy_only=False), stand_in, numbers)
        return cast(numbers, element_type), has_blank
