"""Running the whole model on both sides, and giving the verdict."""

from collections.abc import Mapping, Sequence

import attrs

from onnxbind._util import listed
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._locate import Evidence
from onnxbind.comparing._measure import Judge, Judgment, Tolerance, difference, excess_of, nudged, pair_up
from onnxbind.comparing._results import Comparison, Verdict
from onnxbind.comparing._sides import Answer, Side, answer_together
from onnxbind.errors import ExecutionError
from onnxbind.graphs import load_model
from onnxbind.workers import Values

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
        for_a = [self._boundary.feeds("a", call) for call in calls]
        for_b = [self._boundary.feeds("b", call) for call in calls]
        # The first call is made again, to see whether a side agrees with itself.
        ours, theirs = answer_together(
            (self._a, self._a.path, [*for_a, for_a[0]]),
            (self._b, self._b.path, [*for_b, for_b[0], *map(nudged, for_b)]),
        )
        if ours.failure or theirs.failure:
            return self._failed(calls, ours, theirs)
        return self._judged(calls, ours.outputs, theirs.outputs)

    def _failed(self, calls: Sequence[Values], ours: Answer, theirs: Answer) -> tuple[Comparison, Evidence]:
        """One side's failure is a difference. After a refusal, or if both fail, there is no comparison."""
        for side, answer in ((self._a, ours), (self._b, theirs)):
            error = answer.last.error
            if error is not None and answer.last.is_refusal:
                error.args = (f"{side.description}: {error}",)
                raise error
        if ours.failure and theirs.failure:
            remedy = "if sampled inputs make no sense to the model, give real ones"
            raise BothFail(f"both sides fail ({remedy}). A: {ours.failure} B: {theirs.failure}")
        side, answer = (self._a, ours) if ours.failure else (self._b, theirs)
        result = attrs.evolve(
            self._result("different"), failure=f"{side.letter.upper()} fails: {answer.failure}"
        )
        call = calls[min(len(answer.outputs), len(calls) - 1)]
        return result, self._evidence(call)._replace(failing=side)

    def _judged(
        self, calls: Sequence[Values], ours: Sequence[Values], theirs: Sequence[Values]
    ) -> tuple[Comparison, Evidence]:
        count = len(calls)
        judge = self._judge()
        judgments: dict[str, Judgment] = {}
        random = set()
        for name, partner in self._boundary.outputs.items():
            actual = [outputs[name] for outputs in ours]
            expected = [outputs[partner] for outputs in theirs]
            after_nudge = expected[count + 1 :]
            if judge.is_random(name, actual[0], actual[count]):
                random.add("a")
            if judge.is_random(name, expected[0], expected[count]):
                random.add("b")
                after_nudge = []
            judgments[name] = judge.output(name, calls, actual[:count], expected[:count], after_nudge)
        verdict = max((each.verdict for each in judgments.values()), key=_VERDICTS.index)
        notes = [
            f"{letter.upper()} is random: it gives other outputs for the same call"
            for letter in sorted(random)
        ]
        spoiled = [name for name, each in judgments.items() if each.pair.shared_non_finite]
        if spoiled:
            notes.append(f"both sides give NaN or infinity in {listed(spoiled)}")
        result = attrs.evolve(
            self._result(verdict, *notes),
            outputs=tuple(difference(name, judgment) for name, judgment in judgments.items()),
            random=tuple(sorted(random)),
        )
        worst = max(range(count), key=lambda place: self._badness(ours[place], theirs[place], judgments))
        outputs = {"a": ours[worst], "b": theirs[worst]}
        return result, self._evidence(calls[worst])._replace(
            verdict=verdict, random=result.random, outputs=outputs
        )

    def _judge(self) -> Judge:
        tested = load_model(self._a.path, external_data=False)
        trusted = tested
        if self._b.path != self._a.path:
            trusted = load_model(self._b.path, external_data=False)
        return Judge(tested, trusted, self._boundary.outputs, self._stated)

    def _result(self, verdict: Verdict, *notes: str) -> Comparison:
        all_notes = (*self._boundary.notes, *notes)
        return Comparison(verdict=verdict, a=self._a.description, b=self._b.description, notes=all_notes)

    def _evidence(self, call: Values) -> Evidence:
        return Evidence(self._a, self._b, self._boundary, call, self._stated)

    def _badness(self, ours: Values, theirs: Values, judgments: Mapping[str, Judgment]) -> tuple[float, int]:
        """How well one call shows what is wrong."""
        excess = 0.0
        spoiled = 0
        for name, partner in self._boundary.outputs.items():
            pair = pair_up([ours[name]], [theirs[partner]])
            excess = max(excess, excess_of(pair, judgments[name].tolerance))
            spoiled += pair.shared_non_finite
        return (excess, spoiled) if excess > 1 else (0.0, spoiled)
