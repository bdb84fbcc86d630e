"""Calls that keep a part of another call along one axis, to see what that part alone decides."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxbind.auditing._agreement import is_floating
from onnxbind.auditing._axis import VariedAxis
from onnxbind.workers import Values, dims_of

_LOUDNESS = 3


def taken(feeds: Values, axis: VariedAxis, places: Sequence[int]) -> Values:
    return _changed(feeds, feeds, axis, lambda _name, at, array, _other: array.take(places, at))


def blended(kept: Values, others: Values, axis: VariedAxis, part: slice | list[int]) -> Values:
    """`kept` within `part` of the axis, and `others` elsewhere."""

    def blend(_name: str, at: int, array: Any, other: Any) -> Any:
        result = other.copy()
        np.moveaxis(result, at, 0)[part] = np.moveaxis(array, at, 0)[part]
        return result

    return _changed(kept, others, axis, blend)


def louder(feeds: Values, axis: VariedAxis, factor: int = 1) -> Values:
    """Floats beyond all of `feeds`, to move a maximum or a minimum. What must stay valid is reversed."""
    constraints = axis.trials.space.declared.constraints

    def change(name: str, at: int, array: Any, _other: Any) -> Any:
        moved = np.flip(array, at).copy()
        if not is_floating(array) or name in constraints.ranges or name in constraints.categories:
            return moved
        magnitudes = np.abs(moved.astype(np.float64))
        largest = magnitudes[np.isfinite(magnitudes)].max(initial=0) or 1
        with np.errstate(over="ignore"):
            return (factor * _LOUDNESS * (magnitudes + largest)).astype(array.dtype)

    return _changed(feeds, feeds, axis, change)


def made_up(feeds: Values, axis: VariedAxis, size: int, seed: int) -> Values:
    """What lacks the axis is shared along it, and stays."""
    drawn = axis.trials.space.feeds(axis.sizes(size), seed)
    return {**feeds, **{name: drawn[name] for name in axis.inputs}}


def quieter(feeds: Values, axis: VariedAxis) -> Values:
    """Pixels at half their brightness, which leaves room for brighter ones."""
    constraints = axis.trials.space.declared.constraints

    def change(name: str, _at: int, array: Any, _other: Any) -> Any:
        is_free = name not in constraints.categories and not constraints.ranges.get(name, (0,))[0]
        return array // 2 if is_free and array.dtype.kind in "iu" and array.itemsize <= 2 else array

    return _changed(feeds, feeds, axis, change)


def _changed(
    feeds: Values, others: Values, axis: VariedAxis, change: Callable[[str, int, Any, Any], Any]
) -> Values:
    """`feeds`, where each array that has the axis is `change(input, place of the axis, array, its other)`."""
    result = dict(feeds)
    for name, info in axis.trials.space.inputs.items():
        for at, dim in enumerate(dims_of(info)):
            if dim not in axis.equals:
                continue
            value = result[name]
            other = others[name]
            if isinstance(value, list):
                result[name] = [
                    change(name, at, item, other[place % len(other)]) for place, item in enumerate(value)
                ]
            else:
                result[name] = change(name, at, value, other)
    return result
