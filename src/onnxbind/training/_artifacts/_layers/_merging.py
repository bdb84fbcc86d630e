"""Adding adapters to the weights that they adapt."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from onnxbind.graphs import prune, replace_all
from onnxbind.training._artifacts._view import remove_named, rename
from onnxbind.training._artifacts._weights import Weights, release
from onnxbind.training._flat import Array


def merge_adapters(
    model: ModelProto, weights: Weights, merges: Sequence[Mapping[str, Any]], scale: float
) -> ModelProto:
    """`model`, whose adapters are initializers, without those of `merges`. A sum is made as it is written."""
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    made = {name for node in graph.node for name in node.output}
    merges = [merge for merge in merges if merge["total"] in made]
    for merge in merges:
        tensor = tensors[merge["weight"]]
        pairs = [
            (weights.array(tensors[a]), weights.array(tensors[b]), start) for a, b, start in merge["pairs"]
        ]
        original = TensorProto.FromString(tensor.SerializeToString())
        tensor.CopyFrom(
            weights.computed(original, partial(_sum, weights, original, pairs, merge["by_output"], scale))
        )
    totals = {merge["total"] for merge in merges}
    replace_all(graph.node, [node for node in graph.node if totals.isdisjoint(node.output)])
    remove_named(graph.value_info, totals)
    names = {merge["total"]: merge["plain"] for merge in merges if merge["plain"] in tensors}
    names |= {merge["plain"]: merge["total"] for merge in merges if merge["plain"] not in tensors}
    rename(model, names)
    return prune(model, [value.name for value in graph.output])


def _sum(
    weights: Weights,
    tensor: TensorProto,
    pairs: Sequence[tuple[Array, Array, int]],
    by_output: bool,
    scale: float,
) -> Array:
    stored = weights.array(tensor)
    total = np.array(stored)
    release(stored)
    rows = total if by_output else total.T
    for down, up, start in pairs:
        change = (up.reshape(len(up), -1) * scale) @ down.reshape(len(down), -1)
        rows[start : start + len(up)] += change.reshape(len(up), *rows.shape[1:])
    return total
