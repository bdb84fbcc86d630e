"""Nodes that go element by element, on images that are blocked already.

Each function tells whether it has taken the node's place.
"""

from typing import Any

from onnx import NodeProto, helper

from onnxbind.training._blocked._layout import Dim, Shape
from onnxbind.training._blocked._values import Values

_OPERATORS = """
Abs Add And Cast Clip Div Elu Equal Erf Exp Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity
LeakyRelu Less LessOrEqual Log Max Min Mish Mul Neg Not Or Pow Reciprocal Relu Selu Sigmoid Sign Softplus
Softsign Sqrt Sub Sum Tanh Where
"""
ELEMENTWISE = _OPERATORS.split()


def elementwise(values: Values, node: NodeProto) -> bool:
    shape = values.shape(node.output[0])
    if shape is None or not any(map(values.is_blocked, node.input)):
        return False
    return _by_channel(values, node, shape) or _activation(values, node) or _as_it_is(values, node, shape)


def _by_channel(values: Values, node: NodeProto, shape: Shape) -> bool:
    """Extend a mix: by a vector, or by another image if that saves a pass."""
    if node.op_type not in ("Add", "Sub", "Mul"):
        return False
    op, (left, right) = values.op, node.input
    if node.op_type != "Sub" and _is_vector(values, left, shape):
        left, right = right, left
    if not values.is_blocked(left) or values.shape(left) != shape:
        return False
    if _is_vector(values, right, shape):
        vector = values.vector(right, shape.channels)
        if node.op_type == "Mul":
            mix = values.mix(left).scaled(op, vector)
        else:
            mix = values.mix(left).shifted(op, op("Neg", vector) if node.op_type == "Sub" else vector)
    elif node.op_type != "Mul" and _saves_a_pass(values, left, right, shape):
        other = values.mix(right)
        mix = values.mix(left).plus(op, other.negated(op) if node.op_type == "Sub" else other)
    else:
        return False
    values.set_mix(node.output[0], mix)
    return True


def _saves_a_pass(values: Values, left: str, right: str, shape: Shape) -> bool:
    other = values.shape(right)
    if other is None or not other.is_surely(shape):
        return False
    return values.is_pending(left) or values.is_pending(right)


def _aligned(values: Values, name: str) -> list[Dim] | None:
    """The four sizes that an operand has in broadcasting."""
    dims = values.dims(name)
    return None if dims is None else [*[1] * (4 - len(dims)), *dims]


def _is_vector(values: Values, name: str, shape: Shape) -> bool:
    return _aligned(values, name) == [1, shape.channels, 1, 1]


def _is_uniform(values: Values, name: str) -> bool:
    """Whether it has one number for a whole sample, so that the layout is all the same to it."""
    return (_aligned(values, name) or [])[1:] == [1, 1, 1]


def _activation(values: Values, node: NodeProto) -> bool:
    """Apply it in the pass that computes a mix."""
    if node.op_type not in ("Relu", "Clip") or not values.is_pending(node.input[0]):
        return False
    activation: dict[str, Any] = {"activation": node.op_type}
    if node.op_type == "Clip":
        low, high = values.constant(node, 1), values.constant(node, 2)
        if not low or not high:
            return False
        activation["activation_params"] = [*low, *high]
    values.set_image(node.output[0], values.mix(node.input[0]).computed(values.op, **activation).name)
    return True


def _as_it_is(values: Values, node: NodeProto, shape: Shape) -> bool:
    """The standard operator gives a blocked result if all its images are blocked."""
    op = values.op
    names = [name for name in node.input if name and not _is_uniform(values, name)]
    shapes = [values.shape(name) for name in names]
    if not names or any(each is None or each.channels != shape.channels for each in shapes):
        return False
    images = {name: values.image(name) for name in names}
    is_flat = len(images) == 1 or all(_has_pixels_of(image.shape, shape) for image in images.values())
    inputs = []
    for name in node.input:
        if name in images:
            inputs.append(images[name].name if is_flat else op.unfolded(images[name]))
        elif is_flat or len(values.dims(name) or ()) < 4:
            inputs.append(values.plain(name))
        else:
            inputs.append(op("Unsqueeze", values.plain(name), [4]))
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    found = op(node.op_type, *inputs, **attributes)
    values.set_image(node.output[0], found if is_flat else op.folded(found, shape.channels))
    return True


def _has_pixels_of(operand_shape: Shape, shape: Shape) -> bool:
    return shape.sides is not None and operand_shape.sides == shape.sides
