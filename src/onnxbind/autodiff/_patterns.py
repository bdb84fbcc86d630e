"""Chains of nodes whose gradient is better taken as a whole. The forward nodes stay as they are."""

from onnxbind.autodiff._builder import Builder
from onnxbind.autodiff._node import Node
from onnxbind.autodiff._value import Value


def recognise(op: Builder, value: Value) -> Value:
    """`value`, or an alias of it that is differentiated by one rule for the chain that it ends."""
    whole = _guarded_softmax(op, value)
    return value if whole is None else op.alias(value, as_if=whole)


def _made_by(value: Value, *op_types: str) -> Node | None:
    node = value.producer
    return node if node is not None and not node.domain and node.op_type in op_types else None


def _guarded_softmax(op: Builder, value: Value) -> Node | None:
    """Attention zeroes the rows that are wholly masked, where Softmax gave NaN.

    Step by step the gradient would be 0 * NaN. Softmax's own formula is right for the zeroed result.
    """
    where = _made_by(value, "Where")
    softmax = where and where[1].number == 0 and _made_by(where[2], "Softmax")
    if not where or not softmax or value.shape is None or value.shape != where[2].shape:
        return None
    condition, axis = where[0], softmax.attr("axis") % value.rank - value.rank
    is_nan = _made_by(condition, "IsNaN")
    if (is_nan and is_nan[0] is where[2]) or condition.rank < -axis or condition.dims[axis] == 1:
        return Node("Softmax", softmax.inputs, softmax.attributes, name=softmax.name, schema=softmax.schema)
    return None
