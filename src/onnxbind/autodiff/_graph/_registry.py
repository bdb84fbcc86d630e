"""Which operators have a gradient, and where each gets it from."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, TypeVar

import attrs

from onnxbind.autodiff._graph._ir import LEVELS, Node, Type, Value
from onnxbind.errors import UnsupportedError
from onnxbind.graphs import standard_domain

CONTRIB = "com.microsoft"
"""The domain of onnxruntime's own operators."""

OperatorKey: TypeAlias = tuple[str, str]
"""A domain and an operator's name."""
Gradients: TypeAlias = Value | Sequence[Value | None]
"""One gradient for each input, in order; None, or none at all, for an input that the result ignores."""
Outputs: TypeAlias = Value | Sequence[Value | None] | None
Expansion: TypeAlias = Callable[..., Outputs]
"""`(op, node)` gives the outputs of `node` from simpler operators, or None to leave it as it is."""

_Function = TypeVar("_Function", bound=Callable[..., object])


@attrs.frozen
class GradientRule:
    """A gradient formula, with the options that `rule` describes."""

    formula: Callable[..., Gradients]
    settings: Collection[int] = ()
    widened: bool = True
    quantizes: bool = False


RULES: dict[OperatorKey, GradientRule] = {}
EXPANSIONS: dict[OperatorKey, Expansion] = {}
OUTPUT_TYPES: dict[OperatorKey, Callable[[Node], Sequence[Type]]] = {}
"""Type inference for operators that onnx does not know."""

_FLAT = """
ArgMax ArgMin Bernoulli Ceil Equal EyeLike Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual
Multinomial NonMaxSuppression NonZero OptionalHasElement RandomNormalLike RandomUniformLike Round
SequenceLength Shape Sign Size
"""
CONSTANT_ALMOST_EVERYWHERE = frozenset(_FLAT.split())
"""Operators whose true gradient is zero. Any other without a rule is an error."""


def rule(
    *op_types: str,
    domain: str = "",
    output_like: int | None = None,
    settings: Collection[int] = (),
    widened: bool = True,
    quantizes: bool = False,
) -> Callable[[_Function], _Function]:
    """A decorator that registers a gradient formula for the whole process, in place of any earlier one.

    The formula is called as `formula(op, node, *cotangents)`, with one cotangent for each output up to the
    last that has one, and None for an output before it that has none. `op` is a `Builder`, `node` a
    `Node`, and a cotangent a `Value`. The formula returns the gradient of each input in order, with None for
    an input that has none.

    Args:
        op_types: The operators that it is the formula of.
        domain: Their domain.
        output_like: The position of an input whose type and shape the first output has. Without it, the
            output of an operator that onnx does not know has the type that the model declares.
        settings: The positions of inputs that it has no formula for. Asking for their gradient is an error.
        widened: Whether it sees float16 and narrower values as float32.
        quantizes: Whether integer outputs stand for real numbers, and so pass a gradient on.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise TypeError('rule takes the names of operators, as in @rule("Inverse", domain="com.microsoft")')

    def register(formula: _Function) -> _Function:
        for key in _keys(domain, op_types):
            RULES[key] = GradientRule(formula, settings, widened, quantizes)  # type: ignore[arg-type]
            EXPANSIONS.pop(key, None)
            if output_like is not None:
                OUTPUT_TYPES[key] = lambda node: [node[output_like].type]
        return formula

    return register


def expansion(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Register a spelling in differentiable operators, which replaces the node where it needs a gradient.

    It also tells the output types of an operator that onnx does not know.
    """

    def register(expand: _Function) -> _Function:
        EXPANSIONS.update(dict.fromkeys(_keys(domain, op_types), expand))  # type: ignore[arg-type]
        return expand

    return register


def output_types(*op_types: str, domain: str) -> Callable[[_Function], _Function]:
    """Register a function from a node to the types of its outputs."""

    def register(infer: _Function) -> _Function:
        OUTPUT_TYPES.update(dict.fromkeys(_keys(domain, op_types), infer))  # type: ignore[arg-type]
        return infer

    return register


def _keys(domain: str, op_types: Sequence[str]) -> list[OperatorKey]:
    return [(standard_domain(domain), op_type) for op_type in op_types]


def rule_for(node: Node) -> GradientRule | None:
    return node.own_rule or RULES.get(node.key)


def blocks_gradient(node: Node) -> bool:
    return not node.domain and node.op_type in CONSTANT_ALMOST_EVERYWHERE and node.key not in RULES


def carries_gradient(node: Node, output: Value, is_active: Callable[[Value], bool]) -> bool:
    """Whether `output` of `node` varies with an active input.

    An integer varies if it is a quantised number. So does one that comes out of an operator without a
    rule: the walk then reports that operator, where it would otherwise give a zero gradient without a word.
    """
    if blocks_gradient(node) or not (output.may_be_floating or output.dtype in LEVELS):
        return False
    sources = [value for value in node.dependencies() if is_active(value)]
    found = rule_for(node)
    if output.may_be_floating or found is None or found.quantizes:
        return bool(sources)
    return any(not value.may_be_floating for value in sources)


def require_known(node: Node, inputs: int, attributes: str) -> None:
    """Refuse a node with more than `inputs` inputs, or an attribute that the string does not name.

    onnxruntime adds both to its operators without giving them a new version.
    """
    for name in node.attributes.keys() - attributes.split():
        raise UnsupportedError(f"its attribute {name!r} is not supported")
    for index in range(inputs, len(node.inputs)):
        if node.get(index) is not None:
            raise UnsupportedError(f"its input {index} is not supported")
