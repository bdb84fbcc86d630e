"""The one rule for whether two runs agree.

Shapes, keys, strings and the places of NaN must be equal, and so must whole numbers unless a tolerance is
stated. A float may be off by a share of its own size, and by what the rounding on its way explains. That part
is measured for each element, on a shaken copy of the trusted model. Where the tested model computes in a
coarser type, its own rounding counts too, up to the coarse rule.
"""

import math
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from onnxbind.comparing._measure._flips import Flips
from onnxbind.comparing._measure._judgment import (
    Judgment,
    Tolerance,
    judge_by,
    judge_coarsely,
    of_long_sums,
    own_share,
)
from onnxbind.comparing._measure._numbers import Pair, pair_up
from onnxbind.comparing._measure._precision import SINGLE, Outline, Precision, rounded_sources
from onnxbind.comparing._measure._shaking import shaken
from onnxbind.comparing._measure._spread import Run, Spread
from onnxbind.errors import OnnxBindError
from onnxbind.typeinfo import NameHint

_SMALLEST_SINGLE = 2.0**-106  # Runtimes flush numbers below 2**-126 to zero, and weights then multiply that.
_SMALLEST_HALF = 2.0**-22  # Four steps between the smallest numbers of float16.
_BLUNT = 0.25  # A tolerance of this share of the largest element would let most faults through.

# Three samples tell the noise of most elements. More are taken of the calls in which some element is still
# too far off, and the most only if that is a near thing.
_ROUNDS = ((3, math.inf), (8, 1000.0), (16, 10.0))


class Judge:
    """Holds the outputs of a `tested` run to those of a `trusted` one, which may be of the same model.

    `partners` gives the trusted model's name for each output. `stated` replaces the tolerance of rounding.
    `input_sizes` has the number of elements that each output sums, if those are not all of the calls'.
    """

    def __init__(
        self,
        tested: Run,
        trusted: Run,
        partners: Mapping[str, str],
        stated: Tolerance | None = None,
        input_sizes: Mapping[str, int] | None = None,
    ) -> None:
        self._tested = tested
        self._trusted = trusted
        self._partners = partners
        self._stated = stated
        arrays = [value for call in trusted.calls for value in call.values() if isinstance(value, np.ndarray)]
        self._input_sizes = input_sizes or dict.fromkeys(partners, sum(array.size for array in arrays))

    def judgments(self, *, is_random: bool = False) -> dict[str, Judgment]:
        """The judgment of each output. The rounding of a model that `is_random` cannot be measured."""
        pairs = {name: self._pair(name) for name in self._partners}
        if self._stated is not None:
            return {name: judge_by(pair, self._stated) for name, pair in pairs.items()}
        judgments = {name: self._unmeasured(name, pair) for name, pair in pairs.items()}
        unexplained = {
            name: pair
            for name, pair in pairs.items()
            if judgments[name].differs and not (pair.problem or pair.is_whole)
        }
        if is_random:
            return judgments | self._doubted(unexplained, "a side is random")
        try:
            return judgments | self._measured(unexplained)
        except OnnxBindError as error:
            return judgments | self._doubted(unexplained, str(error))

    def flips(self) -> Flips:
        """What ties and steps in the trusted model can do to these outputs."""
        epsilon = max(self._precision(name).epsilon for name in self._partners)
        is_one_model = self._ours is self._theirs
        return Flips(self._trusted, self._theirs, self._partners, epsilon, is_one_model=is_one_model)

    def is_random(self, name: str, first: object, again: object) -> bool:
        """Whether an output differs from itself when the call is made again."""
        pair = pair_up([again], [first])
        has_changed = bool(pair.problem or pair.unequal or pair.errors.any())
        return has_changed and judge_coarsely(pair, self._precision(name)).differs

    def _pair(self, name: str) -> Pair:
        actual = [outputs[name] for outputs in self._tested.outputs]
        expected = [outputs[self._partners[name]] for outputs in self._trusted.outputs]
        return pair_up(actual, expected, holds_scores=NameHint.SCORES.fits(name))

    @cached_property
    def _theirs(self) -> Outline:
        return Outline(self._trusted.model, rounded_sources(self._trusted.model, self._tested.model))

    @cached_property
    def _ours(self) -> Outline:
        if self._tested.model is self._trusted.model:
            return self._theirs
        return Outline(self._tested.model, rounded_sources(self._tested.model, self._trusted.model))

    def _precision(self, name: str) -> Precision:
        return self._ours.precision(name).joined(self._theirs.precision(self._partners[name]))

    def _is_coarser_in_tested(self, name: str) -> bool:
        ours = self._ours.precision(name)
        is_other_half = ours.is_half and self._ours is not self._theirs
        return is_other_half or ours.epsilon > self._theirs.precision(self._partners[name]).epsilon

    def _unmeasured(self, name: str, pair: Pair) -> Judgment:
        """Each element is held to its own size alone."""
        if pair.is_whole or not pair.errors.any():
            return judge_by(pair, Tolerance())
        precision = self._precision(name)
        rtol = own_share(precision) * of_long_sums(pair, self._input_sizes[name])
        return judge_by(pair, Tolerance(rtol, _SMALLEST_SINGLE if precision.epsilon >= SINGLE else 0.0))

    def _doubted(self, pairs: Mapping[str, Pair], cause: str) -> dict[str, Judgment]:
        doubt = f"the rounding of its elements cannot be measured: {cause}"
        judgments = {name: self._coarse(name, pair) for name, pair in pairs.items()}
        return {
            name: each if each.differs else each._replace(doubt=doubt) for name, each in judgments.items()
        }

    def _coarse(self, name: str, pair: Pair) -> Judgment:
        return judge_coarsely(pair, self._precision(name), self._input_sizes[name])

    def _measured(self, pairs: Mapping[str, Pair]) -> dict[str, Judgment]:
        if not pairs:
            return {}
        coarser = [name for name in pairs if self._is_coarser_in_tested(name)]
        partners = [self._partners[name] for name in pairs]
        theirs = Spread(self._trusted, partners, partial(shaken, self._theirs, partners))
        ours = Spread(self._tested, coarser, partial(shaken, self._ours, coarser))
        judgments = {name: self._unmeasured(name, pair) for name, pair in pairs.items()}
        for samples, furthest in _ROUNDS:
            pending = [name for name, each in judgments.items() if 1 < each.excess <= furthest]
            calls = {call for name in pending for call in pairs[name].calls_of(judgments[name].excesses > 1)}
            for spread in (theirs, ours):
                spread.measure(sorted(calls), samples)
            for name in pending:
                judgments[name] = self._within(name, pairs[name], theirs, ours if name in coarser else None)
        return judgments

    def _within(self, name: str, pair: Pair, theirs: Spread, ours: Spread | None) -> Judgment:
        of_sums = of_long_sums(pair, self._input_sizes[name])
        limit = self._coarse(name, pair).allowed
        atol = of_sums * theirs.allowed(self._partners[name], pair)
        if ours is not None:
            atol = np.maximum(atol, np.minimum(of_sums * ours.allowed(name, pair), limit))
        if self._precision(name).is_half:
            atol = np.minimum(atol + _SMALLEST_HALF, limit)
        own = self._unmeasured(name, pair)
        judgment = own._replace(atol=own.atol + atol)
        is_sharp = judgment.allowed <= max(_BLUNT * np.abs(pair.expected).max(), own.rtol)
        if judgment.differs or is_sharp[pair.errors > 0].any():
            return judgment
        return judgment._replace(doubt="rounding alone can change it by as much as its own size")
