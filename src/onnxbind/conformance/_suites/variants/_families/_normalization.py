"""Normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import Array, Draw, recipe, wide


def _standardised(d: Draw, x: Array, axes: Sequence[int]) -> tuple[Array, Array, Array]:
    """The result, the mean, and one over the deviation."""
    mean = x.mean(tuple(axes), keepdims=True)
    inverse = 1 / np.sqrt(x.var(tuple(axes), keepdims=True) + d.option("epsilon", 0.01, 1.0))
    _allow_for_spread(d, inverse, math.prod(x.shape[axis] for axis in axes))
    return (x - mean) * inverse, mean, inverse


def _allow_for_spread(d: Draw, inverse: Array, terms: int) -> None:
    """A variance from the mean of squares loses digits if the spread is small. Such draws are left out."""
    d.discard_if(np.nanmax(inverse, initial=0) > 2)
    d.allow(256, 4, terms=terms)
    if d.has("stash_type"):  # The statistics are float32 by default, also for doubles.
        d.allow(256, 4, terms=terms, dtype=np.float32)


def _affine(d: Draw, x: Array, normal: Array) -> Any:
    scale, bias = d.plain(x.shape[1:2], -2, 2), d.plain(x.shape[1:2])
    d.give(x, scale, bias)
    return (normal.swapaxes(1, -1) * wide(scale) + wide(bias)).swapaxes(1, -1)


@recipe("BatchNormalization", kinds=("plain", "plain", "nan"), weight=3)
def batch_normalization(d: Draw) -> Any:
    x = d.data(d.shape(2, empty=False))
    mean, variance = d.plain(x.shape[1:2]), d.plain(x.shape[1:2], 0.3, 4)
    d.give(None, None, None, mean, variance)
    if d.option("training_mode", 1):
        normal, own_mean, _ = _standardised(d, wide(x), axes := [0, *range(2, x.ndim)])
        kept = d.option("momentum", 0.5)
        statistics = zip((mean, variance), (own_mean.ravel(), wide(x).var(tuple(axes))), strict=True)
        return _affine(d, x, normal), *(wide(old) * kept + new * (1 - kept) for old, new in statistics)
    d.allow(16, 32)
    normal = (wide(x).swapaxes(1, -1) - wide(mean)) / np.sqrt(wide(variance) + d.option("epsilon", 0.01, 1.0))
    return _affine(d, x, normal.swapaxes(1, -1))


@recipe("InstanceNormalization", kinds=("plain", "plain", "nan"), weight=2)
def instance_normalization(d: Draw) -> Any:
    x = d.data([*d.numbers(2, 1, 3), *d.numbers(d.number(1, 3), 3, 5)])
    d.tag(f"r{x.ndim}")
    return _affine(d, x, _standardised(d, wide(x), range(2, x.ndim))[0])


@recipe("GroupNormalization", weight=2)
def group_normalization(d: Draw) -> Any:
    batch, groups, width = d.numbers(3, 1, 3)
    x = d.data([batch, groups * width, *d.numbers(d.number(1, 2), 3, 5)])
    d.put("num_groups", groups)
    d.tag(f"groups{groups}")
    return _affine(d, x, _standardised(d, wide(x).reshape(batch, groups, -1), [2])[0].reshape(x.shape))


@recipe("LayerNormalization", "RMSNormalization", kinds=("plain", "plain", "nan"), weight=4)
def layer_normalization(d: Draw) -> Any:
    x = d.data(d.shape(1, 4, empty=False))
    axes = range(d.axis_option(x.ndim), x.ndim)
    scale = d.plain(x.shape[axes[0] :], -2, 2)
    if d.op_type == "RMSNormalization":
        d.give(x, scale)
        mean_square = (wide(x) ** 2).mean(tuple(axes), keepdims=True)
        inverse = 1 / np.sqrt(mean_square + d.option("epsilon", 0.01, 1.0))
        _allow_for_spread(d, inverse, scale.size)
        return wide(x) * inverse * wide(scale)
    bias = d.plain(scale.shape) if d.flag("bias") else None
    d.give(x, scale, bias)
    normal, mean, inverse = _standardised(d, wide(x), axes)
    y = normal * wide(scale) + (0 if bias is None else wide(bias))
    return (y, mean, inverse) if d.flag("statistics") else y


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(d: Draw) -> Any:
    axes = [0, 2, 3]
    d.give(x := d.data(d.numbers(4, 2, 4)))
    if d.flag("axes"):
        d.put("axes", axes := sorted(d.random.permutation(4)[: d.number(2, 4)].tolist()))
    deviation = wide(x).std(tuple(axes), keepdims=True)
    _allow_for_spread(d, 1 / deviation, x.size)
    return (wide(x) - wide(x).mean(tuple(axes), keepdims=True)) / (deviation + 1e-9)


@recipe("LpNormalization", weight=2)
def lp_normalization(d: Draw) -> Any:
    d.give(x := d.data(d.shape(1, 4, empty=False)))
    axis, power = d.axis_option(x.ndim, since=0), d.option("p", 1)
    d.allow(16, terms=x.shape[axis])
    return wide(x) / np.linalg.norm(wide(x), power, axis, keepdims=True)


@recipe("LRN", kinds=("plain", "plain", "nan"), weight=3)
def local_response_normalization(d: Draw) -> Any:
    d.give(x := d.data([d.number(1, 2), d.number(2, 7), *d.numbers(2, 1, 3)]))
    size = d.attributes["size"] = d.pick((1, 3, 3, 5, 2, 4))
    d.tag(f"size{size}")
    squares = np.pad(wide(x) ** 2, [(0, 0), ((size - 1) // 2, size // 2), (0, 0), (0, 0)])
    sums = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    d.allow(64)
    base = d.option("bias", 2.0) + d.option("alpha", 0.5, 0.125) / size * sums
    return wide(x) / base ** d.option("beta", 0.5, 1.0)
