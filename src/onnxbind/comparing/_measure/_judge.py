"""The one rule for whether two runs agree.

Shapes, keys, strings and the places of NaN must be equal, and so must whole numbers unless a tolerance is
stated. Floats may differ by what rounding explains. That follows from the coarsest float type on the way to
a value, the depth of the graph, the length of its sums, and how far the trusted side's result moves when its
inputs move by one bit. `Judge` applies the rule to a model's outputs, and `judge` to any pair of values.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind.comparing._measure._numbers import Floats, Pair, pair_up
from onnxbind.comparing._measure._precision import SINGLE, Precision, model_precisions
from onnxbind.comparing._results import Verdict
from onnxbind.typeinfo import NameHint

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

    def allowed(self, expected: Floats) -> Floats:
        return self.atol + self.rtol * np.abs(expected)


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

    def __str__(self) -> str:
        """How the value differs, to end a sentence."""
        pair = self.pair
        if pair.problem:
            return pair.problem
        if pair.is_whole:
            return f"{pair.unequal} of {pair.expected.size} elements differ, by up to {pair.errors.max():g}"
        count = np.count_nonzero(pair.errors > self.tolerance.allowed(pair.expected))
        worst = f"off by up to {pair.errors.max():.3g}, {self.excess:.3g} times the tolerance"
        return f"{count} of {pair.expected.size} elements differ, {worst}"


class Judge:
    """Holds the outputs of a `tested` model to those of a `trusted` one, which may be the same model.

    `partners` gives the trusted model's name for each output. `stated` replaces the tolerance of rounding.
    """

    def __init__(
        self,
        tested: ModelProto,
        trusted: ModelProto,
        partners: Mapping[str, str],
        stated: Tolerance | None = None,
    ) -> None:
        ours = model_precisions(tested)
        theirs = ours if trusted is tested else model_precisions(trusted)
        self._precisions = {name: ours[name].joined(theirs[partner]) for name, partner in partners.items()}
        self._stated = stated

    def output(
        self,
        name: str,
        calls: Sequence[Mapping[str, Any]],
        actual: Sequence[Any],
        expected: Sequence[Any],
        after_nudge: Sequence[Any] = (),
    ) -> Judgment:
        """Judge one output over all `calls`. `after_nudge` is the trusted side's for the `nudged` calls."""
        arrays = [value for call in calls for value in call.values() if isinstance(value, np.ndarray)]
        return judge(
            pair_up(actual, expected, holds_scores=NameHint.SCORES.fits(name)),
            self._precisions[name],
            input_size=sum(array.size for array in arrays),
            response=pair_up(after_nudge, expected) if after_nudge else None,
            stated=self._stated,
        )

    def is_random(self, name: str, first: Any, again: Any) -> bool:
        """Whether an output differs from itself when the call is made again."""
        return self.output(name, [], [again], [first]).differs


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
    return Judgment(pair, tolerance, excess_of(pair, tolerance))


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


def excess_of(pair: Pair, tolerance: Tolerance) -> float:
    """The worst error, as a multiple of what `tolerance` allows."""
    if pair.problem or (pair.unequal and tolerance == Tolerance()):
        return math.inf
    errors = pair.errors
    differs = errors > 0
    allowed = tolerance.allowed(pair.expected[differs])
    with np.errstate(divide="ignore", over="ignore"):
        return float((errors[differs] / allowed).max(initial=0.0))
