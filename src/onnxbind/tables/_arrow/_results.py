"""A model's outputs as columns."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from onnxbind.errors import UnsupportedError
from onnxbind.typeinfo import ElementType, MapInfo, SequenceInfo, TensorInfo, TypeInfo
from onnxbind.values import Array, describe


def result_columns(
    name: str, value: Any, rows: int, info: TypeInfo | None, keys: Sequence[object] | None
) -> Iterator[tuple[str, Any]]:
    """The titles and arrays of one output. With `keys`, a matrix stands for a sequence of maps."""
    if isinstance(value, np.ndarray) and rows == 1 and value.shape[:1] != (1,):
        value = value[np.newaxis]
    has_rows = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not has_rows or len(value) != rows:
        raise _not_by_rows(name, value, rows)
    if keys is not None:
        for key, column in zip(keys, value.reshape(rows, len(keys)).T, strict=True):
            yield f"{name}.{key}", _column(column)
    elif isinstance(value, np.ndarray):
        yield name, _column(value[:, 0] if value.shape[1:] == (1,) else value)
    elif isinstance(info, SequenceInfo) and isinstance(info.element, MapInfo):
        item = info.element.value
        dtype = item.element_type.dtype if isinstance(item, TensorInfo) else None
        for key in dict.fromkeys(key for entries in value for key in entries):
            yield f"{name}.{key}", _column(np.array([entries.get(key, np.nan) for entries in value], dtype))
    else:
        yield name, pa.array([item.tolist() for item in value])


def _not_by_rows(name: str, value: Any, rows: int) -> UnsupportedError:
    return UnsupportedError(
        f"the output {name!r} is {describe(value)} for {rows} rows, so it is no column; leave it out"
    )


def _column(array: Array) -> Any:
    element_type = ElementType.from_dtype(array.dtype)
    if element_type.is_complex:
        raise UnsupportedError("a table has no complex numbers")
    if element_type is ElementType.STRING:
        column = pa.array(array.ravel(), pa.string())
    elif element_type.is_native and element_type is not ElementType.FLOAT16:
        column = pa.array(array.ravel())
    else:
        column = pa.array(array.ravel().astype(np.float32 if element_type.is_floating else np.int8))
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
