"""Attention and rotary embeddings."""

from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import Draw, by_reference, recipe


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
        d.give(
            None, None, None, None, *(d.plain([batch, shared, past, each.shape[3]], -1, 1) for each in (k, v))
        )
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
