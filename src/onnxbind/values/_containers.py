"""Values by name and by position."""

from typing import Any

import numpy as np

from onnxbind._util import public
from onnxbind.values._sparse import SparseTensor


@public
class NamedValues(dict[str, Any]):
    """A `dict` of names to values in signature order, which can also be addressed by position.

    It holds the values that it is given and copies nothing.
    """

    __slots__ = ()

    def at(self, index: int) -> Any:
        """The value at a position; a negative one counts from the end."""
        return self[self._name_at(index)]

    def set_at(self, index: int, value: Any) -> None:
        """Replace the value at a position, keeping its name and the order."""
        self[self._name_at(index)] = value

    def copy(self) -> "NamedValues":
        """A new `NamedValues` that holds the same values."""
        return NamedValues(self)

    def _name_at(self, index: int) -> str:
        try:
            return list(self)[index]
        except IndexError:
            raise IndexError(f"no value at position {index}: there are {len(self)}") from None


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
