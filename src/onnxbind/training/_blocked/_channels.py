"""Arithmetic and sums by channel, which batch normalisation and its gradient are made of.

A depthwise Conv with a kernel of one pixel scales and shifts each channel, adds another image and applies an
activation, all in one pass over memory. A vector here has one number for each channel, spare ones included.
"""

from typing import Any

import attrs
import numpy as np
from onnx import TensorProto

from onnxbind.training._blocked._layout import BlockedOps, Image, Shape

_LONGEST_SUM = 1024  # Pixels. The kernels add in order, so a longer sum goes by rows to keep its precision.
_WORTH_A_CALL = 1 << 16  # Elements of a sample. Below this, one product of all samples is the faster.


@attrs.frozen
class Summand:
    image: Image
    gain: str | None = None


@attrs.frozen
class Mix:
    """A sum of images of one shape, each times a vector, plus the vector `shift`. It is not yet computed."""

    terms: tuple[Summand, ...]
    shift: str | None = None

    @classmethod
    def of(cls, image: Image) -> "Mix":
        return cls((Summand(image),))

    @property
    def shape(self) -> Shape:
        return self.terms[0].image.shape

    def scaled(self, op: BlockedOps, factor: str) -> "Mix":
        terms = [
            Summand(term.image, op("Mul", term.gain, factor) if term.gain else factor) for term in self.terms
        ]
        return Mix(tuple(terms), self.shift and op("Mul", self.shift, factor))

    def negated(self, op: BlockedOps) -> "Mix":
        return self.scaled(op, op("Neg", _ones(op, self.shape)))

    def shifted(self, op: BlockedOps, amount: str) -> "Mix":
        return Mix(self.terms, op("Add", self.shift, amount) if self.shift else amount)

    def plus(self, op: BlockedOps, other: "Mix") -> "Mix":
        both = Mix(self.terms + other.terms, self.shift)
        return both.shifted(op, other.shift) if other.shift else both

    def computed(self, op: BlockedOps, **activation: Any) -> Image:
        """One pass for each term. A term without a gain comes first, and is only added to."""
        *others, last = sorted(self.terms, key=lambda term: term.gain is not None)
        total = ""
        if others and others[0].gain is None:
            total = _in_one_row(op, others.pop(0).image)
        for term in others:
            total = _scale_and_add(op, term, "", total)
        found = _scale_and_add(op, last, self.shift or "", total, **activation)
        if self.shape.sides is not None:
            found = op("Reshape", found, [0, 0, *self.shape.sides])
        return Image(found, self.shape)


def _ones(op: BlockedOps, shape: Shape) -> str:
    return op("Identity", np.ones(op.rounded(shape.channels), np.float32))


def _in_one_row(op: BlockedOps, image: Image) -> str:
    """The kernel is called once for each row."""
    return image.name if image.shape.sides is None else op("Reshape", image.name, [0, 0, 1, -1])


def _scale_and_add(op: BlockedOps, term: Summand, shift: str, total: str, **activation: Any) -> str:
    shape = term.image.shape
    gain = op("Reshape", term.gain or _ones(op, shape), [-1, 1, 1, 1])
    group = op.rounded(shape.channels)
    return op.kernel("Conv", _in_one_row(op, term.image), gain, shift, total, group=group, **activation)


def pixel_count(op: BlockedOps, image: Image) -> str:
    return op("Cast", op("Mul", op.size(image, 2), op.size(image, 3)), to=TensorProto.FLOAT)


def means(op: BlockedOps, image: Image) -> str:
    """The mean of each channel of each sample, as a matrix."""
    channels = op.rounded(image.shape.channels)
    name, pixels = image.name, image.shape.pixels
    if pixels is None or pixels > _LONGEST_SUM:
        by_row = op.kernel("GlobalAveragePool", op("Reshape", name, [0, -1, 1, 0]))
        name = op("Reshape", by_row, [0, channels, 1, -1])
    return op("Reshape", op.kernel("GlobalAveragePool", name), [0, channels])


def product_means(op: BlockedOps, left: Image, right: Image) -> str:
    """`means` of the product of two images of one shape, which a large image need not write out."""
    shape = left.shape
    if shape.sides is None or shape.channels * shape.sides[0] * shape.sides[1] < _WORTH_A_CALL:
        return means(op, Image(op("Mul", left.name, right.name), shape))
    height, width = shape.sides
    channels = op.rounded(shape.channels)
    parts = height if height * width > _LONGEST_SUM else 1
    images = op("Reshape", left.name, [0, 1, channels * parts, 1, -1])
    filters = op("Reshape", right.name, [0, channels * parts, 1, 1, -1])
    sums = op(
        "Reshape", op.sample_by_sample(images, filters, group=channels * parts), [0, channels, 1, parts]
    )
    return op(
        "Div", means(op, Image(sums, attrs.evolve(shape, height=1, width=parts))), height * width / parts
    )


def over_samples(op: BlockedOps, by_sample: str, image: Image) -> str:
    """The mean of the rows of a matrix that has one for each sample of `image`."""
    return op("Div", op.total(by_sample), op("Cast", op.size(image, 0), to=TensorProto.FLOAT))
