"""A kept column as an Arrow array, in which each cell is what it was."""

import datetime
from bisect import bisect_left
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from onnxbind._util import RoundedNumber
from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._arrow._arrays import ARROW_ERRORS, whole
from onnxbind.values import is_missing, shown

_OWN_TYPES = {pa.string(): str, pa.int64(): int, pa.float64(): float, pa.bool_(): bool}


def kept_column(cells: Any, settled: Any, title: str, place: Callable[[int], str]) -> Any:
    """`settled` is the type that earlier rows gave the column, if there were any."""
    if not isinstance(cells, list):
        if settled in (None, cells.type) and cells.type != pa.null():
            return whole(cells)
        cells = cells.to_pylist()
    array = _exactly(cells, settled)
    if array is not None:
        return array
    row = bisect_left(range(1, len(cells)), True, key=lambda count: _exactly(cells[:count], settled) is None)
    above = _exactly(cells[:row], settled)
    expected = "a value that a table can hold"
    if settled is not None or above.null_count < row:
        expected = f"values of one type ({above.type}), to keep"
    raise ValidationError(Problem(f"{place(row)}, column {title!r}", expected, shown(cells[row])))


def _exactly(cells: list[Any], kind: Any) -> Any:
    """The cells as an array of that type, or of any; None if one of them would change."""
    kinds = set(map(type, cells)) - {type(None)}
    if not kinds.issubset(_OWN_TYPES.values()):
        cells = [None if is_missing(cell) else cell for cell in cells]
    try:
        array = pa.array(cells, kind)
        if array.type == pa.null():  # Later rows may have values, and a key is most often text.
            return array.cast(pa.string())
        if kind not in (None, array.type):  # Arrow widens the codes of a dictionary as it needs.
            return None
        if kinds == {_OWN_TYPES.get(array.type)} or _is_same(array.to_pylist(), cells):
            return whole(array)
    except (*ARROW_ERRORS, RecursionError):
        pass
    return None


def _is_same(copy: Any, cell: Any) -> bool:
    if isinstance(cell, np.ndarray | np.number | np.bool_ | np.str_):
        cell = cell.tolist()
    if isinstance(copy, list | tuple):
        return isinstance(cell, list | tuple) and len(copy) == len(cell) and all(map(_is_same, copy, cell))
    if isinstance(copy, dict):  # A key that a cell lacks is a missing value, as in a record.
        if not isinstance(cell, Mapping) or not cell.keys() <= copy.keys():
            return False
        return all(_is_same(item, cell.get(key)) for key, item in copy.items())
    if isinstance(copy, bool) != isinstance(cell, bool) or (isinstance(cell, float) and type(copy) is int):
        return False
    if isinstance(cell, RoundedNumber) and cell.exact != Decimal(repr(copy)):
        return False
    if isinstance(cell, datetime.datetime) and isinstance(copy, datetime.datetime):
        return copy == cell and copy.utcoffset() == cell.utcoffset()
    return bool(copy == cell or (copy != copy and cell != cell))
