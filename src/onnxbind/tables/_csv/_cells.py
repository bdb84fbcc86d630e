"""The rows of a CSV text as columns of values. The declared types say how cells are read."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from onnxbind._util import and_more
from onnxbind.errors import Problem
from onnxbind.tables._csv._rows import Grid, Row, after_lines, find_grid, read_rows
from onnxbind.tables._numbers import DecimalMarks, plain_floats, read_number
from onnxbind.tables._uses import CsvChoices, TableRequest, column_uses
from onnxbind.typeinfo import ElementType
from onnxbind.values import Array, Refusal, cast, cast_exact_numbers, feeds_by_plan, shown

_SHOWN_LINES = 5
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0\xad\u200b\u202f\ufeff]")

EMPTY_TEXT = "an empty cell, read as empty text"
EMPTY_NUMBER = "an empty cell, read as NaN"
LOOKALIKE = "text with outer spaces, invisible characters or decomposed accents, kept as it is"


def feeds_from_csv(
    text: str, request: TableRequest, choices: CsvChoices, note: Callable[[str], None]
) -> tuple[dict[str, Any], list[Problem]]:
    """The feeds in a whole text, and the cells and columns that do not fit. A doubt is a `FormatError`."""
    grid = find_grid(text, request.signature, choices.header)
    reader = CellReader(grid, request, choices, note)
    rows = read_rows(after_lines(text, grid.first_line - 1), grid.dialect, grid.first_line)
    values, problems = reader.columns(reader.table_rows(rows, at_end=True))
    plan = reader.uses.plan
    failed = {name for column, name in plan.owners().items() if column not in values}
    readable = plan._replace(
        by_name={name: column for name, column in plan.by_name.items() if name not in failed},
        matrices={name: columns for name, columns in plan.matrices.items() if name not in failed},
    )
    columns = [(title, values.get(column)) for column, title in enumerate(grid.header)]
    feeds, others = feeds_by_plan(columns, readable, request.signature, strict=False)
    return feeds, others + problems


def is_blank(cell: str) -> bool:
    return not cell.strip()


def has_lookalike(cell: str) -> bool:
    """Whether a model would take this text for another than the one that people see."""
    is_padded = cell.strip() not in ("", cell)
    return is_padded or bool(_INVISIBLE.search(cell)) or not unicodedata.is_normalized("NFC", cell)


class CellReader:
    """Reads the rows of one table, all at once or a part at a time. Each kind of guess is noted once."""

    def __init__(
        self, grid: Grid, request: TableRequest, choices: CsvChoices, note: Callable[[str], None]
    ) -> None:
        self.grid = grid
        self.uses = column_uses(grid.header, request, lambda _: False, named=grid.is_named)
        self.marks = DecimalMarks(grid.dialect.delimiter, choices.decimal)
        self._inputs = request.signature.inputs
        self._blank_rows = choices.blank_rows
        self._note = note
        self._noted: set[tuple[str, str]] = set()
        for each in grid.notes:
            note(each)

    def is_noted(self, column: int, what: str) -> bool:
        return (f"column {self.grid.header[column]!r}, ", what) in self._noted

    def _note_lines(self, subject: str, lines: Sequence[int], what: str) -> None:
        if lines and (subject, what) not in self._noted:
            self._noted.add((subject, what))
            listing = ", ".join(map(str, lines[:_SHOWN_LINES])) + and_more(len(lines) - _SHOWN_LINES)
            self._note(f"{subject}line {listing}: {what}")

    def table_rows(self, rows: Iterable[Row], *, at_end: bool) -> list[Row]:
        """The rows that hold data, each with a cell for each column."""
        grid = self.grid
        rows = list(rows)
        if len(grid.columns) > 1:  # An empty line is then no row.
            rows = [row for row in rows if len(row.cells) > 1 or row.filled]
        if len(grid.titles) > 1 and grid.is_named:
            repeats = [row.line for row in rows if row.cells == grid.titles]
            self._note_lines("", repeats, "the header again, as in files that were joined; left out")
            rows = [row for row in rows if row.cells != grid.titles]
        while at_end and rows and not rows[-1].cells:
            rows.pop()
        return [Row(row.line, grid.cells_of(row)) for row in self._without_spacers(rows, at_end)]

    def _without_spacers(self, rows: list[Row], at_end: bool) -> list[Row]:
        """A blank row may be a row of missing values, or only a gap."""
        if self._blank_rows == "keep":
            return rows
        if self._blank_rows == "skip":
            return [row for row in rows if row.filled]
        blank = [row.line for row in rows if not row.filled]
        last = math.inf
        if at_end:
            last = next((row.line for row in reversed(rows) if row.filled), 0)
        can_be_missing = all(self.uses.stand_in(column) is not None for column in self.uses.types)
        gaps = {line for line in blank if line > last or not can_be_missing}
        kept = [line for line in blank if line not in gaps]
        self._note_lines("", kept, "a blank row, read as missing values; --blank-rows skip leaves it out")
        self._note_lines(
            "", sorted(gaps), "a blank row, left out; --blank-rows keep reads it as missing values"
        )
        return [row for row in rows if row.line not in gaps]

    def columns(self, rows: list[Row]) -> tuple[dict[int, Array], list[Problem]]:
        """The values of each column that feeds an input, and the problems of those that have none."""
        types = self.uses.types
        lines = [row.line for row in rows]
        cells = {column: [row.cells[column] for row in rows] for column in types}
        numeric = {
            column: cells[column] for column in types if types[column] not in (None, ElementType.STRING)
        }
        marks = self.marks.of(numeric, lines)
        values = {}
        problems = []
        for column, name in sorted(self.uses.plan.owners().items()):
            element_type = types[column]
            try:
                if element_type is None:
                    raise Refusal("CSV cannot hold it; use JSON")
                if element_type is ElementType.STRING:
                    values[column] = self._texts(column, cells[column], lines)
                else:
                    values[column] = self._numbers(column, cells[column], lines, element_type, marks[column])
            except Refusal as refusal:
                actual = f"the column {self.grid.header[column]!r}"
                problems.append(Problem(name, str(self._inputs[name]), actual, refusal.note))
        return values, problems

    def _note_cells(
        self,
        column: int,
        cells: Sequence[str],
        lines: Sequence[int],
        applies: Callable[[str], bool],
        what: str,
    ) -> None:
        found = [line for line, cell in zip(lines, cells, strict=True) if applies(cell)]
        self._note_lines(f"column {self.grid.header[column]!r}, ", found, what)

    def _texts(self, column: int, cells: Sequence[str], lines: Sequence[int]) -> Array:
        self._note_cells(column, cells, lines, has_lookalike, LOOKALIKE)
        if column in self.uses.fills:
            return np.array([self.uses.fills[column] if is_blank(cell) else cell for cell in cells], object)
        self._note_cells(column, cells, lines, is_blank, EMPTY_TEXT)
        return np.array(cells, object)

    def _numbers(
        self, column: int, cells: Sequence[str], lines: Sequence[int], element_type: ElementType, mark: str
    ) -> Array:
        floats = plain_floats(cells) if element_type.is_floating and mark == "." else None
        if floats is not None and all(map(math.isfinite, floats)):
            with suppress(Refusal):  # It comes again below, with its line.
                return cast(np.array(floats), element_type)
        stand_in = self.uses.stand_in(column)
        blank = None if stand_in is None else Decimal(stand_in)
        numbers: list[Any] = [read_number(cell, mark) if cell.strip() else blank for cell in cells]
        if faults := [index for index, number in enumerate(numbers) if number is None]:
            cell = cells[faults[0]].strip()
            fault = f"{shown(cell)} is not a number" if cell else "the cell is empty, and the value missing"
            raise Refusal(f"in line {lines[faults[0]]}, {fault}{and_more(len(faults) - 1, ' ({})')}")
        if column in self.uses.fills:
            numbers = [blank if number.is_nan() else number for number in numbers]
        else:
            self._note_cells(column, cells, lines, is_blank, EMPTY_NUMBER)
        try:
            return cast_exact_numbers(numbers, element_type)
        except Refusal as refusal:
            raise Refusal(f"in line {lines[refusal.index or 0]}, {refusal.note}") from None
