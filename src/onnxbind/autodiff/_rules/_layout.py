"""Operators that rearrange, repeat or lay out elements."""

import itertools

import numpy as np

from onnxbind.autodiff._graph import Builder, Gradients, Node, Value, rule
from onnxbind.autodiff._rules._arithmetic import unbroadcast
from onnxbind.errors import UnsupportedError


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(op: Builder, node: Node, dy: Value) -> Gradients:
    return dy.reshape_like(node[0])


@rule("Transpose")
def transpose(op: Builder, node: Node, dy: Value) -> Gradients:
    order = node.attr("perm")
    return op.Transpose(dy) if order is None else dy.transpose(*np.argsort(order).tolist())


@rule("Expand")
def expand(op: Builder, node: Node, dy: Value) -> Gradients:
    return unbroadcast(dy, node[0])


@rule("Tile")
def tile(op: Builder, node: Node, dy: Value) -> Gradients:
    x, repeats = node.operands
    pairs = op.Concat(repeats.unsqueeze(1), x.shape_tensor().unsqueeze(1), axis=1)
    return dy.reshape(pairs.reshape([2 * x.rank])).sum(range(0, 2 * x.rank, 2))


@rule("Concat")
def concat(op: Builder, node: Node, dy: Value) -> Gradients:
    axis = node.attr("axis")
    lengths = [value.size(axis) for value in node.operands]
    return op.call("Split", dy, lengths, axis=axis, outputs=len(lengths))


@rule("Split")
def split(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    if len(node.results) < len(node.outputs):
        raise UnsupportedError("one of its outputs has no name")
    pairs = itertools.zip_longest(dys, node.results)
    return op.Concat(*(dy or part.full_like(0) for dy, part in pairs), axis=node.attr("axis"))


@rule("Range")
def range_(op: Builder, node: Node, dy: Value) -> Gradients:
    """The limit only decides the length."""
    return dy.sum([0]), None, (dy * op.arange(dy.size(0)).cast_like(dy)).sum([0])


@rule("Trilu")
def trilu(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.Trilu(dy, node.get(1), upper=node.attr("upper"))


@rule("ReverseSequence")
def reverse_sequence(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.ReverseSequence(dy, node[1], **node.attributes)


@rule("DepthToSpace")
def depth_to_space(op: Builder, node: Node, dy: Value) -> Gradients:
    x, block = node[0], node.attr("blocksize")
    blocks = dy.reshape([x.size(0), dy.size(1), x.size(2), block, x.size(3), block])
    order = (0, 1, 3, 5, 2, 4) if node.attr("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return blocks.transpose(*order).reshape_like(x)


@rule("SpaceToDepth")
def space_to_depth(op: Builder, node: Node, dy: Value) -> Gradients:
    return op.DepthToSpace(dy, blocksize=node.attr("blocksize"), mode=node.attr("mode", "DCR"))
