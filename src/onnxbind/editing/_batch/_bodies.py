"""Rewriting the branches of an If and the bodies of loops, where all rows take the same way through them."""

from collections.abc import Callable, Sequence

import attrs
import numpy as np
from onnx import GraphProto, NodeProto

from onnxbind.editing._batch._moves import Batched
from onnxbind.editing._batch._scope import BY_VALUES, CannotBatch, RowScope
from onnxbind.editing._batch._trace import Trace
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import attribute, declared_dims, is_op, replace_all, set_attribute

_BRANCHES = ("then_branch", "else_branch")
_CARRIED = 2  # A Loop and its body take a count and a condition before what they carry.

_Places = Sequence[Batched | None]  # Where each of some values has its rows, if it has any.


class BodyRewriter:
    """For the `node` at `place` in the graph of `scope`. `rewrite` does the nodes of a subgraph."""

    def __init__(
        self, scope: RowScope, place: int, node: NodeProto, rewrite: Callable[[RowScope], None]
    ) -> None:
        self._scope = scope
        self._place = place
        self._node = node
        self._rewrite = rewrite

    def run(self) -> bool:
        """False if the node has to run for each row alone."""
        try:
            if is_op(self._node, "If"):
                return self._branches()
            if is_op(self._node, "SequenceMap"):
                return self._map()
            return is_op(self._node, "Loop") and self._loop()
        except OnnxBindError:  # A body that the traced call does not reach may fail on its values.
            return False

    def _branches(self) -> bool:
        scope = self._scope
        condition = self._node.input[0]
        is_by_row = condition in scope.batched
        names = _BRANCHES if scope.trace.values[condition] else _BRANCHES[::-1]
        is_decided = scope.mover.is_static and not is_by_row  # No call takes the other branch.
        traces = {
            name: scope.trace.of_body(self._place, name, {}) for name in names[: 1 if is_decided else 2]
        }
        shapes = [[trace.shapes.get(name) for name in _outputs(trace)] for trace in traces.values()]
        if is_by_row and shapes[0] != shapes[1]:
            raise CannotBatch(self._node, BY_VALUES)
        if is_by_row:
            return False
        branches = {name: scope.inner(trace, is_static=is_decided) for name, trace in traces.items()}
        for branch in branches.values():
            self._rewrite(branch)
        places = [
            next(filter(None, each), None) for each in zip(*map(_results, branches.values()), strict=True)
        ]
        for index, place in enumerate(places):
            if place is not None and shapes[0][index] != shapes[-1][index]:
                places[index] = Batched("", ())  # Only the first axis is sure to be in both.
        for name, branch in branches.items():
            self._put(name, branch, places)
        return self._add(places)

    def _map(self) -> bool:
        scope = self._scope
        given = [scope.trace.values[name] for name in self._node.input]
        body = scope.inner(self._traced_body([_first_item(value) for value in given]), is_static=False)
        for name, outer in zip(self._body_inputs(), self._node.input, strict=True):
            if outer in scope.batched:
                body.define_like(name, scope.batched[outer])
        self._rewrite(body)
        self._put("body", body, _results(body))
        return self._add(_results(body))

    def _loop(self) -> bool:
        scope = self._scope
        node = self._node
        count, condition = (
            [1 for _ in declared_dims(value.type)] for value in attribute(node, "body").input[:_CARRIED]
        )
        first = [np.zeros(count, np.int64), np.ones(condition, bool)]
        trace = self._traced_body([*first, *(scope.trace.values[name] for name in node.input[_CARRIED:])])
        if any(name in scope.batched for name in node.input[:_CARRIED]):
            return self._loop_by_row(trace)
        body, carried = self._settled(trace, [scope.batched.get(name) for name in node.input[_CARRIED:]])
        goes_on, *results = _results(body)
        gathered = results[len(carried) :]
        if goes_on is not None:
            return self._loop_by_row(trace)
        if any(value is not None and not value.row for value in gathered):
            return False  # The rows of a scalar would add an axis to what is gathered.
        self._put("body", body, [None, *carried, *gathered])
        for position, value in enumerate(carried, _CARRIED):
            if value is not None and node.input[position] in scope.shapes:  # An empty sequence has none.
                node.input[position] = scope.placed(node, node.input[position], *value.place).name
        return self._add(
            [*carried, *(value and attrs.evolve(value, axis=value.axis + 1) for value in gathered)]
        )

    def _settled(self, trace: Trace, carried: _Places) -> tuple[RowScope, _Places]:
        """The body of a Loop. A state that all rows share at first may be each row's own after a turn."""
        body = self._scope.inner(trace, is_static=False)
        for name, result, value in zip(
            self._body_inputs()[_CARRIED:], _outputs(trace)[1:], carried, strict=False
        ):
            if value is not None:
                trace.shapes.setdefault(name, trace.shapes.get(result, ()))  # A sequence starts empty.
                body.define_like(name, value)
        self._rewrite(body)
        after_a_turn = [value or result for value, result in zip(carried, _results(body)[1:], strict=False)]
        return (body, carried) if after_a_turn == carried else self._settled(trace, after_a_turn)

    def _loop_by_row(self, body: Trace) -> bool:
        """Each row has its own number of turns, so the Loop must neither gather results nor grow them."""
        gathers = any(self._node.output[len(self._node.input) - _CARRIED :])
        carried = zip(self._body_inputs()[_CARRIED:], _outputs(body)[1:], strict=False)
        if gathers or any(body.shapes.get(first) != body.shapes.get(then) for first, then in carried):
            raise CannotBatch(self._node, BY_VALUES)
        return False

    def _body_inputs(self) -> list[str]:
        return [value.name for value in attribute(self._node, "body").input]

    def _traced_body(self, given: Sequence[object]) -> Trace:
        return self._scope.trace.of_body(
            self._place, "body", dict(zip(self._body_inputs(), given, strict=True))
        )

    def _put(self, name: str, body: RowScope, places: _Places) -> None:
        """Make `body` the subgraph `name`. Its outputs get their rows at `places`."""
        graph = GraphProto()
        graph.CopyFrom(attribute(self._node, name))
        with body.building():
            for value, like in zip(graph.output, places, strict=True):
                if like is not None and value.name in body.shapes:
                    value.name = body.placed(self._node, value.name, *like.place).name
        replace_all(graph.node, body.nodes)
        scalars = [value for value in graph.input if value.name in body.batched]
        scalars += [value for value, like in zip(graph.output, places, strict=True) if like is not None]
        for value in scalars:
            if value.type.HasField("tensor_type") and not value.type.tensor_type.shape.dim:
                value.type.tensor_type.ClearField("shape")  # With rows, it is a vector.
        set_attribute(self._node, name, graph)

    def _add(self, places: _Places) -> bool:
        self._scope.build.nodes.append(self._node)
        for name, place in zip(self._node.output, places, strict=False):
            if name and place is not None:
                self._scope.define_like(name, place)
        return True


def _outputs(trace: Trace) -> list[str]:
    return [value.name for value in trace.graph.output]


def _results(body: RowScope) -> list[Batched | None]:
    return [body.batched.get(name) for name in _outputs(body.trace)]


def _first_item(value: object) -> object:
    return next(iter(value), None) if isinstance(value, list) else value
