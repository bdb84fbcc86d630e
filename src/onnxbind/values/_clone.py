"""Deep copies of values."""

from typing import Any

import numpy as np

from onnxbind.values._named import NamedValues
from onnxbind.values._sparse import SparseTensor


def clone(value: Any) -> Any:
    """A copy of a value that shares no memory with it; its arrays are writable and C-contiguous."""
    match value:
        case np.ndarray():
            return value.copy()
        case SparseTensor():
            return SparseTensor(value.values.copy(), value.indices.copy(), value.shape)
        case list():
            return [clone(item) for item in value]
        case dict():
            items = {key: clone(item) for key, item in value.items()}
            return NamedValues(items) if isinstance(value, NamedValues) else items
        case None | str() | bytes() | int() | float() | complex() | np.generic():
            return value
        case _:
            raise TypeError(
                f"cannot clone a {type(value).__name__}: it is not an ONNX value; coerce it first"
            )
