"""CSV text of any length, split into rows and cells a block at a time.

A block is first rewritten with marks that UTF-8 never uses: one for the end of a cell, one for the end of a
row, and one in place of a cell's quotes. numpy then finds every cell, with no work in Python for each.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxbind.errors import FormatError
from onnxbind.tables._csv._cells import CELL_END, Cells
from onnxbind.values import Array

LONGEST_ROW = 256 << 20
_JOINT = b"\xfc"
_QUOTED = b"\xfd"
_ROW_END = b"\xfe"
_BLANK_ROW = rb"(?:[\s\xfd\xff]|\xc2\xa0|\xe3\x80\x80)*+"  # Also with no-break and ideographic spaces.
_BLANK_BYTES = b" \t\n\r\v\f\xfd\xfe\xff\xc2\xa0\xe3\x80"
_INSIDE_QUOTES = rb'(?:[^"]++|"")*+'


class CsvDialect(NamedTuple):
    delimiter: str
    spaced: bool  # Whether spaces may stand between a delimiter and a quote.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class Rows:
    """Whole rows. Their cells are numbered through, and `firsts` has the first cell of each row."""

    def __init__(self, marked: bytes, line: int, *, is_last: bool = False) -> None:
        self.is_last = is_last
        self._marked = marked
        self._bytes = np.frombuffer(marked, np.uint8)
        self._ends = np.flatnonzero(self._bytes >= ord(_ROW_END))
        starts = np.concatenate([[0], self._ends + 1])[:-1]
        self.is_quoted = self._bytes[starts] == ord(_QUOTED)
        self._starts = starts + self.is_quoted
        lasts = np.flatnonzero(self._bytes[self._ends] == ord(_ROW_END))
        self.widths = np.diff(lasts, prepend=-1)
        self.firsts = lasts - self.widths + 1
        self._row_starts = starts[self.firsts]
        breaks = self._quoted_line_ends()
        self.lines = line + np.arange(len(lasts)) + np.searchsorted(breaks, self._row_starts)
        self.next_line = line + len(lasts) + len(breaks)

    def _quoted_line_ends(self) -> Array:
        if b"\n" not in self._marked and b"\r" not in self._marked:
            return np.empty(0, np.intp)
        is_feed = self._bytes == ord("\n")
        return np.flatnonzero(is_feed[:-1] | ((self._bytes[:-1] == ord("\r")) & ~is_feed[1:]))

    def __iter__(self) -> Iterator[Row]:
        for line, start in zip(self.lines, self._row_starts, strict=True):
            row = self._marked[start : self._marked.index(_ROW_END, start)].replace(_QUOTED, b"")
            yield Row(int(line), list(map(bytes.decode, row.split(CELL_END))))

    @cached_property
    def is_blank(self) -> Array:
        return self._matching(_BLANK_ROW)

    def repeat(self, titles: list[str]) -> Array:
        """Which rows are the header again. That of a joined file may have its byte order mark."""
        cells = (_QUOTED + b"?" + re.escape(title.encode()) for title in titles)
        return self._matching(rb"(?:\xef\xbb\xbf)?" + CELL_END.join(cells))

    def _matching(self, pattern: bytes) -> Array:
        matches = re.finditer(b"%b%b(?=%b)" % (_ROW_END, pattern, _ROW_END), _ROW_END + self._marked)
        starts = np.fromiter(map(re.Match.start, matches), np.intp)
        found = np.zeros(len(self.firsts), bool)
        found[np.searchsorted(self._row_starts, starts)] = True
        return found

    def is_empty(self, numbers: Array) -> Array:
        return np.asarray(self._starts[numbers] == self._ends[numbers])

    def starts_with_space(self, numbers: Array) -> Array:
        return np.asarray(self._bytes[self._starts[numbers]] == ord(" "))

    def cells(self, numbers: Array, *, trimmed: bool = False) -> Cells:
        """Those cells, and an empty one for -1. Trimming spares the spaces that stand inside quotes."""
        starts = self._starts[numbers]
        ends = self._ends[numbers]
        if trimmed and self._has_spaces(starts, ends):
            is_bare = ~self.is_quoted[numbers]
            solid = self._solid
            starts = np.where(is_bare, solid[np.searchsorted(solid, starts)], starts)
            is_bare &= starts < ends
            ends = np.where(is_bare, solid[np.searchsorted(solid, ends) - 1] + 1, ends)
        return Cells.gathered(self._bytes, starts, np.where(numbers < 0, 0, ends - starts))

    def _has_spaces(self, starts: Array, ends: Array) -> bool:
        return bool((self._bytes[starts] == ord(" ")).any() or (self._bytes[ends - 1] == ord(" ")).any())

    @cached_property
    def _solid(self) -> Array:
        return np.flatnonzero(self._bytes != ord(" "))


def split_rows(pieces: Iterable[str], dialect: CsvDialect, size: int) -> Iterator[Rows]:
    """Blocks of about `size` bytes. Only the last ends in blank rows, and it may have no row at all."""
    line = 1
    text = bytearray()
    marked = b""
    wanted = size
    for data in _encoded(pieces, size):
        text += data
        if len(text) < wanted:
            continue
        body = text.rstrip(b"\r")  # A line feed may follow.
        end = max(body.rfind(b"\n"), body.rfind(b"\r")) + 1
        closed, unclosed = _marked(bytes(text[:end]), dialect)
        text[:end] = unclosed
        marked += closed
        if unclosed and not re.fullmatch(_INSIDE_QUOTES, unclosed[1:]):
            raise _bad_quote(marked, line)
        end = _end_of_filled_rows(marked)
        if end:
            rows = Rows(marked[:end], line)
            marked = marked[end:]
            line = rows.next_line
            yield rows
        if len(text) + len(marked) > LONGEST_ROW:
            raise FormatError(
                f"line {line} does not end within {LONGEST_ROW >> 20} MiB; is a quote left open?"
            )
        # What is held over is looked at again, so a long row is waited for in steps that double.
        wanted = max(size, 2 * len(text), len(marked))
    closed, unclosed = _marked(_ended(bytes(text)), dialect)
    if unclosed:
        raise _bad_quote(marked + closed, line)
    yield Rows(marked + closed, line, is_last=True)


def rough_rows(text: str, dialect: CsvDialect) -> Rows:
    """The rows of a text that may be cut short, or have another dialect. A stray quote is no error."""
    data = _ended(text.encode(errors="replace"))
    return Rows(_marked(data, dialect, strict=False)[0], 1)


def _encoded(pieces: Iterable[str], size: int) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), size):
            yield piece[start : start + size].encode()


def _ended(data: bytes) -> bytes:
    return data if data[-1:] in b"\r\n" else data + b"\n"


def _marked(data: bytes, dialect: CsvDialect, *, strict: bool = True) -> tuple[bytes, bytes]:
    """Whole lines with their marks, up to a quote that is stray or still open; and the rest as it is."""
    delimiter = dialect.delimiter.encode()
    parts = _quoted_cell(delimiter, dialect.spaced, strict).split(data) if b'"' in data else [data]
    unclosed = b""
    if len(parts) > 1 and not parts[-1]:  # A closing quote is followed by a line end at least.
        unclosed = b'"' + parts[-2]
        del parts[-2:]
    outside = (_QUOTED + _JOINT).join(parts[::2]).replace(delimiter, CELL_END)
    if b"\r" in outside:
        outside = outside.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    parts[::2] = outside.replace(b"\n", _ROW_END).split(_JOINT)
    if len(parts) > 1:
        parts[1::2] = _JOINT.join(parts[1::2]).replace(b'""', b'"').split(_JOINT)
    return b"".join(parts), unclosed


def _quoted_cell(delimiter: bytes, spaced: bool, strict: bool) -> re.Pattern[bytes]:
    """Its group is what the quotes hold. If they do not close the cell, `strict` takes all the rest."""
    delimiter = re.escape(delimiter)
    # A pattern that starts with the quote is searched for much faster.
    opening = rb'"(?:(?<=%b")|(?<![^\r\n]"))' % delimiter
    if spaced:
        opening = rb'(?:(?<=%b)|(?<![^\r\n])) *+"' % delimiter
    closed = rb'%b(?="(?:%b|[\r\n]))' % (_INSIDE_QUOTES, delimiter)
    return re.compile(rb'%b(%b%b)"?' % (opening, closed, b"|.*" if strict else b""), re.DOTALL)


def _end_of_filled_rows(marked: bytes) -> int:
    """Blank rows are held over, as they mean something else at the end of the file."""
    filled = len(marked[: marked.rfind(_ROW_END) + 1].rstrip(_BLANK_BYTES))
    return marked.index(_ROW_END, filled) + 1 if filled else 0


def _bad_quote(marked: bytes, line: int) -> FormatError:
    above = Rows(marked[: marked.rfind(_ROW_END) + 1], line)
    return FormatError(f"line {above.next_line} is not valid CSV: a quote is stray, or left open")
