"""Numbers as spreadsheets and people spell them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal

from onnxbind.errors import FormatError

_MARKS = ".,"
_SPACERS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"
_WORDS = {
    **{sign + word: Decimal(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")},
    "true": Decimal(1),
    "false": Decimal(0),
}


def _pattern(mark: str, separator: str) -> re.Pattern[str]:
    # Groups of three, or India's groups of two before the last.
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{separator}{_SPACERS}][0-9]{{2,3}})*[{separator}{_SPACERS}][0-9]{{3}}"
    mantissa = rf"(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+"
    return re.compile(rf"[-+]?(?:{mantissa})(?:e[-+]?[0-9]{{1,4}})?")


_TO_ASCII = {0x2212: "-", **{code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}}  # Full-width forms.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_PLAIN = re.compile(r"[-+.0-9eE]*")
_TO_PLAIN = {".": str.maketrans("", "", "," + _SPACERS), ",": str.maketrans(",", ".", "." + _SPACERS)}


def read_number(cell: str, mark: str) -> Decimal | None:
    """The number in a cell whose decimal mark is `mark`, if it holds one."""
    text = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip().lower()
    if _PATTERNS[mark].fullmatch(text):
        return Decimal(text.translate(_TO_PLAIN[mark]))
    return _WORDS.get(text)


def plain_floats(cells: Sequence[str]) -> list[float] | None:
    """A whole column at once, if each cell is a number as Python prints it."""
    if _PLAIN.fullmatch("".join(cells)):
        with suppress(ValueError):
            return list(map(float, cells))
    return None


def is_number(cell: str) -> bool:
    """Whether the cell holds a number, with either decimal mark."""
    return any(read_number(cell, mark) is not None for mark in _MARKS)


class DecimalMarks:
    """The decimal mark of each column, learnt as its cells come. `1,5` shows it; `1,500` could be either."""

    def __init__(self, delimiter: str, given: str | None) -> None:
        self._delimiter = delimiter
        self._given = given
        self._shown: dict[int, dict[str, str]] = {}  # For each column and mark, the cell that shows it.
        self._settled: dict[int, str] = {}

    def settled(self, column: int) -> str | None:
        """The mark that the user gave, or that the column's fractions have been read with so far."""
        return self._given or self._settled.get(column)

    def of(self, columns: Mapping[int, Sequence[str]], lines: Sequence[int]) -> dict[int, str]:
        """The mark of each column, for cells that stand in these lines."""
        if self._given:
            return dict.fromkeys(columns, self._given)
        doubts = {column: self._learn(column, cells, lines) for column, cells in columns.items()}
        return {column: self._mark(column, columns[column], doubts[column]) for column in columns}

    def _mark(self, column: int, cells: Sequence[str], doubtful: str | None) -> str:
        """The mark that the column shows, or else the one that the other columns agree on."""
        shown = self._shown[column]
        if not shown and not doubtful:  # With whole numbers, either will do.
            return "."
        marks = set(shown) or set().union(*self._shown.values())
        if len(marks) == 1:
            (mark,) = marks
        elif self._delimiter == ";" or "," in "".join(cells):
            # Semicolons come from places that write 1.500 for 1500, but not only from those.
            raise FormatError(
                f"{doubtful} is ambiguous: its mark may be a decimal one or separate"
                " thousands; say which is decimal with --decimal . or --decimal ,"
            )
        else:
            mark = "."
        if self._settled.setdefault(column, mark) != mark:
            cell = shown.get(mark, doubtful)
            raise FormatError(
                f"{cell} has another decimal mark than the rows above; say which with --decimal"
            )
        return mark

    def _learn(self, column: int, cells: Sequence[str], lines: Sequence[int]) -> str | None:
        """Note the marks that the cells show, and give the first cell that could be read either way."""
        shown = self._shown.setdefault(column, {})
        doubtful = None
        has_commas = "," in "".join(cells)
        for line, cell in zip(lines, cells, strict=True):
            if "." in shown and not has_commas:
                break
            if "." in cell or "," in cell:
                fitting = [mark for mark in _MARKS if read_number(cell, mark) is not None]
                if len(fitting) == 1:
                    shown.setdefault(fitting[0], f"{cell.strip()!r} in line {line}")
                elif fitting:
                    doubtful = doubtful or f"{cell.strip()!r} in line {line}"
        if len(shown) > 1:
            raise FormatError(f"a column mixes decimal points and commas: {' and '.join(shown.values())}")
        return doubtful
