"""A convolution and its transpose on the blocked kernel, with the weights put in its order at each step."""

from collections.abc import Sequence

import attrs
import numpy as np

from onnxbind.training._blocked._layout import BlockedOps, Image
from onnxbind.training._blocked._window import ConvWindow


def convolve(op: BlockedOps, window: ConvWindow, x: Image, weights: str, bias: str) -> str:
    """`bias` is filled to whole blocks, or is the empty name."""
    if window.is_depthwise:
        filters = _with_filters_last(op, window, weights, 1)
        return op.kernel("Conv", x.name, filters, bias, group=op.rounded(window.filters), **window.attributes)
    channels = op.rounded(window.channels)
    filters = _with_filters_last(op, window, op.with_idle_inputs(weights, 1, window.channels), channels)
    if window.taps > 1:
        # The kernel wants [O/B, I/B, taps, B, B]. A Gather moves whole blocks, and Transpose single numbers.
        order = np.arange(op.block * window.taps).reshape(op.block, window.taps).T
        filters = op("Gather", op("Reshape", filters, [-1, order.size, op.block]), order, axis=1)
        filters = op("Reshape", filters, [-1, channels, *window.kernel])
    return op.kernel("Conv", x.name, filters, bias, **window.attributes)


def convolve_plain(op: BlockedOps, window: ConvWindow, x: str, weights: str, bias: str) -> str:
    """The kernel reads an input of less than one block, such as a picture's colours, in the plain layout."""
    filters = _with_filters_last(op, window, weights, window.channels)
    return op.kernel("Conv", x, filters, bias, **window.attributes)


def _with_filters_last(op: BlockedOps, window: ConvWindow, weights: str, channels: int) -> str:
    """[O/B, I, taps, B]: the blocked layout of an image whose channels are the filters."""
    blocked = op.to_blocked(op("Reshape", weights, [1, window.filters, 1, -1]), window.filters)
    return op("Reshape", blocked, [-1, channels, *window.kernel])


def mirrored_window(window: ConvWindow, output_padding: Sequence[int]) -> ConvWindow | None:
    """The Conv that computes the transpose of `window`, once zeros follow each pixel to fill the stride."""
    before = [span - 1 - pad for span, pad in zip(window.spans, window.pads[:2], strict=True)]
    after = [
        span - pad + extra - stride
        for span, pad, extra, stride in zip(
            window.spans, window.pads[2:], output_padding, window.strides, strict=True
        )
    ]
    if min(before + after) < 0:
        return None
    pads = (*before, *after)
    return attrs.evolve(window, filters=window.channels, channels=window.filters, strides=(1, 1), pads=pads)


def spread(
    op: BlockedOps, window: ConvWindow, mirrored: ConvWindow, dy: Image, weights: str, bias: str
) -> str:
    """The transpose of `convolve`."""
    if window.is_depthwise:
        flipped = op("Slice", weights, [-1, -1], [-1 - taps for taps in window.kernel], [2, 3], [-1, -1])
        return convolve(op, mirrored, _with_gaps(op, dy, window.strides), flipped, bias)
    filters = _with_channels_last(op, window, op.with_idle_inputs(weights, 0, window.filters))
    filters = op("Reshape", filters, [-1, op.rounded(window.filters), *window.kernel])
    return op.kernel("Conv", dy.name, filters, bias, **mirrored.attributes)


def _with_channels_last(op: BlockedOps, window: ConvWindow, weights: str) -> str:
    """[I/B, O/B, taps backwards, B, B]: the order of `convolve`, for the mirrored kernel."""
    if window.taps == 1:
        as_pixels = op("Reshape", weights, [1, 1, -1, window.channels])
        return op.to_blocked(as_pixels, window.channels, channels_last=True)
    sizes = [op.blocks(window.filters), op.block, op.blocks(window.channels), window.taps]
    places = np.arange(np.prod(sizes), dtype=np.int32).reshape(sizes)
    blocks = op("Reshape", op.to_blocked(weights, window.channels), [-1, op.block])
    return op("Gather", blocks, places[..., ::-1].transpose(2, 0, 3, 1))


def _with_gaps(op: BlockedOps, image: Image, strides: Sequence[int]) -> Image:
    down, across = strides
    if down == across == 1:
        return image
    by_row = op("Unsqueeze", op.unfolded(image), [3])  # [N, C/B, H, 1, W, B]
    gapped = op("Pad", by_row, [0] * 6 + [0, 0, 0, down - 1, 0, (across - 1) * op.block])
    height = op("Mul", op.size(image, 2), [down])
    width = op("Mul", op.size(image, 3), [across])
    sizes = op("Concat", [0, op.rounded(image.shape.channels)], height, width, axis=0)
    return Image(op("Reshape", gapped, sizes), attrs.evolve(image.shape, height=None, width=None))
