"""Normalisation layers."""

from collections.abc import Sequence
from functools import partial

import attrs

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import DOUBLE, FLOAT, Builder, Gradients, Node, Value, expansion, product, rule
from onnxbind.autodiff._rules._arithmetic import unbroadcast
from onnxbind.autodiff._rules._reductions import norm_slope


def standardized_gradient(
    dh: Value, h: Value, inverse: Value, axes: Sequence[int], *, centred: bool = True
) -> Value:
    """Of `h = (x - mean) * inverse` over `axes`, where `inverse` is one over the standard deviation."""
    tangent = dh - h * (dh * h).mean(axes)
    return (tangent - dh.mean(axes) if centred else tangent) * inverse


def layer_norm_gradients(
    dy: Value, x: Value, scale: Value, mean: Value | None, inverse: Value, axis: int
) -> tuple[Value, Value]:
    """Of the input and the scale. Without a `mean` it is RMS normalisation."""
    h = (x if mean is None else x - mean) * inverse
    dx = standardized_gradient(dy * scale, h, inverse, from_axis(x, axis), centred=mean is not None)
    return dx, unbroadcast(dy * h, scale)


def batch_norm_gradients(
    dy: Value, x: Value, scale: Value, mean: Value, inverse: Value
) -> tuple[Value, Value, Value]:
    """Of the input, scale and bias, under the batch's own statistics. All three vectors go by channel."""
    op, rank = dy.op, x.rank
    axes = all_but_channels(x)
    centred = x - mean.along(1, rank)
    d_bias, d_scale = dy.sum(axes), (dy * centred).sum(axes) * inverse
    count = op.count(product(x.size(axis) for axis in axes), dy)
    # The two sums are also the means that the input's gradient needs.
    tangent = dy - centred * (d_scale * inverse / count).along(1, rank) - (d_bias / count).along(1, rank)
    return tangent * (scale * inverse).along(1, rank), d_scale, d_bias


def statistics(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
    """The mean and the inverse standard deviation, with `axes` kept."""
    mean = x.mean(axes)
    return mean, inverse_rms(x - mean, axes, epsilon)


def inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / x.op.Sqrt((x * x).mean(axes) + epsilon)


def from_axis(x: Value, axis: int) -> range:
    return range(axis if axis < 0 else axis - x.rank, 0)


def all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@rule("LayerNormalization")
def layer_normalization(
    op: Builder, node: Node, dy: Value | None, d_mean: Value | None = None, d_inverse: Value | None = None
) -> Gradients:
    x, scale, bias, axis = node[0], node[1], node.get(2), node.attr("axis")
    axes = from_axis(x, axis)
    if x.dtype == DOUBLE or node.attr("stash_type") != FLOAT:  # The saved statistics would be too coarse.
        mean, inverse = statistics(x, axes, node.attr("epsilon"))
    else:
        mean, inverse = op.output(node, 1), op.output(node, 2)
    dy = x.full_like(0) if dy is None else dy
    dx, d_scale = layer_norm_gradients(dy, x, scale, mean, inverse, axis)
    if d_mean is not None or d_inverse is not None:
        given = [value and value.cast_like(x) for value in (d_mean, d_inverse)]
        [more] = pull_back(op, lambda x: statistics(x, axes, node.attr("epsilon")), [x], *given)
        dx = dx + (more or 0)
    return dx, d_scale, bias and unbroadcast(dy, bias)


@rule("RMSNormalization")
def rms_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    x, scale, axis = node[0], node[1], node.attr("axis")
    inverse = inverse_rms(x, from_axis(x, axis), node.attr("epsilon"))
    dx, d_scale = layer_norm_gradients(dy.cast_like(x), x, scale.cast_like(x), None, inverse, axis)
    return dx, d_scale.cast_like(scale)


@rule("BatchNormalization")
def batch_normalization(op: Builder, node: Node, dy: Value | None, *d_running: Value | None) -> Gradients:
    x = node[0]
    if x.rank == 1:  # A batch of numbers has one channel.
        column = attrs.evolve(node, inputs=[x.unsqueeze(1), *node.inputs[1:]])
        dx, *others = _batch_normalization(op, column, dy and dy.unsqueeze(1), *d_running)
        return [dx and dx.squeeze(1), *others]
    return _batch_normalization(op, node, dy, *d_running)


def _batch_normalization(
    op: Builder, node: Node, dy: Value | None, *d_running: Value | None
) -> list[Value | None]:
    x = node[0]
    scale, _, mean, variance = (value.cast_like(x) for value in node.operands[1:])
    dy = x.full_like(0) if dy is None else dy
    axes, epsilon = all_but_channels(x), node.attr("epsilon")
    found: list[Value | None]
    if node.attr("training_mode"):
        batch_mean, inverse = (value.squeeze(*axes) for value in statistics(x, axes, epsilon))
        found = [*batch_norm_gradients(dy, x, scale, batch_mean, inverse), None, None]
        if d_running:
            given = [value and value.cast_like(x) for value in d_running]
            running = partial(_running, node.attr("momentum"))
            dx, found[3], found[4] = pull_back(op, running, [x, mean, variance], *given)
            found[0] = found[0] and found[0] + (dx or 0)
    else:
        inverse = 1 / op.Sqrt(variance + epsilon)
        d_bias, d_scale = dy.sum(axes), (dy * (x - mean.along(1, x.rank))).sum(axes) * inverse
        gain = scale * inverse
        found = [dy * gain.along(1, x.rank), d_scale, d_bias, -d_bias * gain, d_scale * gain * inverse * -0.5]
    return [
        gradient and gradient.cast_like(value) for gradient, value in zip(found, node.operands, strict=True)
    ]


def _running(momentum: float, x: Value, *before: Value) -> list[Value]:
    axes = all_but_channels(x)
    centred = x - x.mean(axes)
    batch = x.mean(axes), (centred * centred).mean(axes)
    return [
        old * momentum + new.squeeze(*axes) * (1 - momentum) for old, new in zip(before, batch, strict=True)
    ]


@rule("InstanceNormalization", "GroupNormalization")
def group_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    x, scale = node[0], node[1]
    batch, channels = x.size(0), x.size(1)
    groups, positions = node.attr("num_groups", channels), product(x.sizes()[2:])
    # Until opset 21 GroupNormalization had one scale for each group.
    scales = groups if node.op_type == "GroupNormalization" and op.versions[""] < 21 else channels
    by_group = [batch, groups, channels // groups * positions]
    by_scale = [batch, scales, channels // scales * positions]
    grouped = x.reshape(by_group)
    mean, inverse = statistics(grouped, [2], node.attr("epsilon"))
    h, dy = (grouped - mean) * inverse, dy.reshape(by_scale)
    dx = standardized_gradient((dy * scale.unsqueeze(1)).reshape(by_group), h, inverse, [2])
    return dx.reshape_like(x), (dy * h.reshape(by_scale)).sum([0, 2]), dy.sum([0, 2])


@expansion("MeanVarianceNormalization")
def mean_variance_normalization(op: Builder, node: Node) -> Value | None:
    """The default axes are those of images. On a lower rank, onnxruntime leaves out those that it lacks."""
    x, axes = node[0], node.attr("axes")
    if x.shape is None or max(axes, default=0) < x.rank:
        return None
    axes = [axis for axis in axes if axis < x.rank]
    mean, inverse = statistics(x, axes, 0)
    return (x - mean) * inverse


@rule("LpNormalization")
def lp_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    x, y, axes, p = node[0], node.result, [node.attr("axis")], node.attr("p")
    norm = op.ReduceL1(x, axes) if p == 1 else op.ReduceL2(x, axes)
    inverse, _ = norm_slope(x, norm, 2)
    return (dy - (op.Sign(x) if p == 1 else y) * (dy * y).sum(axes, keep=True)) * inverse


@rule("LRN")
def local_response_normalization(op: Builder, node: Node, dy: Value) -> Gradients:
    x, size, beta = node[0], int(node.attr("size")), float(node.attr("beta"))
    weight = float(node.attr("alpha")) / size

    def neighbours(value: Value, before: int) -> Value:
        padded = value.pad([1], [before], [size - 1 - before])
        return op.Sum(*(padded.slice(1, start, x.size(1) + start) for start in range(size)))

    base = neighbours(x * x, (size - 1) // 2) * weight + node.attr("bias")
    return dy * op.Pow(base, -beta) - x * neighbours(dy * node.result / base, size // 2) * (2 * weight * beta)
