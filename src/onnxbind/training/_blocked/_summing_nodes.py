"""Nodes that sum over the pixels of a blocked image: reductions, global pooling and batch normalisation.

Each function tells whether it has taken the node's place.
"""

from onnx import NodeProto

from onnxbind.graphs import attribute
from onnxbind.training._blocked._channels import Mix, means, over_samples, pixel_count, product_means
from onnxbind.training._blocked._layout import Image
from onnxbind.training._blocked._values import Values


def reduction(values: Values, node: NodeProto) -> bool:
    op, x, result = values.op, node.input[0], node.output[0]
    if not values.is_blocked(x):
        return False
    axes = _axes(values, node)
    if axes not in ([2, 3], [0, 2, 3]):
        return False
    found, image = _means_of(values, x)
    channels = image.shape.channels
    if node.op_type == "ReduceSum":
        found = op("Mul", found, pixel_count(op, image))
    keeps_axes = bool(attribute(node, "keepdims", 1))
    if axes == [2, 3]:
        sizes = [0, channels, 1, 1] if keeps_axes else [0, channels]
        values.set_plain(result, op("Reshape", op.trimmed(found, 1, channels), sizes))
        return True
    vector = op.total(found) if node.op_type == "ReduceSum" else over_samples(op, found, image)
    values.set_vector(result, vector, channels, has_all_axes=keeps_axes)
    return True


def _axes(values: Values, node: NodeProto) -> list[float]:
    if node.op_type == "GlobalAveragePool":
        return [2, 3]
    return sorted(axis % 4 for axis in attribute(node, "axes") or values.constant(node, 1) or ())


def _means_of(values: Values, name: str) -> tuple[str, Image]:
    """Also gives an image of the shape of `name`, which itself may never be computed."""
    product = values.view.made_by(name, "Mul")
    if product is not None and all(map(values.is_blocked, product.input)):
        left, right = map(values.image, product.input)
        if left == right or left.shape.is_surely(right.shape):
            return product_means(values.op, left, right), left
    image = values.image(name)
    return means(values.op, image), image


def batch_norm(values: Values, node: NodeProto) -> bool:
    """In training, the nodes are those of the gradient's formula too, so they run once for both."""
    op = values.op
    if not values.is_blocked(node.input[0]) or not all(map(values.is_float, node.input)):
        return False
    image = values.image(node.input[0])
    channels = image.shape.channels
    scale, bias, mean, variance = (values.vector(name, channels) for name in node.input[1:])
    running = [mean, variance]
    is_training = attribute(node, "training_mode")
    if is_training:
        mean = over_samples(op, means(op, image), image)
    centred = Mix.of(image).shifted(op, op("Neg", mean))
    if is_training:
        deviations = centred.computed(op)
        variance = over_samples(op, product_means(op, deviations, deviations), deviations)
        centred = Mix.of(deviations)
        momentum = attribute(node, "momentum", 0.9)
        for name, old, new in zip(node.output[1:], running, (mean, variance), strict=False):
            if name:
                kept = op("Mul", old, momentum)
                values.set_vector(name, op("Add", kept, op("Mul", new, 1 - momentum)), channels)
    gain = op("Div", scale, op("Sqrt", op("Add", variance, attribute(node, "epsilon", 1e-5))))
    values.set_mix(node.output[0], centred.scaled(op, gain).shifted(op, bias))
    return True
