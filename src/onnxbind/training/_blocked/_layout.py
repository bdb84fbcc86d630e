"""Images in the blocked layout, and the nodes that take a tensor into it and out of it."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import NodeBuilder

DOMAIN = "com.microsoft.nchwc"

Dim: TypeAlias = int | str | None
"""A fixed size, the name of a size of an input, or a size that is unknown."""
Operand: TypeAlias = str | list[int] | float | NDArray[Any]
"""The name of a value, or a constant: a list is of int64, and a number is a float32."""


@attrs.frozen
class Shape:
    batch: Dim
    channels: int
    height: Dim
    width: Dim

    @property
    def sides(self) -> tuple[int, int] | None:
        """The height and the width, if both are fixed."""
        if isinstance(self.height, int) and isinstance(self.width, int):
            return self.height, self.width
        return None

    @property
    def pixels(self) -> int | None:
        return None if self.sides is None else self.sides[0] * self.sides[1]

    def is_surely(self, other: "Shape") -> bool:
        """Whether the two are equal in every run."""
        return self == other and None not in (self.batch, self.height, self.width)


@attrs.frozen
class Image:
    """A blocked tensor, and the shape of the plain one that it stands for.

    The graph declares it as `[N, C, H, W]` too, with C rounded up to whole blocks. The spare channels repeat
    the last real one, so no operator makes an infinity or a NaN in them alone. A convolution multiplies them
    by zero, and would spread that to all of its result.
    """

    name: str
    shape: Shape


class BlockedOps:
    """Adds nodes for blocks of `block` channels. A node that it has added before is not added again."""

    def __init__(self, model: ModelProto, block: int) -> None:
        self.block = block
        self.builder = NodeBuilder(model, "blocked")
        self._made: dict[Hashable, str] = {}

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        names = [self._name(item) for item in inputs]
        key = op_type, *names, repr(attributes)
        if key not in self._made:
            self._made[key] = self.builder(op_type, *names, **attributes)
        return self._made[key]

    def _name(self, item: Operand) -> str:
        if isinstance(item, str):
            return item
        array = np.asarray(item, np.float32 if isinstance(item, float) else getattr(item, "dtype", np.int64))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self.builder.constant(array, array.dtype)
        return self._made[key]

    def kernel(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self(op_type, *inputs, domain=DOMAIN, **attributes)

    def blocks(self, channels: int) -> int:
        return -(-channels // self.block)

    def rounded(self, channels: int) -> int:
        return self.blocks(channels) * self.block

    def filled(self, tensor: str, axis: int, channels: int) -> str:
        """A plain tensor whose `channels` along `axis` are made whole blocks, by repeating the last."""
        if channels == self.rounded(channels):
            return tensor
        places = np.arange(self.rounded(channels))
        return self("Gather", tensor, places.clip(max=channels - 1), axis=axis)

    def with_idle_inputs(self, weights: str, axis: int, channels: int) -> str:
        """Plain weights with zeros for the spare channels that they read along `axis`."""
        pads = [0] * 8
        pads[4 + axis] = self.rounded(channels) - channels
        return self("Pad", weights, pads) if any(pads) else weights

    def trimmed(self, tensor: str, axis: int, channels: int) -> str:
        """The inverse of `filled`."""
        if channels == self.rounded(channels):
            return tensor
        return self("Slice", tensor, [0], [channels], [axis])

    def to_blocked(self, tensor: str, channels: int, *, channels_last: bool = False) -> str:
        tensor = self.filled(tensor, 3 if channels_last else 1, channels)
        return self.kernel("ReorderInput", tensor, channels_last=int(channels_last))

    def to_plain(self, blocked: str, channels: int, *, channels_last: bool = False) -> str:
        return self.kernel("ReorderOutput", blocked, channels=channels, channels_last=int(channels_last))

    def rows(self, image: Image) -> str:
        """A plain matrix with a row of channels for each pixel of each sample."""
        channels = image.shape.channels
        return self("Reshape", self.to_plain(image.name, channels, channels_last=True), [-1, channels])

    def columns(self, image: Image) -> str:
        """The transpose of `rows`. A product that transposed its first operand itself would take longer."""
        plain = self.to_plain(image.name, image.shape.channels)
        return self("Reshape", self("Transpose", plain, perm=[1, 0, 2, 3]), [0, -1])

    def unfolded(self, image: Image) -> str:
        """The same memory with its five true axes, for standard operators that go by position."""
        return self("Reshape", image.name, [0, self.blocks(image.shape.channels), 0, 0, self.block])

    def folded(self, tensor: str, channels: int) -> str:
        """The inverse of `unfolded`."""
        return self("Reshape", tensor, [0, self.rounded(channels), 0, 0])

    def size(self, image: Image, axis: int) -> str:
        """A size of the plain tensor, as a vector of one element."""
        size = attrs.astuple(image.shape)[axis]
        if isinstance(size, int):
            return self._name([size])
        return self("Shape", image.name, start=axis, end=axis + 1)

    def sample_by_sample(self, images: str, filters: str, **attributes: Any) -> str:
        """A blocked Conv for each sample, with a filter of that sample's own. The results are stacked.

        A blocked image has the layout of a filter, so this multiplies two images and sums over their pixels.
        One Conv could do all samples as groups, but their number is an attribute, and a batch has any size.
        """
        key = "Scan", images, filters, repr(attributes)
        if key not in self._made:
            names = [self.builder.fresh(f"blocked/{role}") for role in ("image", "filter", "product")]
            values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in names]
            node = helper.make_node("Conv", names[:2], names[2:], domain=DOMAIN, **attributes)
            body = helper.make_graph([node], "sample", values[:2], values[2:])
            self._made[key] = self.builder("Scan", images, filters, body=body, num_scan_inputs=2)
        return self._made[key]

    def total(self, tensor: str, axes: Sequence[int] = (0,)) -> str:
        return self("ReduceSum", tensor, list(axes), keepdims=0)
