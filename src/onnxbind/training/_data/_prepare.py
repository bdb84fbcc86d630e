"""The data of `onnxbind train`: arrays, a table or texts, and the share that is held out."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training import Array, TokenRows

Data: TypeAlias = dict[str, Array] | TokenRows


def read_data(
    read: Callable[[Path], Data],
    data: Path,
    test_data: Path | None,
    holdout: float,
    seed: int,
    *,
    paired: bool,
) -> tuple[Data, Data | None]:
    """The training rows and the testing rows, which are a seeded share of `data` if they have no file."""
    if math.isnan(holdout):  # It passes the option's range check.
        raise ValidationError(Problem("--holdout", "a share from 0 to below 1", "nan"))
    whole = read(data)
    if test_data is not None:
        return whole, read(test_data)
    rows = _row_count(whole, data)
    size = 2 if paired and rows % 2 == 0 else 1
    samples = rows // size
    held = min(max(round(samples * holdout), 1), samples - 1) if holdout else 0
    if held <= 0:
        return whole, None
    order = np.arange(rows).reshape(-1, size)[np.random.default_rng(seed % 2**64).permutation(samples)]
    return _taken(whole, np.sort(order[held:], axis=None)), _taken(whole, np.sort(order[:held], axis=None))


def _row_count(data: Data, path: Path) -> int:
    if isinstance(data, TokenRows):
        return len(data.rows)
    lengths = {name: len(array) for name, array in data.items() if array.ndim}
    if len(set(lengths.values())) != 1:
        raise ValidationError(Problem(str(path), "arrays with the same number of rows", str(lengths)))
    return next(iter(lengths.values()))


def _taken(data: Data, rows: Array) -> Data:
    if isinstance(data, TokenRows):
        return TokenRows([data.rows[at] for at in rows])
    return {name: array[rows] if array.ndim else array for name, array in data.items()}
