"""Numbers as spreadsheets and people spell them."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from onnxbind.values._tables_csv_rows import Grid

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


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", "," + _SPACERS), ",": str.maketrans(",", ".", "." + _SPACERS)}


def read_number(cell: str, mark: str) -> Decimal | None:
    """The number in a cell whose decimal mark is `mark`, if it holds one."""
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if _PATTERNS[mark].fullmatch(text):
        return Decimal(text.translate(_TO_PLAIN[mark]))
    return _WORDS.get(text)


def is_number(cell: str) -> bool:
    """Whether the cell holds a number, with either decimal mark."""
    return any(read_number(cell, mark) is not None for mark in _MARKS)


def decimal_marks(columns: Mapping[int, Sequence[str]], grid: "Grid", given: str | None) -> dict[int, str]:
    """The decimal mark of each column. `1,5` shows it; `1,500` could be read either way."""
    if given is not None:
        return dict.fromkeys(columns, given)
    shown: dict[int, dict[str, int]] = {index: {} for index in columns}
    doubtful: dict[int, int] = {}
    for index, cells in columns.items():
        for row, cell in enumerate(cells):
            if "." in cell or "," in cell:
                fitting = [mark for mark in _MARKS if read_number(cell, mark) is not None]
                if len(fitting) == 1:
                    shown[index].setdefault(fitting[0], row)
                elif fitting:
                    doubtful.setdefault(index, row)

    def quoted(index: int, row: int) -> str:
        return f"{columns[index][row].strip()!r} in line {grid.rows[row].line}"

    in_file = {mark for marks in shown.values() for mark in marks}
    chosen = {}
    for index, own in shown.items():
        if len(own) > 1:
            both = " and ".join(quoted(index, row) for row in own.values())
            raise FormatError(f"column {grid.header[index]!r} mixes decimal points and commas: {both}")
        marks = set(own) or in_file
        if len(marks) == 1:
            chosen[index] = marks.pop()
            continue
        chosen[index] = usual = "," if grid.delimiter == ";" else "."
        if index in doubtful and any(
            usual not in cell and set(cell) & set(_MARKS) for cell in columns[index]
        ):
            raise FormatError(
                f"{quoted(index, doubtful[index])} is ambiguous: its mark may be a decimal one or separate"
                " thousands; say which is decimal with --decimal . or --decimal ,"
            )
    return chosen
