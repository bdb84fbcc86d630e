"""Finding the table in CSV text: its delimiter, its header and its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from onnxbind.errors import FormatError
from onnxbind.typeinfo import Signature
from onnxbind.values._tables import lone_input, match_columns, matrix_width
from onnxbind.values._tables_csv_numbers import is_number

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_OPENING_ROWS = 50  # The delimiter and the header are looked for in these.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class Grid(NamedTuple):
    """A table whose rows are as long as its header. `notes` tell what was assumed."""

    header: list[str]
    rows: list[Row]
    delimiter: str
    notes: list[str]

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]


def find_grid(text: str, signature: Signature, has_header: bool | None) -> Grid:
    """The table in `text`, without titles above it, blank rows, blank columns or a row index."""
    before = csv.field_size_limit(2**31 - 1)  # A cell may be a document. The setting is the whole process's.
    try:
        return _find_grid(text, signature, has_header)
    finally:
        csv.field_size_limit(before)


def _find_grid(text: str, signature: Signature, has_header: bool | None) -> Grid:
    if hint := _EXCEL_HINT.match(text):
        text, delimiter = text[hint.end() :], hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _plausibility(text, candidate, signature))
    rows = list(_rows(text, delimiter, strict=True))
    if not rows:
        raise FormatError("the file is empty")
    notes: list[str] = []
    opening = rows[:_OPENING_ROWS]
    if has_header is False:
        position = None
    elif (position := _named_header(opening, signature)[1]) is None:
        position = _unnamed_header(opening, has_header, notes)
    if position is None:
        first = _first_numeric(opening) if has_header is None else None
        titles, rows = [""] * max(len(row.cells) for row in rows[first:]), rows[first:]
        skipped = first or 0
    else:
        titles, rows, skipped = rows[position].cells, rows[position + 1 :], position
        if len(titles) > 1:  # Files that were joined repeat their header.
            rows = [row for row in rows if row.cells != titles]
    if skipped:
        last = f" to {opening[skipped - 1].line}" if skipped > 1 else ""
        notes.append(f"line {opening[0].line}{last} above the table taken as a title")
    grid = _squared(titles, rows, delimiter, notes)
    if len(grid.header) == 1 and rows:
        # In a lone column a missing value is a blank row, and the outputs no longer line up with the file.
        blanks = (row.line for row in _all_rows(text, delimiter, strict=True) if row.cells == [""])
        if line := next(blanks, 0):
            notes.append(f'line {line} holds only ""; such rows are left out as blank')
    return grid


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    return (row for row in _all_rows(text, delimiter, strict=strict) if any(map(str.strip, row.cells)))


def _all_rows(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    # With a space after each delimiter, quotes would not be seen.
    spaced = f"{delimiter} " in text[:4096].lstrip().partition("\n")[0] and f'{delimiter} "' in text
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise FormatError(f"line {line} is not valid CSV, perhaps for a stray quote: {error}") from None


def _plausibility(text: str, delimiter: str, signature: Signature) -> tuple[float, ...]:
    opening = list(islice(_rows(text[: 1 << 22], delimiter, strict=False), _OPENING_ROWS))
    if not opening:
        return ()
    matches, position = _named_header(opening, signature)
    if position is not None:
        width = len(opening[position].cells)
        return matches, width, all(len(row.cells) <= width for row in opening[position:])
    cells = [cell for row in opening[-max(len(opening) // 2, 1) :] for cell in row.filled]
    return 0, sum(map(is_number, cells)) / len(cells), _usual_width(opening)


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(row.filled) for row in rows[len(rows) // 2 :])
    return max(counts, key=lambda width: (counts[width], width))


def _named_header(opening: list[Row], signature: Signature) -> tuple[int, int | None]:
    """How many inputs the row that names most of them names, and its position."""
    lone = lone_input(signature)
    if lone is not None and matrix_width(signature.inputs[lone]) != 1:
        return 0, None
    ranks = []
    for position, row in enumerate(opening):
        found, ambiguous = match_columns([cell.strip() for cell in row.cells], signature)
        ranks.append((len(found) + len(ambiguous), len(row.filled), -position))
    matches, _, position = max(ranks)
    return matches, -position if matches else None


def _first_numeric(opening: list[Row]) -> int | None:
    """The position of the first row that is data by its numbers; a title may hold a stray one."""
    width = _usual_width(opening)
    for position, row in enumerate(opening):
        numbers = sum(map(is_number, row.filled))
        if numbers == len(row.filled) or (numbers and len(row.filled) >= width):
            return position
    return None


def _unnamed_header(opening: list[Row], has_header: bool | None, notes: list[str]) -> int | None:
    """The position of a header that names no input, if there is one."""
    width, start = _usual_width(opening), _first_numeric(opening)
    full = [
        position
        for position, row in enumerate(opening[:start])
        if len(row.filled) >= width or (not row.cells[0].strip() and len(row.filled) == width - 1)
    ]
    if start is None:
        position = full[0] if full else 0
        if not has_header and width == 1:
            notes.append(f"line {opening[position].line} taken as the header; if it is data, use --no-header")
        return position
    if full:
        return full[-1 if width == 1 else 0]
    first = opening[start]
    numbered = width > 1 and [cell.strip() for cell in first.filled] == list(
        map(str, range(len(first.filled)))
    )
    if has_header or (numbered and not first.cells[0].strip() and len(first.filled) < width):
        return start
    if numbered or 0 < sum(map(is_number, first.filled)) < len(first.filled):
        raise FormatError(
            f"line {first.line} may be a header or data; say which with --header or --no-header"
        )
    return None


def _squared(titles: list[str], rows: list[Row], delimiter: str, notes: list[str]) -> Grid:
    named = [index for index, title in enumerate(titles) if title.strip()]
    width = named[-1] + 1 if named else len(titles)
    for row in rows:
        if any(map(str.strip, row.cells[width:])):
            raise FormatError(
                f"line {row.line} has {len(row.cells)} cells under a header of {width};"
                f" a cell that holds {delimiter!r} needs quotes"
            )
    kept = [
        index
        for index in range(width)
        if titles[index].strip() or any(row.cells[index].strip() for row in rows if index < len(row.cells))
    ]
    if named and kept[0] < named[0]:  # pandas and R write the row index first, under no title.
        del kept[0]
        notes.append("the first column has no title; taken as the row index")
    for row in rows:
        if len(row.cells) <= kept[-1]:
            raise FormatError(f"line {row.line} ends after cell {len(row.cells)} of {kept[-1] + 1}")
    # Spaces around text are part of it, unless they line the whole column up.
    padded = {
        index
        for index in kept
        if titles[index] != titles[index].strip()
        or (len(rows) > 1 and all(row.cells[index].startswith(" ") for row in rows))
    }
    header = [titles[index].strip() or f"column {index + 1}" for index in kept]
    squared = [
        Row(line, [cells[index].strip() if index in padded else cells[index] for index in kept])
        for line, cells in rows
    ]
    return Grid(header, squared, delimiter, notes)
