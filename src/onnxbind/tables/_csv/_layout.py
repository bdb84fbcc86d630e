"""Finding the table in CSV text: its delimiter, its header and its columns.

Only the opening rows are looked at. Whoever reads on refuses a row that contradicts them.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from onnxbind.errors import FormatError
from onnxbind.tables._csv._marking import CsvDialect
from onnxbind.tables._csv._rows import Row, rough_rows, split_rows
from onnxbind.tables._numbers import is_number
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, without_optional
from onnxbind.values import column_names, lone_input, match_columns, matrix_width, record_type

_DELIMITERS = ",;\t|"
_CONTROL = re.compile("[\0-\b]")
_MOST_CONTROLS = 80  # Among the first 4,096 characters. In UTF-16 that is misread, every other one is.
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_YEAR = re.compile("(19|20)[0-9]{2}")
_HEADER_ROWS = 50  # The delimiter and the header are looked for in these.
_OPENING_ROWS = 1000
_OPENING_SIZE = 4 << 20  # Characters.
_STEP = 32 << 10


class Grid(NamedTuple):
    """Where the table lies in a text.

    Attributes:
        titles: The cells of the header row; blank ones if there is none.
        columns: The places of the cells that are read.
        header: The names of those columns.
        row_index: The place of the row index, if there is one.
        padded: The places whose title has outer spaces, which then only line the column up.
        indented: The places at which each of the opening rows starts with a space.
        first_line: The line at which the rows start.
        opening: The first of those rows that are not blank.
    """

    dialect: CsvDialect
    titles: list[str]
    columns: list[int]
    header: list[str]
    row_index: list[int]
    padded: set[int]
    indented: set[int]
    first_line: int
    opening: list[Row]
    notes: list[str]

    @property
    def is_named(self) -> bool:
        return any(map(str.strip, self.titles))


def find_grid(pieces: Iterator[str], signature: Signature, has_header: bool | None) -> tuple[Grid, list[str]]:
    """The table, without titles above it, blank columns or a row index; and the text that was taken."""
    head = "".join(_first_pieces(pieces))
    _refuse_binary(head[:4096])
    hint = _EXCEL_HINT.match(head)
    if hint:
        head = head[hint.end() :]
        dialect = _dialect(head, hint[1])
    else:
        dialect = _likeliest_dialect(head[:_OPENING_SIZE], signature)
    seen = [head]

    def ahead() -> Iterator[str]:
        yield head
        for piece in pieces:
            seen.append(piece)
            yield piece

    rows = _opening(chain.from_iterable(split_rows(ahead(), dialect, _STEP)))
    if not rows:
        raise FormatError("the file is empty")
    return _table_in(rows, dialect, signature, has_header), seen


def _first_pieces(pieces: Iterator[str]) -> Iterator[str]:
    size = 0
    while size < _OPENING_SIZE and (piece := next(pieces, None)) is not None:
        size += len(piece)
        yield piece


def _refuse_binary(head: str) -> None:
    first_line = re.split("[\r\n]", head.lstrip())[0]
    if _CONTROL.search(first_line) and len(_CONTROL.findall(head)) > min(len(head) // 4, _MOST_CONTROLS):
        raise FormatError("it is not text, or it is in an encoding that --encoding must name")


def _opening(rows: Iterable[Row]) -> list[Row]:
    opening = []
    size = 0
    for row in islice((row for row in rows if row.filled), _OPENING_ROWS):
        opening.append(row)
        size += len(row.cells) + sum(map(len, row.cells))
        if size > _OPENING_SIZE and len(opening) >= _HEADER_ROWS:
            break
    return opening


def _table_in(rows: list[Row], dialect: CsvDialect, signature: Signature, has_header: bool | None) -> Grid:
    notes: list[str] = []
    lone = lone_input(signature)
    record = None if lone is None else record_type(signature.inputs[lone])
    if has_header is None and record is not None and record.key_type is not ElementType.STRING:
        has_header = True  # The titles are the keys, which are numbers.
    opening = rows[:_HEADER_ROWS]
    position = _header_position(opening, signature, has_header, notes)
    if position is None and record is not None:
        raise FormatError("a map's keys are the titles of the columns; if they are numbers, say --header")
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
        first_line = rows[position].line + 1
        rows = rows[position + 1 :]
    if skipped:
        last = f" to {opening[skipped - 1].line}" if skipped > 1 else ""
        notes.append(f"line {opening[0].line}{last} above the table taken as a title")
    return _grid(dialect, titles, rows, first_line, notes)


def _dialect(text: str, delimiter: str) -> CsvDialect:
    first_line = re.split("[\r\n]", text[:4096].lstrip())[0]
    return CsvDialect(delimiter, f"{delimiter} " in re.sub('"[^"]*"', '""', first_line))


def _likeliest_dialect(text: str, signature: Signature) -> CsvDialect:
    line_ends = islice(re.finditer("[\r\n]+", text), _OPENING_ROWS, None)
    end = next(map(re.Match.start, line_ends), len(text))
    dialects = [_dialect(text, delimiter) for delimiter in _DELIMITERS]
    return max(dialects, key=lambda dialect: _plausibility(rough_rows(text[:end], dialect), signature))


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


def _plausibility(rows: Iterable[Row], signature: Signature) -> tuple[float, ...]:
    opening = list(islice((row for row in rows if row.filled), _HEADER_ROWS))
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
    years = width > 1 and all(_YEAR.fullmatch(cell.strip()) for cell in first.filled)
    later = (cell for row in opening[start + 1 :] for cell in row.filled)
    is_odd = numbered or (years and not all(_YEAR.fullmatch(cell.strip()) for cell in later))
    if is_odd or 0 < sum(map(is_number, first.filled)) < len(first.filled):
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
    index = []
    if named and columns[0] < named[0]:  # pandas and R write the row index first, under no title.
        index.append(columns.pop(0))
        notes.append("the first column has no title; taken as the row index")
    # Spaces around text are part of it, unless they line the whole column up.
    padded = {place for place in columns if titles[place] != titles[place].strip()}
    indented = {place for place in columns if _is_indented(rows, place)}
    header = [titles[place].strip() or f"column {place + 1}" for place in columns]
    return Grid(dialect, titles, columns, header, index, padded, indented, first_line, rows, notes)


def _is_indented(rows: list[Row], place: int) -> bool:
    cells = (cell for row in rows for cell in row.cells[place : place + 1] if cell)
    first_two = list(islice(cells, 2))
    return len(first_two) == 2 and all(cell.startswith(" ") for cell in chain(first_two, cells))
