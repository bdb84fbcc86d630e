"""A call that works, cut or repeated along its free axes to other sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxbind.typeinfo import Dim, NameHint
from onnxbind.values import dimension_names
from onnxbind.workers._session import Values
from onnxbind.workers._sizes import Sizes, Space, dims_of, size_of


def resized(call: Values, space: Space, sizes: Sizes) -> dict[str, Any]:
    """`call` at `sizes`. An input that cannot be repeated, as it is empty, is made up."""
    feeds = dict(call)
    made_up = None
    for name, info in space.inputs.items():
        dims = dims_of(info)
        value = call.get(name)
        if dimension_names([info]) and not _can_repeat(value, dims):
            made_up = made_up or space.feeds(sizes)
            feeds[name] = made_up[name]
        elif holds_lengths(name, value):
            feeds[name] = _repeated(_lengths_at(value, dims, space.sizes_in(call), sizes), dims, sizes)
        elif value is not None:
            feeds[name] = _repeated(value, dims, sizes)
    return feeds


def _can_repeat(value: Any, dims: Sequence[Dim]) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_can_repeat(item, dims) for item in value)
    return isinstance(value, np.ndarray) and value.ndim == len(dims) and value.size > 0


def _repeated(value: Any, dims: Sequence[Dim], sizes: Sizes) -> Any:
    if isinstance(value, list):
        return [_repeated(item, dims, sizes) for item in value]
    for axis, dim in enumerate(dims):
        size = size_of(dim, sizes)
        if isinstance(dim, str) and size is not None:
            value = value.take(np.arange(int(size)) % value.shape[axis], axis)
    return value


def holds_lengths(name: str, value: Any) -> bool:
    is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size > 0
    return is_whole and NameHint.LENGTH.fits(name)


def _lengths_at(lengths: Any, own_dims: Sequence[Dim], old: Sizes, new: Sizes) -> Any:
    """Lengths follow the shortest axis that holds them. A row that filled the axis still fills it."""
    holding = [name for name in old if name not in own_dims and old[name] >= lengths.max()]
    if not holding:
        return lengths
    axis = min(holding, key=old.__getitem__)
    shorter = np.minimum(lengths.astype(np.int64), new[axis])
    return np.where(lengths == old[axis], new[axis], shorter).astype(lengths.dtype)
