"""Activations, softmax and dropout."""

import math
from collections.abc import Sequence

from onnxbind.autodiff._graph import FLOAT, Builder, Gradients, Node, Value, rule
from onnxbind.autodiff._rules._arithmetic import unbroadcast

_GELU_CUBIC = 0.044715


def relu_gradient(dy: Value, x: Value) -> Value:
    """`x` may be the input or the output."""
    return dy.masked(dy.op.Greater(x, 0))


def leaky_relu_gradient(dy: Value, x: Value, alpha: "Value | float") -> Value:
    passed = relu_gradient(dy, x)
    return passed + (dy - passed) * alpha


def sigmoid_gradient(dy: Value, y: Value) -> Value:
    return dy * y * (1 - y)


def tanh_gradient(dy: Value, y: Value) -> Value:
    return dy * (1 - y * y)


def swish_gradient(dy: Value, x: Value, alpha: float = 1.0) -> Value:
    """Of `x * sigmoid(alpha * x)`."""
    scaled = x * alpha
    gate = dy.op.Sigmoid(scaled)
    return dy * gate * (scaled * (1 - gate) + 1)


def gelu_gradient(dy: Value, x: Value) -> Value:
    """cdf(x) + x * pdf(x). Each node is a pass over a layer's largest tensor, so keep them few."""
    op = dy.op
    scaled = x * math.sqrt(0.5)
    density = op.Exp(-0.5 * math.log(math.tau) - scaled * scaled)
    erf = op.Erf(scaled)
    share = op.HardSigmoid(erf, alpha=0.5, beta=0.5) if x.dtype == FLOAT else erf * 0.5 + 0.5
    return dy * (share + x * density)


def tanh_gelu_gradient(dy: Value, x: Value) -> Value:
    scale, square = math.sqrt(2 / math.pi), x * x
    tanh = dy.op.Tanh(x * (square * (_GELU_CUBIC * scale) + scale))
    inner_slope = square * (3 * _GELU_CUBIC * scale) + scale
    return dy * ((tanh + 1) * ((1 - tanh) * x * inner_slope + 1) * 0.5)


def softmax_gradient(dy: Value, y: Value, axes: Sequence[int]) -> Value:
    return y * (dy - (dy * y).sum(axes, keep=True))


def log_softmax_gradient(dy: Value, y: Value, axes: Sequence[int]) -> Value:
    return dy - dy.op.Exp(y) * dy.sum(axes, keep=True)


def dropout_gradient(dy: Value, mask: Value, ratio: Value | None, training: Value) -> Value:
    op = dy.op
    dropped = op.scalar(0.5, dy) if ratio is None else ratio.cast_like(dy)
    # Outside training the mask is all true, so only the scale depends on the mode.
    return dy.masked(mask) / (1 - dropped.masked(training))


@rule("Relu")
def relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return relu_gradient(dy, node.result)  # The output stays in memory for the next layer anyway.


@rule("LeakyRelu")
def leaky_relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return leaky_relu_gradient(dy, node[0], node.attr("alpha"))


@rule("PRelu")
def prelu(op: Builder, node: Node, dy: Value) -> Gradients:
    x, slope = node.operands
    return leaky_relu_gradient(dy, x, slope), unbroadcast(dy * op.Min(x, 0), slope)


@rule("ThresholdedRelu")
def thresholded_relu(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy.masked(op.Greater(node[0], node.attr("alpha")))


@rule("Shrink")
def shrink(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy.masked(op.Greater(op.Abs(node[0]), node.attr("lambd")))


@rule("Elu", "Selu")
def elu(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    slope = op.Exp(op.Min(x, 0)) * node.attr("alpha")
    return leaky_relu_gradient(dy, x, slope) * float(node.attr("gamma", 1))


@rule("Celu")
def celu(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy * op.Exp(op.Min(node[0], 0) / node.attr("alpha"))


@rule("Sigmoid")
def sigmoid(op: Builder, node: Node, dy: Value) -> Gradients:
    return sigmoid_gradient(dy, node.result)


@rule("Tanh")
def tanh(op: Builder, node: Node, dy: Value) -> Gradients:
    return tanh_gradient(dy, node.result)


@rule("HardSigmoid")
def hard_sigmoid(op: Builder, node: Node, dy: Value) -> Gradients:
    y = node.result
    return dy.masked(op.And(op.Greater(y, 0), op.Less(y, 1))) * float(node.attr("alpha"))


@rule("HardSwish")
def hard_swish(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    curved = (x / 3 + 0.5).masked(op.Less(op.Abs(x), 3))
    return dy * (curved + op.GreaterOrEqual(x, 3).cast_like(x))


@rule("Softplus")
def softplus(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy * op.Sigmoid(node[0])


@rule("Softsign")
def softsign(op: Builder, node: Node, dy: Value) -> Gradients:
    divisor = op.Abs(node[0]) + 1
    return dy / divisor / divisor


@rule("Mish")
def mish(op: Builder, node: Node, dy: Value) -> Gradients:
    x = node[0]
    gate = op.Tanh(op.Softplus(x))
    return dy * (gate + tanh_gradient(x * op.Sigmoid(x), gate))


@rule("Swish")
def swish(op: Builder, node: Node, dy: Value) -> Gradients:
    return swish_gradient(dy, node[0], node.attr("alpha"))


@rule("Gelu")
def gelu(op: Builder, node: Node, dy: Value) -> Gradients:
    formula = tanh_gelu_gradient if node.attr("approximate") == "tanh" else gelu_gradient
    return formula(dy, node[0])


@rule("Softmax")
def softmax(op: Builder, node: Node, dy: Value) -> Gradients:
    return softmax_gradient(dy, node.result, [node.attr("axis")])


@rule("LogSoftmax")
def log_softmax(op: Builder, node: Node, dy: Value) -> Gradients:
    return log_softmax_gradient(dy, node.result, [node.attr("axis")])


@rule("Dropout", settings=(1,))
def dropout(op: Builder, node: Node, dy: Value) -> Gradients:
    return dropout_gradient(dy, op.output(node, 1), node.get(1), node[2]) if node.is_random else dy
