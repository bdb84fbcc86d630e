"""The geometry that convolution and pooling share, and the linear maps built on it."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs

from onnxbind.autodiff._graph import Node, Size, Value
from onnxbind.errors import UnsupportedError


@attrs.frozen
class Window:
    """A kernel sliding over the spatial axes of a tensor, with the padding `before` and `after` each."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Size]
    after: Sequence[Size]

    @classmethod
    def of(cls, node: Node, x: Value, weights: Value | None = None) -> "Window":
        """From the attributes of `node`, which slides over `x`, with `auto_pad` worked out."""
        kernel: Sequence[Any] = node.attr("kernel_shape") or (weights.dims[2:] if weights else ())
        if not kernel or not all(isinstance(taps, int) for taps in kernel):
            raise UnsupportedError("the kernel's size is not fixed; set kernel_shape")
        count, mode = len(kernel), node.attr("auto_pad", "NOTSET")
        pads = (mode == "NOTSET" and node.attr("pads")) or [0] * 2 * count
        ones = [1] * count
        window = cls(
            kernel, node.attr("strides") or ones, node.attr("dilations") or ones, pads[:count], pads[count:]
        )
        if not mode.startswith("SAME"):
            return window
        totals = [
            _same_padding(x, axis, stride, span)
            for axis, stride, span in zip(window.axes, window.strides, window.spans, strict=True)
        ]
        return window.padded_by(totals, extra_first=mode == "SAME_LOWER")

    def padded_by(self, totals: Sequence[Size], *, extra_first: bool) -> "Window":
        """With each total split between the two ends."""
        small = [total // 2 for total in totals]
        large = [total - half for total, half in zip(totals, small, strict=True)]
        return attrs.evolve(
            self, before=large if extra_first else small, after=small if extra_first else large
        )

    @property
    def axes(self) -> range:
        return range(2, 2 + len(self.kernel))

    @property
    def spans(self) -> list[int]:
        """The length that the kernel covers along each axis."""
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def steps(self) -> dict[str, Sequence[int]]:
        return {"kernel_shape": self.kernel, "strides": self.strides, "dilations": self.dilations}

    @property
    def fixed_pads(self) -> list[int] | None:
        """The `pads` attribute, if the padding can be one."""
        pads = [pad for pad in [*self.before, *self.after] if isinstance(pad, int) and pad >= 0]
        return pads if len(pads) == 2 * len(self.kernel) else None

    def reach(self, y: Value) -> list[Size]:
        """The padded lengths that the windows behind the output `y` cover."""
        return [
            (y.size(axis) - 1) * stride + span
            for axis, stride, span in zip(self.axes, self.strides, self.spans, strict=True)
        ]

    def fitted(self, x: Value, y: Value) -> "Window":
        """With the padding after `x` that ends at the last window of `y`; negative if that is inside `x`."""
        after = [
            reach - before - x.size(axis)
            for axis, reach, before in zip(self.axes, self.reach(y), self.before, strict=True)
        ]
        return attrs.evolve(self, after=after)

    def pad(self, x: Value) -> Value:
        return x.pad(self.axes, self.before, self.after)

    def convolve(self, x: Value, weights: Value, group: int = 1) -> Value:
        pads = self.fixed_pads
        return x.op.Conv(x if pads else self.pad(x), weights, group=group, pads=pads, **self.steps)

    def spread(self, dy: Value, weights: Value, like: Value, group: int = 1) -> Value:
        """The transpose of `convolve`, with the spatial sizes of `like`."""
        op = dy.op
        exact = self.fitted(like, dy)
        before, after = exact.before, exact.after
        if all(isinstance(pad, int) for pad in [*before, *after]):
            # Input past the last window has no gradient; output_padding adds those zeros.
            unread = [max(0, -pad) for pad in after if isinstance(pad, int)]
            pads = attrs.evolve(
                exact, after=[pad + extra for pad, extra in zip(after, unread, strict=True)]
            ).fixed_pads
            if pads and all(extra < stride for extra, stride in zip(unread, self.strides, strict=True)):
                return op.ConvTranspose(
                    dy, weights, group=group, pads=pads, output_padding=unread, **self.steps
                )
        elif self.fixed_pads and set(self.strides) == {1}:
            return op.ConvTranspose(dy, weights, group=group, pads=self.fixed_pads, **self.steps)
        full = op.ConvTranspose(dy, weights, group=group, **self.steps)
        return full.pad(self.axes, [-pad for pad in before], [-pad for pad in after])

    def taps(self, padded: Value, y: Value, *, channels_last: bool = False) -> list[Value]:
        """For each position in the kernel, what it reads of the `padded` input, with the sizes of `y`."""
        lengths = [
            (y.size(axis) - 1) * stride + 1 for axis, stride in zip(self.axes, self.strides, strict=True)
        ]
        offsets = [
            range(0, span, dilation) for span, dilation in zip(self.spans, self.dilations, strict=True)
        ]
        return [
            y.op.Slice(
                padded,
                starts,
                [length + start for length, start in zip(lengths, starts, strict=True)],
                [axis - channels_last for axis in self.axes],
                self.strides,
            )
            for starts in itertools.product(*offsets)
        ]


def _same_padding(x: Value, axis: int, stride: int, span: int) -> Size:
    if stride == 1:
        return span - 1
    size = x.size(axis)
    total = (size + stride - 1) // stride * stride - stride + span - size
    return max(total, 0) if isinstance(total, int) else x.op.Max(total, 0)
