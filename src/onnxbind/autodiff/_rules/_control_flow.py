"""If, Scan and Loop. Each backward step runs its forward step again, from the state that was saved."""

from collections.abc import Callable, Sequence

import attrs

from onnxbind.autodiff._backward import backward, reaching
from onnxbind.autodiff._builder import Builder
from onnxbind.autodiff._control_flow import branch, record_loop, record_scan, repeat, scan
from onnxbind.autodiff._node import Body, Node
from onnxbind.autodiff._registry import Gradients, rule
from onnxbind.autodiff._value import Value
from onnxbind.errors import UnsupportedError


class _Replay:
    """Differentiates the subgraphs of a node by their inputs and by what they read from outside."""

    def __init__(self, op: Builder, node: Node) -> None:
        if random := next((inner for inner in node.nested() if inner.is_random), None):
            raise UnsupportedError(f"its subgraph has {random.label}, which would not repeat its draw")
        self._op, self._captures = op, node.captures()
        wanted = [
            value
            for value, wants in zip(self._captures, node.wanted[len(node.inputs) :], strict=True)
            if wants
        ]
        used = set().union(
            *(
                reaching(body.scope.nodes, [*wanted, *body.inputs], body.outputs)
                for body in node.bodies.values()
            )
        )
        self.outer = [value for value in wanted if value in used]

    def zeros(self, values: Sequence[Value]) -> list[Value]:
        if any(value.type.container is not None for value in values):
            raise UnsupportedError("a subgraph reads a sequence or an optional from outside")
        return [self._op.widen(value).full_like(0) for value in values]

    def gradients(
        self,
        build: Callable[..., Sequence[Value]],
        inputs: Sequence[Value],
        cotangents: Sequence[Value | None],
        by: Sequence[int],
    ) -> list[Value]:
        """Of the inputs at the positions `by`, then of `outer`."""
        op = self._op
        handles = [op.alias(value) for value in inputs]
        for handle in handles:
            handle.active = handle.may_be_floating
        start = len(op.scope.nodes)
        seeds = zip(build(*handles), cotangents, strict=False)
        targets = [*(handles[at] for at in by), *self.outer]
        found = backward(op, op.scope.nodes[start:], seeds, targets)
        return [gradient or zeros for gradient, zeros in zip(found, self.zeros(targets), strict=True)]

    def arranged(self, of_inputs: Sequence[Value | None], of_outer: Sequence[Value]) -> Gradients:
        by_value = dict(zip(self.outer, of_outer, strict=True))
        return [*of_inputs, *map(by_value.get, self._captures)]


def _placed(values: Sequence[Value], positions: Sequence[int], length: int) -> list[Value | None]:
    return list(map(dict(zip(positions, values, strict=True)).get, range(length)))


def _added(totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
    return [total + term for total, term in zip(totals, terms, strict=True)]


def _final_cotangents(
    replay: _Replay, node: Node, dys: Sequence[Value | None], carried: Sequence[int]
) -> list[Value]:
    if len(node.results) < len(node.outputs):
        raise UnsupportedError("one of its outputs has no name")
    return [(dys[at] if at < len(dys) else None) or replay.zeros([node.results[at]])[0] for at in carried]


@rule("If", widened=False)
def conditional(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    replay = _Replay(op, node)
    if not replay.outer:
        return ()

    def through(name: str) -> Callable[[], list[Value]]:
        return lambda: replay.gradients(node.bodies[name].build, (), dys, ())

    return replay.arranged(
        [None], branch(op, node[0], through("then_branch"), through("else_branch"), len(replay.outer))
    )


@attrs.frozen
class _Order:
    """Along which axis, and in which direction, a Scan reads an input or stacks an output."""

    axis: int
    reversed: bool

    @classmethod
    def of(cls, node: Node, role: str, index: int) -> "_Order":
        axes, directions = node.attr(f"scan_{role}_axes"), node.attr(f"scan_{role}_directions")
        return cls(axes[index] if axes else 0, bool(directions and directions[index]))

    def last_step_first(self, value: Value) -> Value:
        value = value.move(self.axis, 0) if self.axis else value
        return value if self.reversed else value.flip(0)

    def restored(self, value: Value) -> Value:
        value = value if self.reversed else value.flip(0)
        return value.move(0, self.axis) if self.axis else value


@rule("Scan", widened=False)
def scan_(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    replay, body = _Replay(op, node), node.bodies["body"]
    build, total, outputs = body.build, len(node.inputs), len(body.outputs)
    states = total - node.attr("num_scan_inputs")
    carried = [at for at in range(states) if node[at].may_be_floating]
    scanned = [at for at in range(states, total) if node.wants(at)]
    given = {at: dy for at, dy in enumerate(dys) if dy is not None and at >= states}
    start = [*_final_cotangents(replay, node, dys, carried), *replay.zeros(replay.outer)]

    def step(*values: Value) -> list[Value]:
        d_states, sums, slices = (
            values[: len(carried)],
            values[len(carried) : len(start)],
            values[len(start) :],
        )
        cotangents = _placed([*d_states, *slices[total:]], [*carried, *given], outputs)
        found = replay.gradients(build, slices[:total], cotangents, [*carried, *scanned])
        own = len(carried) + len(scanned)
        return [*found[: len(carried)], *_added(sums, found[own:]), *found[len(carried) : own]]

    orders = {at: _Order.of(node, "input", at - states) for at in range(states, total)}
    slices = [order.last_step_first(node[at]) for at, order in orders.items()]
    slices += [_Order.of(node, "output", at - states).last_step_first(dy) for at, dy in given.items()]
    history = [value.flip(0) for value in record_scan(op, node.original or node)]
    results = scan(op, step, start, [*history, *slices], len(scanned))
    d_scanned = [orders[at].restored(value) for at, value in zip(scanned, results[len(start) :], strict=True)]
    of_inputs = _placed([*results[: len(carried)], *d_scanned], [*carried, *scanned], total)
    return replay.arranged(of_inputs, results[len(carried) : len(start)])


def _only_appends(body: Body, at: int) -> bool:
    """Whether carried value `at` is a sequence that gets one more tensor each time, and is never read."""
    state, insert = body.inputs[2 + at], body.outputs[1 + at].made_by("SequenceInsert")
    if insert is None or insert[0] is not state or insert.get(2) is not None:
        return False
    uses = [*body.outputs, *(value for node in body.scope.nodes for value in node.dependencies())]
    return uses.count(state) == uses.count(insert.result) == 1


@rule("Loop", widened=False)
def loop(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    replay, body = _Replay(op, node), node.bodies["body"]
    build, states, outputs = body.build, len(body.inputs) - 2, len(body.outputs)
    types, positions = [value.type for value in body.inputs], len(node.inputs)
    lists = [at for at in range(states) if not types[2 + at].dtype]
    if not all(_only_appends(body, at) and not node.wants(2 + at) for at in lists):
        raise UnsupportedError("it carries something other than tensors and lists that it only appends to")
    carried = [at for at in range(states) if at not in lists and body.inputs[2 + at].may_be_floating]
    given = {at: dy for at, dy in enumerate(dys) if dy is not None and (at >= states or at in lists)}
    start = [*_final_cotangents(replay, node, dys, carried), *replay.zeros(replay.outer)]
    if not start:
        return ()
    unread = {2 + at: node[2 + at] for at in lists}
    history = record_loop(op, node.original or node)
    count = op.SequenceLength(history[0])

    def forward(*inputs: Value) -> list[Value]:
        """The body, with the tensor that it appends in place of each list."""
        results = list(build(*inputs))
        for at in lists:
            insert = results[1 + at].made_by("SequenceInsert")
            results[1 + at] = insert[1] if insert else results[1 + at]
        return results

    def step(done: Value, *values: Value) -> list[Value]:
        back = -1 - done
        inputs = [
            unread.get(index) or op.alias(op.SequenceAt(history[index], back), kind)
            for index, kind in enumerate(types)
        ]
        rows = [op.call("SequenceAt" if at in lists else "Gather", dy, back)[0] for at, dy in given.items()]
        cotangents = _placed([*values[: len(carried)], *rows], [1 + at for at in [*carried, *given]], outputs)
        found = replay.gradients(forward, inputs, cotangents, [2 + at for at in carried])
        return [*found[: len(carried)], *_added(values[len(carried) :], found[len(carried) :])]

    results = repeat(op, count.unsqueeze(0), step, start)
    of_inputs = _placed(results[: len(carried)], [2 + at for at in carried], positions)
    return replay.arranged(of_inputs, results[len(carried) :])
