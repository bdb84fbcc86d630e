"""The decimal mark of each column. `1,5` shows it; `1,500` could be read either way.

Such a number is read by what the opening rows and the rows above it show. A number further down that would
have changed that reading is an error. So it does not matter where a block ends.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnxbind.errors import FormatError
from onnxbind.tables._csv._cells import Cells
from onnxbind.tables._csv._marking import CELL_END
from onnxbind.tables._numbers import MARKS, is_number, read_number
from onnxbind.values import Array

_WIDE_POINT = "\N{FULLWIDTH FULL STOP}".encode()
_WIDE_COMMA = "\N{FULLWIDTH COMMA}".encode()


class _Sign(NamedTuple):
    """A number with a mark in it. `mark` is the decimal one, unless it `is_doubtful`."""

    line: int
    is_doubtful: bool
    column: int
    mark: str
    cell: str

    def __str__(self) -> str:
        return f"{self.cell!r} in line {self.line}"


class DecimalMarks:
    def __init__(self, delimiter: str, given: str | None) -> None:
        self._delimiter = delimiter
        self._given = given
        self._shown: dict[int, _Sign] = {}
        self._marks: set[str] = set()  # Those that any column shows.
        self._assumed: dict[int, tuple[str, _Sign]] = {}  # The mark with which a doubtful number was read.

    def of(self, column: int) -> str:
        if self._given:
            return self._given
        if column in self._shown:
            return self._shown[column].mark
        return self._assumed[column][0] if column in self._assumed else "."

    def learn(self, columns: Mapping[int, Cells], lines: Array, *, is_opening: bool = False) -> None:
        """Take in the numbers of some rows. The opening rows come twice: first only for what they show."""
        if self._given:
            return
        unknown = [column for column in columns if column not in self._shown]
        for sign in sorted(sign for column in unknown for sign in _signs(column, columns[column], lines)):
            if not sign.is_doubtful:
                self._show(sign)
            elif not is_opening:
                self._assumed[sign.column] = self._reading(sign), sign

    def refuse_other_mark(self, column: int, cell: str, line: int) -> None:
        """Raise if a cell that is no number would be one with the other mark."""
        if column in self._shown and is_number(cell):
            raise FormatError(
                f"a column mixes decimal points and commas: {self._shown[column]} and {cell!r} in line {line}"
            )

    def _show(self, sign: _Sign) -> None:
        self._shown[sign.column] = sign
        touched = [sign.column] if sign.mark in self._marks else list(self._assumed)
        self._marks.add(sign.mark)
        for column in filter(self._assumed.__contains__, touched):
            mark, doubt = self._assumed[column]
            if self._reading(doubt) != mark:
                raise FormatError(
                    f"{sign} has another decimal mark than {doubt} was read with; say which with --decimal"
                )

    def _reading(self, doubt: _Sign) -> str:
        """The mark that the column shows, or else the one that the other columns agree on."""
        if doubt.column in self._shown:
            return self._shown[doubt.column].mark
        if len(self._marks) == 1:
            return next(iter(self._marks))
        # Semicolons come from places that write 1.500 for 1500, but not only from those.
        if self._delimiter == ";" or doubt.mark == ",":
            raise FormatError(
                f"{doubt} is ambiguous: its mark may be a decimal one or separate"
                " thousands; say which is decimal with --decimal . or --decimal ,"
            )
        return "."


def _signs(column: int, cells: Cells, lines: Array) -> Iterator[_Sign]:
    """The first number that shows the column's mark, after the first doubtful one with each mark."""
    if cells.data.isascii() and b"." not in cells.data and b"," not in cells.data:
        return
    joined = cells.joined().replace(_WIDE_POINT, b".").replace(_WIDE_COMMA, b",") + CELL_END
    doubted = ""
    start = 0
    while match := _marked_cell(doubted).search(joined, start):
        start = match.end()
        cell = match[1].decode().strip()
        fitting = [mark for mark in MARKS if read_number(cell, mark) is not None]
        own = "." if "." in cell else ","
        if len(fitting) == 1 or (fitting and own not in doubted):
            line = int(lines[joined.count(CELL_END, 0, match.start())])
            if len(fitting) == 1:
                yield _Sign(line, False, column, fitting[0], cell)
                return
            doubted += own
            yield _Sign(line, True, column, own, cell)


def _marked_cell(doubted: str) -> re.Pattern[bytes]:
    """A cell with a mark in it. The usual doubtful numbers with the marks in `doubted` are passed over."""
    passed = rb"(?!-?[1-9][0-9]{0,2}[%b][0-9]{3}\xff)" % doubted.encode() if doubted else b""
    return re.compile(rb"\xff%b([^\xff.,]*+[.,][^\xff]*+)" % passed)
