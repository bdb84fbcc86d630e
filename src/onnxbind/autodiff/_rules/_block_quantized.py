"""onnxruntime's operators on weights of 2, 4 or 8 bits that have a scale for each block.

The forward nodes stay as they are. The backward pass makes floats of one layer at a time, and of a large
layer a few rows at a time.
"""

import attrs
from onnx import TensorProto

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import (
    CONTRIB,
    FLOAT,
    FLOATING,
    Builder,
    Gradients,
    Node,
    Type,
    Value,
    dim_product,
    output_types,
    require_known,
    rule,
)
from onnxbind.errors import UnsupportedError

_MOST_EXPANDED = 2**20  # Weights that are floats at one time.


def _bit_planes(packed: Value, bits: int) -> list[Value]:
    """The numbers that bytes hold, lowest bits first, each as a tensor of the bytes' shape."""
    planes = []
    for _ in range(8 // bits - 1):
        higher = packed.op.BitShift(packed, bits, direction="RIGHT")
        planes.append(packed - higher * 2**bits)  # Several times as fast as BitwiseAnd.
        packed = higher
    return [*planes, packed]


def _interleaved(planes: list[Value]) -> Value:
    """The first row of each matrix, then the second of each, and so on."""
    first = planes[0]
    return first.op.Concat(*planes, axis=1).reshape([first.size(0) * len(planes), first.size(1)])


@attrs.frozen
class _Weights:
    """The weights of a MatMulNBits. Each tensor has a row for each output feature."""

    bits: int
    packed: Value
    scales: Value
    zeros: Value | None
    groups: Value | None  # The block of each input feature, where the blocks are not runs.

    @classmethod
    def of(cls, node: Node, first: int, last: int, after: Value) -> "_Weights":
        """Those of the output features from `first` to `last`, to be read only `after` that value."""

        def rows(value: Value) -> Value:
            matrix = value.after(after, [node.attr("N"), _row_length(node, value)])
            return matrix if last - first == node.attr("N") else matrix.slice(0, first, last)

        zeros = node.get(3)
        return cls(node.attr("bits", 4), rows(node[1]), rows(node[2]), zeros and rows(zeros), node.get(4))

    def planes(self) -> list[Value]:
        """The real weights as [inputs, outputs], apart by the place of each input feature in its byte.

        With the output features last, a scale is multiplied along long rows, which is far faster.
        """
        op = self.packed.op
        scales, zeros = self.scales.swap(), self._zero_points()
        blocks, width = scales.sizes()
        length = self.packed.size(1)
        levels = _bit_planes(self.packed.swap(), self.bits)
        found = []
        for at, plane in enumerate(levels):
            plane = plane.cast(FLOAT)
            if self.groups is None:
                plane = plane.reshape([blocks, length // blocks, width])
                own_scales, own_zeros = scales.unsqueeze(1), zeros and zeros.unsqueeze(1)
            else:
                padded = self.groups.pad([0], [0], [length * len(levels) - self.groups.size(0)])
                chosen = padded.slice(0, at, step=len(levels))
                own_scales, own_zeros = op.Gather(scales, chosen), zeros and op.Gather(zeros, chosen)
            centred = plane - (own_zeros or 2 ** (self.bits - 1))
            found.append((centred * own_scales).reshape([length, width]))
        return found

    def _zero_points(self) -> Value | None:
        if self.zeros is None:
            return None
        if self.zeros.dtype in FLOATING:
            return self.zeros.swap()
        unpacked = _interleaved(_bit_planes(self.zeros.swap(), self.bits))
        return unpacked.slice(0, 0, self.scales.size(1)).cast(FLOAT)


def _row_length(node: Node, value: Value) -> int:
    """How many elements an input of a MatMulNBits has for each output feature."""
    bits, block = node.attr("bits", 4), node.attr("block_size")
    blocks: int = -(-node.attr("K") // block)
    if value is node[1]:
        return int(blocks * block * bits // 8)
    return blocks if value.dtype in FLOATING else int(-(-blocks * bits // 8))


@rule("MatMulNBits", domain=CONTRIB)
def matmul_nbits(op: Builder, node: Node, dy: Value) -> Gradients:
    require_known(node, 6, "K N bits block_size accuracy_level weight_prepacked")
    if node.attr("weight_prepacked") or node.attr("bits", 4) not in (2, 4, 8):
        raise UnsupportedError("its weights are not packed as plain runs of 2, 4 or 8 bits")
    x, inputs, outputs = node[0], node.attr("K"), node.attr("N")
    rows = dy.reshape([-1, outputs])
    step = max(1, _MOST_EXPANDED // inputs)
    columns = None
    for first in range(0, outputs, step):
        last = min(first + step, outputs)
        planes = _Weights.of(node, first, last, after=columns or rows).planes()
        own = rows if step >= outputs else rows.slice(1, first, last)
        found = _interleaved([op.Gemm(plane, own, transB=1) for plane in planes])
        columns = found + (columns or 0)
    dx = columns and columns.slice(0, 0, inputs).swap().reshape_like(x)
    d_scales, d_zeros = _parameter_gradients(op, node, rows)
    return dx, None, d_scales, d_zeros, None, rows.sum([0])


def _parameter_gradients(op: Builder, node: Node, rows: Value) -> list[Value | None]:
    """Of the scales and of the zero points, which are floats in some models."""
    if not (node.wants(2) or node.wants(3)):
        return [None, None]
    inputs, weights = node.attr("K"), _Weights.of(node, 0, node.attr("N"), after=rows)

    def product(scales: Value, zeros: Value | None = weights.zeros) -> Value:
        planes = attrs.evolve(weights, scales=scales, zeros=zeros).planes()
        return node[0].reshape([-1, inputs]) @ _interleaved(planes).slice(0, 0, inputs)

    parameters = [weights.scales]
    if weights.zeros is not None and node.wants(3):
        parameters.append(weights.zeros)
    found = pull_back(op, product, parameters, rows)
    return [*(value and value.reshape_like(node[2 + at]) for at, value in enumerate(found)), None][:2]


@output_types("MatMulNBits", "MatMulBnb4", domain=CONTRIB)
def _product_type(node: Node) -> list[Type]:
    x = node[0]
    return [Type(x.dtype, x.shape and (*x.shape[:-1], node.attr("N")))]


@output_types("GatherBlockQuantized", domain=CONTRIB)
def _gathered_type(node: Node) -> list[Type]:
    """Its other inputs are frozen weights, so a gradient only has to know what comes out of it."""
    table, indices, scales = node[0], node[1], node[2]
    if table.shape is None or indices.shape is None:
        return [Type(scales.dtype)]
    shape = list(table.shape)
    if table.dtype == TensorProto.UINT8:
        shape[-1] = dim_product([shape[-1], 8 // node.attr("bits", 4)])
    axis = node.attr("gather_axis", 0) % len(shape)
    return [Type(scales.dtype, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))]
