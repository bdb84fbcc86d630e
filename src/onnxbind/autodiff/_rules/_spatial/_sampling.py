"""Sampling at computed positions."""

import itertools
import math
from functools import partial, reduce
from operator import add, mul

import numpy as np

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import INT64, Builder, Gradients, Node, Size, Value, product, rule

_CUBIC = -0.75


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
        result.append(
            (
                inside,
                weight.masked(op.Equal(inside, index)) if node.attr("padding_mode") == "zeros" else weight,
            )
        )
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
