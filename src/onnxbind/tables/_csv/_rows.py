"""Finding the table in CSV text: its delimiter, its header and its rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from onnxbind.errors import FormatError
from onnxbind.tables._numbers import is_number
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, without_optional
from onnxbind.values import column_names, lone_input, match_columns, matrix_width

_DELIMITERS = ",;\t|"
_MOST_CONTROLS = 80  # Among the first 4,096 characters. In UTF-16 that is misread, every other one is.
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_OPENING_ROWS = 50  # The delimiter and the header are looked for in these.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class CsvDialect(NamedTuple):
    delimiter: str
    spaced: bool  # With a space after each delimiter, quotes would not be seen.

    def cell_pattern(self, closing_quote: str = '"') -> str:
        """A regular expression for a cell as the csv module reads it. Its one group has the cell's quotes."""
        delimiter = re.escape(self.delimiter)
        spaces = " *+" if self.spaced else ""
        return rf'{spaces}("(?:[^"]++|"")*+{closing_quote}|[^"{delimiter}\n][^{delimiter}\n]*+)?+'


class Grid(NamedTuple):
    """Where the table lies in a text.

    Attributes:
        titles: The cells of the header row; blank ones if there is none.
        columns: The places of the cells that are read.
        header: The names of those columns.
        padded: The places whose spaces only line the column up.
        first_line: The line at which the rows start.
    """

    dialect: CsvDialect
    titles: list[str]
    columns: list[int]
    header: list[str]
    padded: set[int]
    first_line: int
    notes: list[str]

    @property
    def is_named(self) -> bool:
        return any(map(str.strip, self.titles))

    def cells_of(self, row: Row) -> list[str]:
        """The cells of the columns that are read. Raises for a row that does not fit under the header."""
        line, cells = row
        if not row.filled:
            return [""] * len(self.columns)
        if len(cells) <= self.columns[-1]:
            raise FormatError(f"line {line} ends after cell {len(cells)} of {self.columns[-1] + 1}")
        if any(map(str.strip, cells[self.columns[-1] + 1 :])):
            raise FormatError(
                f"line {line} has {len(cells)} cells under a header of {self.columns[-1] + 1};"
                f" a cell that holds {self.dialect.delimiter!r} needs quotes"
            )
        if self.columns[-1] - self.columns[0] >= len(self.columns):
            for place in set(range(self.columns[0], self.columns[-1])).difference(self.columns):
                if cells[place].strip():
                    raise FormatError(f"line {line} has a value in column {place + 1}, which has no title")
        return [cells[place].strip() if place in self.padded else cells[place] for place in self.columns]


def find_grid(text: str, signature: Signature, has_header: bool | None, most_rows: int | None = None) -> Grid:
    """The table in `text`, without titles above it, blank columns or a row index.

    With `most_rows`, only that many are looked at, and `text` may be just the start of a file.
    """
    head = text[:4096]
    if len(re.findall("[\0-\b]", head)) > min(len(head) // 4, _MOST_CONTROLS):
        raise FormatError("it is not text, or it is in an encoding that --encoding must name")
    hint = _EXCEL_HINT.match(text)
    if hint:
        text = text[hint.end() :]
        delimiter = hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _plausibility(text, candidate, signature))
    dialect = _dialect(text, delimiter)
    rows = _filled_rows(text, dialect, most_rows)
    notes: list[str] = []
    opening = rows[:_OPENING_ROWS]
    position = _header_position(opening, signature, has_header, notes)
    if position is None:
        skipped = 0
        if has_header is None:
            skipped = _first_numeric(opening) or 0
        rows = rows[skipped:]
        titles = [""] * max(len(row.cells) for row in rows)
        first_line = rows[0].line
    else:
        skipped = position
        titles = rows[position].cells
        first_line = rows[position].line + 1 + "".join(titles).count("\n")
        rows = rows[position + 1 :]
    if skipped:
        last = f" to {opening[skipped - 1].line}" if skipped > 1 else ""
        notes.append(f"line {opening[0].line}{last} above the table taken as a title")
    return _grid(dialect, titles, rows, first_line, notes)


def _filled_rows(text: str, dialect: CsvDialect, most_rows: int | None) -> list[Row]:
    rows = []
    try:
        for row in islice((row for row in read_rows(text, dialect) if row.filled), most_rows):
            rows.append(row)
    except FormatError:
        # The text may end inside a quoted cell. A true fault comes again when the rows are read.
        if most_rows is None or not rows:
            raise
    if not rows:
        raise FormatError("the file is empty")
    return rows


def read_rows(text: str, dialect: CsvDialect, line: int = 1, *, strict: bool = True) -> Iterator[Row]:
    """The rows of a text that starts at `line`. Unless `strict`, a stray quote is no error."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=strict)
    start = 0
    while start < len(text):
        try:
            cells = next(reader)
        except csv.Error:  # It also refuses a cell of over 131,072 characters, and a cell may be a document.
            cells, end = _long_row(text, start, dialect)
            stream.seek(end)
            if not cells and strict:
                raise FormatError(f"line {line} is not valid CSV: a quote is stray, or left open") from None
        yield Row(line, cells)
        end = stream.tell()
        line += text.count("\n", start, end)
        start = end


def _long_row(text: str, start: int, dialect: CsvDialect) -> tuple[list[str], int]:
    """The cells of the row at `start`, and where it ends. A malformed row has none, and ends the text."""
    pattern = re.compile(rf"{dialect.cell_pattern()}({re.escape(dialect.delimiter)}|\n|\Z)")
    cells = []
    while match := pattern.match(text, start):
        cell, ending = match.groups("")
        if cell.startswith('"'):
            cell = cell[1:-1].replace('""', '"')
        cells.append(cell)
        start = match.end()
        if ending != dialect.delimiter:
            return cells, start
    return [], len(text)


def after_lines(text: str, count: int) -> str:
    parts = text.split("\n", count)
    return parts[count] if len(parts) > count else ""


def _dialect(text: str, delimiter: str) -> CsvDialect:
    first_line = text[:4096].lstrip().partition("\n")[0]
    return CsvDialect(delimiter, f"{delimiter} " in first_line and f'{delimiter} "' in text)


def _takes_text(signature: Signature) -> bool:
    """Whether the model's only input is text, among which a number is a cell like any other."""
    lone = lone_input(signature)
    info = without_optional(signature.inputs[lone]) if lone is not None else None
    return isinstance(info, TensorInfo) and info.element_type is ElementType.STRING


def _header_position(
    opening: list[Row], signature: Signature, has_header: bool | None, notes: list[str]
) -> int | None:
    if has_header is False:
        return None
    matches, position = _named_header(opening, signature)
    if position is not None and not _is_cell_among_rows(opening, position, matches, signature):
        return position
    if not _takes_text(signature):
        return _unnamed_header(opening, has_header, notes)
    width = _usual_width(opening)
    position = next(place for place, row in enumerate(opening) if len(row.filled) >= width)
    if has_header is None:
        if all(map(is_number, opening[position].filled)):
            return None
        notes.append(f"line {opening[position].line} taken as the header; if it is data, use --no-header")
    return position


def _is_cell_among_rows(opening: list[Row], position: int, matches: int, signature: Signature) -> bool:
    """Whether a cell may merely spell the name of a text input, as the rows above it are as wide."""
    is_as_wide = any(len(row.filled) >= len(opening[position].filled) for row in opening[:position])
    return matches == 1 and is_as_wide and _takes_text(signature)


def _plausibility(text: str, delimiter: str, signature: Signature) -> tuple[float, ...]:
    rows = read_rows(text[: 1 << 22], _dialect(text, delimiter), strict=False)
    opening = list(islice((row for row in rows if row.filled), _OPENING_ROWS))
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
    is_unnamed_matrix = lone is not None and matrix_width(signature.inputs[lone]) != 1
    if is_unnamed_matrix and lone not in signature.constraints.columns:
        return 0, None
    names = column_names(signature)
    ranks = []
    for position, row in enumerate(opening):
        found, ambiguous = match_columns([cell.strip() for cell in row.cells], names)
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
    width = _usual_width(opening)
    start = _first_numeric(opening)
    full = [
        position
        for position, row in enumerate(opening[:start])
        if len(row.filled) >= width or (not row.cells[0].strip() and len(row.filled) == width - 1)
    ]
    if start is None:
        position = full[0] if full else 0
        if not has_header:
            notes.append(f"line {opening[position].line} taken as the header; if it is data, use --no-header")
        return position
    if full:
        if width == 1 and len(full) > 1 and opening[full[-1]].line - opening[full[-2]].line == 1:
            notes.append(
                f"line {opening[full[-1]].line} taken as the header, as it is the last with no number"
            )
        return full[-1 if width == 1 and not has_header else 0]
    first = opening[start]
    numbered = width > 1 and all(cell.strip() == str(place) for place, cell in enumerate(first.filled))
    if has_header or (numbered and not first.cells[0].strip() and len(first.filled) < width):
        return start
    if numbered or 0 < sum(map(is_number, first.filled)) < len(first.filled):
        raise FormatError(
            f"line {first.line} may be a header or data; say which with --header or --no-header"
        )
    return None


def _grid(dialect: CsvDialect, titles: list[str], rows: list[Row], first_line: int, notes: list[str]) -> Grid:
    named = [place for place, title in enumerate(titles) if title.strip()]
    columns = [
        place
        for place in range(named[-1] + 1 if named else len(titles))
        if titles[place].strip() or any(row.cells[place].strip() for row in rows if place < len(row.cells))
    ]
    if named and columns[0] < named[0]:  # pandas and R write the row index first, under no title.
        del columns[0]
        notes.append("the first column has no title; taken as the row index")
    # Spaces around text are part of it, unless they line the whole column up.
    padded = {
        place
        for place in columns
        if titles[place] != titles[place].strip()
        or (len(rows) > 1 and all("".join(row.cells[place : place + 1]).startswith(" ") for row in rows))
    }
    header = [titles[place].strip() or f"column {place + 1}" for place in columns]
    return Grid(dialect, titles, columns, header, padded, first_line, notes)
