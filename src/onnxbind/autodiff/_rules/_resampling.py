"""Operators that read an image at computed positions: Resize, GridSample and MaxRoiPool.

Resize is linear and treats each axis on its own. The weights of an axis are found by resizing a probe with
the node's own attributes, so every mode and coordinate convention gets the grid that the runtime really used.
"""

import itertools
import math
from functools import partial, reduce
from operator import add, mul
from typing import Any

import numpy as np

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import FLOAT, INT64, Builder, Gradients, Node, Size, Value, product, rule
from onnxbind.autodiff._rules._indexing import gather_gradient

_BAND = 5  # No mode without antialiasing reads further than two samples from the nearest one.
_LONGEST_DENSE = 2048

_CUBIC = -0.75


@rule("Resize", settings=(1, 2))
def resize(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    for at, axis in enumerate(_axes(node)):
        if _is_untouched(node, at, axis):
            continue
        dim = x.dims[axis]
        # The matrix of a signal's axis would be huge; an image's is small beside the image.
        is_long = dim > _LONGEST_DENSE if isinstance(dim, int) else x.rank <= 3
        if repeats := _whole_repeats(node, at, axis):
            sizes = dy.sizes()
            dy = dy.reshape([*sizes[:axis], x.size(axis), repeats, *sizes[axis + 1 :]]).sum([axis + 1])
        elif is_long and not node.attr("antialias"):
            dy = _through_band(node, at, axis, dy)
        else:
            places = op.arange(x.size(axis))
            matrix = _probe(node, at, axis, op.Equal(places.unsqueeze(1), places)).cast_like(dy)
            dy = dy @ matrix.swap() if axis == x.rank - 1 else (matrix @ dy.move(axis, -2)).move(-2, axis)
    return dy


def _axes(node: Node) -> list[int]:
    return [axis % node[0].rank for axis in node.attr("axes", range(node[0].rank))]


def _scales(node: Node) -> Value | None:
    """None if the node is given sizes instead; the input that is not used may be an empty tensor."""
    sizes = node.get(3)
    return node[2] if sizes is None or sizes.shape == (0,) else None


def _crops(node: Node) -> bool:
    return bool(node.attr("coordinate_transformation_mode") == "tf_crop_and_resize")


def _factor(node: Node, at: int, axis: int) -> float | None:
    """The scale of an axis, if it is known before running."""
    if (scales := _scales(node)) is not None:
        return None if scales.constant is None else float(scales.constant[at])
    before, after = node[0].dims[axis], node.result.dims[axis]
    if node.attr("keep_aspect_ratio_policy") != "stretch":
        return None
    if isinstance(before, int) and isinstance(after, int) and before:
        return after / before
    return 1 if before == after else None


def _is_untouched(node: Node, at: int, axis: int) -> bool:
    if _crops(node):
        roi = node[1].constant
        if roi is None or roi[[at, at + len(_axes(node))]].tolist() != [0, 1]:
            return False
    return _factor(node, at, axis) == 1


def _whole_repeats(node: Node, at: int, axis: int) -> int | None:
    """How many times each sample is repeated, where that is all that happens."""
    factor, grid = _factor(node, at, axis), node.attr("coordinate_transformation_mode")
    rounds = node.attr("nearest_mode")
    even = (grid, rounds) == ("asymmetric", "floor") or (grid == "half_pixel" and rounds.startswith("round"))
    return int(factor) if node.attr("mode") == "nearest" and even and factor and factor % 1 == 0 else None


def _through_band(node: Node, at: int, axis: int, dy: Value) -> Value:
    """Samples a band apart never meet in one output, so they can share a probe."""
    op, size = dy.op, node[0].size(axis)
    places, colours = op.arange(size), op.arange(_BAND).unsqueeze(1)
    weights = _probe(node, at, axis, op.Equal(op.Mod(places, _BAND), colours)).cast_like(dy)
    changes = {"mode": "nearest", "nearest_mode": "round_prefer_floor", "exclude_outside": None}
    nearest = _probe(node, at, axis, places.unsqueeze(0), **changes)
    first = nearest.cast(INT64) - _BAND // 2
    sources = op.Min(op.Max(first + op.Mod(colours - first, _BAND), 0), op.ints([size - 1]))
    rows = dy.move(axis, -1)
    like = op.full([*rows.sizes()[:-1], size], 0, dy)
    return gather_gradient(rows.unsqueeze(-2) * weights, sources, like, -1).move(-1, axis)


def _probe(node: Node, at: int, axis: int, rows: Value, **changes: Any) -> Value:
    """Each of `rows` resized as `node` resizes `axis`. They go in as the channels of an image."""
    op, x, y = rows.op, node[0], node.result
    attributes: dict[str, Any] = {**node.attributes, "axes": None, "extrapolation_value": None, **changes}
    image, roi, scales, sizes = rows.cast(FLOAT).unsqueeze(0, 3), None, _scales(node), None
    if _crops(node):
        bounds = op.Gather(node[1].cast(FLOAT), [at, at + len(_axes(node))]).unsqueeze(1)
        whole = op.constant([[0], [1]], FLOAT)
        roi = op.Concat(whole, whole, bounds, whole, axis=1).reshape([8])
    # onnxruntime copies an input whose shape does not change, whatever the scales. So the probe's
    # width changes exactly when the shape of `x` does.
    width = 2 - op.ReduceMin(op.Equal(x.shape_tensor(), y.shape_tensor()).cast(INT64))
    if scales is not None:
        scales = op.Concat(op.constant([1, 1], FLOAT), scales.slice(0, at, at + 1), width.cast(FLOAT), axis=0)
    elif (policy := node.attr("keep_aspect_ratio_policy")) == "stretch":
        sizes = [1, rows.size(0), y.size(axis), width]
    else:  # The scale is that of one axis, which the probe gets as its width.
        before = op.Gather(x.shape_tensor(), _axes(node))
        ratios = node[3].cast(FLOAT) / before.cast(FLOAT)
        deciding = op.ArgMin(ratios) if policy == "not_larger" else op.ArgMax(ratios)
        image = op.Expand(image, op.Gather(before, deciding))
        sizes = [node[3].slice(0, at, at + 1), op.Gather(node[3], deciding)]
        attributes["axes"] = [2, 3]
        roi = roi and op.Gather(roi, [2, 3, 6, 7])
    resized = op.Resize(image, roi, scales, sizes, **attributes)
    return resized.slice(3, 0, 1).reshape([rows.size(0), y.size(axis)])


@rule("GridSample")
def grid_sample(op: Builder, node: Node, dy: Value) -> Gradients:
    x, grid = node.operands
    dx, d_grid = pull_back(op, partial(_sampled, node), [x, grid.cast_like(x)], dy)
    return dx, d_grid and d_grid.cast_like(grid)


def _sampled(node: Node, x: Value, grid: Value) -> Value:
    """GridSample as a weighted sum of gathered neighbours."""
    op, count = x.op, x.rank - 2
    batch, channels, *sizes = x.sizes()
    points = product(grid.sizes()[1:-1])
    flat = x.reshape([batch, channels, product(sizes)])
    per_axis = []
    for axis, size in enumerate(sizes):
        coordinate = op.Gather(grid, np.int64(count - 1 - axis), axis=-1).reshape([batch, 1, points])
        stride = product(sizes[axis + 1 :])
        per_axis.append([(index * stride, weight) for index, weight in _neighbours(node, coordinate, size)])
    terms = []
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        values = op.GatherElements(flat, op.Expand(reduce(add, indices), [batch, channels, points]), axis=2)
        terms.append(values * reduce(mul, weights))
    return op.Sum(*terms).reshape([batch, channels, *grid.sizes()[1:-1]])


def _neighbours(node: Node, coordinate: Value, size: Size) -> list[tuple[Value, Value]]:
    """The index and the weight of each sample that a coordinate in [-1, 1] reads along one axis."""
    op, aligned, mode = coordinate.op, node.attr("align_corners"), node.attr("mode")
    length = op.count(size, coordinate)
    position = (coordinate + 1) * (length - 1) / 2 if aligned else ((coordinate + 1) * length - 1) / 2
    floor = op.Floor(position)
    t = position - floor
    if mode == "nearest":
        taps = [(op.Round(position), op.scalar(1, t))]
    elif mode.endswith("linear"):
        taps = [(floor, 1 - t), (floor + 1, t)]
    else:
        near = [((d * (_CUBIC + 2) - (_CUBIC + 3)) * d * d + 1) for d in (t, 1 - t)]
        far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (t + 1, 2 - t)]
        taps = [(floor - 1, far[0]), (floor, near[0]), (floor + 1, near[1]), (floor + 2, far[1])]
    last = op.ints([size - 1])
    result = []
    for place, weight in taps:
        index = place.cast(INT64)
        if node.attr("padding_mode") == "reflection":
            period = op.Max(last * 2, 1) if aligned else last * 2 + 2
            index = op.Mod(index, period)
            index = op.Min(index, period - index - (0 if aligned else 1))
        inside = op.Min(op.Max(index, 0), last)
        if node.attr("padding_mode") == "zeros":
            weight = weight.masked(op.Equal(inside, index))
        result.append((inside, weight))
    return result


@rule("MaxRoiPool", settings=(1,))
def max_roi_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x, regions = node.operands
    scaled = regions.slice(1, 1) * node.attr("spatial_scale")
    corners = op.Sign(scaled) * op.Floor(op.Abs(scaled) + 0.5)

    def pooled(x: Value) -> Value:
        crops = op.Gather(x, op.Gather(regions, np.int64(0), axis=1).cast(INT64))
        # Width, then height.
        for column, bins in zip((0, 1), reversed(node.attr("pooled_shape")), strict=True):
            start, end = (corners.slice(1, at, at + 1) for at in (column, column + 2))
            edges = op.arange(bins + 1).cast_like(x) * (op.Max(end - start + 1, 1) / bins)
            low, high = op.Floor(edges.slice(1, 0, bins)) + start, op.Ceil(edges.slice(1, 1)) + start
            places = op.arange(crops.size(3)).cast_like(x)
            inside = op.And(op.GreaterOrEqual(places, low.unsqueeze(2)), op.Less(places, high.unsqueeze(2)))
            candidates = op.Where(inside.unsqueeze(1, 3), crops.unsqueeze(2), -math.inf)
            crops = op.ReduceMax(candidates, [4], keepdims=0)
        return crops

    return pull_back(op, pooled, [x], dy)
