"""A copy of a model that draws no random numbers.

Noise hides what an output depends on. A model exported in training mode has both a Dropout, and a
BatchNormalization that mixes its rows.
"""

from onnx import ModelProto, NodeProto, helper

from onnxbind.graphs import attribute, is_op, model_nodes, operand, remove_named

_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
# No attribute takes the chance out of these.
DRAWING = ("Multinomial", "Bernoulli")


def is_noisy(node: NodeProto) -> bool:
    return is_op(node, *_NORMAL, *_UNIFORM) or (is_op(node, "Dropout") and bool(operand(node, 2)))


def without_noise(model: ModelProto) -> ModelProto:
    """Each distribution shrinks to its mean, and no Dropout trains. It is `model` itself if that has none."""
    if not any(map(is_noisy, model_nodes(model))):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in filter(is_noisy, model_nodes(copy)):
        if is_op(node, *_NORMAL):
            _draw_only(node, attribute(node, "mean", 0.0))
        elif is_op(node, *_UNIFORM):
            _draw_only(node, (attribute(node, "low", 0.0) + attribute(node, "high", 1.0)) / 2)
        else:
            del node.input[1:]
    return copy


def _draw_only(node: NodeProto, number: float) -> None:
    """onnxruntime aborts on a normal distribution of no width, but takes such a uniform one."""
    node.op_type = node.op_type.replace("Normal", "Uniform")
    remove_named(node.attribute, ("mean", "scale", "low", "high"))
    node.attribute.extend(helper.make_attribute(name, float(number)) for name in ("low", "high"))
