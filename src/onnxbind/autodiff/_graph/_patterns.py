"""Chains of nodes whose gradient is better taken as a whole. The forward nodes stay as they are."""

import math

from onnxbind.autodiff._graph._ir import DOUBLE, FLOAT, Node, Value

CHAINS = "onnxbind"
"""The domain of the rules for chains that no operator stands for."""


def recognise(value: Value) -> Value:
    """`value`, or an alias of it that is differentiated by one rule for the chain that it ends."""
    whole = _guarded_softmax(value) or _gelu(value) or _weighted_by_softmax(value)
    return value if whole is None else value.op.alias(value, as_if=whole)


def _weighted_by_softmax(value: Value) -> Node | None:
    """The heart of attention. Its rule makes fewer passes over the weights, which outnumber all else."""
    product = value.made_by("MatMul")
    softmax = product and product[0].made_by("Softmax")
    if not product or not softmax or value.dtype not in (FLOAT, DOUBLE):
        return None
    weights, values = product.operands
    if min(len(weights.shape or ()), len(values.shape or ())) < 2:
        return None
    if softmax.attr("axis") not in (-1, weights.rank - 1):
        return None
    return Node("SoftmaxMatMul", [softmax[0], values, weights], domain=CHAINS, name=product.name)


def _guarded_softmax(value: Value) -> Node | None:
    """Attention zeroes the rows that are wholly masked, where Softmax gave NaN.

    Step by step the gradient would be 0 * NaN. Softmax's own formula is right for the zeroed result.
    """
    where = value.made_by("Where")
    if where is None or where[1].number != 0 or value.shape is None or value.shape != where[2].shape:
        return None
    cast = where[2].made_by("Cast")
    if (softmax := (cast[0] if cast else where[2]).made_by("Softmax")) is None:
        return None
    condition, axis = where[0], softmax.attr("axis") % value.rank - value.rank
    is_nan = condition.made_by("IsNaN")
    if (is_nan and is_nan[0] is where[2]) or condition.rank < -axis or condition.dims[axis] == 1:
        return Node("Softmax", softmax.inputs, softmax.attributes, name=softmax.name, schema=softmax.schema)
    return None


def _factors(value: Value, depth: int = 2) -> tuple[float, list[Value]]:
    """`value` as a number times other values."""
    if (number := value.number) is not None:
        return number, []
    node = value.made_by("Mul", "Div") if depth else None
    if node is None or (node.op_type == "Div" and not node[1].number):
        return 1, [value]
    (left, first), (right, second) = (_factors(operand, depth - 1) for operand in node.operands)
    return left * right if node.op_type == "Mul" else left / right, [*first, *second]


def _gelu(value: Value) -> Node | None:
    """x * (1 + erf(x / sqrt(2))) / 2, in any order. Its own formula needs only x to stay in memory."""
    half, factors = _factors(value)
    if half != 0.5 or len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        terms = total.operands if (total := gate.made_by("Add")) else []
        for one, other in (terms, terms[::-1]) if terms else ():
            if one.number == 1 and (erf := other.made_by("Erf")):
                scale, inner = _factors(erf[0], 1)
                is_scaled = inner == [x] and math.isclose(scale, math.sqrt(0.5), rel_tol=1e-6)
                if is_scaled and x.type == value.type:
                    return Node("Gelu", [x], name=erf.name)
    return None
