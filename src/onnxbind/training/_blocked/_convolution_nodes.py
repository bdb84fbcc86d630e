"""Which way each convolution, transposed convolution and weight gradient of a graph is computed.

Each function tells whether it has taken the node's place.
"""

import math

import attrs
from onnx import NodeProto

from onnxbind.graphs import attribute, operand
from onnxbind.training._blocked import _convolution, _products, _weight_gradients
from onnxbind.training._blocked._channels import Mix
from onnxbind.training._blocked._layout import Image
from onnxbind.training._blocked._moving_nodes import zeros_around_pixels
from onnxbind.training._blocked._values import Values
from onnxbind.training._blocked._window import ConvWindow

_MOST_WORK = 3  # With spare channels, as a multiple of that without.
_MOST_TAPS = 64  # Of a dense kernel. Past this, its gradients gain no time and take much memory.
_MOST_SHRINKING = 4  # Pixels. The transpose pads by as much, and the kernel is slow beside padding.
_MOST_GAPS = 4  # The product of the strides, by which the zeros between pixels multiply a transpose's work.


def conv(values: Values, node: NodeProto) -> bool:
    op, x, weights, result = values.op, node.input[0], node.input[1], node.output[0]
    y = values.shape(result)
    window = _window(values, node, weights, x)
    if y is None or window is None:
        return False
    window, x = _with_padding_before(values, window, x)
    if values.view.is_stored(weights) and not values.is_blocked(x):
        return False  # onnxruntime blocks these itself, and folds the normalisation that follows into them.
    if not _pays(values, window, window.filters, x):
        return False
    weights = values.plain(weights)
    bias = operand(node, 2) and values.vector(node.input[2], window.filters)
    if _reads_plain(values, window, x):
        found = _convolution.convolve_plain(op, window, x, weights, bias)
    elif values.shape(x) is None:
        return False
    elif _products.is_late(window, values.image(x).shape, y):
        found = _products.convolve(op, window, values.image(x), y, weights, operand(node, 2))
    else:
        found = _convolution.convolve(op, window, values.image(x), weights, bias)
    values.set_image(result, found)
    return True


def conv_transpose(values: Values, node: NodeProto) -> bool:
    """The names are those of the Conv that this is the transpose of."""
    op, dy, weights, result = values.op, node.input[0], node.input[1], node.output[0]
    if attribute(node, "output_shape") or attribute(node, "auto_pad", b"NOTSET") != b"NOTSET":
        return False
    x, y = values.shape(result), values.shape(dy)
    window = _window(values, node, weights, result)
    if x is None or y is None or window is None:
        return False
    if not _pays(values, window, window.channels, dy):
        return False
    weights = values.plain(weights)
    bias = operand(node, 2) and values.vector(node.input[2], window.channels)
    if _products.is_late(window, x, y):
        found = _products.spread(op, window, values.image(dy), x, weights)
        if bias:
            found = Mix.of(Image(found, x)).shifted(op, bias).computed(op).name
        values.set_image(result, found)
        return True
    mirrored = _convolution.mirrored_window(window, attribute(node, "output_padding") or (0, 0))
    most_gaps = _MOST_GAPS if window.is_depthwise else 1
    if mirrored is None or math.prod(window.strides) > most_gaps or window.shrinking > _MOST_SHRINKING:
        return False
    values.set_image(result, _convolution.spread(op, window, mirrored, values.image(dy), weights, bias))
    return True


def weight_gradient(values: Values, summary: NodeProto) -> bool:
    op, (x, dy), result = values.op, summary.input, summary.output[0]
    y = values.shape(dy)
    window = _window(values, summary, result, x)
    if y is None or window is None or y.channels != window.filters:
        return False
    window, x = _with_padding_before(values, window, x)
    if not _pays(values, window, window.filters, x):
        return False
    if _reads_plain(values, window, x):
        if y.pixels is not None and y.pixels < window.channels * window.taps:
            return False  # Each sample's own gradient would be larger than its image.
        found = _weight_gradients.of_plain(op, window, x, values.image(dy))
    elif values.shape(x) is None:
        return False
    elif window.is_depthwise:
        found = _weight_gradients.depthwise(op, window, values.image(x), values.image(dy))
    elif _products.is_late(window, values.image(x).shape, y):
        found = _products.weight_gradient(op, window, values.image(x), values.image(dy))
    else:
        found = _weight_gradients.dense(op, window, values.image(x), values.image(dy))
    values.set_plain(result, op("Reshape", found, [window.filters, -1, *window.kernel]))
    return True


def _window(values: Values, node: NodeProto, weights: str, x: str) -> ConvWindow | None:
    sizes = [size for size in values.dims(weights) or () if isinstance(size, int)]
    dims = values.dims(x) or []
    if len(sizes) != 4 or len(dims) != 4 or not values.is_float(weights):
        return None
    _, channels, height, width = dims
    window = ConvWindow.of(node, sizes, height, width)
    if window is None or (isinstance(channels, int) and channels != window.channels):
        return None
    return window


def _with_padding_before(values: Values, window: ConvWindow, x: str) -> tuple[ConvWindow, str]:
    """Models from TensorFlow pad an image in a node of its own, which the kernel can do without a copy."""
    node = values.view.made_by(x, "Pad")
    pads = None if node is None else zeros_around_pixels(values, node)
    if node is None or pads is None or min(pads) < 0:
        return window, x
    both = tuple(own + added for own, added in zip(window.pads, pads, strict=True))
    return attrs.evolve(window, pads=both), node.input[0]


def _pays(values: Values, window: ConvWindow, results: int, source: str) -> bool:
    """For `results` channels made of `source`. Spare ones cost as much, but so does leaving a chain."""
    op = values.op
    if results <= op.block // (4 if values.is_blocked(source) else 2):
        return False
    if window.is_depthwise or window.taps == 1 or window.channels < op.block:
        return True
    work = op.rounded(window.channels) * op.rounded(window.filters) / (window.channels * window.filters)
    return work <= _MOST_WORK and window.taps <= _MOST_TAPS and window.shrinking <= _MOST_SHRINKING


def _reads_plain(values: Values, window: ConvWindow, x: str) -> bool:
    return window.channels < values.op.block and not window.is_depthwise and not values.is_blocked(x)
