"""A table's label columns as numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint import Array


class Classes:
    """The classes of the training table. `words` names each by its number, unless the cells are numbers."""

    def __init__(self, column: list[Any], stated: Sequence[str | int]) -> None:
        found = set(_cells(column))
        self._stated = tuple(map(str, stated))
        self.words = self._stated or tuple(sorted(found))
        if any(map(_is_number, found)) and not found.issubset(self._stated):
            self.words = ()

    def numbers(self, column: list[Any], name: str, path: Path) -> Array:
        cells = _cells(column)
        if "" in cells:
            raise ValidationError(Problem(f"{path}: row {cells.index('') + 1}", "a label", "an empty cell"))
        if not self.words:
            return _whole_numbers(column, name, path)
        numbered = {word: at for at, word in enumerate(self.words)}
        unknown = set(cells) - numbered.keys()
        if not unknown:
            return np.array([numbered[cell] for cell in cells])
        if self._stated:
            expected = f"the classes of the model ({listed(self.words)})"
            raise ValidationError(
                Problem(str(path), expected, repr(min(unknown)), "--new-head gives it others")
            )
        expected = f"the classes of the training data ({listed(self.words)})"
        raise ValidationError(Problem(str(path), expected, repr(min(unknown))))


def _cells(column: list[Any]) -> list[str]:
    return ["" if value is None else str(value).strip() for value in column]


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "").replace(",", "").isdigit()


def _whole_numbers(column: list[Any], name: str, path: Path) -> Array:
    numbers = label_numbers(column, name, path)
    if (numbers != numbers.round()).any():
        note = "for regression, give --loss mse"
        raise ValidationError(Problem(f"{path}: {name!r}", "class numbers", "fractions", note))
    return numbers.astype(np.int64)


def label_numbers(column: list[Any], name: str, path: Path) -> Array:
    numbers = np.empty(len(column))
    for row, value in enumerate(column):
        try:
            numbers[row] = float(value)
        except (TypeError, ValueError):
            numbers[row] = np.nan
        if not np.isfinite(numbers[row]):
            raise ValidationError(
                Problem(f"{path}: row {row + 1} of {name!r}", "a number such as 1.5", repr(value))
            )
    return numbers
