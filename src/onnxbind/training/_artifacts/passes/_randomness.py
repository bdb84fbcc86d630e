"""Replacing random operators by arithmetic on a key, so that a step's draws depend on nothing else.

A runtime's own seeded stream restarts in each new session, which would repeat masks after a resume.
Here element (i, j) of a draw, laid out in rows, is the 32-bit product of a hash of i and an odd hash of
j: multiply-shift hashing, whose high bits are as good as independent, at one multiplication an element.
"""

import math

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxbind.graphs import NodeBuilder, attribute, graphs_of, is_op, operand, replace_all

_PRIME = 2**31 - 1  # The square of a residue fits in int64.
_SPREAD = 1_583_458_089
_ROW = 512
_DRAWS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")


def derive_masks(model: ModelProto) -> str | None:
    """Rewrite the random nodes of `model` in place. Gives the name of the new key input, if one is needed."""
    op = NodeBuilder(model, "random")
    draws = _Draws(op, op.fresh("random_key"))
    for graph in graphs_of(model.graph):
        before = draws.count
        for node in graph.node:
            if is_op(node, "Dropout") and operand(node, 2):
                _dropout(op, draws, node)
            elif is_op(node, *_DRAWS):
                _draw(op, draws, node)
            else:
                op.nodes.append(node)
        nodes = op.take()
        if draws.count > before:
            replace_all(graph.node, nodes)
    if not draws.count:
        return None
    model.graph.input.append(helper.make_tensor_value_info(draws.key, TensorProto.INT64, [2]))
    return draws.key


class _Draws:
    """Emits random tensors, each from a stream of its own."""

    def __init__(self, op: NodeBuilder, key: str) -> None:
        self._op = op
        self.key = key
        self.count = 0

    def integers(self, shape: str) -> str:
        """Uniform over all of int32."""
        op, c = self._op, self._op.constant
        size = op("ReduceProd", op("Concat", shape, c([1]), axis=0), keepdims=1)
        row_count = op("Div", op("Add", op("Reshape", size, c([])), c(_ROW - 1)), c(_ROW))
        rows = op("Unsqueeze", self._hashes(row_count), c([1]))
        columns = op("Add", op("Mul", self._hashes(c(_ROW)), c(2)), c(1 - 2**31))
        products = op("Mul", *(op("Cast", factor, to=TensorProto.INT32) for factor in (rows, columns)))
        flat = op("Slice", op("Reshape", products, c([-1])), c([0]), size)
        return op("Reshape", flat, shape, allowzero=1)

    def uniform(self, shape: str) -> str:
        """Floats strictly between 0 and 1."""
        op = self._op
        high_bits = op(
            "Cast", op("Div", self.integers(shape), op.constant(512, np.int32)), to=TensorProto.FLOAT
        )
        centred = op("Add", high_bits, op.constant(2**22 + 0.5, np.float32))
        return op("Mul", centred, op.constant(2.0**-23, np.float32))

    def normal(self, shape: str) -> str:
        """Unit normal floats, by the Box-Muller transform."""
        op = self._op
        radius = op("Sqrt", op("Mul", op("Log", self.uniform(shape)), op.constant(-2, np.float32)))
        return op("Mul", radius, op("Cos", op("Mul", self.uniform(shape), op.constant(math.tau, np.float32))))

    def _hashes(self, count: str) -> str:
        """`count` residues: a polynomial of degree 8 in the position, chosen by the key and the stream."""
        op, c = self._op, self._op.constant
        self.count += 1
        first, second = (op("Gather", self.key, c(index)) for index in (0, 1))
        stream = c(pow(_SPREAD, self.count + 1, _PRIME))
        prime = c(_PRIME)
        value = op("Mod", op("Add", op("Mul", op("Range", c(0), count, c(1)), stream), first), prime)
        for addend in (op("Add", second, stream), first, second):
            value = op("Mod", op("Add", op("Mul", value, value), addend), prime)
        return value


def _dropout(op: NodeBuilder, draws: _Draws, node: NodeProto) -> None:
    data, double = node.input[0], TensorProto.DOUBLE
    ratio = op("Cast", node.input[1], to=double) if node.input[1] else op.constant(0.5, np.float64)
    ratio = op("Reshape", op("Mul", ratio, op("Cast", node.input[2], to=double)), op.constant([]))
    threshold = op(
        "Sub", op("Mul", ratio, op.constant(2**32 - 1, np.float64)), op.constant(2**31, np.float64)
    )
    mask = op(
        "GreaterOrEqual",
        draws.integers(op("Shape", data)),
        op("Cast", threshold, to=TensorProto.INT32),
        out=node.output[1] if len(node.output) > 1 else None,
    )
    one = op.constant(1, np.float64)
    # A ratio of 1 drops everything, and must not make 0 * inf of it.
    kept = op("Max", op("Sub", one, ratio), op.constant(2.0**-15, np.float64))
    factors = op("Mul", op("CastLike", mask, data), op("CastLike", op("Div", one, kept), data))
    op("Mul", data, factors, out=node.output[0])


def _draw(op: NodeBuilder, draws: _Draws, node: NodeProto) -> None:
    shape = op("Shape", node.input[0]) if node.input else op.constant(attribute(node, "shape"))
    if node.op_type == "Bernoulli":
        value = op("Less", draws.uniform(shape), op("Cast", node.input[0], to=TensorProto.FLOAT))
    else:
        if "Normal" in node.op_type:
            unit, offset, scale = draws.normal(shape), attribute(node, "mean", 0), attribute(node, "scale", 1)
        else:
            unit, offset = draws.uniform(shape), attribute(node, "low", 0)
            scale = attribute(node, "high", 1) - offset
        value = op("Add", op("Mul", unit, op.constant(scale, np.float32)), op.constant(offset, np.float32))
    if (dtype := attribute(node, "dtype", None if node.input else TensorProto.FLOAT)) is not None:
        op("Cast", value, out=node.output[0], to=dtype)
    else:
        op("CastLike", value, node.input[0], out=node.output[0])
