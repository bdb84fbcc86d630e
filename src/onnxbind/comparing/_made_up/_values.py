"""The values of a made-up call, at given sizes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._made_up._amounts import restricted_integers, sizing_values, stored_examples
from onnxbind.comparing._made_up._layout import Layout, Padding
from onnxbind.comparing._made_up._unseen import changed_rows
from onnxbind.comparing._measure import SINGLE, Outline
from onnxbind.graphs import model_nodes
from onnxbind.workers import KnownValues, Sizes, Values

_HALF_SCALES = (1, 8)  # Beyond them, half precision overflows or loses digits.
_LARGEST_INTEGER = 255  # Products of a few do not overflow.
_FIRST_SIGNED = 100  # Smaller integers stay positive, as most are counts.
_LENGTH_READERS = ("Attention", "GroupQueryAttention", "MultiHeadAttention", "EmbedLayerNormalization")
_ABSENT = 0.25  # The share of the calls that leave out an optional input.


class Style(NamedTuple):
    """`scale` is the size of the numbers. Strangers are unknown categories and missing values.

    `is_round` gives some floats as multiples of a half, and a row of zeros.
    """

    scale: float = 1
    padding: Padding = "none"
    has_strangers: bool = False
    is_round: bool = False


class ValueMaker:
    """Draws from what both `models` know about their inputs."""

    def __init__(
        self, boundary: Boundary, models: Mapping[str, ModelProto], layout: Layout, rng: np.random.Generator
    ) -> None:
        self._boundary = boundary
        self._layout = layout
        self._rng = rng
        distinct = {"b": models["b"]} if models["a"] is models["b"] else models
        graphs = [model.graph for model in distinct.values()]
        self.known = KnownValues(graphs, [boundary.names(letter) for letter in distinct])
        self._changed_rows = changed_rows(models["a"], models["b"])
        self._sizing: set[str] = set()
        self._restricted: set[str] = set()
        self._is_half = False
        self._takes_gaps = True
        self._is_one_model = len(distinct) == 1
        self.examples = {} if self.known.rows_wanted else self._examples(models["b"])
        for letter, model in distinct.items():
            self._read(Outline(model), boundary.names(letter))

    def _read(self, outline: Outline, names: Mapping[str, str]) -> None:
        self._sizing |= {names[own] for own in names.keys() & sizing_values(outline.model.graph)}
        self._restricted |= {names[own] for own in names.keys() & restricted_integers(outline)}
        self._is_half |= any(outline.epsilon(own) > SINGLE for own in names)
        self._is_half |= any(precision.is_half for precision in outline.precisions.values())
        # A fused attention may count a mask's ones, and take that for the length.
        self._takes_gaps &= not any(each.op_type in _LENGTH_READERS for each in model_nodes(outline.model))

    def _examples(self, model: ModelProto) -> dict[str, Any]:
        names = self._boundary.names("b")
        return {names[own]: rows for own, rows in stored_examples(model.graph).items()}

    def choices(self, sizes: Sizes, style: Style) -> Iterator[Values]:
        """A call in this style, and plainer ones for a model that refuses it."""
        sampled = self._layout.space.feeds(sizes, int(self._rng.integers(1 << 32)))
        yield self._drawn(sampled, sizes, style)
        yield self._drawn(sampled, sizes, Style())
        yield sampled

    def _drawn(self, sampled: Values, sizes: Sizes, style: Style) -> dict[str, Any]:
        rng = self._rng
        scale = float(np.clip(style.scale, *_HALF_SCALES)) if self._is_half else style.scale
        constraints = self._boundary.signature.constraints
        call = self.known.drawn(sampled, constraints, rng, scale=scale, strangers=style.has_strangers)
        listed = {*constraints.ranges, *constraints.categories}
        ruled = listed | self._restricted
        for name, value in call.items():
            is_integer = isinstance(value, np.ndarray) and value.dtype.kind in "iu"
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 0
            if name in self._sizing:
                call[name] = sampled[name]
            elif name in self._changed_rows:
                rows = rng.choice(self._changed_rows[name], value.shape).astype(value.dtype)
                call[name] = np.where(rng.random(value.shape) < 0.5, rows, value)
            elif is_integer and scale > 1 and name not in ruled and np.array_equal(value, sampled[name]):
                call[name] = self._integers(value, scale)
            elif is_float and name not in listed:
                call[name] = self._floats(name, value, style)
        padding = "end" if style.padding == "gaps" and not self._takes_gaps else style.padding
        call |= self._layout.consistent(call, sizes, rng, padding)
        call |= {name: sampled[name] for name in self._layout.space.packed}
        return call | {name: None for name in self._boundary.optional if rng.random() < _ABSENT}

    def _floats(self, name: str, drawn: Any, style: Style) -> Any:
        rng = self._rng
        values = drawn.copy()
        if name in self.examples:
            ends = rng.choice(self.examples[name], (2, len(values[1::2])))
            share = rng.random((len(ends[0]), 1))
            values[1::2] = share * ends[0] + (1 - share) * ends[1]
        # Runtimes break the ties of round numbers in their own ways, and half precision divides 0 by 0.
        if style.is_round and not (self._is_one_model or self._is_half):
            values[::4] = np.round(2 * values[::4]) / 2
            values[1:2] = 0
        return values

    def _integers(self, like: Any, scale: float) -> Any:
        limits = np.iinfo(like.dtype)
        reach = int(min(scale, _LARGEST_INTEGER, limits.max))
        low = max(-reach, limits.min) if reach >= _FIRST_SIGNED else 0
        return self._rng.integers(low, reach, like.shape, like.dtype, endpoint=True)
