"""Running the whole model on both sides, and giving the verdict."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from onnxbind._util import listed
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate import Evidence, ordered_model
from onnxbind.comparing._measure import (
    Judgment,
    Precision,
    Tolerance,
    difference,
    judge,
    nudged,
    pair_up,
    precisions,
)
from onnxbind.comparing._results import Comparison, Verdict
from onnxbind.comparing._sides import Answer, Side, Values, run_together
from onnxbind.errors import ExecutionError
from onnxbind.typeinfo import NameHint

_VERDICTS: tuple[Verdict, ...] = ("same", "rounding", "different")


class BothFail(ExecutionError):
    """Neither side runs the call."""


class WholeRun:
    """Both sides make each call on the whole model."""

    def __init__(self, a: Side, b: Side, boundary: Boundary, stated: Tolerance | None) -> None:
        self._a = a
        self._b = b
        self._boundary = boundary
        self._stated = stated

    def compare(self, calls: Sequence[Values]) -> tuple[Comparison, Evidence]:
        a, b, boundary = self._a, self._b, self._boundary
        for_a = [boundary.feeds("a", call) for call in calls]
        for_b = [boundary.feeds("b", call) for call in calls]
        # The first call is made again, to see whether a side agrees with itself.
        ours, theirs = run_together(
            (a, a.path, [*for_a, for_a[0]]),
            (b, b.path, [*for_b, for_b[0], *map(nudged, for_b)]),
        )
        result = Comparison(
            verdict="different", a=a.description, b=b.description, notes=tuple(boundary.notes)
        )
        evidence = Evidence(a, b, boundary, calls[0], self._stated)
        if ours.error is not None or theirs.error is not None:
            failing, answer = self._failing_side(ours, theirs)
            result = attrs.evolve(result, failure=f"{failing.letter.upper()} fails: {answer.failure}")
            return result, evidence._replace(call=self._failing_call(failing, calls), failing=failing)
        return self._judged(result, evidence, calls, ours.outputs, theirs.outputs)

    def _failing_side(self, ours: Answer, theirs: Answer) -> tuple[Side, Answer]:
        """The one side that fails. If there is no such side, there is no comparison."""
        for side, answer in ((self._a, ours), (self._b, theirs)):
            if answer.error is not None and answer.is_refusal:
                answer.error.args = (f"{side.description}: {answer.error}",)
                raise answer.error
        if ours.error is not None and theirs.error is not None:
            remedy = "if sampled inputs make no sense to the model, give real ones"
            raise BothFail(f"both sides fail ({remedy}). A: {ours.failure} B: {theirs.failure}")
        return (self._a, ours) if ours.error is not None else (self._b, theirs)

    def _failing_call(self, side: Side, calls: Sequence[Values]) -> Values:
        for call in calls[:-1]:
            if side.run(side.path, [self._boundary.feeds(side.letter, call)]).error is not None:
                return call
        return calls[-1]

    def _judged(
        self,
        result: Comparison,
        evidence: Evidence,
        calls: Sequence[Values],
        ours: Sequence[Values],
        theirs: Sequence[Values],
    ) -> tuple[Comparison, Evidence]:
        count = len(calls)
        precision = self._output_precisions()
        input_size = sum(
            value.size for call in calls for value in call.values() if isinstance(value, np.ndarray)
        )
        judgments: dict[str, Judgment] = {}
        random = set()
        for name, partner in self._boundary.outputs.items():
            actual = [outputs[name] for outputs in ours]
            expected = [outputs[partner] for outputs in theirs]
            unsteady = {
                letter
                for letter, given in (("a", actual), ("b", expected))
                if judge(pair_up([given[count]], [given[0]]), precision[name], stated=self._stated).differs
            }
            random |= unsteady
            judgments[name] = judge(
                pair_up(actual[:count], expected[:count], holds_scores=NameHint.SCORES.fits(name)),
                precision[name],
                input_size=input_size,
                response=None if "b" in unsteady else pair_up(expected[count + 1 :], expected[:count]),
                stated=self._stated,
            )
        verdict = max((each.verdict for each in judgments.values()), key=_VERDICTS.index)
        spoiled = [name for name, each in judgments.items() if each.pair.shared_non_finite]
        notes = [
            f"{letter.upper()} is random: it gives other outputs for the same call"
            for letter in sorted(random)
        ]
        if spoiled:
            notes.append(f"both sides give NaN or infinity in {listed(spoiled)}")
        result = attrs.evolve(
            result,
            verdict=verdict,
            outputs=tuple(difference(name, judgment) for name, judgment in judgments.items()),
            random=tuple(sorted(random)),
            notes=(*result.notes, *notes),
        )
        worst = max(range(count), key=lambda place: self._badness(ours[place], theirs[place], judgments))
        outputs = {"a": ours[worst], "b": theirs[worst]}
        return result, evidence._replace(
            call=calls[worst], verdict=verdict, random=result.random, outputs=outputs
        )

    def _output_precisions(self) -> dict[str, Precision]:
        ours = precisions(ordered_model(self._a.path, external_data=False).graph)
        theirs = ours
        if self._b.path != self._a.path:
            theirs = precisions(ordered_model(self._b.path, external_data=False).graph)
        return {
            name: ours.get(name, Precision()).joined(theirs.get(partner, Precision()))
            for name, partner in self._boundary.outputs.items()
        }

    def _badness(self, ours: Values, theirs: Values, judgments: Mapping[str, Judgment]) -> tuple[float, int]:
        """How well one call shows what is wrong."""
        excess = 0.0
        spoiled = 0
        for name, partner in self._boundary.outputs.items():
            pair = pair_up([ours[name]], [theirs[partner]])
            excess = max(excess, judge(pair, Precision(), stated=judgments[name].tolerance).excess)
            spoiled += pair.shared_non_finite
        return (excess, spoiled) if excess > 1 else (0.0, spoiled)
