"""Arrays, scalars and nested lists as tensors of one element type."""

import math
from array import array as TypedBuffer
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from onnxbind import limits
from onnxbind._util import as_text, is_unicode
from onnxbind.typeinfo import ElementType, element_type_of
from onnxbind.values._coerce._foreign import is_missing, to_numpy
from onnxbind.values._coerce._numbers import EXACT_NUMBERS, Array, Refusal, cast, cast_exact_numbers
from onnxbind.values._infer import shown

_TEXT = (str, bytes, bytearray)
_SCALARS = (*_TEXT, *EXACT_NUMBERS, float, complex, np.generic, type(None))
_NUMPY_MAX_RANK = 64
_RAGGED = "its rows differ in length or depth"


class Conversion(NamedTuple):
    """What items become. With `rounds`, an integer is rounded to a floating `target`, as a float is."""

    target: ElementType
    strict: bool
    rounds: bool = False

    def cast(self, numbers: Array) -> Array:
        if self.rounds and self.target.is_floating and numbers.dtype.kind in "iu":
            numbers = numbers.astype(np.float64)
        return cast(numbers, self.target)


def is_list_type(kind: type) -> bool:
    """Whether values of this type are lists of items: not text, and not typed buffers."""
    if kind in (list, tuple, float, int):  # Spares the common cases an abstract base class's lookup.
        return kind in (list, tuple)
    return issubclass(kind, Sequence) and not issubclass(kind, (*_TEXT, memoryview, TypedBuffer))


def to_tensor(obj: object, how: Conversion, depth: int = 0) -> Array:
    """`obj` as an array of `how.target`, or a `Refusal`. `depth` counts the dimensions around `obj`."""
    target = how.target
    if type(obj) is not np.ndarray and (is_list_type(type(obj)) or isinstance(obj, _SCALARS)):
        return _from_items([obj], (), how, depth)
    array = obj if type(obj) is np.ndarray else to_numpy(obj)
    if how.strict and element_type_of(array.dtype) is not target:
        raise Refusal(f"strict mode does not convert {array.dtype}")
    if 0 in array.strides and (array.dtype != target.dtype or target is ElementType.STRING):
        _check_extent(array.shape, depth)  # A broadcast array takes no memory until it is converted.
    if array.dtype.kind in "OUST":
        items = array.ravel().tolist()
        if target is ElementType.STRING and array.dtype.kind == "O" and _is_canonical_text(items):
            return array
        return _from_items(items, array.shape, how, depth)
    if target is ElementType.STRING:
        if array.size:
            raise Refusal(f"{array.dtype} items are not turned into text")
        return np.empty(array.shape, object)
    try:
        return how.cast(array)
    except Refusal as refusal:
        raise refusal.located(array.shape) from None


def _from_items(items: list[Any], shape: tuple[int, ...], how: Conversion, depth: int) -> Array:
    """Unfold nested lists level by level. numpy's own unfolding would round and wrap mixed numbers."""
    kinds = set(map(type, items))
    while items and all(map(is_list_type, kinds)):
        lengths = set(map(len, items))
        if len(lengths) > 1:
            raise Refusal(f"its rows differ in length, from {min(lengths)} to {max(lengths)}")
        shape = (*shape, lengths.pop())
        _check_extent(shape, depth)  # Lists may share rows, or hold themselves.
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))
    try:
        if not all(issubclass(kind, _SCALARS) for kind in kinds):
            return _stack(items, shape, how, depth)
        if how.target is ElementType.STRING:
            return _texts(items).reshape(shape)
        return _numbers(items, kinds, how).reshape(shape)
    except Refusal as refusal:
        raise refusal.located(shape) from None


def _check_extent(shape: tuple[int, ...], depth: int) -> None:
    if depth + len(shape) > min(limits.current().rank, _NUMPY_MAX_RANK):
        raise Refusal("it is nested more deeply than the rank limit allows")
    if math.prod(shape) > limits.current().dense_bytes // 8:
        raise Refusal("it has more items than the dense_bytes limit allows")


def _stack(items: list[Any], shape: tuple[int, ...], how: Conversion, depth: int) -> Array:
    _check_extent((*shape, 1), depth)
    parts = []
    for index, item in enumerate(items):
        try:
            parts.append(to_tensor(item, how, depth + max(len(shape), 1)))
        except Refusal as refusal:
            raise Refusal(refusal.note or f"{type(item).__name__} is not a tensor's item", index) from None
        if parts[-1].shape != parts[0].shape:
            raise Refusal(_RAGGED)
        if index == 0:  # Before the others are converted: they may all be this one.
            _check_extent((*shape, *parts[0].shape), depth)
    return np.concatenate([part.ravel() for part in parts]).reshape(shape + parts[0].shape)


def _numbers(items: list[Any], kinds: set[type], how: Conversion) -> Array:
    if len(kinds) == 1:
        return _numbers_of_one_kind(items, how)
    result = np.empty(len(items), how.target.dtype)
    positions: dict[type, list[int]] = {}
    for index, item in enumerate(items):
        positions.setdefault(type(item), []).append(index)
    for indices in positions.values():
        try:
            result[indices] = _numbers_of_one_kind([items[index] for index in indices], how)
        except Refusal as refusal:
            raise Refusal(refusal.note, indices[refusal.index or 0]) from None
    return result


def _numbers_of_one_kind(items: list[Any], how: Conversion) -> Array:
    first = items[0]
    if first is None:
        raise Refusal("None is a missing value, not a number", 0)
    if isinstance(first, _TEXT):
        raise Refusal(f"the text {shown(first)} is not parsed as a number", 0)
    if isinstance(first, np.generic):
        if how.strict and element_type_of(first.dtype) is not how.target:
            raise Refusal(f"strict mode does not convert {first.dtype}")
        return how.cast(np.array(items, first.dtype))
    if isinstance(first, float | complex):
        return how.cast(np.array(items, np.float64 if isinstance(first, float) else np.complex128))
    if isinstance(first, int):
        with suppress(OverflowError):
            return how.cast(np.array(items, np.int64))
        if how.rounds:
            items = list(map(Decimal, items))
    return cast_exact_numbers(items, how.target)


def _is_canonical_text(items: list[Any]) -> bool:
    if set(map(type, items)) <= {str}:
        joined = "".join(items)
        return joined.isascii() or is_unicode(joined)
    try:
        return all(to_text(item) is item for item in items)
    except Refusal:
        return False


def to_text(item: object) -> str | bytes:
    """One item of a string tensor: `str`, or `bytes` that are not UTF-8."""
    if isinstance(item, str):
        if not (item.isascii() or is_unicode(item)):
            raise Refusal(f"{shown(item)} has a lone surrogate, which UTF-8 cannot hold")
        return str.__str__(item)  # A subclass, such as an enum, may print as something else.
    if isinstance(item, bytes | bytearray):
        return as_text(bytes(item))  # type: ignore[no-any-return]
    if is_missing(item) or (isinstance(item, float) and math.isnan(item)):
        raise Refusal(f"{item} is a missing value, not text")
    raise Refusal(
        f"{shown(item) if isinstance(item, _SCALARS) else type(item).__name__} is not turned into text"
    )


def _texts(items: list[Any]) -> Array:
    result = np.empty(len(items), object)
    if _is_canonical_text(items):
        result[:] = items
        return result
    for index, item in enumerate(items):
        try:
            result[index] = to_text(item)
        except Refusal as refusal:
            raise Refusal(refusal.note, index) from None
    return result
