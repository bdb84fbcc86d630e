"""Rotary position embedding."""

from onnxbind.autodiff._graph import INT64, Builder, Node, Outputs, Size, Value, fused
from onnxbind.autodiff._lowering.fused._heads import head_count, join_heads, split_heads
from onnxbind.errors import UnsupportedError


def rotated(x: Value, positions: Value, cosines: Value, sines: Value, *, interleaved: bool) -> Value:
    """`x`, which is by head, with each pair of features turned by its angle at `positions`.

    The positions are [batch or 1, sequence]. Features past twice the width of the tables stay as they are.
    """
    op = x.op
    *lead, size = x.sizes()
    half = cosines.size(1)
    cos, sin = (op.Gather(table, positions).cast_like(x).unsqueeze(1) for table in (cosines, sines))
    rest = None
    if not (isinstance(size, int) and size == 2 * half):
        x, rest = x.slice(3, 0, 2 * half), x.slice(3, 2 * half)
    if interleaved:
        pairs = x.reshape([*lead, half, 2]).swap().reshape([*lead, 2 * half])
        turned = _turned(pairs, half, cos, sin).reshape([*lead, 2, half]).swap().reshape([*lead, 2 * half])
    else:
        turned = _turned(x, half, cos, sin)
    return turned if rest is None else op.Concat(turned, rest, axis=3).reshape([*lead, size])


def _turned(x: Value, half: Size, cos: Value, sin: Value) -> Value:
    """Each feature of the first half is paired with the one at the same place in the second."""
    op = x.op
    first, second = op.call("Split", x, [half, half], axis=3, outputs=2)
    exchanged = op.Concat(second, first, axis=3)
    return x * op.Concat(cos, cos, axis=3) + exchanged * op.Concat(-sin, sin, axis=3)


@fused(
    "RotaryEmbedding",
    inputs=4,
    attributes="interleaved num_heads rotary_embedding_dim scale is_packed_batching",
)
def rotary_embedding(op: Builder, node: Node) -> Outputs:
    """onnxruntime's kernels do not read `scale`."""
    if node.attr("is_packed_batching"):
        raise UnsupportedError("is_packed_batching is not supported")
    x, positions, cosines, sines = op.widen(node[0]), node[1].cast(INT64), node[2], node[3]
    if width := node.attr("rotary_embedding_dim"):
        cosines, sines = cosines.slice(1, 0, width // 2), sines.slice(1, 0, width // 2)
    if x.rank == 4:
        by_head = x
    elif width:
        by_head = split_heads(x, head_count(node))
    else:
        size = 2 * cosines.size(1)
        by_head = x.reshape([x.size(0), x.size(1), x.size(2) // size, size]).swap(1, 2)
    if positions.rank < 2:  # The position of the first token.
        positions = (op.arange(by_head.size(2)) + positions).unsqueeze(0)
    y = rotated(by_head, positions, cosines, sines, interleaved=bool(node.attr("interleaved")))
    return (y if x.rank == 4 else join_heads(y)).cast_like(node[0])
