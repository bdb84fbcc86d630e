"""A pair of values held to a tolerance, and the tolerances that need no model to run."""

import math
from typing import NamedTuple

import numpy as np

from onnxbind.comparing._measure._numbers import Floats, Pair
from onnxbind.comparing._measure._precision import SINGLE, Precision
from onnxbind.comparing._results import Verdict

_EPSILONS_ALLOWED = 1024
_USUAL_DEPTH = 500
_MASKED = -9e3  # Attention masks use -1e4 or less, which says nothing of the size of the other elements.
_SMALLEST_HALF_SCALE = 2**-14  # Below it, float16 loses digits.


class Tolerance(NamedTuple):
    """An element passes when `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0


class Judgment(NamedTuple):
    """`atol` has a bound for each element of the pair. `doubt` says why no pass can be given, if so."""

    pair: Pair
    rtol: float
    atol: Floats
    doubt: str = ""

    @property
    def allowed(self) -> Floats:
        return self.atol + self.rtol * np.abs(self.pair.expected)

    @property
    def excesses(self) -> Floats:
        """Each error, as a multiple of what is allowed."""
        errors = self.pair.errors
        with np.errstate(all="ignore"):
            return np.where(errors > 0, errors / self.allowed, 0.0)

    @property
    def excess(self) -> float:
        """The worst error, as a multiple of what is allowed."""
        if self.pair.problem or (self.pair.unequal and not self.allowed.any()):
            return math.inf
        return float(self.excesses.max(initial=0.0))

    @property
    def differs(self) -> bool:
        return self.excess > 1

    @property
    def tolerance(self) -> Tolerance:
        """One tolerance for all elements that gives the same verdict: the widest, or the worst element's."""
        widest = self._replace(atol=np.full(self.atol.shape, self.atol.max(initial=0.0)))
        if widest.differs == self.differs:
            return Tolerance(self.rtol, float(widest.atol.max(initial=0.0)))
        return Tolerance(self.rtol, float(self.atol[self.excesses.argmax()]))

    @property
    def verdict(self) -> Verdict:
        if self.differs:
            return "different"
        if self.doubt:
            return "undecided"
        return "rounding" if self.pair.unequal or self.pair.errors.any() else "same"

    def __str__(self) -> str:
        """How the value differs, to end a sentence."""
        pair = self.pair
        if pair.problem:
            return pair.problem
        if pair.is_whole:
            return f"{pair.unequal} of {pair.expected.size} elements differ, by up to {pair.errors.max():g}"
        count = np.count_nonzero(self.excesses > 1)
        worst = f"off by up to {pair.errors.max():.3g}, {self.excess:.3g} times the tolerance"
        return f"{count} of {pair.expected.size} elements differ, {worst}"


def judge_by(pair: Pair, tolerance: Tolerance) -> Judgment:
    return Judgment(pair, tolerance.rtol, np.full(pair.expected.shape, tolerance.atol))


def judge_coarsely(pair: Pair, precision: Precision, input_size: int = 0) -> Judgment:
    """A rule that goes by the size of the whole tensor, and so can show a difference but not rule one out."""
    if pair.is_whole or not pair.expected.size:
        return judge_by(pair, Tolerance())
    # Independent errors add up like the steps of a random walk.
    of_depth = max(1.0, math.sqrt(precision.depth / _USUAL_DEPTH))
    rtol = own_share(precision) * of_long_sums(pair, input_size) * of_depth / 2
    scale = _root_mean_square(pair.expected)
    if precision.is_half:
        rtol += precision.epsilon * (1.5 + math.sqrt(precision.depth) / 2)
        scale = max(scale, _SMALLEST_HALF_SCALE)
    return judge_by(pair, Tolerance(rtol, rtol * scale))


def own_share(precision: Precision) -> float:
    """The share of its own size that an element may be off by. Half precision is summed in float32."""
    return _EPSILONS_ALLOWED * min(precision.epsilon or SINGLE, SINGLE)


def of_long_sums(pair: Pair, input_size: int) -> float:
    """How much more is allowed where `input_size` elements went in, which bounds the length of a sum."""
    return 1 + 8 * math.sqrt(input_size / pair.expected.size) / _EPSILONS_ALLOWED


def _root_mean_square(expected: Floats) -> float:
    is_masked = expected <= _MASKED
    if is_masked.any() and expected.max() < -_MASKED:
        expected = expected[~is_masked]
    largest = float(np.abs(expected).max(initial=0.0))
    if largest == 0:
        return 0.0
    return largest * math.sqrt(np.mean(np.square(expected / largest)))
