"""The cells of a CSV file as the values of its columns. The declared types say how they are read."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import attrs
import numpy as np

from onnxbind._util import and_more
from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._csv._cells import Cells
from onnxbind.tables._csv._decimals import DecimalMarks
from onnxbind.tables._numbers import read_number
from onnxbind.tables._uses import ColumnUses
from onnxbind.typeinfo import ElementType, Signature
from onnxbind.values import Array, Refusal, cast, cast_exact_numbers, shown

_SHOWN_LINES = 5
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\xa0\xad\u200b\u202f\ufeff]")
_LOOKALIKE = "text with outer spaces, invisible characters or decomposed accents, kept as it is"


class Notes:
    """Tells of each kind of guess once."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.told: set[tuple[str, str]] = set()

    def tell(self, subject: str, lines: Array, what: str) -> None:
        if len(lines) and (subject, what) not in self.told:
            self.told.add((subject, what))
            listing = ", ".join(map(str, lines[:_SHOWN_LINES])) + and_more(len(lines) - _SHOWN_LINES)
            self._note(f"{subject}line {listing}: {what}")


class ColumnReader:
    def __init__(self, uses: ColumnUses, signature: Signature, marks: DecimalMarks, notes: Notes) -> None:
        self._uses = uses
        self._inputs = signature.inputs
        self._marks = marks
        self._notes = notes

    def values(self, columns: Mapping[int, Cells], lines: Array) -> dict[int, Any]:
        """One `ValidationError` has the problems of the header, and one for each bad column."""
        uses = self._uses
        self._marks.learn({column: columns[column] for column in uses.numeric}, lines)
        values = {}
        problems = list(uses.plan.problems)
        for column, name in sorted(uses.plan.owners().items()):
            try:
                values[column] = self._column(column, columns[column], lines)
            except Refusal as refusal:
                actual = f"the column {uses.header[column]!r}"
                problems.append(Problem(name, str(self._inputs[name]), actual, refusal.note))
        if problems:
            raise ValidationError(problems)
        return values

    def _column(self, column: int, cells: Cells, lines: Array) -> Any:
        element_type = self._uses.types[column]
        if element_type is None:
            raise Refusal("CSV cannot hold it; use JSON")
        if element_type is ElementType.STRING:
            values, is_blank = self._texts(column, cells, lines)
        else:
            values, is_blank = self._numbers(column, cells, lines, element_type)
        if column in self._uses.fills:
            return values
        meaning = "left out of its map"
        if self._uses.makes_maps:
            values = np.where(is_blank, np.array(None), values.astype(object))
        else:
            meaning = "read as empty text" if element_type is ElementType.STRING else "read as NaN"
        self._notes.tell(self._subject(column), lines[is_blank], f"an empty cell, {meaning}")
        return values

    def _subject(self, column: int) -> str:
        return f"column {self._uses.header[column]!r}, "

    def _texts(self, column: int, cells: Cells, lines: Array) -> tuple[Array, Array]:
        texts, codes = cells.distinct()
        subject = self._subject(column)
        if (subject, _LOOKALIKE) not in self._notes.told:
            is_odd = np.array(list(map(_has_lookalike, texts)), bool)
            self._notes.tell(subject, lines[is_odd[codes]], _LOOKALIKE)
        is_blank = np.array([not text.strip() for text in texts], bool)
        values = np.array(texts, object)
        if column in self._uses.fills:
            values[is_blank] = self._uses.fills[column]
        return values[codes], is_blank[codes]

    def _numbers(
        self, column: int, cells: Cells, lines: Array, element_type: ElementType
    ) -> tuple[Array, Array]:
        values = np.empty(len(cells), element_type.dtype)
        is_blank = np.zeros(len(cells), bool)
        rest = ~_read_plain(cells, self._marks.of(column), element_type, values)
        if rest.any():
            texts, codes = cells.taken(rest).distinct()
            texts = [text.strip() for text in texts]
            values[rest] = self._spelt(column, texts, codes, lines[rest], element_type)[codes]
            is_blank[rest] = np.array([not text for text in texts])[codes]
        return values, is_blank

    def _spelt(
        self, column: int, texts: list[str], codes: Array, lines: Array, element_type: ElementType
    ) -> Array:
        """The number that each distinct text spells. `codes` has the text of each of `lines`."""
        mark = self._marks.of(column)
        stand_in = self._uses.stand_in(column)
        if stand_in is None and self._uses.makes_maps:
            stand_in = 0  # It is left out later.
        blank = None if stand_in is None else Decimal(stand_in)
        numbers: list[Any] = [read_number(text, mark) if text else blank for text in texts]
        is_bad = np.array([number is None for number in numbers])[codes]
        if is_bad.any():
            line = lines[is_bad][0]
            text = texts[codes[is_bad][0]]
            self._marks.refuse_other_mark(column, text, line)
            fault = f"{shown(text)} is not a number" if text else "the cell is empty, and the value missing"
            raise Refusal(f"in line {line}, {fault}{and_more(int(is_bad.sum()) - 1, ' ({})')}")
        if column in self._uses.fills:
            numbers = [blank if number.is_nan() else number for number in numbers]
        try:
            return cast_exact_numbers(numbers, element_type)
        except Refusal as refusal:
            raise Refusal(f"in line {lines[codes == (refusal.index or 0)][0]}, {refusal.note}") from None


def _read_plain(cells: Cells, mark: str, element_type: ElementType, values: Array) -> Array:
    """Put into `values` the numbers that are spelt as a program prints them, and tell which those are."""
    alphabet = b"-+0123456789"
    if element_type.is_floating:
        alphabet += b"eE" + mark.encode()
    is_plain = cells.consist_of(alphabet)
    plain = cells.taken(is_plain)
    plain = attrs.evolve(plain, data=plain.data.replace(b",", b"."))
    with suppress(ValueError, OverflowError, Refusal):  # The fault comes again, with its line.
        numbers = plain.parsed(float if element_type.is_floating else int)
        if np.isfinite(numbers).all():
            values[is_plain] = cast(numbers, element_type)
            return is_plain
    return np.zeros(len(cells), bool)


def _has_lookalike(cell: str) -> bool:
    """Whether a model would take this text for another than the one that people see."""
    is_padded = cell.strip() not in ("", cell)
    return is_padded or bool(_INVISIBLE.search(cell)) or not unicodedata.is_normalized("NFC", cell)
