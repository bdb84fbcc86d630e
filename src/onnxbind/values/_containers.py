"""The containers that numpy and Python lack: named values and sparse tensors."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NoReturn

import attrs
import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxbind import limits
from onnxbind._util import public
from onnxbind.errors import FormatError, Problem, ValidationError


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


def _refuse(expected: str, actual: str) -> NoReturn:
    raise ValidationError(Problem("", expected, actual))


@public
@attrs.frozen(init=False, eq=False)
class SparseTensor:
    """The elements of a tensor that are not zero (for strings: not empty), as in `SparseTensorProto`.

    `values` has the shape `[n]`. `indices` is int64: `[n]` row-major positions, or `[n, rank]` coordinates.
    Entries that are out of order are sorted; a repeated or out-of-range index is a `ValidationError`.
    Arrays that are already in this form are held, not copied. Use `compare` to test equality.
    """

    values: NDArray[Any]
    indices: NDArray[np.int64]
    shape: tuple[int, ...]

    def __init__(self, values: ArrayLike, indices: ArrayLike, shape: Iterable[int]) -> None:
        sizes = tuple(map(operator.index, shape))
        if not all(0 <= size < 2**63 for size in sizes):
            _refuse("a sparse tensor's sizes to be 0 or more", str(list(sizes)))
        if np.ma.is_masked(values) or np.ma.is_masked(indices):
            _refuse("a sparse tensor without masked items", "a masked array")
        items = np.asarray(values)
        if items.dtype.kind in "UT":
            items = np.array(values, dtype=object)
        if items.ndim != 1:
            _refuse("sparse values of rank 1", f"shape {list(items.shape)}")
        positions = _checked_indices(np.asarray(indices), len(items), sizes)
        if not _ascends(positions):
            order = np.lexsort(_columns(positions).T[::-1]) if positions.size else np.arange(len(items))
            items, positions = items[order], positions[order]
            if not _ascends(positions):
                repeated = (np.diff(_columns(positions), axis=0) == 0).all(axis=1).argmax()
                _refuse("distinct sparse indices", f"{positions[repeated].tolist()} repeated")
        self.__attrs_init__(items, positions, sizes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `values`."""
        return self.values.dtype

    def coordinates(self) -> NDArray[np.int64]:
        """The indices as `[n, rank]` coordinates, whichever form they are held in."""
        if self.indices.ndim == 2:
            return self.indices
        coordinates = np.empty((len(self.indices), len(self.shape)), np.int64)
        rest = self.indices
        for axis in reversed(range(len(self.shape))):
            rest, coordinates[:, axis] = np.divmod(rest, self.shape[axis])
        return coordinates

    def to_dense(self) -> NDArray[Any]:
        """A new array with every element. Raises `FormatError` past the `dense_bytes` limit."""
        size = math.prod(self.shape) * self.dtype.itemsize
        what = f"the size in bytes of a dense {list(self.shape)} tensor"
        limits.check("dense_bytes", size, what)
        try:
            dense = (
                np.full(self.shape, "", object) if self.dtype == object else np.zeros(self.shape, self.dtype)
            )
        except (MemoryError, ValueError) as error:
            raise FormatError(f"{what} is {size}, and it cannot be made: {error}") from None
        if len(self.values):
            strides = np.array(dense.strides, np.int64) // dense.itemsize
            dense.reshape(-1)[self.indices if self.indices.ndim == 1 else self.indices @ strides] = (
                self.values
            )
        return dense


def _checked_indices(indices: NDArray[Any], count: int, shape: tuple[int, ...]) -> NDArray[np.int64]:
    if indices.size and indices.dtype.kind not in "iu":
        _refuse("integer sparse indices", str(indices.dtype))
    if indices.shape not in ((count,), (count, len(shape))):
        _refuse(f"sparse indices of shape [{count}] or [{count}, {len(shape)}]", str(list(indices.shape)))
    if indices.size:
        bounds = (min(math.prod(shape), 2**63),) if indices.ndim == 1 else shape
        for column, bound in zip(_columns(indices).T, bounds, strict=True):
            for extreme in (column.argmin(), column.argmax()):
                if not 0 <= int(column[extreme]) < bound:
                    _refuse(
                        f"sparse indices within {list(shape)}", f"{indices[extreme].tolist()}, out of range"
                    )
    return indices.astype(np.int64, copy=False)


def _columns(indices: NDArray[Any]) -> NDArray[Any]:
    return indices[:, None] if indices.ndim == 1 else indices


def _ascends(indices: NDArray[np.int64]) -> bool:
    """Whether each row is after the one before it, in lexicographic order."""
    if len(indices) < 2 or not indices.size:
        return len(indices) < 2
    steps = np.diff(_columns(indices), axis=0)
    first_change = (steps != 0).argmax(axis=1)
    return bool((steps[np.arange(len(steps)), first_change] > 0).all())
