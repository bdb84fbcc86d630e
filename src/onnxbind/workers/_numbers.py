"""Numbers for the columns of a matrix: between and beside their landmarks, and inside their domains."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxbind.graphs import ROUNDING, Numbers
from onnxbind.typeinfo import ElementType, Range, float_facts
from onnxbind.values import held_range

Floats: TypeAlias = NDArray[np.float64]

_FEW_LANDMARKS = 8  # So few say little about the rest of the model, so plain numbers take turns with them.
_PLAIN_TURNS = 2
_FARTHEST = 1e30  # A limit beyond this stands for "none".
_EXACT = 2.0**53
_BESIDE = 0.45  # The share of the numbers that lie at a landmark, after each interval had its turn.
_ON = 0.15  # The share that lie exactly on it.


def turns_of(numbers: Numbers) -> int:
    """How many numbers it takes to visit each interval."""
    return int(_turns(np.array(len(set(numbers.landmarks)))))


def _turns(landmarks: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.where(landmarks > 0, landmarks + 1 + _PLAIN_TURNS * (landmarks < _FEW_LANDMARKS), 0)


class NumberPlan:
    """The facts of an input's columns, as arrays with an item for each column.

    `edges` has every column's landmarks, each time with one more edge before and after them.
    """

    def __init__(self, columns: Sequence[Numbers], element_type: ElementType, limits: Range | None) -> None:
        self._type = element_type
        self._is_whole = not element_type.is_floating
        self.held = held_range(limits or (None, None), element_type)
        self.low, self.high = self._bounds(columns)
        self._centre = np.array([column.centre for column in columns])
        self._spread = np.array([column.spread or 0.0 for column in columns])
        self._offset = np.array([np.nan if column.offset is None else column.offset for column in columns])
        edges = [self._edges_of(column, place) for place, column in enumerate(columns)]
        lengths = np.array([len(each) for each in edges])
        self._edges = np.concatenate(edges)
        self._starts = np.cumsum(lengths) - lengths
        self._landmarks = lengths - 2
        self.is_drawn = np.array([not self._is_whole or _is_quantity(column) for column in columns])

    def _bounds(self, columns: Sequence[Numbers]) -> tuple[Floats, Floats]:
        """Each column's lowest and highest value that the type holds. A stated range wins over a domain."""
        least, most = self.held
        low = np.maximum([column.low for column in columns], float(least))
        high = np.minimum([column.high for column in columns], float(most))
        is_empty = low > high
        low[is_empty] = least
        high[is_empty] = most
        if self._is_whole:
            return np.ceil(low).clip(-_EXACT, _EXACT), np.floor(high).clip(-_EXACT, _EXACT)
        return self._rounded(low, towards=high), self._rounded(high, towards=low)

    def _rounded(self, bound: Floats, towards: Floats) -> Floats:
        nearest = bound.astype(self._type.dtype)
        is_outside = (nearest.astype(np.float64) - bound) * np.sign(towards - bound) < 0
        following = np.nextafter(nearest, towards.astype(self._type.dtype))
        return np.where(is_outside, following, nearest).astype(np.float64)

    def _edges_of(self, column: Numbers, place: int) -> Sequence[float] | Floats:
        if not column.landmarks:
            return (0.0, 0.0)
        low = self.low[place]
        high = self.high[place]
        marks = np.unique(column.landmarks)
        marks = marks[(low < marks) & (marks < high) & (np.abs(marks) < _FARTHEST)]
        if not marks.size:
            return (0.0, 0.0)
        if column.offset is not None:  # Two models may round one threshold apart, and nothing lies between.
            marks = marks[np.diff(marks, prepend=-np.inf) > self.step(marks, place) / 2]
        reach = max(np.ptp(marks), 2 * self._is_whole) or column.spread or abs(marks[0]) or 1.0
        return np.concatenate([[max(marks[0] - reach, low)], marks, [min(marks[-1] + reach, high)]])

    def step(self, marks: Any, place: int | slice = slice(None)) -> Any:
        """The distance from a landmark to the nearest number that is surely on one side of it."""
        if self._is_whole:
            return np.full_like(marks, 0.51)
        size = np.abs(marks)
        precision = float(float_facts(self._type).eps)
        blur = np.fmax(ROUNDING * (size + self._offset[place]), 0)
        return np.maximum(precision * np.where(size > 0, size, 1), blur)

    def around(self, mark: float, place: int) -> list[float]:
        """A landmark of one column, unless rounding decides its side, and then its neighbours."""
        step = float(self.step(mark, place))
        sides = [0, -1, 1] if np.isnan(self._offset[place]) else [-1, 1]
        found = mark + step * np.array(sides)
        found = found[(self.low[place] <= found) & (found <= self.high[place])]
        return list(self._typed(found).tolist())

    def drawn(
        self, sampled: NDArray[Any], rng: np.random.Generator, scale: float, plain: Any
    ) -> NDArray[Any]:
        """A matrix like `sampled`. Its `plain` rows keep away from landmarks, which may drown the rest."""
        if not self.is_drawn.any():
            return sampled
        values = sampled.astype(np.float64)
        if not self._is_whole:
            values *= scale
        if self._spread.any():
            reach = np.where(rng.random((len(values), 1)) < 0.5, 1.0, scale) * self._spread
            values = np.where(
                self._spread > 0, self._centre + reach * rng.standard_normal(values.shape), values
            )
        values = self._inside(values, rng)
        if self._landmarks.any():
            values = self._at_landmarks(values, rng, plain)
        return np.where(self.is_drawn, self._typed(values.clip(self.low, self.high)), sampled)

    def _typed(self, values: Floats) -> NDArray[Any]:
        return (np.rint(values) if self._is_whole else values).astype(self._type.dtype)

    def _inside(self, values: Floats, rng: np.random.Generator) -> Floats:
        """A number outside the bounds moves as far inside as it is large, or else anywhere."""
        if ((self.low <= values) & (values <= self.high)).all():
            return values
        size = np.abs(values)
        values = np.where(values < self.low, self.low + size, values)
        values = np.where(values > self.high, self.high - size, values)
        share = rng.random(values.shape)
        anywhere = self.low * (1 - share) + self.high * share
        return np.where((self.low <= values) & (values <= self.high), values, anywhere)

    def _at_landmarks(self, values: Floats, rng: np.random.Generator, plain: Any) -> Floats:
        shape = values.shape
        turns = _turns(self._landmarks)
        order = rng.permuted(np.broadcast_to(np.arange(len(values))[:, None], shape), axis=0)
        is_sweep = (order < turns) & (turns <= len(values))
        turn = np.where(is_sweep, order, rng.integers(0, np.maximum(turns, 1), shape))
        interval = self._starts + np.minimum(turn, self._landmarks)
        share = rng.uniform(0.05, 0.95, shape)
        between = self._edges[interval] * (1 - share) + self._edges[interval + 1] * share

        mark = self._edges[self._starts + 1 + rng.integers(0, np.maximum(self._landmarks, 1), shape)]
        kind = np.where(is_sweep, 1.0, rng.random(shape))
        side = np.where((kind < _ON) & np.isnan(self._offset), 0, rng.choice([-1, 1], shape))
        marked = np.where(kind < _BESIDE, mark + side * self.step(mark), between)

        is_plain = (turns == 0) | (turn > self._landmarks)
        is_plain |= plain & ~is_sweep & (self._landmarks < _FEW_LANDMARKS)
        return np.where(is_plain, values, marked)


def _is_quantity(column: Numbers) -> bool:
    """Whether integers measure something. Indices, sizes and masks have rules that no landmark tells."""
    is_wide = (column.spread or 0) > 2 or any(not 0 <= mark <= 1 for mark in column.landmarks)
    return is_wide and not column.may_count
