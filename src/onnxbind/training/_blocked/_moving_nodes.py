"""Nodes that measure, pad, pool, join or cut blocked images.

Each function tells whether it has taken the node's place.
"""

from onnx import NodeProto, helper

from onnxbind.graphs import attribute, operand
from onnxbind.training._blocked._values import Values


def measure(values: Values, node: NodeProto) -> bool:
    """Shape and Size."""
    op = values.op
    if not values.is_blocked(node.input[0]):
        return False
    image = values.image(node.input[0])
    sizes = op("Concat", *(op.size(image, axis) for axis in range(4)), axis=0)
    if node.op_type == "Size":
        found = op("ReduceProd", sizes, keepdims=0)
    else:
        found = op("Slice", sizes, [attribute(node, "start", 0)], [attribute(node, "end", 4)])
    values.set_plain(node.output[0], found)
    return True


def pad(values: Values, node: NodeProto) -> bool:
    op, shape = values.op, values.shape(node.output[0])
    pads = zeros_around_pixels(values, node)
    if shape is None or pads is None or not values.is_blocked(node.input[0]):
        return False
    image = values.image(node.input[0])
    padded = op("Pad", op.unfolded(image), [0, 0, *pads[:2], 0, 0, 0, *pads[2:], 0])
    values.set_image(node.output[0], op.folded(padded, shape.channels) if any(pads) else image.name)
    return True


def zeros_around_pixels(values: Values, node: NodeProto) -> list[int] | None:
    """What a Pad adds at the top, left, bottom and right, if it does nothing else."""
    pads = [int(amount) for amount in values.constant(node, 1) or ()]
    if len(pads) != 8 or any(pads[:2] + pads[4:6]) or operand(node, 3):
        return None
    if attribute(node, "mode", b"constant") != b"constant":
        return None
    if operand(node, 2) and values.constant(node, 2) != [0]:
        return None
    return pads[2:4] + pads[6:]


def max_pool(values: Values, node: NodeProto) -> bool:
    if not values.is_blocked(node.input[0]) or any(node.output[1:]) or values.shape(node.output[0]) is None:
        return False
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    attributes.pop("storage_order", None)
    values.set_image(
        node.output[0], values.op.kernel("MaxPool", values.image(node.input[0]).name, **attributes)
    )
    return True


def concat(values: Values, node: NodeProto) -> bool:
    """Whole blocks lie one after another just as channels do."""
    if not _moves_whole_blocks(values, node):
        return False
    parts = [values.image(name).name for name in node.input]
    values.set_image(node.output[0], values.op("Concat", *parts, axis=1))
    return True


def split(values: Values, node: NodeProto) -> bool:
    if not _moves_whole_blocks(values, node):
        return False
    whole, start = values.image(node.input[0]).name, 0
    for name in node.output:
        shape = values.shape(name)
        assert shape is not None
        values.set_image(name, values.op("Slice", whole, [start], [start + shape.channels], [1]))
        start += shape.channels
    return True


def _moves_whole_blocks(values: Values, node: NodeProto) -> bool:
    images = node.input if node.op_type == "Concat" else node.input[:1]
    if not any(map(values.is_blocked, images)) or attribute(node, "axis") not in (1, -3):
        return False
    shapes = [values.shape(name) for name in [*images, *node.output]]
    return all(shape is not None and shape.channels % values.op.block == 0 for shape in shapes)
