"""Element-wise arithmetic, selection and elementary functions, and the undoing of their broadcasting."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from onnxbind.autodiff._graph import DOUBLE, Builder, Gradients, Node, Value, alike, rule


def unbroadcast(gradient: Value, like: Value) -> Value:
    """Sum `gradient` over the axes along which `like` was broadcast to its shape."""
    if gradient.shape is None or like.shape is None:
        return _sum_at_run_time(gradient, like)
    extra = gradient.rank - like.rank
    stretched, doubtful = [], []
    for axis, (own, full) in enumerate(zip(like.shape, gradient.shape[extra:], strict=True)):
        if own == 1 and full != 1:
            stretched.append(axis)
        elif full != 1 and not isinstance(own, int) and not alike(own, full):
            doubtful.append(axis)
    if stretched and extra:
        gradient = gradient.sum([*range(extra), *(extra + axis for axis in stretched)], keep=True)
        gradient = gradient.squeeze(*range(extra))
    else:
        gradient = gradient.sum(range(extra)).sum(stretched, keep=True)
    if not doubtful:
        return gradient
    op = like.op
    sizes = op.ints([like.size(axis) for axis in doubtful])
    axes = op.Compress(op.ints(doubtful), op.Equal(sizes, 1), axis=0)
    return op.ReduceSum(gradient, axes, noop_with_empty_axes=1)


def _sum_at_run_time(gradient: Value, like: Value) -> Value:
    op = like.op
    shape = like.shape_tensor()
    rank = op.Shape(gradient.shape_tensor())
    aligned = op.Concat(op.full(rank - op.Shape(shape), 1, shape), shape, axis=0)
    axes = op.Compress(op.arange(rank), op.Equal(aligned, 1), axis=0)
    return op.ReduceSum(gradient, axes, noop_with_empty_axes=1).reshape(shape)


@rule("Identity", widened=False)
def identity(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy


@rule("Cast", "CastLike")
def cast(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy.cast_like(node[0])


@rule("Add", "Sum")
def addition(op: Builder, node: Node, dy: Value) -> Gradients:
    return [unbroadcast(dy, term) for term in node.operands]


@rule("Mean")
def mean(op: Builder, node: Node, dy: Value) -> Gradients:
    return addition(op, node, dy / len(node.operands))


@rule("Sub")
def sub(op: Builder, node: Node, dy: Value) -> Gradients:
    return unbroadcast(dy, node[0]), -unbroadcast(dy, node[1])


@rule("Mul")
def mul(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b = node.operands
    return unbroadcast(dy * b, a), unbroadcast(dy * a, b)


@rule("Div")
def div(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b = node.operands
    da = dy / b
    # Reusing a/b avoids b*b, which can overflow.
    return unbroadcast(da, a), -unbroadcast(da * node.result, b)


@rule("Mod")
def mod(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b = node.operands
    times = op.Round((a - node.result) / b)  # floor(a / b) can be one off from what the remainder implies.
    return unbroadcast(dy, a), -unbroadcast(dy * times, b)


@rule("Pow")
def power(op: Builder, node: Node, dy: Value) -> Gradients:
    x, given = node.operands
    exponent = given.cast_like(x)
    if exponent.number == 2:
        slope = x * 2
    else:  # x**0 is flat, also at 0, where the formula would give 0 * inf.
        slope = exponent * op.Pow(x, exponent - op.Not(op.Equal(exponent, 0)).cast_like(x))
    by_exponent = node.result * op.Log(x + op.Equal(x, 0).cast_like(x))  # 0**e is flat in e.
    return unbroadcast(dy * slope, x), unbroadcast(dy * by_exponent, given).cast_like(given)


@rule("Max", "Min")
def extremum(op: Builder, node: Node, dy: Value) -> Gradients:
    """Equal winners share the gradient."""
    winners = [op.Equal(value, node.result).cast_like(dy) for value in node.operands]
    share = dy / reduce(add, winners)
    return [unbroadcast(share * won, value) for won, value in zip(winners, node.operands, strict=True)]


@rule("Where")
def where(op: Builder, node: Node, dy: Value) -> Gradients:
    condition, a, b = node.operands
    return None, unbroadcast(op.Where(condition, dy, 0), a), unbroadcast(op.Where(condition, 0, dy), b)


@rule("Clip")
def clip(op: Builder, node: Node, dy: Value) -> Gradients:
    x, low, high = node[0], node.get(1), node.get(2)
    kept = op.Equal(x, node.result)
    d_low = d_high = None
    if low is not None:
        raised = op.Less(x, low) if high is None else op.And(op.Less(x, low), op.LessOrEqual(low, high))
        d_low = unbroadcast(dy.masked(raised), low)
    if high is not None:
        d_high = unbroadcast(dy.masked(op.Greater(x if low is None else op.Max(x, low), high)), high)
    return dy.masked(kept), d_low, d_high


def _cosine(x: Value) -> Value:
    if x.dtype != DOUBLE:
        return x.op.Cos(x)
    half = x.op.Sin(x / 2)  # onnxruntime 1.22 has Sin for doubles, but not Cos.
    return 1 - half * half * 2


# The gradient of each function of one argument, from the builder, x, y and dy.
_ELEMENTARY: dict[str, Callable[[Builder, Value, Value, Value], Value]] = {
    "Abs": lambda op, x, y, dy: dy * op.Sign(x),
    "Acos": lambda op, x, y, dy: -dy / op.Sqrt((1 - x) * (1 + x)),
    "Acosh": lambda op, x, y, dy: dy / (op.Sqrt(x - 1) * op.Sqrt(x + 1)),
    "Asin": lambda op, x, y, dy: dy / op.Sqrt((1 - x) * (1 + x)),
    "Asinh": lambda op, x, y, dy: dy / op.Sqrt(x * x + 1),
    "Atan": lambda op, x, y, dy: dy / (x * x + 1),
    "Atanh": lambda op, x, y, dy: dy / ((1 - x) * (1 + x)),
    "Cos": lambda op, x, y, dy: -dy * op.Sin(x),
    "Cosh": lambda op, x, y, dy: dy * op.Sinh(x),
    "Erf": lambda op, x, y, dy: dy * op.Exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda op, x, y, dy: dy * y,
    "Expm1": lambda op, x, y, dy: dy * op.Exp(x),
    "Log": lambda op, x, y, dy: dy / x,
    "Log1p": lambda op, x, y, dy: dy / (x + 1),
    "Neg": lambda op, x, y, dy: -dy,
    "Reciprocal": lambda op, x, y, dy: -dy * y * y,
    "Sin": lambda op, x, y, dy: dy * _cosine(x),
    "Sinh": lambda op, x, y, dy: dy * op.Cosh(x),
    "Sqrt": lambda op, x, y, dy: dy / (y * 2),
    "Tan": lambda op, x, y, dy: dy * (y * y + 1),
}


@rule(*_ELEMENTARY)
def elementary(op: Builder, node: Node, dy: Value) -> Gradients:
    return _ELEMENTARY[node.op_type](op, node[0], node.result, dy)
