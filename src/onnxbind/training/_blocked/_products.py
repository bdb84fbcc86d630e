"""A late layer's convolution and its two gradients, each as one matrix product over the whole batch.

Such a layer has many more weights than pixels. The blocked kernel would reorder them all and then read them
once for each sample, so here the weights stay as they are and the images are reordered.
"""

import numpy as np
from numpy.typing import NDArray

from onnxbind.training._blocked._layout import BlockedOps, Image, Shape
from onnxbind.training._blocked._window import ConvWindow

_USUAL_BATCH = 16


def is_late(window: ConvWindow, x: Shape, y: Shape) -> bool:
    """Whether a batch's patches are no larger than the weights."""
    if window.is_depthwise or x.pixels is None or y.pixels is None:
        return False
    batch = y.batch if isinstance(y.batch, int) else _USUAL_BATCH
    return batch * y.pixels <= min(window.filters, window.channels)


def convolve(op: BlockedOps, window: ConvWindow, x: Image, y: Shape, weights: str, bias: str) -> str:
    """`bias` is plain, or is the empty name."""
    matrix = op("Reshape", weights, [window.filters, -1])
    return _from_rows(op, op("Gemm", _patches(op, window, x, y), matrix, bias, transB=1), y)


def weight_gradient(op: BlockedOps, window: ConvWindow, x: Image, dy: Image) -> str:
    return op("MatMul", op.columns(dy), _patches(op, window, x, dy.shape))


def spread(op: BlockedOps, window: ConvWindow, dy: Image, x: Shape, weights: str) -> str:
    """The transpose of `convolve`: each pixel of `x` adds up its shares of the patches that it is in."""
    patches = op("MatMul", op.rows(dy), op("Reshape", weights, [window.filters, -1]))
    if window.is_pointwise:
        return _from_rows(op, patches, x)
    blocked = op.to_blocked(op("Reshape", patches, [-1, window.channels, *window.kernel]), window.channels)
    places = _places(op, window, x, dy.shape).ravel()
    count = op.blocks(window.channels) * _pixels(x)
    readers = _inverse(places, count).reshape(-1, op.blocks(window.channels), _pixels(x)).swapaxes(0, 1)
    shares = _take(op, blocked, places.size, readers)
    return op("Reshape", op.total(shares, [2]), [0, op.rounded(window.channels), *_sides(x)])


def _from_rows(op: BlockedOps, rows: str, shape: Shape) -> str:
    pixels = op("Reshape", rows, [-1, *_sides(shape), shape.channels])
    return op.to_blocked(pixels, shape.channels, channels_last=True)


def _patches(op: BlockedOps, window: ConvWindow, x: Image, y: Shape) -> str:
    """A row for each pixel of `y`, with what its window covers, in the order of a filter's weights."""
    if window.is_pointwise:
        return op.rows(x)
    count = op.blocks(window.channels) * _pixels(x.shape)
    blocks = _take(op, x.name, count, _places(op, window, x.shape, y))
    by_patch = op("Reshape", blocks, [-1, op.rounded(window.channels), *window.kernel])
    return op("Reshape", op.to_plain(by_patch, window.channels), [0, -1])


def _take(op: BlockedOps, blocked: str, count: int, places: NDArray[np.int64]) -> str:
    """The blocks at `places`, among the `count` that each sample has. Place -1 gives zeros."""
    blocks = op("Reshape", blocked, [-1, count, op.block])
    if places.min() < 0:
        blocks = op("Pad", blocks, [0, 0, 0, 0, 1, 0])
    return op("Gather", blocks, places.astype(np.int32), axis=1)


def _places(op: BlockedOps, window: ConvWindow, x: Shape, y: Shape) -> NDArray[np.int64]:
    """By row and column of `y`, block of channels and tap: the block of `x`, or -1 in the padding."""
    height, width = _sides(x)
    rows, columns, blocks, down, across = np.ix_(
        *map(range, [*_sides(y), op.blocks(window.channels), *window.kernel])
    )
    row = rows * window.strides[0] + down * window.dilations[0] - window.pads[0]
    column = columns * window.strides[1] + across * window.dilations[1] - window.pads[1]
    is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return np.where(is_inside, (blocks * height + row) * width + column, -1)


def _inverse(places: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """A column for each number below `count`, with the positions where `places` has it, and then -1."""
    positions = np.flatnonzero(places >= 0)
    positions = positions[np.argsort(places[positions], kind="stable")]
    numbers = places[positions]
    ranks = np.arange(len(numbers)) - np.searchsorted(numbers, numbers)
    table = np.full((ranks.max(initial=0) + 1, count), -1)
    table[ranks, numbers] = positions
    return table


def _sides(shape: Shape) -> tuple[int, int]:
    assert shape.sides is not None
    return shape.sides


def _pixels(shape: Shape) -> int:
    height, width = _sides(shape)
    return height * width
