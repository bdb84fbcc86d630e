"""If, Scan and Loop. Each backward step runs its forward step again, from the state that was saved."""

from collections.abc import Callable, Sequence

import attrs

from onnxbind.autodiff._backward import backward, reaching
from onnxbind.autodiff._graph import (
    INT64,
    Builder,
    Gradients,
    Node,
    Subgraph,
    Value,
    branch,
    record_loop,
    record_scan,
    repeat,
    rule,
    scan,
)
from onnxbind.autodiff._rules._indexing import gather_gradient
from onnxbind.errors import UnsupportedError


class _Replay:
    """Differentiates the subgraphs of a node by their inputs and by what they read from outside.

    Attributes:
        outer: The values from outside whose gradients are summed over the steps.
        tables: Those of which a loop reads only single rows, each with the axis. A step gives the gradient of
            just its rows, since adding up a whole tensor in each step would take quadratic time.
    """

    def __init__(self, op: Builder, node: Node) -> None:
        if random := next((inner for inner in node.nested() if inner.is_random), None):
            raise UnsupportedError(f"its subgraph has {random.label}, which would not repeat its draw")
        self._op, self._captures = op, node.captures()
        wanted = [value for at, value in enumerate(self._captures, len(node.inputs)) if node.wants(at)]
        used: set[Value] = set()
        for body in node.bodies.values():
            used |= reaching(body.scope.nodes, [*wanted, *body.inputs], body.outputs)
        axes = {value: _row_axis(value, node.bodies.get("body")) for value in wanted if value in used}
        self.outer = [value for value, axis in axes.items() if axis is None]
        self.tables = {value: axis for value, axis in axes.items() if axis is not None}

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
        """Of the inputs at the positions `by`, then of `outer`; then the indices and rows of each table."""
        op = self._op
        handles = [op.alias(value) for value in inputs]
        for handle in handles:
            handle.active = handle.may_be_floating
        start = len(op.scope.nodes)
        seeds = zip(build(*handles), cotangents, strict=False)
        targets = [*(handles[at] for at in by), *self.outer]
        nodes = op.scope.nodes[start:]
        reads = [[each for each in nodes if _gathers_from(table, each)] for table in self.tables]
        count = len(targets)
        targets += [read.result for group in reads for read in group]
        found = backward(op, nodes, seeds, targets)
        gradients = [gradient or zeros for gradient, zeros in zip(found, self.zeros(targets), strict=True)]
        results, rows = gradients[:count], iter(gradients[count:])
        for group in reads:
            results.append(op.Concat(*(read[1].cast(INT64).unsqueeze(0) for read in group), axis=0))
            results.append(op.Concat(*(next(rows).reshape([-1]) for _ in group), axis=0))
        return results

    def arranged(
        self, of_inputs: Sequence[Value | None], of_outer: Sequence[Value], stacked: Sequence[Value] = ()
    ) -> Gradients:
        """`stacked` has each table's indices and rows, from all the steps."""
        by_value = dict(zip(self.outer, of_outer, strict=True))
        gathered = zip(self.tables.items(), stacked[::2], stacked[1::2], strict=True)
        for (table, axis), indices, rows in gathered:
            indices, sizes = indices.reshape([-1]), table.sizes()
            flat = self._op.Flatten(rows, axis=0)  # After no step, runtimes make up the other sizes.
            rows = flat.reshape([indices.size(0), *sizes[:axis], *sizes[axis + 1 :]])
            by_value[table] = gather_gradient(rows.move(0, axis), indices, table, axis)
        return [*of_inputs, *map(by_value.get, self._captures)]


def _gathers_from(table: Value, node: Node) -> bool:
    return node.key == ("", "Gather") and node[0] is table


def _row_axis(value: Value, body: Subgraph | None) -> int | None:
    """The axis along which a loop's body reads `value`, if it reads nothing of it but single rows."""
    if body is None or not value.shape or value in body.outputs:
        return None
    axes = set()
    for node in body.scope.nodes:
        if value in node.dependencies() and node.op_type not in ("Shape", "Size"):
            if not _gathers_from(value, node) or node[1].shape != () or node[1].scope is not body.scope:
                return None
            axes.add(node.attr("axis") % value.rank)
    return axes.pop() if len(axes) == 1 else None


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

    found = branch(op, node[0], through("then_branch"), through("else_branch"), len(replay.outer))
    return replay.arranged([None], found)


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
        d_states = values[: len(carried)]
        sums = values[len(carried) : len(start)]
        slices = values[len(start) :]
        cotangents = _placed([*d_states, *slices[total:]], [*carried, *given], outputs)
        found = replay.gradients(build, slices[:total], cotangents, [*carried, *scanned])
        own = len(carried) + len(scanned)
        summed, rows = found[own : own + len(sums)], found[own + len(sums) :]
        return [*found[: len(carried)], *_added(sums, summed), *found[len(carried) : own], *rows]

    orders = {at: _Order.of(node, "input", at - states) for at in range(states, total)}
    slices = [order.last_step_first(node[at]) for at, order in orders.items()]
    slices += [_Order.of(node, "output", at - states).last_step_first(dy) for at, dy in given.items()]
    history = [value.flip(0) for value in record_scan(op, node.original or node)]
    results = scan(op, step, start, [*history, *slices], len(scanned) + 2 * len(replay.tables))
    results, stacked = results[: len(start) + len(scanned)], results[len(start) + len(scanned) :]
    d_scanned = [orders[at].restored(value) for at, value in zip(scanned, results[len(start) :], strict=True)]
    of_inputs = _placed([*results[: len(carried)], *d_scanned], [*carried, *scanned], total)
    return replay.arranged(of_inputs, results[len(carried) : len(start)], stacked)


def _only_appends(body: Subgraph, at: int) -> bool:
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
    if not start and not replay.tables:
        return ()
    unread = {2 + at: node[2 + at] for at in lists}
    history = record_loop(op, node.original or node)

    def saved_input(at: int, back: Value) -> Value:
        if not history[at].dtype:
            return op.alias(op.SequenceAt(history[at], back), types[at])
        row = op.Gather(history[at], back)
        shape = node[at].sizes() if at >= 2 else [1] * len(types[at].shape or ())
        return op.alias(row.reshape(shape), types[at])

    def forward(*inputs: Value) -> list[Value]:
        """The body, with the tensor that it appends in place of each list."""
        results = list(build(*inputs))
        for at in lists:
            insert = results[1 + at].made_by("SequenceInsert")
            results[1 + at] = insert[1] if insert else results[1 + at]
        return results

    def step(done: Value, *values: Value) -> list[Value]:
        back = -1 - done
        inputs = [unread.get(at) or saved_input(at, back) for at in range(len(types))]
        rows = [op.call("SequenceAt" if at in lists else "Gather", dy, back)[0] for at, dy in given.items()]
        cotangents = _placed([*values[: len(carried)], *rows], [1 + at for at in [*carried, *given]], outputs)
        found = replay.gradients(forward, inputs, cotangents, [2 + at for at in carried])
        sums = _added(values[len(carried) :], found[len(carried) : len(start)])
        return [*found[: len(carried)], *sums, *found[len(start) :]]

    results = repeat(op, history[0].size(0), step, start, 2 * len(replay.tables))
    of_inputs = _placed(results[: len(carried)], [2 + at for at in carried], positions)
    return replay.arranged(of_inputs, results[len(carried) : len(start)], results[len(start) :])
