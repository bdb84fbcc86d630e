"""Numbers as spreadsheets and people spell them."""

import re
from decimal import Decimal

MARKS = ".,"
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
    return re.compile(rf"[-+]?(?:{mantissa})(?:e[-+]?[0-9]{{1,9}})?")


_TO_ASCII = {0x2212: "-", **{code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)}}  # Full-width forms.
_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", "," + _SPACERS), ",": str.maketrans(",", ".", "." + _SPACERS)}


def read_number(cell: str, mark: str) -> Decimal | None:
    """The number in a cell whose decimal mark is `mark`, if it holds one."""
    text = cell.translate(_TO_ASCII).strip().lower()
    if _PATTERNS[mark].fullmatch(text):
        return Decimal(text.translate(_TO_PLAIN[mark]))
    return _WORDS.get(text)


def is_number(cell: str) -> bool:
    """Whether the cell holds a number, with either decimal mark."""
    return any(read_number(cell, mark) is not None for mark in MARKS)
