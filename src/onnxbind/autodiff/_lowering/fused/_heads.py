"""What the attention operators share. Heads are laid out as [batch, heads, sequence, size]."""

import math

from onnxbind.autodiff._graph import Node, Value, recognise

HIDDEN = -1e30
"""Added to the score of a key that must not be seen. It is finite, so a row of such keys gives no NaN."""


def head_count(node: Node, attribute: str = "num_heads") -> int:
    count: int = node.attr(attribute, 0)
    if count <= 0:
        raise ValueError(f"{attribute} is {count}")
    return count


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, sequence, heads * size]."""
    return x.reshape([x.size(0), x.size(1), heads, x.size(2) // heads]).swap(1, 2)


def join_heads(x: Value) -> Value:
    return x.swap(1, 2).reshape([x.size(0), x.size(2), x.size(1) * x.size(3)])


def with_past(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    return new.op.Concat(past, new, axis=2)


def scaled_query(node: Node, query: Value) -> Value:
    """The scale is applied here, as the queries are fewer than the scores."""
    op, size = query.op, query.size(-1)
    if scale := node.attr("scale"):
        return query * float(scale)
    if isinstance(size, int):
        return query * (1 / math.sqrt(size))
    return query / op.Sqrt(op.count(size, query))


def penalty(allowed: Value, amount: float, like: Value) -> Value:
    """0 where a key is `allowed`, and `amount` elsewhere."""
    return like.op.Not(allowed).cast_like(like) * amount


def attend(scores: Value, values: Value) -> Value:
    op = scores.op
    return recognise(op.Softmax(scores, axis=-1) @ values)
