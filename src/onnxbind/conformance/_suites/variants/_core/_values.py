"""The kinds of value that cases are filled with. A case's name says which it has."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxbind.typeinfo import ElementType
from onnxbind.values import integer_range

Array: TypeAlias = NDArray[Any]

PLAIN = ("plain",)
FINITE = ("plain", "ties", "zeros", "large", "tiny", "extremes", "past32", "past53")
ORDERED = (*FINITE, "inf")  # Where NaN would have to be ranked, which the specification does not do.
ANY = (*ORDERED, "nan")
SUMMED = ("plain", "nan", "inf", "past32", "past53")

_FLOAT_KINDS = ("plain", "ties", "zeros", "large", "tiny", "inf", "nan")
_WORDS = ("a", "", "Zebra", "two words", "écho", "東京", "a,b", "10", "9", " padded ")


def is_float(dtype: np.dtype[Any]) -> bool:
    return ElementType.from_dtype(dtype).is_floating


def is_integer(dtype: np.dtype[Any]) -> bool:
    return ElementType.from_dtype(dtype).is_integer


def epsilon(dtype: np.dtype[Any]) -> float:
    """The spacing of a float type at 1, and 0 for other types."""
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0  # type: ignore[no-untyped-call]


def wide(array: Any) -> Array:
    """Floats as float64, and integers as Python's, which neither round nor overflow."""
    array = np.asarray(array)
    if is_integer(array.dtype):
        return np.array(array.tolist(), object).reshape(array.shape)
    return array.astype(np.float64) if is_float(array.dtype) else array  # type: ignore[no-any-return]


def kinds_for(element_type: ElementType, allowed: Sequence[str]) -> list[str]:
    bits = element_type.bits or 0
    if element_type.is_floating and bits >= 16:
        possible: Sequence[str] = _FLOAT_KINDS
    elif element_type.is_integer and bits >= 8:
        possible = ("plain", "ties", "extremes", *(("past32", "past53") if bits == 64 else ()))
    else:
        possible = PLAIN
    return [kind for kind in allowed if kind in possible]


def filled(
    random: np.random.RandomState,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    kind: str,
    low: float,
    high: float,
) -> Array:
    """Ordinary values between `low` and `high`, among which some are of the special `kind`."""
    element_type, count = ElementType.from_dtype(dtype), int(np.prod(shape, dtype=np.int64))
    items: Array
    if element_type is ElementType.STRING:
        items = np.array(_WORDS, object)[random.randint(len(_WORDS), size=count)]
    elif element_type is ElementType.BOOL:
        items = random.randint(2, size=count)
    elif element_type is ElementType.FLOAT8E8M0:
        items = 2.0 ** random.randint(-3, 4, size=count)
    elif element_type.is_complex:
        items = random.uniform(low, high, 2 * count).view(np.complex128)
    elif element_type.is_floating:
        items = _floats(random, count, kind, low, high)
    else:
        items = _integers(random, count, element_type, kind, low, high)
    return items.astype(dtype).reshape(shape)


def _sprinkled(random: np.random.RandomState, items: Array, special: Sequence[Any], every: int) -> Array:
    places = random.permutation(len(items))[: max(len(special), len(items) // every)]
    start = random.randint(len(special))
    for number, place in enumerate(places[: max(1, len(items) - 1)], start):
        items[place] = special[number % len(special)]
    return items


def _floats(random: np.random.RandomState, count: int, kind: str, low: float, high: float) -> Array:
    items = random.uniform(low, high, count)
    if kind == "ties":
        return np.clip(np.round(items * 2) / 2, low, high)
    if kind in ("large", "tiny"):
        return items * (10.0 ** random.randint(1, 4, count) if kind == "large" else 1e-3)
    special = {"zeros": [0.0, -0.0], "inf": [np.inf, -np.inf], "nan": [np.nan]}.get(kind)
    if special and low >= 0 and kind == "inf":
        special = special[:1]
    return items if special is None else _sprinkled(random, items, special, 12)


def _integers(
    random: np.random.RandomState, count: int, element_type: ElementType, kind: str, low: float, high: float
) -> Array:
    least, most = integer_range(element_type)
    reach = 1 if kind == "ties" else 3
    start, stop = max(least, int(np.ceil(low * reach))), min(most, int(high * reach))
    items = random.randint(start, stop + 1, count).astype(object)
    special = {
        "extremes": [most, least, most - 1, least + 1],
        "past32": [2**32 + 5, -(2**33) - 3, 2**32 + 6, 2**31],
        "past53": [2**53 + 1, -(2**54) - 1, 2**53 + 2, 2**53],
    }.get(kind)
    special = special and [each for each in special if each >= (least if low < 0 else 0)]
    return _sprinkled(random, items, special, 6) if special else items
