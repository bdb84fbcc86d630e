"""Changing the element type of numbers without losing any of them."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxbind._util import and_more
from onnxbind.typeinfo import ElementType, element_type_of, float_facts
from onnxbind.values._infer import shown

Array: TypeAlias = NDArray[Any]

EXACT_NUMBERS = (int, Decimal, Fraction)


class Refusal(Exception):
    """Why a value cannot be coerced; `coercer` makes a `Problem` of it.

    `index` is the flat position of the item at fault, until `located` writes it into the note.
    """

    def __init__(self, note: str = "", index: int | None = None) -> None:
        self.note, self.index = note, index

    def located(self, shape: tuple[int, ...]) -> "Refusal":
        if self.index is None or not shape:
            return Refusal(self.note)
        position = ", ".join(map(str, np.unravel_index(self.index, shape)))
        return Refusal(f"at [{position}], {self.note}")


def cast(source: Array, target: ElementType) -> Array:
    """`source` as numbers of type `target`. Only a float that stays a float may change, by rounding."""
    if source.dtype == target.dtype:
        return source
    own = element_type_of(source.dtype)
    if own is target:
        return source.astype(target.dtype)  # Only the byte order differs.
    if not source.size:
        return np.empty(source.shape, target.dtype)
    if own is not None and not own.is_native:
        source = source.astype(np.int8 if own.is_integer else np.float32)
    kind = source.dtype.kind
    if kind not in "biufc":
        raise Refusal(f"{source.dtype} items are not numbers")
    with np.errstate(all="ignore"):
        if target.is_complex:
            return _to_complex(source, target)
        if kind == "c":
            raise Refusal("complex numbers are not made real")
        if kind == "b":
            source = source.astype(np.uint8)
        if not target.is_floating:
            return _to_integers(source, target)
        return _round_floats(source, target) if kind == "f" else _integers_to_floats(source, target)


def cast_exact_numbers(items: list[Any], target: ElementType) -> Array:
    """Numbers that no numpy type holds: long integers, decimals and fractions."""
    to_floats = target.is_floating or target.is_complex
    plain: list[float] = []
    for index, item in enumerate(items):
        try:
            plain.append(_as_float(item, target) if to_floats else _as_integer(item, target))
        except Refusal as refusal:
            raise Refusal(refusal.note, index) from None
    if not to_floats:
        return np.array(plain, target.dtype)
    wide = np.array(plain, np.float64)
    result = cast(wide, target)
    integers = np.array([isinstance(item, int) for item in items], bool)
    _refuse_any(integers & (result.real.astype(np.float64) != wide), items, f"is not exactly a {target}")
    return result


def _as_float(number: int | Decimal | Fraction, target: ElementType) -> float:
    if isinstance(number, Decimal) and not number.is_finite():
        return math.nan if number.is_nan() else float(number)
    try:
        rounded = float(number)
    except OverflowError:
        rounded = math.inf
    if math.isinf(rounded):
        raise Refusal(f"{shown(number)} is too large for {target}")
    if isinstance(number, int) and rounded != number:
        raise Refusal(f"{shown(number)} is not exactly a {target}")
    return rounded


def _as_integer(number: int | Decimal | Fraction, target: ElementType) -> int:
    low, high = integer_range(target)
    if (isinstance(number, Decimal) and not number.is_finite()) or not low <= number <= high:
        raise Refusal(f"{shown(number)} {_outside(target)}")
    if int(number) != number:
        raise Refusal(f"{shown(number)} is not a whole number")
    return int(number)


@cache
def integer_range(element_type: ElementType) -> tuple[int, int]:
    """The least and the greatest value of an integer type, or of bool."""
    if element_type is ElementType.BOOL:
        return 0, 1
    count = 1 << (element_type.bits or 0)
    if element_type.name.startswith("UINT"):
        return 0, count - 1
    return -count // 2, count // 2 - 1


def _outside(target: ElementType) -> str:
    low, high = integer_range(target)
    return f"is outside the range of {target}, {low} to {high}"


def _refuse_any(faulty: Any, source: Array | list[Any], fault: str) -> None:
    if count := np.count_nonzero(faulty):
        index = int(np.argmax(faulty))
        item = source[index] if isinstance(source, list) else source.ravel()[index]
        others = and_more(int(count) - 1, " ({})")
        raise Refusal(f"{shown(item)} {fault}{others}", index)


def _to_integers(source: Array, target: ElementType) -> Array:
    low, high = integer_range(target)
    if source.dtype.kind == "f":
        _refuse_any(np.trunc(source) != source, source, "is not a whole number")
        # `high + 1` is a power of two, so it is exact as a float where `high` is not.
        _refuse_any((source < np.float64(low)) | (source >= np.float64(high + 1)), source, _outside(target))
    elif int(source.min()) < low or int(source.max()) > high:
        _refuse_any((source < low) | (source > high), source, _outside(target))
    return (source if target.is_native else source.astype(np.int8)).astype(target.dtype)


def _integers_to_floats(source: Array, target: ElementType) -> Array:
    if target.is_native:
        gapless = 2 ** (np.finfo(target.dtype).nmant + 1)
        if -gapless <= int(source.min()) and int(source.max()) <= gapless:
            return source.astype(target.dtype)
    result = source.astype(np.float64).astype(target.dtype)
    back = result.astype(np.float64)
    bounds = np.iinfo(source.dtype)
    exact = (
        (back >= float(bounds.min)) & (back < float(bounds.max + 1)) & (back.astype(source.dtype) == source)
    )
    _refuse_any(~exact, source, f"is not exactly a {target}")
    return result


def _round_floats(source: Array, target: ElementType) -> Array:
    if target.is_native:
        result = source.astype(target.dtype)
        if result.itemsize >= source.itemsize or np.isfinite(result).all():
            return result
    else:
        result = source.astype(source.dtype.newbyteorder("="), copy=False).astype(target.dtype)
    back = result if target.is_native else result.astype(np.float32)
    finite = np.isfinite(source)
    # The narrowest types saturate and have no infinity, so overflow may not show in the result.
    lost = ~np.isfinite(back) | (np.abs(source) >= overflow_threshold(target))
    _refuse_any(finite & lost, source, f"is outside the range of {target}")
    kept = (back == source) | (np.isnan(back) & np.isnan(source))
    _refuse_any(~finite & ~kept, source, f"has no counterpart in {target}")
    return result


@cache
def overflow_threshold(element_type: ElementType) -> np.float64:
    """The least magnitude that is past halfway from the largest finite value to the next step."""
    facts = float_facts(element_type)
    largest = float(facts.max)
    half_step = 2.0 ** (math.frexp(largest)[1] - facts.nmant - 2)
    return np.float64(math.nextafter(largest + half_step, math.inf))


def _to_complex(source: Array, target: ElementType) -> Array:
    part = ElementType.FLOAT if target is ElementType.COMPLEX64 else ElementType.DOUBLE
    result = np.zeros(source.shape, target.dtype)
    result.real = cast(source.real, part)
    if source.dtype.kind == "c":
        result.imag = cast(source.imag, part)
    return result
