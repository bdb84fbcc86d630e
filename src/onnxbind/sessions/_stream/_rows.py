"""Picking among the rows of what a stream holds, as a beam search does."""

import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.sessions._names import unknown_names
from onnxbind.sessions._stream._layout import StateLayout, shape_of
from onnxbind.typeinfo import TypeInfo, fixed_size
from onnxbind.values import shown

# For an array that `picked` gave: a number for each row, which is the same for rows that are copies.
Origins: TypeAlias = Mapping[str, tuple[weakref.ref[Any], list[int]]]


def checked_order(order: object) -> list[int]:
    try:
        rows = np.asarray(order)
    except ValueError:  # It is ragged.
        rows = np.array(())
    if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise ValidationError(Problem("order", "a list of rows, each counted from 0", shown(order)))
    return list(rows.tolist())


def checked_row_axes(axes: object, types: Mapping[str, TypeInfo | None]) -> dict[str, int | None]:
    if not isinstance(axes, Mapping):
        raise ValidationError(Problem("rows", "a mapping of inputs to axes", shown(axes)))
    problems = unknown_names(axes, types, "state's inputs or the constants")
    if problems:
        raise ValidationError(problems)
    for name, axis in axes.items():
        rank = len(shape_of(types[name]))
        if axis is not None and (type(axis) is not int or axis < 0 or 0 < rank <= axis):
            raise ValidationError(Problem(f"rows[{name!r}]", "None or one of its axes, from 0", repr(axis)))
    return dict(axes)


def picked(
    layout: StateLayout, values: Mapping[str, Any], order: list[int], origins: Origins
) -> tuple[dict[str, Any], Origins]:
    """Those of `values` that have rows, with the rows of `order`."""
    found = {name: layout.row_axis(name) for name, value in values.items() if value is not None}
    axes = {name: axis for name, axis in found.items() if axis is not None}
    count = _count(values, axes)
    is_batch_free = any(axis in layout.free_axes(name) for name, axis in axes.items())
    for name in found:
        is_open = name not in axes and name not in layout.stated_rows
        if is_open and _may_have_rows(layout, name, values[name], count, is_batch_free):
            raise ValidationError(Problem(name, "a known axis of rows", "none", _asking(name)))
    if count is not None and max(order) >= count:
        raise ValidationError(Problem("order", f"rows from 0 to {count - 1}", str(max(order))))
    results: dict[str, Any] = {}
    new_origins = {}
    for name, axis in axes.items():
        value = values[name]
        dims = layout.dims(name)
        if dims and fixed_size(dims[axis]) not in (None, len(order)):
            raise ValidationError(
                Problem("order", f"{dims[axis]} rows, which {name} declares", str(len(order)))
            )
        if isinstance(value, list):
            results[name] = [item.take(order, axis) for item in value]
            continue
        is_known = name in origins and origins[name][0]() is value
        old = origins[name][1] if is_known else list(range(value.shape[axis]))
        new = [old[row] for row in order]
        # The beams of one text share an encoder's cache, which is often most of the state.
        results[name] = value if new == old else value.take(order, axis)
        new_origins[name] = weakref.ref(results[name]), new
    return results, new_origins


def _count(values: Mapping[str, Any], axes: Mapping[str, int]) -> int | None:
    """The number of rows, which all values must share."""
    first = None
    count = None
    for name, axis in axes.items():
        for shape in _shapes(values[name]):
            if axis >= len(shape):
                raise ValidationError(Problem(name, f"rows on axis {axis}", f"the shape {list(shape)}"))
            if count is None:
                first = name
                count = shape[axis]
            if shape[axis] != count:
                expected = f"{count} rows on axis {axis}, as {first} has"
                raise ValidationError(Problem(name, expected, str(shape[axis]), _asking(name)))
    return count


def _may_have_rows(
    layout: StateLayout, name: str, value: Any, count: int | None, is_batch_free: bool
) -> bool:
    """Whether some axis of a value could hold the rows. If none could, the value is left as it is."""
    sizes = [size for shape in _shapes(value) for size in shape]
    if count is None:
        return layout.is_state(name) or max(sizes, default=1) > 1
    if is_batch_free and layout.dims(name):
        sizes = [sizes[axis] for axis in layout.free_axes(name)]
    return count in sizes


def _shapes(value: Any) -> list[tuple[int, ...]]:
    """The shape of a tensor, or those of the tensors in a sequence."""
    return [shape_of(item) for item in value] if isinstance(value, list) else [shape_of(value)]


def _asking(name: str) -> str:
    return f"give session.stream(rows={{{name!r}: AXIS}}), with None if it has no rows"
