"""Arrow arrays from numpy's and back. `pyarrow.array` is avoided, as it imports pandas."""

from typing import Any

import numpy as np
import pyarrow as pa

from onnxbind.typeinfo import ElementType
from onnxbind.values import Array

# What pyarrow raises for a value or a type that it cannot handle.
ARROW_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError, KeyError)


def text_array(data: bytes, offsets: Array) -> Any:
    """The UTF-8 texts that start at `offsets`, whose last item is the end. They are under 2 GiB."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def texts_array(texts: list[str]) -> Any:
    data = "\0".join([*texts, ""]).encode()
    if len(data) >= 2**31:
        raise ValueError("a batch of it is over 2 GiB, so give a smaller batch size")
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
    if len(ends) > len(texts):  # A text has a NUL of its own.
        return pa.array(texts, pa.string())
    return text_array(data.translate(None, b"\0"), np.concatenate([[0], ends - np.arange(len(ends))]))


def numbers_array(numbers: Array) -> Any:
    data = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(data)])


def concatenated(columns: list[Any]) -> Any:
    return pa.chunked_array(list(map(whole, columns)))


def whole(column: Any) -> Any:
    """One array, for a column that may be in chunks."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def filled_array(
    cells: Any, stand_in: Any, with_nan: bool, element_type: ElementType | None
) -> tuple[Any, int | None]:
    """The cells with `stand_in` for each missing one, and the first of those."""
    cells = whole(cells)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    is_floating = pa.types.is_floating(cells.type)
    if not cells.null_count and not (with_nan and is_floating):
        return cells, None
    gaps = cells.is_null().to_numpy(zero_copy_only=False)
    is_numeric = is_floating or pa.types.is_integer(cells.type)
    if is_numeric and element_type is not None and element_type.is_floating:
        items = cells.to_numpy(zero_copy_only=False)
        if items.dtype != element_type.dtype:
            items = items.astype(np.float64)
    else:
        items = np.fromiter(cells.to_pylist(), object, len(cells))
    if with_nan:
        gaps = gaps | (items != items)
    if not gaps.any():
        return cells, None
    filled = items.copy()
    filled[gaps] = stand_in
    return filled, int(gaps.argmax())
