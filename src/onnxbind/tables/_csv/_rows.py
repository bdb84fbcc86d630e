"""CSV text of any length, split into rows and cells a block at a time, with no work in Python for each."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxbind.errors import FormatError
from onnxbind.tables._csv._cells import PADDING, Cells
from onnxbind.tables._csv._marking import CELL_END, QUOTED, ROW_END, CsvDialect, marked
from onnxbind.values import Array

_LONGEST_ROW = 256 << 20
# Also with no-break and ideographic spaces.
_BLANK_ROW = rb"(?:[\s%b]|\xc2\xa0|\xe3\x80\x80)*+" % (QUOTED + CELL_END)
_BLANK_BYTES = b" \t\n\r\v\f\xc2\xa0\xe3\x80" + QUOTED + ROW_END + CELL_END


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


class CsvRows:
    """Whole rows. Their cells are numbered through, and `firsts` has the first cell of each row."""

    def __init__(self, text: bytes, line: int, *, is_last: bool = False) -> None:
        self.is_last = is_last
        self._text = text + PADDING
        self._bytes = np.frombuffer(text, np.uint8)
        self._ends = np.flatnonzero(self._bytes >= ord(ROW_END))
        self._starts = np.zeros_like(self._ends)
        np.add(self._ends[:-1], 1, out=self._starts[1:])
        lasts = np.flatnonzero(self._bytes.take(self._ends) == ord(ROW_END))
        self.widths = np.diff(lasts, prepend=-1)
        self.firsts = lasts - self.widths + 1
        self._row_starts = self._starts[self.firsts]
        self.is_quoted = np.zeros(len(self._starts), bool)
        if QUOTED in text:
            self.is_quoted = self._bytes.take(self._starts) == ord(QUOTED)
            self._starts += self.is_quoted
        self._first_bytes = self._bytes[self._starts[self.firsts]].tobytes()
        breaks = self._quoted_line_ends()
        self.lines = line + np.arange(len(lasts)) + np.searchsorted(breaks, self._row_starts)
        self.next_line = line + len(lasts) + len(breaks)

    def _quoted_line_ends(self) -> Array:
        if b"\n" not in self._text and b"\r" not in self._text:
            return np.empty(0, np.intp)
        is_feed = self._bytes == ord("\n")
        return np.flatnonzero(is_feed[:-1] | ((self._bytes[:-1] == ord("\r")) & ~is_feed[1:]))

    def __iter__(self) -> Iterator[Row]:
        for line, start in zip(self.lines, self._row_starts, strict=True):
            row = self._text[start : self._text.index(ROW_END, start)].replace(QUOTED, b"")
            yield Row(int(line), list(map(bytes.decode, row.split(CELL_END))))

    @cached_property
    def is_blank(self) -> Array:
        return self._matching(_BLANK_ROW, _BLANK_BYTES)

    def repeat(self, titles: list[str]) -> Array:
        """Which rows are the header again. That of a joined file may have its byte order mark."""
        cells = (QUOTED + b"?" + re.escape(title.encode()) for title in titles)
        first_byte = (titles[0].encode() + CELL_END)[:1]
        return self._matching(b"(?:%b)?%b" % (BOM_UTF8, CELL_END.join(cells)), BOM_UTF8 + first_byte)

    def _matching(self, pattern: bytes, first_bytes: bytes) -> Array:
        """Which rows match. No such row starts with other than `first_bytes`, which spares most searches."""
        found = np.zeros(len(self.firsts), bool)
        if self._first_bytes.translate(None, first_bytes) != self._first_bytes:
            matches = re.finditer(b"%b%b(?=%b)" % (ROW_END, pattern, ROW_END), ROW_END + self._text)
            found[np.searchsorted(self._row_starts, list(map(re.Match.start, matches)))] = True
        return found

    def is_empty(self, numbers: Array) -> Array:
        return np.asarray(self._starts[numbers] == self._ends[numbers])

    def starts_with_space(self, numbers: Array) -> Array:
        return np.asarray(self._bytes[self._starts[numbers]] == ord(" "))

    def cells(self, numbers: Array, *, trimmed: bool = False) -> Cells:
        """Those cells, and an empty one for -1. Trimming spares the spaces that stand inside quotes."""
        starts = self._starts.take(numbers)
        ends = self._ends.take(numbers)
        if trimmed and self._has_spaces and self._touch_spaces(starts, ends):
            is_bare = ~self.is_quoted[numbers]
            solid = self._solid
            starts = np.where(is_bare, solid[np.searchsorted(solid, starts)], starts)
            is_bare &= starts < ends
            ends = np.where(is_bare, solid[np.searchsorted(solid, ends) - 1] + 1, ends)
        lengths = ends - starts
        lengths[numbers < 0] = 0
        return Cells.gathered(self._text, starts, lengths)

    @cached_property
    def _has_spaces(self) -> bool:
        return b" " in self._text

    def _touch_spaces(self, starts: Array, ends: Array) -> bool:
        return bool((self._bytes[starts] == ord(" ")).any() or (self._bytes[ends - 1] == ord(" ")).any())

    @cached_property
    def _solid(self) -> Array:
        return np.flatnonzero(self._bytes != ord(" "))


def split_rows(pieces: Iterable[str], dialect: CsvDialect, size: int) -> Iterator[CsvRows]:
    """Blocks of about `size` bytes. Only the last ends in blank rows, and it may have no row at all."""
    line = 1
    waiting = bytearray()
    held = b""  # Marked, and not yet given.
    wanted = size
    for data in _encoded(pieces, size):
        waiting += data
        if len(waiting) < wanted:
            continue
        body = waiting.rstrip(b"\r")  # A line feed may follow.
        found = marked(bytes(body[: max(body.rfind(b"\n"), body.rfind(b"\r")) + 1]), dialect)
        del waiting[: found.end]
        held += found.text
        if found.is_stray:
            raise _bad_quote(held, line)
        end = _end_of_filled_rows(held)
        if end:
            rows = CsvRows(held[:end], line)
            held = held[end:]
            line = rows.next_line
            yield rows
        if len(waiting) + len(held) > _LONGEST_ROW:
            raise FormatError(
                f"line {line} does not end within {_LONGEST_ROW >> 20} MiB; is a quote left open?"
            )
        # What is held over is looked at again, so a long row is waited for in steps that double.
        wanted = max(size, 2 * len(waiting), len(held))
    last = _ended(bytes(waiting))
    found = marked(last, dialect)
    if found.end < len(last):
        raise _bad_quote(held + found.text, line)
    yield CsvRows(held + found.text, line, is_last=True)


def rough_rows(text: str, dialect: CsvDialect) -> CsvRows:
    """The rows of a text that may be cut short, or have another dialect. A stray quote is no error."""
    return CsvRows(marked(_ended(text.encode()), dialect, strict=False).text, 1)


def _encoded(pieces: Iterable[str], size: int) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), size):
            yield piece[start : start + size].encode()


def _ended(data: bytes) -> bytes:
    return data if data[-1:] in b"\r\n" else data + b"\n"


def _end_of_filled_rows(text: bytes) -> int:
    """Blank rows are held over, as they mean something else at the end of the file."""
    filled = len(text[: text.rfind(ROW_END) + 1].rstrip(_BLANK_BYTES))
    return text.index(ROW_END, filled) + 1 if filled else 0


def _bad_quote(text: bytes, line: int) -> FormatError:
    above = CsvRows(text[: text.rfind(ROW_END) + 1], line)
    return FormatError(f"line {above.next_line} is not valid CSV: a quote is stray, or left open")
