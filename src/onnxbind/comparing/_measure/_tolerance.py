"""The error that rounding alone can explain."""

import math
from typing import NamedTuple

import numpy as np

from onnxbind.comparing._measure._numbers import Floats, Pair
from onnxbind.comparing._measure._precision import SINGLE, Precision
from onnxbind.comparing._results import Verdict

_EPSILONS_ALLOWED = 512
_USUAL_DEPTH = 500
_NUDGES_ALLOWED = 64
_MASKED = -9e3  # Attention masks use -1e4 or less, which says nothing of the size of the other elements.
_SMALLEST_SATURATING_SCALE = 1 / 64
_SMALLEST_HALF_SCALE = 2**-14  # Below it, float16 loses digits.


class Tolerance(NamedTuple):
    """An element passes when `|actual - expected| <= atol + rtol * |expected|`."""

    rtol: float = 0.0
    atol: float = 0.0


class Judgment(NamedTuple):
    """`excess` is the worst error as a multiple of what `tolerance` allows."""

    pair: Pair
    tolerance: Tolerance
    excess: float

    @property
    def differs(self) -> bool:
        return self.excess > 1

    @property
    def verdict(self) -> Verdict:
        if self.differs:
            return "different"
        return "rounding" if self.pair.unequal or self.pair.errors.any() else "same"


def judge(
    pair: Pair,
    precision: Precision,
    *,
    input_size: int = 0,
    response: Pair | None = None,
    stated: Tolerance | None = None,
) -> Judgment:
    """Hold `pair` to the `stated` tolerance, or else to the one that rounding explains.

    `input_size` is the number of elements that went in, which bounds the length of a sum. `response`
    pairs the trusted side's outputs for nudged inputs with those for the real ones.
    """
    tolerance = stated or _explained(pair, precision, input_size, response)
    return Judgment(pair, tolerance, _excess(pair, tolerance))


def _explained(pair: Pair, precision: Precision, input_size: int, response: Pair | None) -> Tolerance:
    if pair.is_whole or not pair.expected.size:
        return Tolerance()
    epsilon = precision.epsilon or SINGLE
    is_half = epsilon > SINGLE
    # Independent errors add up like the steps of a random walk. Half precision is summed in float32.
    of_depth = _EPSILONS_ALLOWED * max(1.0, math.sqrt(precision.depth / _USUAL_DEPTH))
    of_sums = 4 * math.sqrt(input_size / pair.expected.size)
    rtol = min(epsilon, SINGLE) * (of_depth + of_sums)
    scale = _scale(pair.expected)
    if precision.is_saturating:
        scale = max(scale, _SMALLEST_SATURATING_SCALE)
    if is_half:
        rtol += epsilon * (1.5 + math.sqrt(precision.depth) / 2)
        scale = max(scale, _SMALLEST_HALF_SCALE)
    atol = rtol * scale
    # Where terms cancel, the result's own size says too little. A quantiser would answer with whole steps.
    if response is not None and response.expected.size and not is_half and not precision.is_quantised:
        atol += _NUDGES_ALLOWED * float(np.percentile(response.errors, 90))
    return Tolerance(rtol, atol)


def _scale(expected: Floats) -> float:
    """The root mean square of the elements."""
    is_masked = expected <= _MASKED
    if is_masked.any() and expected.max() < -_MASKED:
        expected = expected[~is_masked]
    largest = float(np.abs(expected).max(initial=0.0))
    if largest == 0:
        return 0.0
    return largest * math.sqrt(np.mean(np.square(expected / largest)))


def _excess(pair: Pair, tolerance: Tolerance) -> float:
    if pair.problem or (pair.unequal and tolerance == Tolerance()):
        return math.inf
    errors = pair.errors
    differs = errors > 0
    allowed = tolerance.atol + tolerance.rtol * np.abs(pair.expected[differs])
    with np.errstate(divide="ignore", over="ignore"):
        return float((errors[differs] / allowed).max(initial=0.0))
