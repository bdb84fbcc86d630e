"""Rewriting the branches of an If and the bodies of loops, where all rows take the same way through them."""

from collections.abc import Sequence

import attrs
import numpy as np
from onnx import GraphProto, NodeProto

from onnxbind.editing._batch._moves import Batched
from onnxbind.editing._batch._nodes import Obstacle, Scope
from onnxbind.editing._batch._trace import Trace
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import attribute, declared_dims, is_op, set_attribute

_BRANCHES = ("then_branch", "else_branch")
_CARRIED = 2  # A Loop and its body take a count and a condition before what they carry.


def rewrite_with_body(scope: Scope, place: int, node: NodeProto) -> bool:
    """False if the node has to run for each row alone."""
    try:
        if is_op(node, "If"):
            return _rewrite_if(scope, place, node)
        if is_op(node, "SequenceMap"):
            return _rewrite_map(scope, place, node)
        return is_op(node, "Loop") and _rewrite_loop(scope, place, node)
    except OnnxBindError:  # A body that the traced call does not reach may fail on its values.
        return False


def _rewrite_if(scope: Scope, place: int, node: NodeProto) -> bool:
    is_static = scope.mover.is_static
    is_by_row = node.input[0] in scope.batched
    taken = _BRANCHES[0 if scope.trace.values[node.input[0]] else 1]
    names = [taken] if is_static and not is_by_row else sorted(_BRANCHES, key=lambda name: name != taken)
    traces = [scope.trace.of_body(place, name, {}) for name in names]
    shapes = [[trace.shapes.get(name) for name in _outputs(trace)] for trace in traces]
    if is_by_row:
        if shapes[0] != shapes[1]:
            raise Obstacle(node, "gives a shape that depends on the values of a row")
        return False
    branches = [scope.inner(trace, is_static=is_static) for trace in traces]
    for branch in branches:
        branch.rewrite()
    places = []
    for index, name in enumerate(node.output):
        results = (branch.batched.get(_outputs(branch.trace)[index]) for branch in branches)
        result = next(filter(None, results), None)
        if result is not None and shapes[0][index] != shapes[-1][index]:
            result = Batched(name, ())  # Only the first axis is in both shapes.
        if result is not None:
            scope.define(name, *result.place, is_astray=result.is_astray)
        places.append(result)
    for name, branch in zip(names, branches, strict=True):
        set_attribute(node, name, _finished(node, name, branch, places))
    scope.mover.build.nodes.append(node)
    return True


def _rewrite_map(scope: Scope, place: int, node: NodeProto) -> bool:
    names = [value.name for value in attribute(node, "body").input]
    given = [scope.trace.values[name] for name in node.input]
    first = [next(iter(value), None) if isinstance(value, list) else value for value in given]
    body = scope.inner(
        scope.trace.of_body(place, "body", dict(zip(names, first, strict=True))), is_static=False
    )
    for name, outer in zip(names, node.input, strict=True):
        if outer in scope.batched:
            body.batched[name] = attrs.evolve(scope.batched[outer], name=name)
    body.rewrite()
    results = [body.batched.get(name) for name in _outputs(body.trace)]
    set_attribute(node, "body", _finished(node, "body", body, results))
    scope.mover.build.nodes.append(node)
    for name, value in zip(node.output, results, strict=True):
        if value is not None:
            scope.define(name, *value.place, is_astray=value.is_astray)
    return True


def _rewrite_loop(scope: Scope, place: int, node: NodeProto) -> bool:
    if any(name in scope.batched for name in node.input[:_CARRIED]):
        return _by_row_unless_it_gathers(node)
    inputs = attribute(node, "body").input
    count, condition = (tuple(1 for _ in declared_dims(value.type)) for value in inputs[:_CARRIED])
    first = [np.zeros(count, np.int64), np.ones(condition, bool)]
    first += [scope.trace.values[name] for name in node.input[_CARRIED:]]
    names = [value.name for value in inputs]
    trace = scope.trace.of_body(place, "body", dict(zip(names, first, strict=True)))
    carried = [scope.batched.get(name) for name in node.input[_CARRIED:]]
    body = _settled_body(scope, trace, names[_CARRIED:], carried)
    goes_on, *results = (body.batched.get(name) for name in _outputs(trace))
    gathered = results[len(carried) :]
    if goes_on is not None:
        return _by_row_unless_it_gathers(node)
    if any(value is not None and not value.row for value in gathered):
        return False  # The rows of a scalar would add an axis to what is gathered.
    set_attribute(node, "body", _finished(node, "body", body, [None, *carried, *gathered]))
    for position, value in enumerate(carried, _CARRIED):
        if value is not None and node.input[position] in scope.trace.shapes:  # An empty sequence has none.
            node.input[position] = scope.placed(node, node.input[position], *value.place).name
    scope.mover.build.nodes.append(node)
    for index, (name, value) in enumerate(zip(node.output, [*carried, *gathered], strict=False)):
        if name and value is not None:
            axis = value.axis if index < len(carried) else value.axis + 1
            scope.define(name, axis, value.outer, is_astray=value.is_astray)
    return True


def _settled_body(scope: Scope, trace: Trace, names: Sequence[str], carried: list[Batched | None]) -> Scope:
    """A state that all rows share at first may be each row's own after one turn. `carried` learns of that."""
    while True:
        body = scope.inner(trace, is_static=False)
        for name, result, value in zip(names, _outputs(trace)[1:], carried, strict=False):
            if value is not None:
                trace.shapes.setdefault(name, trace.shapes.get(result, ()))  # A sequence starts empty.
                body.define(name, *value.place, is_astray=value.is_astray)
        body.rewrite()
        results = [body.batched.get(name) for name in _outputs(trace)[1:]]
        gained = {index: results[index] for index, value in enumerate(carried) if value is None}
        if not any(gained.values()):
            return body
        for index, value in gained.items():
            carried[index] = value


def _by_row_unless_it_gathers(node: NodeProto) -> bool:
    if any(node.output[len(node.input) - _CARRIED :]):
        raise Obstacle(node, "gathers a number of results that depends on the values of a row")
    return False


def _outputs(trace: Trace) -> list[str]:
    return [value.name for value in trace.graph.output]


def _finished(node: NodeProto, name: str, body: Scope, places: Sequence[Batched | None]) -> GraphProto:
    """The subgraph `name` of `node`, rewritten. Its outputs have their rows where `places` has them."""
    graph = GraphProto()
    graph.CopyFrom(attribute(node, name))
    with body.building():
        for value, like in zip(graph.output, places, strict=True):
            if like is not None and value.name in body.trace.shapes:
                value.name = body.placed(node, value.name, *like.place).name
    for value in (
        *graph.input[_CARRIED if is_op(node, "Loop") else 0 :],
        *graph.output,
    ):  # A scalar may have become a vector.
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del graph.node[:]
    graph.node.extend(body.nodes)
    return graph
