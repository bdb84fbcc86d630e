"""CSV text as people save it, read as the feeds of a signature. The declared types say how cells are read."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, TypeInfo
from onnxbind.values._coerce_numbers import Array, Refusal, cast_exact_numbers, shown
from onnxbind.values._tables import feeds_by_layout, lay_out, record_type, required
from onnxbind.values._tables_csv_numbers import decimal_marks, read_number
from onnxbind.values._tables_csv_rows import Grid, find_grid

_SHOWN_LINES = 5


class CsvFeeds(NamedTuple):
    """`problems` are cells and columns that do not fit; `notes` tell what was assumed."""

    feeds: dict[str, Any]
    problems: list[Problem]
    notes: list[str]


def feeds_from_csv(
    text: str, signature: Signature, *, decimal: str | None = None, header: bool | None = None
) -> CsvFeeds:
    """Read CSV text. `decimal` and `header` settle what the text leaves open, which is a `FormatError`."""
    grid = find_grid(text, signature, header)
    layout = lay_out(grid.header, signature, holds_lists=lambda _: False)
    owners = {index: name for name, index in layout.by_name.items()}
    if layout.whole is not None:
        owners = dict.fromkeys(range(len(grid.header)), layout.whole)
    types = {index: _cell_type(signature.inputs[name]) for index, name in owners.items()}
    cells = {index: grid.column(index) for index in owners}
    numeric = {index: cells[index] for index in owners if types[index] not in (None, ElementType.STRING)}
    marks = decimal_marks(numeric, grid, decimal)

    reader = _CellReader(grid)
    columns: list[tuple[str, Any]] = [(title, None) for title in grid.header]
    problems = []
    for index, name in sorted(owners.items()):
        title, element_type = grid.header[index], types[index]
        try:
            if element_type is None:
                raise Refusal("CSV cannot hold it; use JSON")
            if element_type is ElementType.STRING:
                columns[index] = title, reader.texts(title, cells[index])
            else:
                columns[index] = title, reader.numbers(title, cells[index], element_type, marks[index])
        except Refusal as refusal:
            problems.append(Problem(name, str(signature.inputs[name]), f"the column {title!r}", refusal.note))
    failed = {problem.path for problem in problems}
    readable = layout._replace(
        by_name={name: index for name, index in layout.by_name.items() if name not in failed},
        whole=None if layout.whole in failed else layout.whole,
    )
    feeds, others = feeds_by_layout(columns, readable, signature, strict=False)
    return CsvFeeds(feeds, others + problems, grid.notes + reader.notes)


def _cell_type(info: TypeInfo | None) -> ElementType | None:
    record = record_type(info)
    cell = required(record.value if record else info)
    return cell.element_type if isinstance(cell, TensorInfo) and not cell.element_type.is_complex else None


class _CellReader:
    def __init__(self, grid: Grid) -> None:
        self._lines = [row.line for row in grid.rows]
        self.notes: list[str] = []

    def _note_blanks(self, title: str, cells: Sequence[str], read_as: str) -> None:
        if lines := [str(line) for line, cell in zip(self._lines, cells, strict=True) if not cell.strip()]:
            others = f" and {len(lines) - _SHOWN_LINES} more" if len(lines) > _SHOWN_LINES else ""
            where = f"line {', '.join(lines[:_SHOWN_LINES])}{others}"
            self.notes.append(f"column {title!r} is empty in {where}; read as {read_as}")

    def texts(self, title: str, cells: Sequence[str]) -> Array:
        self._note_blanks(title, cells, "empty text")
        return np.array(cells, object)

    def numbers(self, title: str, cells: Sequence[str], element_type: ElementType, mark: str) -> Array:
        blank = Decimal("NaN") if element_type.is_floating else None
        numbers = [read_number(cell, mark) if cell.strip() else blank for cell in cells]
        if faults := [index for index, number in enumerate(numbers) if number is None]:
            cell = cells[faults[0]].strip()
            fault = f"{shown(cell)} is not a number" if cell else "the cell is empty, and the value missing"
            others = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise Refusal(f"in line {self._lines[faults[0]]}, {fault}{others}")
        try:
            array = cast_exact_numbers(numbers, element_type)
        except Refusal as refusal:
            raise Refusal(f"in line {self._lines[refusal.index or 0]}, {refusal.note}") from None
        self._note_blanks(title, cells, "NaN")
        return array
