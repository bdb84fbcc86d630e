"""A copy of a model that draws no random numbers.

Noise hides what an output depends on. A model exported in training mode has both a Dropout, and a
BatchNormalization that mixes its rows.
"""

from collections.abc import Callable

from onnx import GraphProto, ModelProto, NodeProto, helper

from onnxbind.graphs import attribute, computed_from, is_op, model_nodes, nested_nodes, operand, remove_named

_NORMAL = ("RandomNormal", "RandomNormalLike")
_UNIFORM = ("RandomUniform", "RandomUniformLike")
# No attribute takes the chance out of these.
_DRAWING = ("Multinomial", "Bernoulli")


def noisy_values(graph: GraphProto) -> set[str]:
    """The values that depend on noise which `without_noise` takes out."""
    return _values_after(graph, _is_noisy)


def drawn_values(graph: GraphProto) -> set[str]:
    """The values that stay random without that noise."""
    return _values_after(graph, lambda node: is_op(node, *_DRAWING))


def _values_after(graph: GraphProto, is_source: Callable[[NodeProto], bool]) -> set[str]:
    sources = [
        name for node in graph.node if any(map(is_source, nested_nodes([node]))) for name in node.output
    ]
    return computed_from(graph, sources) if sources else set()


def _is_noisy(node: NodeProto) -> bool:
    return is_op(node, *_NORMAL, *_UNIFORM) or (is_op(node, "Dropout") and bool(operand(node, 2)))


def without_noise(model: ModelProto) -> ModelProto:
    """Each distribution shrinks to its mean, and no Dropout trains. It is `model` itself if that has none."""
    if not any(map(_is_noisy, model_nodes(model))):
        return model
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in filter(_is_noisy, model_nodes(copy)):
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
