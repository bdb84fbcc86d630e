"""CSV text as people save it, read as the feeds of a signature. The declared types say how cells are read."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, TypeInfo
from onnxbind.values._coerce_numbers import Array, Refusal, cast, cast_exact_numbers, shown
from onnxbind.values._tables import feeds_by_layout, lay_out, record_type, required
from onnxbind.values._tables_csv_numbers import decimal_marks, plain_floats, read_number
from onnxbind.values._tables_csv_rows import find_grid

_SHOWN_LINES = 5
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0\xad\u200b\u202f\ufeff]")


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
    lines = [row.line for row in grid.rows]
    marks = dict.fromkeys(numeric, decimal) if decimal else decimal_marks(numeric, lines, grid.delimiter)

    reader = _CellReader(lines)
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


def _is_blank(cell: str) -> bool:
    return not cell.strip()


def _has_lookalike(cell: str) -> bool:
    """Whether a model would take this text for another than the one that people see."""
    is_padded = cell.strip() not in ("", cell)
    return is_padded or bool(_INVISIBLE.search(cell)) or not unicodedata.is_normalized("NFC", cell)


class _CellReader:
    def __init__(self, lines: list[int]) -> None:
        self._lines = lines
        self.notes: list[str] = []

    def _note(self, title: str, cells: Sequence[str], applies: Callable[[str], bool], what: str) -> None:
        if lines := [str(line) for line, cell in zip(self._lines, cells, strict=True) if applies(cell)]:
            others = f" and {len(lines) - _SHOWN_LINES} more" if len(lines) > _SHOWN_LINES else ""
            self.notes.append(f"column {title!r}, line {', '.join(lines[:_SHOWN_LINES])}{others}: {what}")

    def texts(self, title: str, cells: Sequence[str]) -> Array:
        self._note(title, cells, _is_blank, "an empty cell, read as empty text")
        self._note(
            title,
            cells,
            _has_lookalike,
            "text with outer spaces, invisible characters or decomposed accents, kept as it is",
        )
        return np.array(cells, object)

    def numbers(self, title: str, cells: Sequence[str], element_type: ElementType, mark: str) -> Array:
        floats = plain_floats(cells) if element_type.is_floating and mark == "." else None
        if floats is not None and all(map(math.isfinite, floats)):
            with suppress(Refusal):  # It comes again below, with its line.
                return cast(np.array(floats), element_type)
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
        self._note(title, cells, _is_blank, "an empty cell, read as NaN")
        return array
