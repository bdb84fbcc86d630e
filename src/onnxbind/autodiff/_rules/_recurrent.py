"""RNN, GRU and LSTM, spelt as a Scan over their cells so that Scan's rule differentiates them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxbind.autodiff._graph import INT64, Builder, Node, Size, Value, expansion, scan
from onnxbind.errors import UnsupportedError

Activation = Callable[[Value], Value]

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each activation's operator, and the defaults of the parameters that it takes from the node's lists.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "affine": ("Identity", {"alpha": 1.0, "beta": 0.0}),
    "elu": ("Elu", {"alpha": 1.0}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": ("LeakyRelu", {"alpha": 0.01}),
    "scaledtanh": ("Tanh", {"alpha": 1.0, "beta": 1.0}),
    "thresholdedrelu": ("ThresholdedRelu", {"alpha": 1.0}),
    **{name.lower(): (name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}


def _activation(op: Builder, name: str, lists: dict[str, Iterator[float]]) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise UnsupportedError(f"unknown activation {name!r}")
    op_type, defaults = _ACTIVATIONS[name.lower()]
    given = {key: next(lists[key], default) for key, default in defaults.items()}
    if name.lower() == "affine":
        return lambda x: x * given["alpha"] + given["beta"]
    if name.lower() == "scaledtanh":
        return lambda x: op.Tanh(x * given["beta"]) * given["alpha"]
    return lambda x: op.call(op_type, x, outputs=1, **given)[0]


class _Direction:
    """One direction of a recurrent node. `step` is given the input already multiplied by its weights."""

    def __init__(self, op: Builder, node: Node, direction: int, activations: Sequence[Activation]) -> None:
        self._op, self._node, self._activations = op, node, activations

        def own(index: int) -> Value | None:
            value = node.get(index)
            return value and op.Gather(op.widen(value), np.int64(direction))

        self._weights = op.Gather(op.widen(node[1]), np.int64(direction))
        self._recurrence = op.Gather(op.widen(node[2]), np.int64(direction))
        self.hidden: Size = node.attr("hidden_size") or self._recurrence.size(1)
        bias, peepholes = own(3), own(7)
        self._peepholes = peepholes and self._split(peepholes, 3)
        self._bias = self._candidate_bias = None
        if bias is not None:
            of_input, of_state = self._split(bias, 2)
            if node.attr("linear_before_reset"):  # The reset gate scales the last third of this bias.
                self._candidate_bias = of_state.slice(0, 2 * self.hidden)
                of_state = of_state.slice(0, 0, 2 * self.hidden).pad([0], [0], [self.hidden])
            self._bias = of_input + of_state
        if node.op_type == "GRU":
            self._candidate = self._recurrence.slice(0, 2 * self.hidden)
            self._recurrence = self._recurrence.slice(0, 0, 2 * self.hidden)

    def _split(self, value: Value, parts: int) -> list[Value]:
        return self._op.call("Split", value, axis=-1, num_outputs=parts, outputs=parts)

    def _activate(self, index: int, x: Value) -> Value:
        if (bound := self._node.attr("clip")) is not None:
            x = self._op.Clip(x, -bound, bound)
        return self._activations[index](x)

    def project(self, x: Value) -> Value:
        """The input's part of the gates, for all steps in one product."""
        rows = self._op.Gemm(x.as_rows(), self._weights, self._bias, transB=1)
        return rows.reshape([x.size(0), x.size(1), self._weights.size(0)])

    def step(self, projected: Value, h: Value, *c: Value) -> list[Value]:
        if self._node.op_type == "GRU":
            return [self._gru(projected, h)]
        gates = self._op.Gemm(h, self._recurrence, projected, transB=1)
        return self._lstm(gates, *c) if c else [self._activate(0, gates)]

    def _gru(self, projected: Value, h: Value) -> Value:
        op = self._op
        widths = [2 * self.hidden, self.hidden]
        for_gates, for_candidate = op.call("Split", projected, widths, axis=1, outputs=2)
        update, reset = self._split(self._activate(0, op.Gemm(h, self._recurrence, for_gates, transB=1)), 2)
        if self._node.attr("linear_before_reset"):
            recalled = reset * op.Gemm(h, self._candidate, self._candidate_bias, transB=1)
        else:
            recalled = op.Gemm(reset * h, self._candidate, transB=1)
        candidate = self._activate(1, for_candidate + recalled)
        return candidate + update * (h - candidate)

    def _lstm(self, gates: Value, c: Value) -> list[Value]:
        *gated, candidate = self._split(gates, 4)

        def gate(index: int, cell: Value) -> Value:
            return self._activate(0, gated[index] + (self._peepholes[index] * cell if self._peepholes else 0))

        admit = gate(0, c)
        keep = 1 - admit if self._node.attr("input_forget") else gate(2, c)
        c = keep * c + admit * self._activate(1, candidate)
        return [gate(1, c) * self._activations[2](c), c]


def _run(
    op: Builder, cell: _Direction, x: Value, states: list[Value], valid: Value | None, *, backwards: bool
) -> list[Value]:
    """The output at every step, then the last states. Steps that are not `valid` change nothing."""
    count = len(states)

    def step(*values: Value) -> list[Value]:
        before, (projected, *live) = values[:count], values[count:]
        after = cell.step(projected, *before)
        if not live:
            return [*after, after[0]]
        held = [op.Where(live[0], new, old) for new, old in zip(after, before, strict=True)]
        return [*held, op.Where(live[0], after[0], 0)]

    inputs = [cell.project(x), *([valid] if valid else [])]
    *last, outputs = scan(op, step, states, [value.flip(0) if backwards else value for value in inputs], 1)
    if valid is not None:
        # ONNX leaves a row of length 0 open. onnxruntime gives it zeros, not its first state.
        last = [op.Where(op.Gather(valid, np.int64(0)), state, 0) for state in last]
    return [outputs.flip(0) if backwards else outputs, *last]


@expansion("RNN", "GRU", "LSTM")
def recurrent(op: Builder, node: Node) -> list[Value]:
    batch_first, direction = node.attr("layout"), node.attr("direction")
    x = op.widen(node[0]).swap(0, 1) if batch_first else op.widen(node[0])
    passes = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    lists = {key: iter(node.attr(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations = [_activation(op, name, lists) for name in node.attr("activations") or defaults * 2]
    lengths = node.get(4)
    valid = lengths and op.Less(op.arange(x.size(0)).unsqueeze(1, 2), lengths.cast(INT64).unsqueeze(1))
    runs = []
    for index, backwards in enumerate(passes):
        cell = _Direction(op, node, index, activations[index * len(defaults) :])
        kind = op.full([x.size(1), cell.hidden], 0, x)
        states = [
            kind
            if given is None
            else op.alias(op.Gather(op.widen(given), np.int64(index), axis=batch_first), kind.type)
            for given in map(node.get, (5, 6) if node.op_type == "LSTM" else (5,))
        ]
        runs.append(_run(op, cell, x, states, valid, backwards=backwards))
    y, *last = (
        op.Concat(*(value.unsqueeze(-3) for value in each), axis=-3) for each in zip(*runs, strict=True)
    )
    outputs = [y.transpose(2, 0, 1, 3), *(value.swap(0, 1) for value in last)] if batch_first else [y, *last]
    return [value.cast_like(node[0]) for value in outputs]
