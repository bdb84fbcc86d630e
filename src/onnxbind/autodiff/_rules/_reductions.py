"""Reductions, and running sums and products."""

from collections.abc import Callable

import attrs

from onnxbind.autodiff._graph import Builder, Gradients, Node, Value, items, product, rule

Total = Callable[[Value], Value]


def share_among_winners(dy: Value, x: Value, y: Value, total: Total) -> Value:
    """Of a maximum or minimum `y`, which equal elements share. `total` sums what was reduced together."""
    won = x.op.Equal(x, y).cast_like(dy)
    return won * (dy / total(won))


def norm_slope(x: Value, norm: Value, p: int) -> tuple[Value, Value]:
    """The derivative of a p-norm by its elements `x`, as a factor from each. It is 0 where the norm is."""
    op = x.op
    if p == 1:
        return op.scalar(1, x), op.Sign(x)
    inverse = op.Where(op.Equal(norm, 0), 0, 1 / norm)
    if p == 2:
        return inverse, x
    return op.Pow(inverse, p - 1), op.Sign(x) * op.Pow(op.Abs(x), p - 1)


@attrs.frozen
class _Reduction:
    """A reducing node, with its result and cotangent shaped to broadcast against its input."""

    node: Node
    x: Value
    y: Value
    dy: Value

    @classmethod
    def of(cls, op: Builder, node: Node, dy: Value) -> "_Reduction":
        x, y, axes = node[0], node.result, node.get(1)
        if not node.attr("keepdims") and axes is not None and items(axes) != []:
            y, dy = op.Unsqueeze(y, axes), op.Unsqueeze(dy, axes)
        return cls(node, x, y, dy)

    def again(self, op_type: str, value: Value) -> Value:
        """Another reduction over the same axes, which are kept."""
        noop = self.node.attr("noop_with_empty_axes") or None
        return value.op.call(op_type, value, self.node.get(1), noop_with_empty_axes=noop)[0]

    def total(self, value: Value) -> Value:
        return self.again("ReduceSum", value)

    def count(self) -> Value:
        """How many elements went into each result."""
        op, axes = self.x.op, self.node.get(1)
        if axes is not None and axes.integers:
            return op.count(product(self.x.size(axis) for axis in axes.integers), self.dy)
        return (op.Size(self.x) // op.Max(op.Size(self.dy), 1)).cast_like(self.dy)


def _product(r: _Reduction) -> Value:
    """The product of the other elements, without dividing by a zero."""
    zero = r.x.op.Equal(r.x, 0).cast_like(r.x)
    nonzero = r.x + zero
    others_nonzero = r.x.op.Equal(r.total(zero), zero)
    return (r.dy * r.again("ReduceProd", nonzero) / nonzero).masked(others_nonzero)


def _log_sum_exp(r: _Reduction) -> Value:
    # exp(x - y) would carry the rounding error of y, which is large when x is.
    weights = r.x.op.Exp(r.x - r.again("ReduceMax", r.x))
    return weights * (r.dy / r.total(weights))


_FORMULAS: dict[str, Callable[[_Reduction], Value]] = {
    "ReduceL1": lambda r: r.dy * r.x.op.Sign(r.x),
    "ReduceL2": lambda r: r.dy * norm_slope(r.x, r.y, 2)[0] * r.x,
    "ReduceLogSum": lambda r: (r.dy / r.total(r.x)).expand_like(r.x),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda r: share_among_winners(r.dy, r.x, r.y, r.total),
    "ReduceMean": lambda r: (r.dy / r.count()).expand_like(r.x),
    "ReduceMin": lambda r: share_among_winners(r.dy, r.x, r.y, r.total),
    "ReduceProd": _product,
    "ReduceSum": lambda r: r.dy.expand_like(r.x),
    "ReduceSumSquare": lambda r: r.dy * 2 * r.x,
}


@rule(*_FORMULAS)
def reduction(op: Builder, node: Node, dy: Value) -> Gradients:
    return _FORMULAS[node.op_type](_Reduction.of(op, node, dy))


@rule("CumSum")
def cumulative_sum(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.CumSum(dy, node[1], exclusive=node.attr("exclusive"), reverse=1 - node.attr("reverse"))


@rule("CumProd")
def cumulative_product(op: Builder, node: Node, dy: Value) -> Gradients:
    """Before the first zero this divides the products. At it, it takes them with that zero left out."""
    x, axis = node.operands
    exclusive, reverse = node.attr("exclusive"), node.attr("reverse")
    zero = op.Equal(x, 0).cast_like(x)
    zeros_so_far = op.CumSum(zero, axis, reverse=reverse)
    first_zero = zero.masked(op.Equal(zeros_so_far, 1))

    def over_later(products: Value) -> Value:
        return op.CumSum(dy * products, axis, exclusive=exclusive, reverse=1 - reverse)

    skipping = op.CumProd(x + first_zero, axis, exclusive=exclusive, reverse=reverse)
    return over_later(node.result) / (x + zero) + over_later(skipping) * first_zero
