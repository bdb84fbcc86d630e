"""Which operators have a gradient, and where each gets it from."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, TypeVar

import attrs

from onnxbind.autodiff._node import Node
from onnxbind.autodiff._value import Value

Gradients: TypeAlias = Value | Sequence[Value | None]
"""One gradient for each input, in order; None, or none at all, for an input that the result ignores."""
Expansion: TypeAlias = Callable[..., Value | Sequence[Value | None] | None]
"""`(op, node)` gives the outputs of `node` from simpler operators, or None to leave it as it is."""

_Function = TypeVar("_Function", bound=Callable[..., object])


@attrs.frozen
class Rule:
    """`formula(op, node, *cotangents)` gets one cotangent for each output, up to the last that has one.

    It has no formula for the inputs at the positions `settings`. Unless `widened` is false, it sees
    float16 and narrower values as float32.
    """

    formula: Callable[..., Gradients]
    settings: Collection[int] = ()
    widened: bool = True


RULES: dict[str, Rule] = {}
EXPANSIONS: dict[str, Expansion] = {}

_FLAT = """
ArgMax ArgMin Bernoulli Ceil Equal EyeLike Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual
Multinomial NonMaxSuppression NonZero OptionalHasElement RandomNormalLike RandomUniformLike Round
SequenceLength Shape Sign Size
"""
CONSTANT_ALMOST_EVERYWHERE = frozenset(_FLAT.split())
"""Operators whose true gradient is zero. Any other without a rule is an error."""


def rule(
    *op_types: str, settings: Collection[int] = (), widened: bool = True
) -> Callable[[_Function], _Function]:
    """Register the gradient formula of operators of the default domain."""

    def register(formula: _Function) -> _Function:
        RULES.update(dict.fromkeys(op_types, Rule(formula, settings, widened)))  # type: ignore[arg-type]
        return formula

    return register


def expansion(*op_types: str) -> Callable[[_Function], _Function]:
    """Register a spelling in differentiable operators, which replaces the node where it needs a gradient."""

    def register(expand: _Function) -> _Function:
        EXPANSIONS.update(dict.fromkeys(op_types, expand))  # type: ignore[arg-type]
        return expand

    return register


def rule_for(node: Node) -> Rule | None:
    return None if node.domain else RULES.get(node.op_type)


def blocks_gradient(node: Node) -> bool:
    return not node.domain and node.op_type in CONSTANT_ALMOST_EVERYWHERE


def carries_gradient(node: Node, output: Value, is_active: Callable[[Value], bool]) -> bool:
    """Whether `output` of `node` varies with an active input.

    An integer that comes out of an operator without a rule, such as QuantizeLinear, counts as varying:
    the walk then reports that operator, where it would otherwise give a zero gradient without a word.
    """
    if blocks_gradient(node):
        return False
    sources = [value for value in node.dependencies() if is_active(value)]
    if output.may_be_floating or rule_for(node) is None:
        return bool(sources)
    return any(not value.may_be_floating for value in sources)
