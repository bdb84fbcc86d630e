"""A feed as its canonical value, by our conversions or else as onnxruntime reads it.

onnxruntime takes some values that `coerce` refuses, such as a list of numbers written as text. Programs rely
on that, so they are read as it reads them. That stops where it would lose something: a fraction that is cut
off, an integer that wraps, or a missing text that becomes the word "None".
"""

import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import ElementType, MapInfo, SequenceInfo, TensorInfo, TypeInfo, without_optional
from onnxbind.values import coercer, describe, is_missing


def canonical(value: object, info: TypeInfo | None) -> Any:
    present = without_optional(info)
    if isinstance(present, TensorInfo) and _may_be_bits(value, present.element_type):
        note = (
            f"these may be numbers or bits, so use astype or view with ml_dtypes.{present.element_type.dtype}"
        )
        raise ValidationError(Problem("", str(info), describe(value), note))
    coerce = coercer(info)
    try:
        return coerce(value)
    except ValidationError as refusal:
        try:
            read = _as_runtime_reads(value, present)
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise refusal from None
    return coerce(read)


def _may_be_bits(value: object, target: ElementType) -> bool:
    """onnxruntime's users hold the floats that numpy lacks as unsigned integers."""
    if not isinstance(value, np.ndarray) or target.is_native or not target.is_floating:
        return False
    return value.dtype.kind == "u" and value.itemsize == target.dtype.itemsize


def _as_runtime_reads(value: Any, info: TypeInfo | None) -> Any:
    match info:
        case TensorInfo(element_type=ElementType.STRING) if _holds_objects(value):
            return np.asarray(np.frompyfunc(_text, 1, 1)(np.array(value, object)), object)
        case TensorInfo(element_type=target) if isinstance(value, list) and target.is_native:
            return _numbers(value, target)
        case SequenceInfo() if isinstance(value, list | tuple | Iterator):
            return [_as_runtime_reads(item, info.element) for item in value]
        case MapInfo(value=TensorInfo(element_type=ElementType.FLOAT)) if isinstance(value, dict):
            has_text_keys = info.key_type is ElementType.STRING
            return {_text(key) if has_text_keys else key: _float(item) for key, item in value.items()}
    return value


def _holds_objects(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OV" and not value.dtype.names and not np.ma.is_masked(value)
    return isinstance(value, list)


def _text(item: object) -> object:
    is_left = isinstance(item, str | bytes | bytearray | list | tuple | np.ndarray) or is_missing(item)
    return item if is_left else str(item)


def _numbers(items: list[Any], target: ElementType) -> object:
    if _has_mask(items):
        return items
    if not target.is_integer:
        return np.array(items, target.dtype)
    texts = np.asarray(items)
    return texts.astype(target.dtype) if texts.dtype.kind in "US" else items


def _has_mask(item: object) -> bool:
    return any(map(_has_mask, item)) if isinstance(item, list | tuple) else np.ma.is_masked(item)


def _float(item: Any) -> object:
    with np.errstate(over="ignore"):
        return float(np.float32(item)) if isinstance(item, numbers.Real) else item
