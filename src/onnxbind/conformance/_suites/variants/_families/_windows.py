"""Convolutions and pools, computed position by position as the specification words them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxbind.conformance._suites.variants._core import Array, Draw, by_reference, recipe, wide
from onnxbind.conformance._suites.variants._families._linear import quantised, requantised


def _last(indices: Sequence[Any]) -> tuple[Any, ...]:
    """An index into the last axes of an array."""
    return (..., *indices)


class _Windows(NamedTuple):
    """For each spatial axis. `sizes` are the input's, and `counts` the output's."""

    sizes: list[int]
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    counts: list[int]

    def taps(self) -> "list[tuple[tuple[int, ...], list[Array]]]":
        """Each place in the kernel, with the input position that it reads for every output position."""
        found = []
        for tap in np.ndindex(*self.kernel):
            axes = zip(tap, self.counts, self.strides, self.dilations, self.before, strict=True)
            lines = [np.arange(count) * stride + at * gap - pad for at, count, stride, gap, pad in axes]
            found.append((tap, list(np.meshgrid(*lines, indexing="ij"))))
        return found

    def inside(self, places: Sequence[Array], *, padded: bool = False) -> Array:
        bounds = zip(places, self.sizes, self.before, self.after, strict=True)
        tests = [(at >= -low * padded) & (at < size + high * padded) for at, size, low, high in bounds]
        return np.asarray(np.all(tests, axis=0))

    def read(self, x: Array, places: Sequence[Array], outside: Any) -> Array:
        clipped = [np.clip(at, 0, size - 1) for at, size in zip(places, self.sizes, strict=True)]
        values: Array = x[_last(clipped)]
        return np.where(self.inside(places), values, outside)


def _some(d: Draw, name: str, rank: int, low: int, high: int) -> list[int]:
    if not (d.has(name) and d.flag(name)):
        return [low] * rank
    d.put(name, values := d.numbers(rank, low, high))
    return values


def _windows(d: Draw, most_rank: int = 3) -> _Windows:
    rank = min(d.pick((1, 2, 2, 2, 3)), most_rank)
    d.tag(f"{rank}d")
    kernel, sizes = d.numbers(rank, 1, 3), d.numbers(rank, 3, 8 - rank)
    strides, dilations = _some(d, "strides", rank, 1, 3), _some(d, "dilations", rank, 1, 2)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    padding = d.option("auto_pad", "SAME_UPPER", "SAME_LOWER", "VALID", *["NOTSET"] * 3, default="NOTSET")
    before = after = [0] * rank
    if padding.startswith("SAME"):
        totals = [
            (-(-size // step) - 1) * step + span - size
            for size, step, span in zip(sizes, strides, spans, strict=True)
        ]
        d.discard_if(min(totals) < 0)
        before = [(total + (padding == "SAME_LOWER")) // 2 for total in totals]
        after = [total - low for total, low in zip(totals, before, strict=True)]
    elif padding == "NOTSET" and d.flag("pads", 0.7):
        before, after = ([d.number(0, size - 1) for size in kernel] for _ in range(2))
        d.put("pads", before + after)
    rounded = math.ceil if padding == "NOTSET" and d.option("ceil_mode", 1) else math.floor
    counts = []
    for size, low, high, span, step in zip(sizes, before, after, spans, strides, strict=True):
        counts.append(rounded((size + low + high - span) / step) + 1)
        if (counts[-1] - 1) * step >= size + low:  # A window that would start in the padding is dropped.
            counts[-1] -= 1
            d.discard_if(d.version < 22)
        d.discard_if(size + low + high < span)
    return _Windows(sizes, kernel, strides, dilations, before, after, counts)


def _channels(d: Draw) -> tuple[int, int, int, int]:
    """The batch, the groups, and the channels that each group reads and writes."""
    groups = d.option("group", 2, 3)
    reads, writes = (1, d.number(1, 2)) if groups > 1 and d.flag("depthwise") else d.numbers(2, 1, 3)
    return 2 if d.flag("batch") else 1, groups, reads, writes


def _convolved(windows: _Windows, x: Array, weights: Array, groups: int) -> Array:
    batch, filters = len(x), weights.reshape(groups, -1, *weights.shape[1:])
    total: Any = 0.0
    for tap, places in windows.taps():
        read = windows.read(x, places, 0).reshape(batch, groups, weights.shape[1], -1)
        total = total + np.einsum("ngcp,gmc->ngmp", read, filters[_last(tap)])
    return np.asarray(total).reshape(batch, len(weights), *windows.counts)


def _per_channel(bias: Array | None, rank: int) -> Any:
    return 0 if bias is None else bias.astype(np.float64).reshape(-1, *[1] * rank)


def _filters(d: Draw) -> tuple[_Windows, int, list[int], list[int]]:
    windows, (batch, groups, reads, writes) = _windows(d), _channels(d)
    if d.flag("kernelshape"):
        d.put("kernel_shape", windows.kernel)
    return windows, groups, [batch, groups * reads, *windows.sizes], [groups * writes, reads, *windows.kernel]


@recipe("Conv", weight=10)
def convolution(d: Draw) -> Any:
    windows, groups, shape, filters = _filters(d)
    x, weights, bias = d.data(shape), d.data(filters, -1, 1), d.data(filters[:1]) if d.flag("bias") else None
    d.give(x, weights, bias)
    d.allow(8, _convolved(windows, np.abs(wide(x)), np.abs(wide(weights)), groups) + 4, terms=weights[0].size)
    return _convolved(windows, wide(x), wide(weights), groups) + _per_channel(bias, len(windows.sizes))


@recipe("ConvInteger", "QLinearConv", weight=4)
def quantised_convolution(d: Draw) -> Any:
    windows, groups, shape, filters = _filters(d)
    x, weights = quantised(d, shape, d.dtype), quantised(d, filters, d.other_type("T2"))
    each = filters[:1] if d.op_type == "QLinearConv" and d.flag("perchannel") else []
    x_zero, w_zero = quantised(d, [], x.dtype), np.broadcast_to(quantised(d, [], weights.dtype), each).copy()
    centred = weights.astype(float) - int(w_zero.flat[0])
    sums = _convolved(windows, x.astype(float) - int(x_zero), centred, groups)
    if d.op_type == "ConvInteger":
        d.give(x, weights, x_zero, w_zero)
        return sums
    x_scale = d.plain([], 0.05, 0.1, "f")
    w_scale = d.plain(each, 0.05, 0.1, "f")
    scale = d.plain([], 0.2, 0.4, "f")
    zero = quantised(d, [], x.dtype)
    bias = d.plain(filters[:1], -99, 99, np.int32) if d.flag("bias") else None
    d.give(x, x_scale, x_zero, weights, w_scale, w_zero, scale, zero, bias)
    rank = len(windows.sizes)
    exact = (sums + _per_channel(bias, rank)) * _per_channel(w_scale, rank) * float(x_scale) / float(scale)
    return requantised(d, exact, zero)


@recipe("ConvTranspose", weight=6)
def transposed_convolution(d: Draw) -> Any:
    rank, (batch, groups, reads, writes) = d.pick((1, 2, 2, 3)), _channels(d)
    d.tag(f"{rank}d")
    sizes, kernel = d.numbers(rank, 2, 5 - rank // 2), d.numbers(rank, 1, 3)
    strides, dilations = _some(d, "strides", rank, 1, 3), _some(d, "dilations", rank, 1, 2)
    extra = [d.number(0, stride - 1) for stride in strides]
    if any(extra):
        d.tag("outputpadding")
        d.put("output_padding", extra)
    whole = (np.array(sizes) - 1) * strides + (np.array(kernel) - 1) * dilations + 1 + extra
    pads = _some(d, "pads", 2 * rank, 0, 1)
    if d.version >= 11 and "pads" not in d.words and not any(extra) and d.flag("same", 0.4):
        is_upper = d.choose("upper", "lower") == "upper"
        d.put("auto_pad", "SAME_UPPER" if is_upper else "SAME_LOWER")
        totals = whole - np.array(sizes) * strides
        pads = [*(totals + (not is_upper)) // 2, *(totals + is_upper) // 2]
    outputs = (whole - pads[:rank] - pads[rank:]).tolist()
    d.discard_if(min(pads) < 0 or min(outputs) < 1)
    x, weights = d.data([batch, groups * reads, *sizes]), d.data([groups * reads, writes, *kernel], -1, 1)
    bias = d.data([groups * writes]) if d.flag("bias") else None
    d.give(x, weights, bias)
    windows = _Windows(outputs, kernel, strides, dilations, pads[:rank], pads[rank:], sizes)
    rows = wide(x).reshape(batch, groups, reads, -1)
    filters = wide(weights).reshape(groups, reads, writes, *kernel)
    parts = [np.einsum("ngcp,gcm->ngmp", rows, filters[_last(tap)]) for tap in np.ndindex(*kernel)]
    d.allow(8, 4 + 2 * weights[:reads, 0].size, terms=weights[:reads, 0].size)
    return _spread(windows, [part.reshape(batch, -1, *sizes) for part in parts]) + _per_channel(bias, rank)


def _spread(windows: _Windows, parts: Sequence[Array]) -> Array:
    """Each tap's values, added to the places that the tap would read."""
    result = np.zeros([*parts[0].shape[:2], *windows.sizes])
    for part, (_, places) in zip(parts, windows.taps(), strict=True):
        inside = windows.inside(places)
        result[_last([at[inside] for at in places])] += part[:, :, inside]
    return result


@recipe("Col2Im", weight=2)
def columns_to_image(d: Draw) -> Any:
    d.discard_if(not d.is_float)
    windows, (batch, channels) = _windows(d), d.numbers(2, 1, 2)
    d.discard_if(len(windows.sizes) < 2)
    taps = math.prod(windows.kernel)
    x = d.data([batch, channels * taps, math.prod(windows.counts)])
    d.give(x, np.array(windows.sizes, np.int64), np.array(windows.kernel, np.int64))
    d.allow(8, 4 * taps, terms=taps)
    return _spread(windows, list(np.moveaxis(wide(x).reshape(batch, channels, taps, *windows.counts), 2, 0)))


def _pooled(d: Draw, outside: float) -> tuple[_Windows, Array]:
    """What each tap of each window reads, along a new first axis."""
    windows = _windows(d)
    d.put("kernel_shape", windows.kernel)
    d.give(x := d.data([2 if d.flag("batch") else 1, d.number(1, 3), *windows.sizes]))
    # Some window holds nothing but padding.
    d.discard_if(not np.any([windows.inside(places) for _, places in windows.taps()], axis=0).all())
    read = [windows.read(x.astype(np.float64), places, outside) for _, places in windows.taps()]
    return windows, np.stack(read)


@recipe("AveragePool", kinds=("plain", "plain", "nan", "inf"), weight=6)
def average_pool(d: Draw) -> Any:
    windows, read = _pooled(d, 0)
    padded = bool(d.option("count_include_pad", 1))
    counts = sum(windows.inside(places, padded=padded).astype(int) for _, places in windows.taps())
    # Nothing says whether the taps count that ceil_mode puts past the padding.
    d.discard_if(padded and np.min(counts) < len(read))
    d.allow(8, 4, terms=len(read))
    return read.sum(0) / counts


@recipe("LpPool", weight=3)
def lp_pool(d: Draw) -> Any:
    read, power = _pooled(d, 0)[1], d.option("p", 1, 3)
    d.allow(32, terms=len(read))
    return (np.abs(read) ** power).sum(0) ** (1 / power)


@recipe("MaxPool", kinds=("plain", "plain", "ties", "extremes"), weight=6)
def max_pool(d: Draw) -> Any:
    windows, read = _pooled(d, -np.inf)
    has_ties = ((read == read.max(0)).sum(0) > 1).any()
    if d.version < 8 or has_ties or not d.flag("indices"):
        return read.max(0)
    shape, plane = d.inputs[0].shape, math.prod(windows.sizes)
    is_by_columns = len(shape) == 4 and d.option("storage_order", 1)
    within = np.arange(plane).reshape(windows.sizes, order="F" if is_by_columns else "C")
    numbers = np.arange(shape[0] * shape[1]).reshape(*shape[:2], *[1] * len(windows.sizes)) * plane + within
    places = np.stack([windows.read(numbers, at, -1) for _, at in windows.taps()])
    return read.max(0), np.take_along_axis(places, read.argmax(0)[None], 0)[0]


@recipe("MaxUnpool", weight=2)
def max_unpool(d: Draw) -> Any:
    rank = d.number(1, 3)
    d.tag(f"{rank}d")
    kernel, shape = d.numbers(rank, 2, 3), [*d.numbers(2, 1, 2), *d.numbers(rank, 1, 2)]
    d.attributes.update(kernel_shape=kernel, strides=kernel)
    result = np.zeros([*shape[:2], *np.multiply(shape[2:], kernel)])
    grid = list(np.indices(shape))
    grid[2:] = [
        at * size + d.random.randint(0, size, shape) for at, size in zip(grid[2:], kernel, strict=True)
    ]
    places = np.ravel_multi_index(grid, result.shape).astype(np.int64)
    d.give(x := d.data(shape), places, np.array(result.shape, np.int64) if d.flag("outputshape") else None)
    result.flat[places] = wide(x)
    return result


@recipe("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", kinds=("plain", "ties", "inf"))
def global_pool(d: Draw) -> Any:
    d.give(x := d.data(d.shape(3, empty=False)))
    where: dict[str, Any] = {"axis": tuple(range(2, x.ndim)), "keepdims": True}
    if d.op_type == "GlobalMaxPool":
        return x.max(**where)
    d.allow(32, 1, terms=x[0, 0].size)
    if d.op_type == "GlobalAveragePool":
        return wide(x).mean(**where)
    power = d.option("p", 1, 3)
    return (np.abs(wide(x)) ** power).sum(**where) ** (1 / power)


@recipe("DeformConv", weight=2)
def deformable_convolution(d: Draw) -> Any:
    windows, (batch, groups, reads, writes) = _windows(d, 2), _channels(d)
    d.discard_if(len(windows.sizes) != 2)
    taps = math.prod(windows.kernel)
    x = d.data([batch, groups * reads, *windows.sizes])
    weights = d.data([groups * writes, reads, *windows.kernel], -1, 1)
    offsets = (d.plain([batch, 2 * taps, *windows.counts], dtype=np.int8) / 8).astype(d.dtype)
    bias = d.data([groups * writes]) if d.flag("bias") else None
    mask = d.plain([batch, taps, *windows.counts], 0, 1) if d.flag("mask") else None
    d.give(x, weights, offsets, bias, mask)
    d.allow(16, 2 * taps * reads, terms=taps * reads)
    return by_reference(d)


@recipe("CausalConvWithState")
def causal_convolution(d: Draw) -> Any:
    batch, channels, length, taps = d.numbers(4, 1, 4)
    gap = d.option("dilation", 2, default=1)
    history = (taps - 1) * gap
    x, weights = d.data([batch, channels, length]), d.data([channels, 1, taps], -1, 1)
    bias = d.data([channels]) if d.flag("bias") else None
    past = d.data([batch, channels, history]) if d.flag("past") else None
    d.give(x, weights, bias, past)
    whole = np.concatenate([np.zeros([batch, channels, history]) if past is None else wide(past), wide(x)], 2)
    y = sum(wide(weights)[:, :, tap] * whole[:, :, tap * gap : tap * gap + length] for tap in range(taps))
    y = y + _per_channel(bias, 1)
    d.allow(32, 4 * taps)
    return y if d.option("activation", "silu") == "none" else y / (1 + np.exp(-y)), whole[:, :, length:]
