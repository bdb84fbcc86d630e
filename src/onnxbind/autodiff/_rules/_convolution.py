"""Convolution and its transpose, and the geometry of the sliding window that pooling shares."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from onnxbind.autodiff._graph import END, Builder, Gradients, Node, Size, Value, items, product, rule
from onnxbind.errors import UnsupportedError
from onnxbind.graphs import WEIGHT_GRADIENT

_MOST_SLICES = 64  # Past this many kernel positions, one Conv beats a Slice for each.
_USUAL_BATCH = 16  # The real one is known only when the graph runs.
_MANY_CHANNELS = 16  # From here on, a product for each kernel position is wide enough to run at full speed.


@attrs.frozen
class Window:
    """A kernel sliding over the spatial axes of a tensor, with the padding `before` and `after` each."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Size]
    after: Sequence[Size]

    @classmethod
    def of(cls, node: Node, x: Value, weights: Value | None = None) -> "Window":
        """From the attributes of `node`, which slides over `x`, with `auto_pad` worked out."""
        kernel: Sequence[Any] = node.attr("kernel_shape") or (weights.dims[2:] if weights else ())
        if not kernel or not all(isinstance(taps, int) for taps in kernel):
            raise UnsupportedError("the kernel's size is not fixed; set kernel_shape")
        count, mode = len(kernel), node.attr("auto_pad", "NOTSET")
        pads = (mode == "NOTSET" and node.attr("pads")) or [0] * 2 * count
        ones = [1] * count
        strides = node.attr("strides") or ones
        window = cls(kernel, strides, node.attr("dilations") or ones, pads[:count], pads[count:])
        if not mode.startswith("SAME"):
            return window
        totals = [
            _same_padding(x, axis, stride, span)
            for axis, stride, span in zip(window.axes, window.strides, window.spans, strict=True)
        ]
        return window.padded_by(totals, extra_first=mode == "SAME_LOWER")

    def padded_by(self, totals: Sequence[Size], *, extra_first: bool) -> "Window":
        """With each total split between the two ends."""
        small = [total // 2 for total in totals]
        large = [total - half for total, half in zip(totals, small, strict=True)]
        if extra_first:
            return attrs.evolve(self, before=large, after=small)
        return attrs.evolve(self, before=small, after=large)

    @property
    def axes(self) -> range:
        return range(2, 2 + len(self.kernel))

    @property
    def spans(self) -> list[int]:
        """The length that the kernel covers along each axis."""
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def steps(self) -> dict[str, Sequence[int]]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations}

    @property
    def fixed_pads(self) -> list[int] | None:
        """The `pads` attribute, if the padding can be one."""
        pads = [pad for pad in [*self.before, *self.after] if isinstance(pad, int) and pad >= 0]
        return pads if len(pads) == 2 * len(self.kernel) else None

    def reach(self, y: Value) -> list[Size]:
        """The padded lengths that the windows behind the output `y` cover."""
        return [
            (y.size(axis) - 1) * stride + span
            for axis, stride, span in zip(self.axes, self.strides, self.spans, strict=True)
        ]

    def fitted(self, x: Value, y: Value) -> "Window":
        """With the padding after `x` that ends at the last window of `y`; negative if that is inside `x`."""
        after = [
            reach - before - x.size(axis)
            for axis, reach, before in zip(self.axes, self.reach(y), self.before, strict=True)
        ]
        return attrs.evolve(self, after=after)

    def pad(self, x: Value) -> Value:
        return x.pad(self.axes, self.before, self.after)

    def unpad(self, padded: Value) -> Value:
        return padded.pad(self.axes, [-pad for pad in self.before], [-pad for pad in self.after])

    def convolve(self, x: Value, weights: Value, group: int = 1) -> Value:
        pads = self.fixed_pads
        return x.op.Conv(x if pads else self.pad(x), weights, group=group, pads=pads, **self.steps)

    def spread(self, dy: Value, weights: Value, like: Value, group: int = 1) -> Value:
        """The transpose of `convolve`, with the spatial sizes of `like`."""
        op = dy.op
        exact = self.fitted(like, dy)
        before, after = exact.before, exact.after
        if all(isinstance(pad, int) for pad in [*before, *after]):
            # Input past the last window has no gradient; output_padding adds those zeros.
            unread = [max(0, -pad) for pad in after if isinstance(pad, int)]
            after_unread = [pad + extra for pad, extra in zip(after, unread, strict=True)]
            pads = attrs.evolve(exact, after=after_unread).fixed_pads
            if pads and all(extra < stride for extra, stride in zip(unread, self.strides, strict=True)):
                return op.ConvTranspose(
                    dy, weights, group=group, pads=pads, output_padding=unread, **self.steps
                )
        elif self.fixed_pads and set(self.strides) == {1}:
            return op.ConvTranspose(dy, weights, group=group, pads=self.fixed_pads, **self.steps)
        return exact.unpad(op.ConvTranspose(dy, weights, group=group, **self.steps))

    def taps(self, padded: Value, y: Value, *, channels_last: bool = False) -> list[Value]:
        """For each position in the kernel, what it reads of the `padded` input, with the sizes of `y`."""
        lengths = [(y.size(axis) - 1) * step + 1 for axis, step in zip(self.axes, self.strides, strict=True)]
        offsets = [range(0, span, gap) for span, gap in zip(self.spans, self.dilations, strict=True)]
        axes = [axis - 1 if channels_last else axis for axis in self.axes]
        slices = []
        for starts in itertools.product(*offsets):
            ends = [length + start for length, start in zip(lengths, starts, strict=True)]
            slices.append(y.op.Slice(padded, starts, ends, axes, self.strides))
        return slices


def _same_padding(x: Value, axis: int, stride: int, span: int) -> Size:
    if stride == 1:
        return span - 1
    size = x.size(axis)
    total = (size + stride - 1) // stride * stride - stride + span - size
    return max(total, 0) if isinstance(total, int) else x.op.Max(total, 0)


def conv_gradients(node: Node, dy: Value, x: Value, weights: Value) -> tuple[Value, Value, Value]:
    """Of the input, the weights and the bias of a Conv with the attributes of `node`."""
    window, group = Window.of(node, x, weights), node.attr("group", 1)
    dx = _by_mirrored_kernel(window, dy, weights, group) or window.spread(dy, weights, x, group)
    return dx, _weight_gradient(window, dy, x, weights, group), _bias_gradient(dy)


def _is_depthwise(weights: Value, group: int) -> bool:
    return group > 1 and weights.shape is not None and weights.shape[:2] == (group, 1)


def _by_mirrored_kernel(window: Window, dy: Value, weights: Value, group: int) -> Value | None:
    """The input's gradient as a depthwise Conv, which has a fast kernel where ConvTranspose has none."""
    if not _is_depthwise(weights, group) or set(window.strides) != {1} or window.fixed_pads is None:
        return None
    pads = [span - 1 - pad for span, pad in zip(window.spans * 2, window.fixed_pads, strict=True)]
    if min(pads) < 0:
        return None
    count = len(window.kernel)
    mirrored = dy.op.Slice(weights, [-1] * count, [-END] * count, list(window.axes), [-1] * count)
    return dy.op.Conv(dy, mirrored, group=group, pads=pads, **window.steps)


def conv_transpose_gradients(node: Node, dy: Value, x: Value, weights: Value) -> tuple[Value, Value, Value]:
    """The same for a ConvTranspose, which is a Conv with the roles of `x` and `dy` exchanged."""
    window, group = Window.of(node, dy, weights), node.attr("group", 1)
    mode = node.attr("auto_pad", "NOTSET")
    if node.attr("output_shape") or mode.startswith("SAME"):
        extras = node.attr("output_padding") or [0] * len(window.kernel)
        totals = [
            reach + extra - dy.size(axis)
            for axis, reach, extra in zip(window.axes, window.reach(x), extras, strict=True)
        ]
        totals = [max(total, 0) if isinstance(total, int) else dy.op.Max(total, 0) for total in totals]
        window = window.padded_by(totals, extra_first=mode != "SAME_UPPER").fitted(dy, x)
    elif any(node.attr("output_padding") or ()):
        after = [pad - extra for pad, extra in zip(window.after, node.attr("output_padding"), strict=True)]
        window = attrs.evolve(window, after=after)
    dx = window.convolve(dy, weights, group)
    return dx, _weight_gradient(window, x, dy, weights, group), _bias_gradient(dy)


def _bias_gradient(dy: Value) -> Value:
    return dy.sum([0, *range(2, dy.rank)])


def _weight_gradient(window: Window, dy: Value, x: Value, weights: Value, group: int) -> Value:
    """Each weight's gradient is the sum of `dy` times the input that the weight met."""
    found = _spelled_out(window, dy, x, weights, group)
    if window.fixed_pads is not None:
        dy.op.summarise(found, WEIGHT_GRADIENT, x, dy, group=group, pads=window.fixed_pads, **window.steps)
    return found


def _spelled_out(window: Window, dy: Value, x: Value, weights: Value, group: int) -> Value:
    taps = math.prod(window.kernel)
    if taps > _MOST_SLICES:
        return _correlated(window, dy, x, weights, group)
    if _is_depthwise(weights, group) and len(window.kernel) == 2:
        return _depthwise(window, dy, x, weights)
    op = dy.op
    batch, filters, channels = dy.size(0), weights.size(0) // group, weights.size(1)
    if taps > 1 and group == 1 and isinstance(channels, int) and channels >= _MANY_CHANNELS:
        return _by_tap(window, dy, x, weights)
    positions = product(dy.sizes()[2:])
    length: Size
    if isinstance(positions, int) and isinstance(filters, int) and positions >= filters:
        # A product for each sample leaves the data where it is, but holds one whole gradient for each.
        lead, length = [batch, group], positions
    else:
        x, dy = x.swap(0, 1), dy.swap(0, 1)
        lead, length = [group], batch * positions
    slices = [tap.reshape([*lead, channels, length]) for tap in window.taps(window.pad(x), dy)]
    patches = op.Concat(*slices, axis=-2)
    rows = dy.reshape([*lead, filters, length])
    if isinstance(filters, int) and isinstance(channels, int) and filters >= min(16, taps * channels):
        # The right operand is repacked, and its columns fill the processor's vectors.
        found = (patches @ rows.swap()).sum(range(len(lead) - 1)).swap()
    else:
        found = (rows @ patches.swap()).sum(range(len(lead) - 1))
    return found.reshape([group * filters, taps, channels]).swap().reshape_like(weights)


def _depthwise(window: Window, dy: Value, x: Value, weights: Value) -> Value:
    """With the samples and channels last, a Slice copies long runs and a sum adds whole vectors."""
    op, channels = dy.op, weights.size(0)

    def by_position(value: Value) -> Value:
        batch, _, high, wide = value.sizes()
        columns = value.reshape([batch * channels, high * wide]).swap()
        return columns.reshape([1, high, wide, batch * channels])

    padded, cotangent = by_position(x).pad([1, 2], window.before, window.after), by_position(dy)
    taps = window.taps(padded, dy, channels_last=True)
    sums = [(tap * cotangent).as_rows().sum([0], keep=True) for tap in taps]
    by_tap = op.Concat(*sums, axis=0).reshape([len(sums), dy.size(0), channels]).sum([1])
    return by_tap.swap().reshape_like(weights)


def _by_tap(window: Window, dy: Value, x: Value, weights: Value) -> Value:
    """With the channels last, a Slice copies long runs, and only one is in memory at a time."""
    op = dy.op
    padded = x.move(1, -1).pad([axis - 1 for axis in window.axes], window.before, window.after)
    by_filter = op.Flatten(dy.swap(0, 1), axis=1)
    taps = window.taps(padded, dy, channels_last=True)
    positions, filters = product(dy.sizes()[2:]), weights.size(0)
    if isinstance(positions, int) and isinstance(filters, int) and positions * _USUAL_BATCH < filters:
        # A late layer's patches are smaller than its kernel, so they are put in order, and not the result.
        by_channel = [tap.as_rows().swap().unsqueeze(1) for tap in taps]
        patches = op.Flatten(op.Concat(*by_channel, axis=1), axis=2)
        return (by_filter @ patches.swap()).reshape_like(weights)
    found = [by_filter @ tap.as_rows() for tap in taps]
    by_tap = op.Concat(*found, axis=1).reshape([weights.size(0), len(found), weights.size(1)])
    return by_tap.swap().reshape_like(weights)


def _correlated(window: Window, dy: Value, x: Value, weights: Value, group: int) -> Value:
    """The weight gradient as a Conv that has `dy` for its kernel and the samples for its channels."""
    batch, channels, *sizes = x.size(0), weights.size(1), *x.sizes()[2:]
    grouped = x.reshape([batch, group, channels, *sizes])
    by_channel = grouped.swap(0, 2).reshape([channels, group * batch, *sizes])
    padded = window.fitted(x, dy).pad(by_channel)
    found = x.op.Conv(padded, dy.swap(0, 1), group=group, strides=window.dilations, dilations=window.strides)
    return found.swap(0, 1)


@rule("Conv")
def conv(op: Builder, node: Node, dy: Value) -> Gradients:
    return conv_gradients(node, dy, node[0], node[1])


@rule("ConvTranspose")
def conv_transpose(op: Builder, node: Node, dy: Value) -> Gradients:
    return conv_transpose_gradients(node, dy, node[0], node[1])


@rule("Col2Im")
def col2im(op: Builder, node: Node, dy: Value) -> Gradients:
    """Each block is read back from where it was added."""
    count = len(items(node[2]) or ())
    if not count:
        raise UnsupportedError("the number of spatial axes is unknown")
    ones, pads = [1] * count, node.attr("pads") or [0] * 2 * count
    strides, dilations = node.attr("strides") or ones, node.attr("dilations") or ones
    patches = dy.pad(range(2, 2 + count), pads[:count], pads[count:])
    for at in reversed(range(count)):  # Each axis becomes two: the place in the block, and the block.
        taps = node[2].slice(0, at, at + 1)
        last_start = dy.size(2 + at) + pads[at] + pads[count + at] - 1 - (taps - 1) * dilations[at]
        blocks = last_start // strides[at] + 1
        places = (op.arange(taps) * dilations[at]).unsqueeze(1) + op.arange(blocks) * strides[at]
        patches = op.Gather(patches, places, axis=2 + at)
    order = [0, 1, *range(2, 2 + 2 * count, 2), *range(3, 3 + 2 * count, 2)]
    return patches.transpose(*order).reshape_like(node[0])
