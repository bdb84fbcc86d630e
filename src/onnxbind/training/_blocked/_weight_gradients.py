"""The gradient of a convolution's weights, from blocked images. Each result is in the weights' order."""

from collections.abc import Iterator

import numpy as np

from onnxbind.training._blocked._layout import BlockedOps, Image
from onnxbind.training._blocked._window import ConvWindow

_USUAL_PIXELS = 256  # Where the sizes are free.


def depthwise(op: BlockedOps, window: ConvWindow, x: Image, dy: Image) -> str:
    """Each channel of `dy` slides over that of `x`, as if it were the kernel."""
    group = op.rounded(window.channels)
    found = _correlated(op, window, op("Unsqueeze", x.name, [1]), dy, group=group, pads=window.pads)
    return _within_kernel(op, window, op.to_plain(found, window.channels))


def of_plain(op: BlockedOps, window: ConvWindow, x: str, dy: Image) -> str:
    """For a plain `x` of a few channels. Each is an image of its own, which all of `dy` slides over."""
    top, left, bottom, right = window.pads
    # The kernel is slow beside padding of its own.
    padded = op("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    found = op.to_plain(_correlated(op, window, op("Unsqueeze", padded, [2]), dy), window.filters)
    return op("Transpose", _within_kernel(op, window, found), perm=[1, 0, 2, 3])


def _correlated(op: BlockedOps, window: ConvWindow, images: str, dy: Image, **attributes: object) -> str:
    filters = op("Unsqueeze", dy.name, [2])
    steps = {"strides": window.dilations, "dilations": window.strides}
    return op.total(op.sample_by_sample(images, filters, **steps, **attributes))


def _within_kernel(op: BlockedOps, window: ConvWindow, found: str) -> str:
    """Where a stride leaves the last pixels unread, `dy` slides further than the kernel reaches."""
    return op("Slice", found, [0, 0], list(window.kernel), [2, 3])


def dense(op: BlockedOps, window: ConvWindow, x: Image, dy: Image) -> str:
    narrow = min(window.filters, window.channels)
    pixels = x.shape.pixels
    if window.is_pointwise and pixels is not None and pixels % op.block == 0 and pixels >= narrow:
        return _pointwise(op, x, dy, pixels)
    if window.is_pointwise:
        return op("Gemm", op.rows(dy), op.rows(x), transA=1)
    width = window.kernel[1] * window.channels
    by_row = [_summed_products(op, dy, patches, width) for patches in _patches_by_row(op, window, x, dy)]
    by_filter = op("Concat", *by_row, axis=1)
    by_filter = op("Reshape", by_filter, [window.filters, *window.kernel, window.channels])
    return op.to_plain(op.to_blocked(by_filter, window.channels, channels_last=True), window.channels)


def _summed_products(op: BlockedOps, dy: Image, patches: str, width: int) -> str:
    """For each filter, the sum of the patches times its `dy`."""
    filters = dy.shape.channels
    if (dy.shape.pixels or _USUAL_PIXELS) <= 2 * filters:
        return op("MatMul", op.columns(dy), op("Reshape", patches, [-1, width]))
    # A product for each sample stays in the cache, and here its result is small beside its operands.
    by_filter = op("Reshape", op.to_plain(dy.name, filters), [0, 0, -1])
    return op.total(op("MatMul", by_filter, op("Reshape", patches, [0, -1, width])))


def _pointwise(op: BlockedOps, x: Image, dy: Image, pixels: int) -> str:
    """The wider image is a filter as it lies, whose inputs are its pixels. Only the narrower is reordered."""
    widens = dy.shape.channels >= x.shape.channels
    wide, narrow = (dy, x) if widens else (x, dy)
    channels = narrow.shape.channels
    by_channel = op("Reshape", op.to_plain(narrow.name, channels), [0, 1, channels, pixels])
    images = op("Unsqueeze", op.to_blocked(by_channel, pixels, channels_last=True), [1])
    filters = op("Reshape", wide.name, [0, 0, pixels, 1, 1])
    found = op.total(op.sample_by_sample(images, filters))
    return op.to_plain(found, wide.shape.channels, channels_last=not widens)


def _patches_by_row(op: BlockedOps, window: ConvWindow, x: Image, dy: Image) -> Iterator[str]:
    """For each row of the kernel, what it covers. All rows at once would need more memory."""
    top, left, bottom, right = window.pads
    pixels = op.to_plain(x.name, window.channels, channels_last=True)
    if any(window.pads):
        pixels = op("Pad", pixels, [0, top, left, 0, 0, bottom, right, 0])
    width = op("Add", op.size(x, 3), [left + right])
    rows = op("Mul", _starts(op, dy, 2, window.strides[0]), width)
    corners = op("Add", op("Unsqueeze", rows, [1]), _starts(op, dy, 3, window.strides[1]))
    first = op("Add", op("Unsqueeze", corners, [2]), np.arange(window.kernel[1]) * window.dilations[1])
    pixels = op("Reshape", pixels, [0, -1, window.channels])
    for row in range(window.kernel[0]):
        places = op("Add", first, op("Mul", width, [row * window.dilations[0]]))
        yield op("Gather", pixels, places, axis=1)


def _starts(op: BlockedOps, dy: Image, axis: int, stride: int) -> str:
    """Where each window starts along an axis."""
    limit = op("Squeeze", op("Mul", op.size(dy, axis), [stride]))
    return op("Range", np.array(0, np.int64), limit, np.array(stride, np.int64))
