"""The backward walk: from the cotangents of some values to the gradients of others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

import attrs

from onnxbind._util import and_more, printable
from onnxbind.autodiff._graph import (
    DOUBLE,
    FLOAT,
    Builder,
    GradientRule,
    Node,
    Type,
    Value,
    blocks_gradient,
    carries_gradient,
    rule_for,
)
from onnxbind.errors import UnsupportedError

_MOST_NAMED = 5

Seeds = Iterable[tuple[Value | None, Value | None]]


def backward(
    op: Builder, nodes: Sequence[Node], seeds: Seeds, targets: Sequence[Value]
) -> list[Value | None]:
    """The gradient of each target through `nodes`, given pairs of a value and its cotangent.

    It is None for a target that the seeded values do not vary with. Cotangents and gradients have the
    widened element type of their values.
    """
    cotangents: defaultdict[Value, list[Value]] = defaultdict(list)
    for value, cotangent in seeds:
        if value is not None and cotangent is not None:
            cotangents[value].append(typed_like(op, cotangent, value))
    active = _varying_with(nodes, targets)
    path = _leading_to(nodes, set(cotangents), active)
    _require_rules(path, op)

    def total(value: Value | None) -> Value | None:
        if value is None or not cotangents[value]:
            return None
        if value.type.container is not None and len(cotangents[value]) > 1:
            raise UnsupportedError(printable(f"the sequence {value.name!r} is used more than once"))
        return reduce(add, cotangents[value])

    for node, rule in zip(path, filter(None, map(rule_for, path)), strict=True):
        sources = node.dependencies_by_position()
        wanted = [value in active for value in sources]
        if not any(cotangents[value] for value in node.results):
            continue
        _refuse_settings(node, rule, wanted)
        with op.working_on(node, "grad"):
            given = [total(value) for value in node.outputs]
            while given[-1] is None:
                given.pop()
            gradients = rule.formula(op, _view(op, node, rule, active, given[-1]), *given)
            listed = [gradients] if isinstance(gradients, Value) else gradients
            for value, gradient in zip(sources, listed, strict=False):
                if value is not None and gradient is not None and value in active:
                    cotangents[value].append(typed_like(op, gradient, value))
    return [total(target) for target in targets]


def pull_back(
    op: Builder,
    function: Callable[..., Value | Sequence[Value | None]],
    inputs: Sequence[Value],
    *cotangents: Value | None,
) -> list[Value | None]:
    """The gradients of `function(*inputs)`. Only the part of it that they read stays in the graph."""
    handles = [op.variable(value) for value in inputs]
    start = len(op.scope.nodes)
    outputs = function(*handles)
    seeds = zip([outputs] if isinstance(outputs, Value) else outputs, cotangents, strict=False)
    return backward(op, op.scope.nodes[start:], seeds, handles)


def reaching(nodes: Sequence[Node], targets: Sequence[Value], ends: Sequence[Value]) -> set[Value]:
    """Those of `targets` that any of `ends` varies with."""
    path = _leading_to(nodes, set(ends), _varying_with(nodes, targets))
    return {*ends, *(value for node in path for value in node.dependencies())}.intersection(targets)


def _varying_with(nodes: Sequence[Node], targets: Sequence[Value]) -> set[Value]:
    active = {target for target in targets if target.may_be_floating}
    for node in nodes:
        active.update([value for value in node.results if carries_gradient(node, value, active.__contains__)])
    return active


def _leading_to(nodes: Sequence[Node], ends: set[Value], active: set[Value]) -> list[Node]:
    """The nodes between the targets and `ends`, last first."""
    path = []
    ends = ends & active
    for node in reversed(nodes):
        if not ends.isdisjoint(node.results) and not blocks_gradient(node):
            sources = active.intersection(node.dependencies())
            if sources:
                path.append(node)
                ends |= sources
    return path


def _require_rules(path: Sequence[Node], op: Builder) -> None:
    missing = {node.key: node for node in path if rule_for(node) is None}
    if missing:
        first = list(missing.values())[::-1][:_MOST_NAMED]
        names = ", ".join(f"{node.label} of opset {op.versions.get(node.domain)}" for node in first)
        more = and_more(len(missing) - len(first), " {} operators")
        raise UnsupportedError(f"no gradient rule for {names}{more}")


def _refuse_settings(node: Node, rule: GradientRule, wanted: Sequence[bool]) -> None:
    for index in rule.settings:
        if index < len(wanted) and wanted[index]:
            name = node.schema.inputs[index].name if node.schema else index
            raise UnsupportedError(f"no gradient rule for input {name!r} of {node.label}")


def _view(op: Builder, node: Node, rule: GradientRule, active: set[Value], cotangent: Value) -> Node:
    """`node` as its rule is shown it."""

    def shown(value: Value) -> Value:
        if value in active and not value.may_be_floating:  # A quantised number.
            return value.cast(FLOAT)
        return op.widen(value)

    wanted = [value in active for value in node.dependencies_by_position()]
    view = attrs.evolve(node, wanted=wanted, original=node)
    if rule.widened:
        view.inputs = [value and shown(_expanded_again(op, value, cotangent)) for value in node.inputs]
        view.outputs = [value and shown(value) for value in node.outputs]
    return view


def _expanded_again(op: Builder, value: Value, cotangent: Value) -> Value:
    """Frozen quantised weights are made real once more, so the forward pass need not keep its floats."""
    node = value.producer
    if value.active or node is None or node.virtual or not value.may_be_floating:
        return value
    if node.op_type == "DequantizeLinear":
        inputs = [node[0], node[1].after(cotangent), *node.inputs[2:]]
    elif value.made_by("Cast", "Reshape", "Transpose"):
        inputs = [_expanded_again(op, node[0], cotangent), *node.inputs[1:]]
    else:
        return value
    if inputs == node.inputs:
        return value
    return op.add(attrs.evolve(node, inputs=inputs, outputs=[]), [value.type])[0] or value


def typed_like(op: Builder, gradient: Value, value: Value) -> Value:
    """A gradient has the widened type of its value, whatever inference made of the nodes that compute it."""
    if value.dtype:
        gradient = gradient.cast(DOUBLE if value.dtype == DOUBLE else FLOAT)
    if value.shape is None or gradient.shape == value.shape:
        return gradient
    return op.alias(gradient, Type(gradient.dtype, value.shape))
