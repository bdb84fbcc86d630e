"""The operators of `ai.onnx.preview.training`, which runtimes do not load, spelt in standard ones."""

from collections.abc import Callable, Sequence
from functools import partial

from onnx import ModelProto

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import Builder, Node, Reader, Value, write_model
from onnxbind.graphs import dependencies

DOMAIN = "ai.onnx.preview.training"

# From the node, the rate, the number of updates so far, a weight, its gradient and its state.
_Update = Callable[..., list[Value]]


def lower_training_operators(model: ModelProto) -> ModelProto:
    """A copy of `model` without Adagrad, Adam, Momentum and Gradient."""

    def gradient(op: Builder, node: Node) -> list[Value]:
        return _gradient(reader, node)

    replacements = {
        (DOMAIN, "Adagrad"): partial(_optimizer, _adagrad, 3),
        (DOMAIN, "Adam"): partial(_optimizer, _adam, 4),
        (DOMAIN, "Momentum"): partial(_optimizer, _momentum, 3),
    }
    reader = Reader(model, replacements={**replacements, (DOMAIN, "Gradient"): gradient})
    reader.read_graph()
    return write_model(reader, {item.name: reader.values[item.name] for item in model.graph.output})


def _gradient(reader: Reader, node: Node) -> list[Value]:
    """The part of the graph from `xs` and `zs` to `y` is read again, at the values that the node is given."""
    xs, zs, y = node.attr("xs"), node.attr("zs", []), node.attr("y")
    variables, fixed = node.operands[: len(xs)], node.operands[len(xs) :]

    def evaluate(*values: Value) -> Value:
        names = {**reader.values, **dict(zip([*xs, *zs], [*values, *fixed], strict=True))}
        reader.read(dependencies(reader.model.graph, [y], {*xs, *zs})[0], names, reader.version)
        return reader.op.ReduceSum(reader.op.widen(names[y]), keepdims=0)

    one = reader.op.widen(evaluate(*variables)).full_like(1)
    found = pull_back(reader.op, evaluate, variables, one)
    pairs = zip(found, variables, strict=True)
    return [value.cast_like(x) if value else x.full_like(0) for value, x in pairs]


def _optimizer(update: _Update, width: int, op: Builder, node: Node) -> Sequence[Value]:
    """The inputs are all the weights, then all their gradients, and so on; the outputs likewise."""
    rate, count, *tensors = node.operands
    weights = len(tensors) // width
    results = []
    for x, gradient, *state in (tensors[at::weights] for at in range(weights)):
        regularized = gradient + x * node.attr("norm_coefficient")
        results.append(update(node, rate.cast_like(x), count.cast_like(x), x, regularized, *state))
    return [value for column in zip(*results, strict=True) for value in column]


def _adagrad(node: Node, rate: Value, count: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
    squares = squares + gradient * gradient
    rate = rate / (count * node.attr("decay_factor") + 1)
    return [x - rate * gradient / (x.op.Sqrt(squares) + node.attr("epsilon")), squares]


def _adam(
    node: Node, rate: Value, count: Value, x: Value, gradient: Value, mean: Value, squares: Value
) -> list[Value]:
    op, alpha, beta = x.op, node.attr("alpha"), node.attr("beta")
    mean = mean * alpha + gradient * (1 - alpha)
    squares = squares * beta + gradient * gradient * (1 - beta)
    steps = op.Max(count, 1)
    correction = op.Sqrt(1 - op.Pow(beta, steps)) / (1 - op.Pow(alpha, steps))
    rate = rate * op.Where(op.Greater(count, 0), correction, 1)
    x = x - rate * mean / (op.Sqrt(squares) + node.attr("epsilon"))
    return [x * (1 - node.attr("norm_coefficient_post")), mean, squares]


def _momentum(
    node: Node, rate: Value, count: Value, x: Value, gradient: Value, velocity: Value
) -> list[Value]:
    op, alpha = x.op, node.attr("alpha")
    beta = op.Where(op.Greater(count, 0), op.scalar(node.attr("beta"), x), 1)
    velocity = velocity * alpha + gradient * beta
    direction = gradient + velocity * alpha if node.attr("mode") == "nesterov" else velocity
    return [x - rate * direction, velocity]
