"""What made-up values should be, beyond their type: inside a range, or as their name suggests."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from onnxbind.errors import FormatError
from onnxbind.typeinfo import ElementType, NameHint, Range
from onnxbind.values._checks import range_text
from onnxbind.values._coerce import integer_range


def held_range(limits: Range, element_type: ElementType) -> tuple[Any, Any]:
    """The finite ends of a range, among the numbers that the type holds."""
    least: Any
    most: Any
    if element_type.is_floating:
        finfo = ml_dtypes.finfo(element_type.dtype)  # type: ignore[no-untyped-call]
        least, most = float(finfo.min), float(finfo.max)
    else:
        least, most = integer_range(element_type)
    low = least if limits[0] is None else max(limits[0], least)
    high = most if limits[1] is None else min(limits[1], most)
    if not element_type.is_floating:
        low, high = math.ceil(low), math.floor(high)
    if low > high:
        raise FormatError(f"no {element_type} lies in the range {range_text(limits)}")
    return low, high


def drawn_range(limits: Range, element_type: ElementType) -> tuple[Any, Any]:
    """As `held_range`, with an open end close to the other."""
    low, high = held_range(limits, element_type)
    if limits[1] is None:
        high = min(high, max(low, -1) + 2)
    if limits[0] is None:
        low = max(low, min(high, 1) - 2)
    return low, high


def make_plausible(values: dict[str, Any], ranges: Mapping[str, Range]) -> None:
    """Replace the arrays whose names say that random numbers would make no sense."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    shortest = min((min(array.shape[:2]) for array in arrays.values() if array.ndim > 1), default=1)
    for name, array in arrays.items():
        is_whole = array.dtype.kind in "biu"
        if is_whole and NameHint.MASK.fits(name):
            better = np.ones_like(array)
        elif is_whole and NameHint.POSITIONS.fits(name) and array.ndim:
            better = np.broadcast_to(np.arange(array.shape[-1]), array.shape)
        elif is_whole and NameHint.LENGTH.fits(name):
            better = np.full(array.shape, shortest)
        elif array.dtype.kind == "f" and NameHint.FACTOR.fits(name) and name not in ranges:
            better = np.asarray(1 + array / 4)
        else:
            continue
        low, high = ranges.get(name, (None, None))
        if (low is None or (better >= low).all()) and (high is None or (better <= high).all()):
            values[name] = better.astype(array.dtype, order="C")
