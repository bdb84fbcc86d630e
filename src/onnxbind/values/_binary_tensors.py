"""Tensors as the Open Inference Protocol's binary extension lays them out, one after another."""

import math
import struct
from typing import Any

import numpy as np

from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.typeinfo import ElementType
from onnxbind.values._coerce import Array
from onnxbind.values._infer import describe
from onnxbind.values._proto import array_from_bytes, payload_size, raw_data, string_array

_LENGTH = struct.Struct("<I")  # Before each string.


def tensor_bytes(array: Array, element_type: ElementType) -> bytes | memoryview:
    if element_type is not ElementType.STRING:
        return raw_data(array, element_type).data
    items = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def tensor_from_bytes(data: memoryview, element_type: ElementType, shape: tuple[int, ...]) -> Array:
    """A new array. The shape is only a claim, so nothing is allocated from it."""
    count = math.prod(shape)
    try:
        if element_type is ElementType.STRING:
            items = _strings(data)
            _require(len(items), count, f"strings for the shape {list(shape)}")
            return string_array(items).reshape(shape)
        _require(len(data), payload_size(element_type, count), f"bytes for the shape {list(shape)}")
        return array_from_bytes(np.frombuffer(data, np.uint8).copy(), element_type, shape)
    except (FormatError, ValueError) as error:
        if isinstance(error, ValidationError):
            raise
        raise ValidationError(Problem("", f"{element_type} data", "other bytes", str(error))) from None


def _require(found: int, needed: int, what: str) -> None:
    if found != needed:
        raise ValidationError(Problem("", f"{needed} {what}", str(found)))


def _strings(data: memoryview) -> list[bytes]:
    items, start = [], 0
    while start < len(data):
        begin = start + _LENGTH.size
        start = begin + (_LENGTH.unpack_from(data, start)[0] if begin <= len(data) else 0)
        if start > len(data):
            raise ValidationError(Problem("", "strings, each after its length", "one that is cut short"))
        items.append(bytes(data[begin:start]))
    return items


def attach_payloads(entries: list[Any], data: memoryview) -> None:
    """Give each entry that states a `binary_data_size` its share of `data`, under the key `data`."""
    start = 0
    for entry in entries:
        parameters = entry.get("parameters")
        size = parameters.get("binary_data_size") if isinstance(parameters, dict) else None
        if size is None:
            continue
        if type(size) is not int or not 0 <= size <= len(data) - start:
            expected = f"a binary_data_size of at most the {len(data) - start} bytes that are left"
            raise ValidationError(Problem(entry["name"], expected, describe(size)))
        if "data" in entry:
            raise ValidationError(Problem(entry["name"], "'data' or a binary_data_size", "both"))
        entry["data"] = data[start : start + size]
        start += size
    if start < len(data):
        raise ValidationError(Problem("", f"{start} bytes after the JSON", str(len(data))))
