"""RNN, GRU and LSTM, step by step as the specification words them; attention and rotary embeddings."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from onnxbind.conformance._suites.variants._core import Array, Draw, by_reference, recipe, wide
from onnxbind.conformance._suites.variants._families._elementwise import sigmoid

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _GateWeights(NamedTuple):
    """One direction's weights, each with a row for every gate."""

    weights: Array
    recurrences: Array
    biases: Array
    peepholes: Array
    activations: list[Callable[[Array], Any]]
    resets_late: bool

    def step(self, x: Array, hidden: Array, memory: Array) -> tuple[Array, Array]:
        gates, (first, *others) = len(self.weights), self.activations
        outer = x @ self.weights.swapaxes(1, 2) + self.biases[:gates, None]
        inner = hidden @ self.recurrences.swapaxes(1, 2) + self.biases[gates:, None]
        sums = outer + inner
        if gates == 1:
            return first(sums[0]), memory
        if gates == 3:
            update, reset = first(sums[0]), first(sums[1])
            early = (reset * hidden) @ self.recurrences[2].T + self.biases[5]
            candidate = others[0](outer[2] + (reset * inner[2] if self.resets_late else early))
            return (1 - update) * candidate + update * hidden, memory
        let_in, kept = (first(sums[gate] + self.peepholes[gate] * memory) for gate in (0, 2))
        memory = kept * memory + let_in * others[0](sums[3])
        return first(sums[1] + self.peepholes[1] * memory) * others[1](memory), memory


@recipe("RNN", "GRU", "LSTM", weight=6)
def recurrent(d: Draw) -> Any:
    steps, batch, width, size = d.numbers(4, 1, 4)
    gates, is_lstm = _GATES[d.op_type], d.op_type == "LSTM"
    direction = d.option("direction", "reverse", "bidirectional")
    sides = 1 + (direction == "bidirectional")
    d.put("hidden_size", size)

    def optional(name: str, *shape: int) -> Array:
        if not (d.has(name) and d.flag(name)):
            return np.zeros(shape)
        d.put(name, value := d.plain(shape, -1, 1), d.dtype)
        return wide(value)

    x = d.plain([steps, batch, width], -1, 1)
    weights, recurrences = (d.plain([sides, gates * size, each], -1, 1) for each in (width, size))
    d.give(x, weights, recurrences)
    biases, peepholes = optional("B", sides, 2 * gates * size), optional("P", sides, 3 * size)
    hidden, memory = optional("initial_h", sides, batch, size), optional("initial_c", sides, batch, size)
    lengths = np.full(batch, steps)
    if d.flag("lengths", 0.3):
        d.put("sequence_lens", lengths := np.array(d.numbers(batch, 1, steps)), np.int32)
    names = _USUAL[d.op_type]
    if d.flag("activations", 0.3):
        names = [*names[:-1], d.pick(("Relu", "Softsign", "Sigmoid"))]
        d.put("activations", names * sides)
    resets_late = bool(d.option("linear_before_reset", 1))
    y = np.zeros([steps, sides, batch, size])
    for side, row in itertools.product(range(sides), range(batch)):
        parts = [wide(each[side]).reshape(gates, size, -1) for each in (weights, recurrences)]
        parts += [each[side].reshape(-1, size) for each in (biases, peepholes)]
        cell = _GateWeights._make([*parts, [_ACTIVATIONS[name] for name in names], resets_late])
        at = side, slice(row, row + 1)
        for time in range(lengths[row])[:: -1 if side or direction == "reverse" else 1]:
            hidden[at], memory[at] = cell.step(wide(x[time, row : row + 1]), hidden[at], memory[at])
            y[time][at] = hidden[at]
    d.allow(256, max(1, np.abs(y).max()), terms=steps)
    if d.has("layout") and d.flag("batchfirst", 0.2):
        d.put("layout", 1)
        d.inputs.update({at: d.inputs[at].swapaxes(0, 1).copy() for at in (0, 5, 6) if at in d.inputs})
        y, hidden, memory = y.transpose(2, 0, 1, 3), hidden.swapaxes(0, 1), memory.swapaxes(0, 1)
    return (y, hidden, memory)[: 2 + is_lstm]


@recipe("Attention", weight=6)
def attention(d: Draw) -> Any:
    batch, shared, queries, keys = d.number(1, 2), d.number(1, 2), d.number(1, 4), d.number(1, 4)
    heads, size = shared * (2 if d.flag("grouped") else 1), d.pick((2, 4, 8))
    q, k = d.plain([batch, heads, queries, size], -1, 1), d.plain([batch, shared, keys, size], -1, 1)
    v = d.plain([batch, shared, keys, size + 2 * d.flag("widevalues", 0.3)])
    if d.flag("3d"):
        d.attributes.update(q_num_heads=heads, kv_num_heads=shared)
        d.give(*(each.swapaxes(1, 2).reshape(batch, each.shape[2], -1) for each in (q, k, v)))
    else:
        d.give(q, k, v)
    past = d.number(1, 3) if d.flag("past") else 0
    if past:
        caches = [d.plain([batch, shared, past, each.shape[3]], -1, 1) for each in (k, v)]
        d.give(None, None, None, None, *caches)
    if d.flag("mask"):
        shape = [*d.pick(([], [1, 1], [batch, 1], [batch, heads])), queries, past + keys]
        mask = d.plain(shape, dtype=bool if d.flag("boolean") else None)
        mask[..., 0] = 1  # A row with nothing to attend to is left open.
        d.put("attn_mask", mask, mask.dtype)
    if queries == keys:
        d.option("is_causal", 1)
    d.option("scale", 0.25, 1.0)
    if "mask" not in d.words and "is_causal" not in d.attributes:
        d.option("softcap", 1.5)
    d.allow(128, 4)
    d.allow(128, 4, dtype=np.float32)
    return by_reference(d, 3 if past else 1)


@recipe("RotaryEmbedding", weight=3)
def rotary_embedding(d: Draw) -> Any:
    batch, heads, length = d.numbers(3, 1, 3)
    size = d.pick((4, 8))
    turned = d.option("rotary_embedding_dim", 2, 4) or size
    x = d.data([batch, heads, length, size])
    if d.flag("3d"):
        d.put("num_heads", heads)
        x = x.reshape(batch, length, -1)
    places = d.indices([batch, length], 6, since=99) if d.flag("positions") else None
    shape = [batch, length, turned // 2] if places is None else [6, turned // 2]
    d.give(x, d.plain(shape, -1, 1), d.plain(shape, -1, 1), places)
    d.option("interleaved", 1)
    d.allow(8, 8)
    return by_reference(d)
