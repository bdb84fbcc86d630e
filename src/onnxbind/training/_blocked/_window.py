"""The geometry of a two-dimensional convolution."""

from typing import Any

import attrs
from onnx import NodeProto

from onnxbind.graphs import attribute
from onnxbind.training._blocked._layout import Dim


@attrs.frozen
class ConvWindow:
    """A Conv from `channels` to `filters`. `pads` are in ONNX's order: top, left, bottom, right."""

    filters: int
    channels: int
    is_depthwise: bool
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    @classmethod
    def of(cls, node: NodeProto, weights: list[int], height: Dim, width: Dim) -> "ConvWindow | None":
        """For weights and an image of these sizes. None if there is no blocked kernel for it."""
        filters, per_group, *kernel = weights
        group = attribute(node, "group", 1)
        is_depthwise = group == filters > 1 and per_group == 1
        if (group != 1 and not is_depthwise) or 0 in weights:
            return None
        strides = tuple(attribute(node, "strides") or (1, 1))
        dilations = tuple(attribute(node, "dilations") or (1, 1))
        pads = tuple(attribute(node, "pads") or (0, 0, 0, 0))
        if (len(strides), len(dilations), len(pads)) != (2, 2, 4) or min(*strides, *dilations) < 1:
            return None  # The runtime says what is wrong with it.
        window = cls(filters, per_group * group, is_depthwise, tuple(kernel), strides, dilations, pads)
        mode = attribute(node, "auto_pad", b"NOTSET")
        if mode == b"VALID":
            return attrs.evolve(window, pads=(0, 0, 0, 0))
        if mode.startswith(b"SAME"):
            return window._keeping_size([height, width], extra_first=mode == b"SAME_LOWER")
        return window

    def _keeping_size(self, sides: list[Dim], *, extra_first: bool) -> "ConvWindow | None":
        small, large = [], []
        for size, stride, span in zip(sides, self.strides, self.spans, strict=True):
            if not isinstance(size, int) and stride > 1:
                return None
            last_step = size % stride if isinstance(size, int) else 0
            total = max(0, span - (last_step or stride))
            small.append(total // 2)
            large.append(total - total // 2)
        return attrs.evolve(self, pads=(*large, *small) if extra_first else (*small, *large))

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def spans(self) -> list[int]:
        """The length that the kernel covers along each axis."""
        return [(taps - 1) * gap + 1 for taps, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def shrinking(self) -> int:
        """The most pixels that the image loses at its edges, along either axis."""
        return max(span - 1 - self.pads[at] - self.pads[at + 2] for at, span in enumerate(self.spans))

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of the result is made of that pixel alone."""
        return self.taps == 1 and self.strides == (1, 1) and not any(self.pads)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}
