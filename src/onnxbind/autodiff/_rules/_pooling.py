"""Pooling."""

import math

import numpy as np

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import FLOAT, Builder, Gradients, Node, Value, product, rule
from onnxbind.autodiff._rules._convolution import Window
from onnxbind.autodiff._rules._indexing import scatter_flat
from onnxbind.autodiff._rules._reductions import norm_slope, share_among_winners

_LARGE_KERNEL = 64


def max_pool_gradient(dy: Value, indices: Value, x: Value) -> Value:
    """`indices` are MaxPool's second output, in row-major order."""
    if indices.producer is not None and (window := _pairing_window(indices.producer)):
        return _by_halving(window, dy, x.cast_like(dy))
    return scatter_flat(dy, indices, x)


def _pairing_window(node: Node) -> Window | None:
    """The window of a MaxPool that only takes the larger of neighbouring pairs, as most do."""
    window = Window.of(node, node[0])
    tiles = list(window.kernel) == list(window.strides) == window.spans and set(window.kernel) <= {1, 2}
    return window if tiles and not any(window.fixed_pads or [1]) and not node.attr("ceil_mode") else None


def _by_halving(window: Window, dy: Value, x: Value) -> Value:
    """Finds the winners by comparing pairs, axis by axis; the first of equals wins, as in MaxPool.

    That is faster than MaxPool's own search for indices, let alone the scatter that they need.
    """
    op = dy.op
    exact = window.fitted(x, dy)  # An odd length leaves its last element out.
    best = covered = exact.pad(x)
    rounds = []
    for axis, taps in reversed(list(zip(window.axes, window.kernel, strict=True))):
        if taps == 2:
            run = product(dy.sizes()[axis + 1 :])  # The distance between the two of a pair.
            pairs = best.reshape([-1, 2 * run])
            # Split and Concat are slow on single elements, and Transpose is not.
            side = 0 if run == 1 else 1
            halves = pairs if side else pairs.swap()
            first, second = op.call("Split", halves, outputs=2, axis=side, num_outputs=2)
            rounds.append((op.Greater(second, first), run, side))
            best = op.Max(first, second)
    for second_won, run, side in reversed(rounds):
        dy = dy.reshape([-1, run] if side else [1, -1])
        to_second = dy.masked(second_won)
        dy = op.Concat(dy - to_second, to_second, axis=side)
        dy = dy if side else dy.swap()
    return dy.reshape_like(covered).pad(window.axes, exact.before, [-pad for pad in exact.after])


def _with_idle_dilation(window: Window, x: Value) -> Value:
    """The same maxima, from MaxPools that are dilated along an axis where their kernel is 1.

    Without any stride or dilation, onnx's reference evaluator (1.24) gives wrong indices.
    """
    op, added = x.op, len(window.kernel) < 3
    first, *rest = [1] * added + list(window.kernel)
    before, after = [0] * added + list(window.before), [0] * added + list(window.after)
    pads, dilations = [0, *before[1:], 0, *after[1:]], [2] + [1] * len(rest)
    y = op.MaxPool(x.unsqueeze(2) if added else x, kernel_shape=[1, *rest], pads=pads, dilations=dilations)
    if added:
        return y.squeeze(2)
    pads = [before[0], 0, 0, after[0], 0, 0]
    return op.MaxPool(y, kernel_shape=[first, 1, 1], pads=pads, dilations=[1, 2, 2])


def average_pool_gradient(node: Node, dy: Value, x: Value) -> Value:
    """Of an AveragePool with the attributes of `node`. Only the shape of `x` is used."""
    op = dy.op
    window = Window.of(node, x)
    if not node.attr("ceil_mode") and not any(window.fixed_pads or [1]):
        return _spread(window, dy, x, 1 / math.prod(window.kernel))
    # Windows at the edges have divisors of their own, which pooling ones reveals.
    ones = op.full([1, 1, *x.sizes()[2:]], 1, dy)
    tiles = list(window.kernel) == list(window.strides) == window.spans
    if tiles and math.prod(window.kernel) > _LARGE_KERNEL and not any(window.fixed_pads or [1]):
        return _by_tile(window, dy * op.AveragePool(ones, **node.attributes), x)
    inside = window.fitted(x, dy).convolve(ones, op.full([1, 1, *window.kernel], 1, dy))
    return _spread(window, dy * (op.AveragePool(ones, **node.attributes) / op.Max(inside, 1)), x, 1)


def _by_tile(window: Window, dy: Value, x: Value) -> Value:
    """Share each element of `dy` among the part of its window that lies in `x`.

    Nothing as large as the kernel is made: EfficientNet pools its last 7 pixels with a kernel of 1,280.
    """
    op = dy.op
    for axis, taps in zip(window.axes, window.kernel, strict=True):
        tile = op.arange(x.size(axis)) // taps
        inside = op.Min(op.ints([x.size(axis)]) - tile * taps, taps)
        dy = op.Gather(dy, tile, axis=axis) / inside.cast_like(dy).along(axis, x.rank)
    return dy


def _spread(window: Window, dy: Value, x: Value, weight: float) -> Value:
    """Add each element of `dy`, times `weight`, to all of its window."""
    op = dy.op
    if list(window.kernel) == list(window.strides) == window.spans:  # The windows tile the input.
        scales = np.array([1, 1, *window.kernel], np.float32)
        grid = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        tiled = op.Resize((dy * weight).cast(FLOAT), None, scales, **grid)
        return window.fitted(x, dy).unpad(tiled.cast_like(dy))
    planes = dy.reshape([dy.size(0) * dy.size(1), 1, *dy.sizes()[2:]])
    return window.spread(planes, op.full([1, 1, *window.kernel], weight, dy), x).reshape_like(x)


@rule("MaxPool")
def max_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    if window := _pairing_window(node):
        return _by_halving(window, dy, node[0])
    window = Window.of(node, node[0])
    if {*window.strides, *window.dilations} == {1} and len(window.kernel) <= 3:
        return pull_back(op, lambda x: _with_idle_dilation(window, x), [node[0]], dy)
    if node.attr("storage_order"):
        attributes = {name: value for name, value in node.attributes.items() if name != "storage_order"}
        return max_pool_gradient(dy, op.call("MaxPool", node[0], outputs=2, **attributes)[1], node[0])
    return max_pool_gradient(dy, op.output(node, 1), node[0])


@rule("MaxUnpool")
def max_unpool(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.Gather(dy.reshape([-1]), node[1])


@rule("AveragePool")
def average_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    return average_pool_gradient(node, dy, node[0])


@rule("LpPool")
def lp_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x, p = node[0], node.attr("p")
    by_window, by_element = norm_slope(x, node.result, p)
    return _spread(Window.of(node, x), dy * by_window, x, 1) * by_element


@rule("GlobalAveragePool")
def global_average_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    return (dy / op.count(product(x.sizes()[2:]), dy)).expand_like(x)


@rule("GlobalMaxPool")
def global_max_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    return share_among_winners(dy, x, node.result, lambda value: value.sum(range(2, x.rank), keep=True))


@rule("GlobalLpPool")
def global_lp_pool(op: Builder, node: Node, dy: Value) -> Gradients:
    by_window, by_element = norm_slope(node[0], node.result, node.attr("p"))
    return dy * by_window * by_element
