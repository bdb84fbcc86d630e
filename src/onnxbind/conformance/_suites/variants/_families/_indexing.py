"""Operators that choose elements by their index or by a condition."""

import math
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import MOVED, Array, Draw, by_reference, recipe, wide


def _index_type(d: Draw) -> np.dtype[Any]:
    has_choice = any(each.type_param_str == "Tind" for each in d.schema.type_constraints)
    return d.other_type("Tind") if has_choice else np.dtype(np.int64)


@recipe("Gather", kinds=MOVED, weight=3)
def gather(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    axis = d.axis_option(x.ndim, since=0)
    shape = [0] if d.flag("noindex", 0.08) else d.numbers(d.number(0, 2), 1, 3)
    d.give(x, places := d.indices(shape, x.shape[axis], _index_type(d)))
    return x.take(places, axis)


def _element_indices(d: Draw, x: Array, axis: int, *, distinct: bool) -> Array:
    shape = [d.number(1, size) for size in x.shape] if d.flag("smaller") else list(x.shape)
    size = x.shape[axis]
    if not distinct:
        shape[axis] = d.number(1, 5)
        return d.indices(shape, size, _index_type(d))
    order = d.random.random_sample([*shape[:axis], size, *shape[axis + 1 :]]).argsort(axis)
    places = order.take(range(shape[axis]), axis)
    return (places - size * (d.version >= 11 and d.flag("negindex"))).astype(_index_type(d))  # type: ignore[no-any-return]


def _coordinates(places: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Any] = list(np.indices(places.shape))
    grid[axis] = places
    return tuple(grid)


@recipe("GatherElements", kinds=MOVED, weight=3)
def gather_elements(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    axis = d.axis_option(x.ndim)
    d.give(x, places := _element_indices(d, x, axis, distinct=False))
    return x[_coordinates(places, axis)]


_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _reduction(d: Draw) -> str:
    if not (d.is_float or d.is_integer) or d.kind != "plain":
        return "none"
    return str(d.option("reduction", "add", "mul", *["max", "min"] * (d.version >= 18), default="none"))


def _scattered(d: Draw, x: Array, where: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "none":
        result = x.copy()
        result[where] = updates
        return result
    result = wide(x)
    _COMBINERS[reduction].at(result, where, wide(updates))
    d.allow(16 * (reduction in ("add", "mul")), 8)
    return result


@recipe("Scatter", "ScatterElements", kinds=MOVED, weight=3)
def scatter_elements(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    axis, reduction = d.axis_option(x.ndim), _reduction(d)
    places = _element_indices(d, x, axis, distinct=reduction == "none")
    d.give(x, places, updates := d.data(places.shape, -1.5, 1.5))
    return _scattered(d, x, _coordinates(places, axis), updates, reduction)


@recipe("GatherND", kinds=MOVED, weight=3)
def gather_nd(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    batch = d.option("batch_dims", d.number(0, x.ndim - 1), default=0)
    shape = [*x.shape[:batch], *d.numbers(d.number(0, 2), 1, 3)]
    depth = d.number(1, x.ndim - batch)
    columns = [d.indices(shape, size) for size in x.shape[batch : batch + depth]]
    d.give(x, np.stack(columns, -1).astype(_index_type(d)))
    return x[(*np.indices(shape)[:batch], *columns)]


@recipe("ScatterND", kinds=MOVED, weight=3)
def scatter_nd(d: Draw) -> Any:
    x, reduction = d.data(d.shape(1, 4, empty=False)), _reduction(d)
    sizes = x.shape[: d.number(1, x.ndim)]
    count = math.prod(sizes)
    flat = d.random.choice(count, d.number(1, min(4, count)), replace=reduction != "none")
    columns = np.unravel_index(flat.reshape([-1, 1] if d.flag("deep") else [-1]), sizes)
    places = np.stack(columns, -1) - np.array(sizes) * (d.version >= 16 and d.flag("negindex"))
    updates = d.data([*places.shape[:-1], *x.shape[len(sizes) :]], -1.5, 1.5)
    d.give(x, places.astype(_index_type(d)), updates)
    return _scattered(d, x, columns, updates, reduction)


@recipe("TensorScatter")
def tensor_scatter(d: Draw) -> Any:
    shape = [d.number(1, 3), *d.numbers(d.number(2, 3), 2, 4)]
    axis = d.option("axis", d.pick((1, -1))) % len(shape)
    is_circular, length = d.option("mode", "circular") == "circular", d.number(1, shape[axis])
    cache, update = d.data(shape), d.data([*shape[:axis], length, *shape[axis + 1 :]])
    starts = [0] * shape[0]
    d.give(cache, update)
    if d.flag("starts", 0.7):
        d.put("write_indices", starts := d.numbers(shape[0], 0, shape[axis] - (1 if is_circular else length)))
    result = cache.copy()
    for row, new, start in zip(result, update, starts, strict=True):
        row.swapaxes(0, axis - 1)[(start + np.arange(length)) % shape[axis]] = new.swapaxes(0, axis - 1)
    return result


@recipe("Compress", kinds=MOVED, weight=2)
def compress(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    axis = None if d.flag("flat", 0.3) else d.axis_option(x.ndim)
    length = x.size if axis is None else x.shape[axis]
    d.give(x, kept := d.plain([d.number(1, length) if d.flag("short", 0.3) else length], dtype=bool))
    return np.compress(kept, x, axis)


@recipe("NonZero", kinds=("plain", "ties", "zeros", "nan", "past32"), weight=2)
def non_zero(d: Draw) -> Any:
    d.discard_if(d.dtype.hasobject)
    x = d.data(d.shape())
    x[d.plain(x.shape, dtype=bool)] = 0
    if d.kind == "past32":
        x[x == 2**31] = 2**32  # Its low half is zero.
    d.give(x)
    return np.argwhere(x != 0).T


@recipe("OneHot", weight=3, varied="T3")
def one_hot(d: Draw) -> Any:
    depth, shape = d.number(1, 4), d.shape(1, 3)
    kinds = ("int64", "int32", "float") if d.number(0, 3) else ()
    dtype = np.dtype(np.int64) if d.number(0, 1) else d.other_type("T1", *kinds)
    reach = depth + 2 * (d.version >= 11 and d.flag("outside", 0.3))
    places = d.indices(shape, reach, since=99 if dtype.kind == "u" else 11)
    depths = np.array(depth, d.pick((np.int64, np.int64, np.int32, np.float32)))
    d.give(places.astype(dtype), depths, values := d.plain([2]))
    axis = d.axis_option(len(shape) + 1)
    is_hot = np.where(places < 0, places + depth, places)[..., None] == np.arange(depth)
    return values[np.moveaxis(is_hot, -1, axis).astype(int)]


@recipe("Unique", kinds=("ties", "plain", "inf", "nan", "extremes", "past53"), weight=3)
def unique(d: Draw) -> Any:
    x = d.data(d.shape(1, 3, empty=False), -1, 1)
    d.discard_if(d.dtype.kind == "c")
    axis = d.axis_option(x.ndim) if d.kind != "nan" and d.flag("axis") else None
    is_sorted = d.option("sorted", 0)
    if d.is_float:
        x[x == 0] = 0  # Nothing says whether the two zeros are one value, or whether two NaNs are.
        x.flat[np.flatnonzero(np.isnan(x))[1:]] = 1
    d.discard_if(d.kind == "nan" and is_sorted)
    d.give(x)
    items = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    keys = [tuple(map(_sort_key, np.ravel(wide(items[at : at + 1])))) for at in range(len(items))]
    distinct = sorted(set(keys)) if is_sorted else list(dict.fromkeys(keys))
    first = [keys.index(key) for key in distinct]
    values = items[first] if axis is None else np.moveaxis(items[first], 0, axis)
    outputs = values, first, [distinct.index(key) for key in keys], [keys.count(key) for key in distinct]
    return outputs[: d.pick((1, 4, 4))]


def _sort_key(item: Any) -> Any:
    if isinstance(item, str):
        return item.encode()
    return "NaN" if item != item else item


@recipe("NonMaxSuppression", weight=3)
def non_max_suppression(d: Draw) -> Any:
    batch, classes, count = d.number(1, 2), d.number(1, 2), d.number(1, 7)
    corners, sizes = d.plain([batch, count, 2], 0, 2, "f"), d.plain([batch, count, 2], 1, 3, "f")
    boxes = np.concatenate([corners, sizes if d.option("center_point_box", 1) else corners + sizes], -1)
    most = np.array([d.number(1, 5)], np.int64)
    overlap = np.array([d.pick((0.1, 0.3, 0.6))], np.float32)
    least = np.array([0.4], np.float32) if d.flag("threshold") else None
    d.give(boxes, d.plain([batch, classes, count], 0, 1, "f"), most, overlap, least)
    return by_reference(d)[0].reshape(-1, 3)
