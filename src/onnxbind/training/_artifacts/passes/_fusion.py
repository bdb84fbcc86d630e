"""Rewriting a forward graph into an equal one whose gradient is cheaper."""

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxbind.graphs import attribute, is_op, operand, pool_before_relu, remove_unused_nodes
from onnxbind.training._artifacts._view import GraphView


def fuse(model: ModelProto) -> None:
    """Rewrite the main graph in place; its outputs keep their meaning."""
    pool_before_relu(model.graph)
    view = GraphView(model)
    for node in view.nodes:
        fused = _layer_norm(view, node)
        if fused is not None:
            node.CopyFrom(fused)
    remove_unused_nodes(model.graph)


def _layer_norm(view: GraphView, last: NodeProto) -> NodeProto | None:
    """The one node for `standardised * scale + bias`, if `last` ends that chain."""
    addition = _with_vector(view, last, "Add")
    if addition is None:
        return None
    scaled, bias = addition
    product = _with_vector(view, _inner_step(view, scaled, "Mul"), "Mul")
    if product is None:
        return None
    standardised, scale = product
    ratio = _inner_step(view, standardised, "Div")
    if ratio is None:
        return None
    centred, deviation = ratio.input
    difference = _inner_step(view, centred, "Sub", uses=2)
    epsilon = _epsilon_of(view, deviation, centred)
    if difference is None or not epsilon:
        return None
    x, mean = difference.input
    if _averaged(view, mean) != x:
        return None
    return helper.make_node("LayerNormalization", [x, scale, bias], last.output, last.name, epsilon=epsilon)


def _epsilon_of(view: GraphView, deviation: str, centred: str) -> float | None:
    """The epsilon, if `deviation` is `sqrt(mean(centred^2) + epsilon)`."""
    root = _inner_step(view, deviation, "Sqrt")
    if root is None:
        return None
    padded = _inner_step(view, root.input[0], "Add")
    if padded is None:
        return None
    power = _inner_step(view, _averaged(view, padded.input[0]), "Pow")
    if power is None or power.input[0] != centred or view.number(power.input[1]) != 2:
        return None
    return view.number(padded.input[1])


def _inner_step(view: GraphView, name: str, op_type: str, uses: int = 1) -> NodeProto | None:
    """The `op_type` node that makes `name`, if only the chain's own `uses` refer to that."""
    if view.uses[name] != uses:
        return None
    return view.made_by(name, op_type)


def _averaged(view: GraphView, name: str) -> str:
    """The value of which `name` is the mean along the last axis, kept; empty if there is none."""
    node = _inner_step(view, name, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1):
        return ""
    if attribute(node, "axes") != [-1] and view.number(operand(node, 1)) != -1:
        return ""
    return node.input[0]


def _with_vector(view: GraphView, node: NodeProto | None, op_type: str) -> tuple[str, str] | None:
    """The operands of a commutative node, with the one that is a float vector last."""
    if node is None or not is_op(node, op_type):
        return None
    for value, vector in (node.input, node.input[::-1]):
        if _is_float_vector(view, view.before(vector, "Identity")):
            return value, vector
    return None


def _is_float_vector(view: GraphView, name: str) -> bool:
    """A parameter is an input here, and any other weight an initializer."""
    if name in view.initializers:
        code = view.initializers[name].data_type
        sizes = list(view.initializers[name].dims)
    elif name in view.inputs:
        code = view.inputs[name].type.tensor_type.elem_type
        sizes = [dim.dim_value for dim in view.inputs[name].type.tensor_type.shape.dim]
    else:
        return False
    return code == TensorProto.FLOAT and len(sizes) == 1 and sizes[0] > 1
