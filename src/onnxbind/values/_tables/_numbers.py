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


def decimal_marks(
    columns: Mapping[int, Sequence[str]], lines: Sequence[int], delimiter: str
) -> dict[int, str]:
    """The decimal mark of each column. `1,5` shows it; `1,500` could be read either way."""
    shown: dict[int, dict[str, int]] = {index: {} for index in columns}
    doubtful: dict[int, int] = {}
    for index, cells in columns.items():
        has_commas = "," in "".join(cells)
        for row, cell in enumerate(cells):
            if shown[index] and not has_commas:
                break
            if "." in cell or "," in cell:
                fitting = [mark for mark in _MARKS if read_number(cell, mark) is not None]
                if len(fitting) == 1:
                    shown[index].setdefault(fitting[0], row)
                elif fitting:
                    doubtful.setdefault(index, row)

    def quoted(index: int, row: int) -> str:
        return f"{columns[index][row].strip()!r} in line {lines[row]}"

    in_file = {mark for marks in shown.values() for mark in marks}
    chosen = {}
    for index, own in shown.items():
        if len(own) > 1:
            both = " and ".join(quoted(index, row) for row in own.values())
            raise FormatError(f"a column mixes decimal points and commas: {both}")
        marks = set(own) or in_file
        if len(marks) == 1:
            chosen[index] = marks.pop()
            continue
        chosen[index] = "."
        # Semicolons come from places that write 1.500 for 1500, but not only from those.
        if index in doubtful and (delimiter == ";" or any("," in cell for cell in columns[index])):
            raise FormatError(
                f"{quoted(index, doubtful[index])} is ambiguous: its mark may be a decimal one or separate"
                " thousands; say which is decimal with --decimal . or --decimal ,"
            )
    return chosen
