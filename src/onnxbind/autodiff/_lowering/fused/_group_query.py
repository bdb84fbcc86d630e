"""GroupQueryAttention, in which several heads of queries share one of keys and values."""

import attrs

from onnxbind.autodiff._graph import INT64, Builder, Node, Outputs, Value, fused
from onnxbind.autodiff._lowering.fused._heads import (
    HIDDEN,
    attend,
    head_count,
    join_heads,
    penalty,
    scaled_query,
    split_heads,
    with_past,
)
from onnxbind.autodiff._lowering.fused._layers import rms_normalized
from onnxbind.autodiff._lowering.fused._rotary import rotated
from onnxbind.errors import UnsupportedError

_ATTRIBUTES = """
causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size num_heads
q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap
v_quant_type
"""


@attrs.frozen
class _Places:
    """Where the tokens of a call stand in their sequences. Rows may be padded on the right."""

    earlier: Value  # [batch, 1]: how many tokens of the cache count.
    total: Value  # [batch, 1]: how many count once the new ones are added.
    queries: Value  # [batch, new tokens]: the position of each.
    keys: Value  # [batch, cache + new tokens]: the position of each.
    counts: Value  # Like `keys`: false for padding.
    is_prompt: Value

    @classmethod
    def of(cls, op: Builder, node: Node, past: Value | None) -> "_Places":
        batch, length = node[0].size(0), node[0].size(1)
        total = node[5].cast(INT64).reshape([batch, 1]) + 1
        is_prompt = op.Equal(node[6].cast(INT64).reshape([1]), op.ints([length]))
        if (new_tokens := node.get(16)) is None:
            earlier = (total - length).masked(op.Not(is_prompt))
        else:
            earlier = total - new_tokens.cast(INT64).reshape([batch, 1])
        queries = earlier + op.arange(length)
        keys, counts = queries, op.Less(queries, total)
        if past is not None:
            cached = op.Expand(op.arange(past.size(2)), [batch, past.size(2)])
            keys = op.Concat(cached, keys, axis=1)
            counts = op.Concat(op.Less(cached, earlier), counts, axis=1)
        return cls(earlier, total, queries, keys, counts, is_prompt)

    def visible(self, node: Node) -> Value:
        """Which key each query sees, as [batch, 1, queries, keys]."""
        op = self.keys.op
        keys, queries = self.keys.unsqueeze(1, 2), self.queries.unsqueeze(1, 3)
        found = self.counts.unsqueeze(1, 2)
        if node.attr("causal", 1):
            found = op.And(found, op.LessOrEqual(keys, queries))
        if (window := node.attr("local_window_size", -1)) >= 0:
            found = op.And(found, op.Greater(keys, queries - window))
        return found

    def present(self, node: Node, past: Value | None, every: Value) -> Value:
        """The next cache: the tokens of `every` that count, in their order, and zeros after them."""
        op = every.op
        cached = op.ints([0 if past is None else past.size(2)])
        room = op.Max(node[6].cast(INT64).reshape([1]), cached)
        places = op.arange(room)
        sources = op.Where(op.Less(places, self.earlier), places, places - self.earlier + cached)
        filled = op.Less(sources, op.ints([every.size(2)]))
        if node.get(16) is not None:
            filled = op.Less(places, self.total)
        spread = op.Expand(
            sources.masked(filled).unsqueeze(1, 3), [every.size(0), every.size(1), room, every.size(3)]
        )
        return op.GatherElements(every, spread, axis=2).masked(filled.unsqueeze(1, 3))


def _refuse_unsupported(node: Node) -> None:
    if {node.attr("k_quant_type", "NONE"), node.attr("v_quant_type", "NONE")} != {"NONE"}:
        raise UnsupportedError("its cache is quantised")
    if node.attr("sliding_window_cache"):
        raise UnsupportedError("sliding_window_cache is not supported")
    if any(node.output_names[3:]):
        raise UnsupportedError("its output of scores is not supported")


def _projections(op: Builder, node: Node, heads: int, shared: int) -> list[Value]:
    counts = [heads, shared, shared]
    if node.get(1) is None:
        packed = split_heads(op.widen(node[0]), sum(counts))
        return op.call("Split", packed, counts, axis=1, outputs=3)
    return [split_heads(op.widen(node[at]), count) for at, count in enumerate(counts)]


def _prepared(node: Node, x: Value, letter: str, weight: Value | None, places: _Places) -> Value:
    """Queries or keys, normalised and rotated if the node says so."""
    op = x.op
    if weight is not None:
        epsilon = node.attr(f"{letter}_norm_epsilon", node.attr("qk_norm_epsilon", 1e-6))
        x, _ = rms_normalized(x, op.widen(weight), epsilon)
    if not node.attr("do_rotary"):
        return x
    if (given := node.get(9)) is None:
        positions = places.queries.masked(op.Less(places.queries, places.total))
    else:
        positions = given.cast(INT64)
    return rotated(x, positions, node[7], node[8], interleaved=bool(node.attr("rotary_interleaved")))


def _with_sink(node: Node, scores: Value, values: Value) -> tuple[Value, Value]:
    """With one more key, of a fixed score and a value of zeros, if the node has such a sink."""
    op, sink = scores.op, node.get(11)
    if sink is None and node.attr("smooth_softmax") != 1:
        return scores, values
    score = op.scalar(0, scores) if sink is None else op.widen(sink).unsqueeze(1, 2)
    column = op.Expand(score, [*scores.sizes()[:3], 1])
    return op.Concat(scores, column, axis=3), values.pad([2], [0], [1])


@fused("GroupQueryAttention", inputs=17, attributes=_ATTRIBUTES)
def group_query_attention(op: Builder, node: Node) -> Outputs:
    _refuse_unsupported(node)
    heads, shared = head_count(node), head_count(node, "kv_num_heads")
    query, key, value = _projections(op, node, heads, shared)
    batch, _, length, size = query.sizes()
    past_key, past_value = (_cache(node.get(at), key) for at in (3, 4))
    places = _Places.of(op, node, past_key)
    query = _prepared(node, query, "q", node.get(14), places)
    key = with_past(past_key, _prepared(node, key, "k", node.get(15), places))
    value = with_past(past_value, value)

    def grouped(x: Value) -> Value:
        """The queries that share a head of keys become rows of one matrix, so no key is repeated."""
        return x.reshape([batch, shared, heads // shared * length, x.size(3)])

    scores = (grouped(scaled_query(node, query)) @ key.swap()).reshape([batch, heads, length, key.size(2)])
    if cap := node.attr("softcap"):
        scores = op.Tanh(scores / cap) * cap
    if (bias := node.get(10)) is not None:
        scores += _bias_by_key(op.widen(bias), places, scores)
    scores += penalty(places.visible(node), HIDDEN, scores)
    scores, values = _with_sink(node, scores, value)
    y = join_heads(attend(grouped(scores), values).reshape([batch, heads, length, size]))
    outputs = y, places.present(node, past_key, key), places.present(node, past_value, value)
    return [output.cast_like(node[0]) for output in outputs]


def _cache(past: Value | None, new: Value) -> Value | None:
    """The cache with the sizes of `new`, which models often declare otherwise. None if it is empty."""
    if past is None or (past.shape is not None and past.shape[2] == 0):
        return None
    return past.op.widen(past).reshape([new.size(0), new.size(1), past.size(2), new.size(3)])


def _bias_by_key(bias: Value, places: _Places, scores: Value) -> Value:
    """The bias goes by a key's position, which is not its place here if the cache has room to spare."""
    op = bias.op
    lead = [scores.size(0), bias.size(1), scores.size(2)]
    columns = op.Expand(places.keys.masked(places.counts).unsqueeze(1, 2), [*lead, scores.size(3)])
    return op.GatherElements(op.Expand(bias, [*lead, bias.size(3)]), columns, axis=3)
