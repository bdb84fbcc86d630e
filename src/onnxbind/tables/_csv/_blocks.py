"""A CSV file of any length as blocks: which of its rows and cells hold the table."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from onnxbind.errors import FormatError
from onnxbind.tables._block import Block
from onnxbind.tables._csv._cells import Cells
from onnxbind.tables._csv._columns import ColumnReader, Notes
from onnxbind.tables._csv._decimals import DecimalMarks
from onnxbind.tables._csv._layout import Grid, find_grid
from onnxbind.tables._csv._rows import CsvRows, split_rows
from onnxbind.tables._uses import CsvChoices, TableRequest, column_uses
from onnxbind.values import Array

_BLOCK = 1 << 20  # Bytes.
_WIDE = 128  # Columns. A wider table gets larger blocks, as each column of a block has its own cost.
_MOST_WIDENED = 16


def csv_blocks(
    pieces: Iterator[str], request: TableRequest, choices: CsvChoices, note: Callable[[str], None]
) -> Iterator[Block]:
    """At least one block, which may be empty."""
    grid, seen = find_grid(pieces, request.signature, choices.header)
    for each in grid.notes:
        note(each)
    reader = _BlockReader(grid, request, choices, Notes(note))
    size = _BLOCK * min(1 + len(grid.titles) // _WIDE, _MOST_WIDENED)
    yield from map(reader.block, split_rows(chain(seen, pieces), grid.dialect, size))


class _BlockReader:
    def __init__(self, grid: Grid, request: TableRequest, choices: CsvChoices, notes: Notes) -> None:
        self._grid = grid
        self._uses = column_uses(grid.header, request, lambda _: False, named=grid.is_named)
        self._blank_rows = choices.blank_rows
        self._notes = notes
        marks = DecimalMarks(grid.dialect.delimiter, choices.decimal)
        opening = [row for row in grid.opening if len(row.cells) > grid.columns[-1]]
        numbers = {
            column: Cells.of(row.cells[grid.columns[column]] for row in opening)
            for column in self._uses.numeric
        }
        marks.learn(numbers, np.array([row.line for row in opening]), is_opening=True)
        self._columns = ColumnReader(self._uses, request.signature, marks, notes)

    def block(self, rows: CsvRows) -> Block:
        grid = self._grid
        chosen = self._table_rows(rows)
        self._check_widths(rows, chosen & ~rows.is_blank)
        lines = rows.lines[chosen]
        firsts = rows.firsts[chosen]
        is_blank = rows.is_blank[chosen]

        def numbers(column: int) -> Array:
            return np.where(is_blank, -1, firsts + grid.columns[column])

        cells = {
            column: self._input_cells(rows, column, numbers(column), lines) for column in self._uses.types
        }
        values = self._columns.values(cells, lines)
        kept = [
            rows.cells(numbers(column), trimmed=grid.columns[column] in grid.padded).to_arrow()
            for column in self._uses.kept
        ]
        return Block(self._uses, len(lines), values, kept, lambda row: f"line {lines[row]}")

    def _table_rows(self, rows: CsvRows) -> Array:
        grid = self._grid
        chosen = rows.lines >= grid.first_line
        is_empty_line = (rows.widths == 1) & rows.is_blank
        if len(grid.columns) > 1:
            chosen &= ~is_empty_line
        elif rows.is_last:
            is_empty_line &= rows.is_empty(rows.firsts) & ~rows.is_quoted[rows.firsts]
            chosen &= ~_ending(is_empty_line)
        if len(grid.titles) > 1 and grid.is_named:
            repeats = chosen & rows.repeat(grid.titles)
            self._notes.tell(
                "", rows.lines[repeats], "the header again, as in files that were joined; left out"
            )
            chosen &= ~repeats
        return np.asarray(chosen & ~self._gaps(rows, chosen & rows.is_blank))

    def _gaps(self, rows: CsvRows, blank: Array) -> Array:
        """A blank row may be a row of missing values, or only a gap."""
        if self._blank_rows is not None:
            return blank & (self._blank_rows == "skip")
        uses = self._uses
        gaps = blank
        if uses.makes_maps or all(uses.stand_in(column) is not None for column in uses.types):
            gaps = blank & _ending(rows.is_blank)
        tell = self._notes.tell
        tell(
            "",
            rows.lines[blank & ~gaps],
            "a blank row, read as missing values; --blank-rows skip leaves it out",
        )
        tell("", rows.lines[gaps], "a blank row, left out; --blank-rows keep reads it as missing values")
        return gaps

    def _check_widths(self, rows: CsvRows, filled: Array) -> None:
        """Each row has a cell for each column, and no value where there is no column."""
        grid = self._grid
        width = grid.columns[-1] + 1
        short = np.flatnonzero(filled & (rows.widths < width))
        if len(short):
            raise FormatError(
                f"line {rows.lines[short[0]]} ends after cell {rows.widths[short[0]]} of {width}"
            )
        read = [*grid.columns, *grid.row_index]
        if not (rows.widths[filled] > len(read)).any():
            return
        row_of = np.repeat(np.arange(len(rows.widths)), rows.widths)
        places = np.arange(len(row_of)) - rows.firsts[row_of]
        numbers = np.flatnonzero(filled[row_of] & ~np.isin(places, read))
        numbers = numbers[~rows.is_empty(numbers)]
        texts, codes = rows.cells(numbers).distinct()
        strays = numbers[np.array([bool(text.strip()) for text in texts], bool)[codes]]
        if not len(strays):
            return
        row = row_of[strays[0]]
        if places[strays[0]] < width:
            raise FormatError(
                f"line {rows.lines[row]} has a value in column {places[strays[0]] + 1}, which has no title"
            )
        raise FormatError(
            f"line {rows.lines[row]} has {rows.widths[row]} cells under a header of {width};"
            f" a cell that holds {grid.dialect.delimiter!r} needs quotes"
        )

    def _input_cells(self, rows: CsvRows, column: int, numbers: Array, lines: Array) -> Cells:
        place = self._grid.columns[column]
        if column in self._uses.numeric or place in self._grid.padded:
            return rows.cells(numbers, trimmed=True)
        if place not in self._grid.indented:
            return rows.cells(numbers)
        fits = (
            (numbers < 0) | rows.is_quoted[numbers] | rows.is_empty(numbers) | rows.starts_with_space(numbers)
        )
        if not fits.all():
            raise FormatError(
                f"line {lines[~fits][0]} has no space before its cell in the column"
                f" {self._grid.header[column]!r}. The rows above have one, which was taken as padding"
            )
        return rows.cells(numbers, trimmed=True)


def _ending(marks: Array) -> Array:
    """The run of marked rows at the end."""
    return np.logical_and.accumulate(marks[::-1])[::-1]
