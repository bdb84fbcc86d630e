"""Running the whole model on both sides, and giving the verdict."""

import filecmp
from collections.abc import Iterator, Sequence

import attrs

from onnxbind._util import listed
from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._choice import fair_calls, telling_call
from onnxbind.comparing._locate import Evidence
from onnxbind.comparing._losses import retyped_outputs
from onnxbind.comparing._made_up import CallMaker, ignored_inputs, is_edit, unseen_changes
from onnxbind.comparing._measure import Judge, Run, Tolerance
from onnxbind.comparing._results import Comparison
from onnxbind.comparing._sides import Answer, Side, answer_together
from onnxbind.comparing._verdict import with_doubts, with_outputs, worst
from onnxbind.errors import ExecutionError
from onnxbind.graphs import load_model
from onnxbind.workers import Reply, Sizes, Trial, Values

_ADVICE = "made-up inputs do not settle this, so give a real call with --inputs"

Outcome = tuple[Comparison, Evidence]


class WholeRun:
    """Both sides make each call on the whole model."""

    def __init__(self, a: Side, b: Side, boundary: Boundary, stated: Tolerance | None) -> None:
        self._a = a
        self._b = b
        self._boundary = boundary
        self._stated = stated
        self._is_one_model = _is_same_file(a, b)
        self._models = dict.fromkeys("ab", load_model(a.path, external_data=False))
        if not self._is_one_model:
            self._models["b"] = load_model(b.path, external_data=False)

    def on_given_call(self, call: Values) -> Outcome:
        return self._on([call])

    def on_made_up_calls(self, dims: Sizes, count: int | None, seed: int) -> Outcome:
        maker = CallMaker(self._boundary, self._models, self._on_trusted, dims, seed)
        _, theirs = self._answers([], [])
        calls = maker.calls(count) if theirs.has_loaded else []
        result, evidence = self._on(calls or [maker.any_call])
        # A backend may hold a call to the names that the model declares, true or not.
        breaks_names = bool(result.failure) and maker.breaks_names and self._is_one_model
        doubts = []
        if result.failure and theirs.has_loaded and not calls:
            doubts = ["B takes none of the made-up calls"]
            evidence = evidence._replace(failing=None)
        elif breaks_names or self._may_be_invalid(evidence):
            disagreement = f"the backends disagree on which sizes are valid. {result.failure}"
            maker = CallMaker(self._boundary, self._models, self._on_both, dims, seed)
            if shared := maker.calls(count):
                result, evidence = self._on(shared)
                doubts = list(self._unshown(maker, result)) if breaks_names else [disagreement]
        elif not result.failure:
            doubts = list(self._unshown(maker, result))
        result = with_doubts(result, doubts)
        advice = [_ADVICE] if result.verdict == "undecided" else []
        return attrs.evolve(result, made_up=len(calls) or 1, notes=(*result.notes, *advice)), evidence

    def _on(self, calls: Sequence[Values]) -> Outcome:
        for_a = [self._boundary.feeds("a", call) for call in calls]
        for_b = [self._boundary.feeds("b", call) for call in calls]
        # The first call is made again, to see whether a side agrees with itself.
        ours, theirs = self._answers([*for_a, for_a[0]], [*for_b, for_b[0]])
        if ours.failure or theirs.failure:
            return self._failed(calls, ours, theirs)
        tested = Run(self._models["a"], for_a, ours.outputs[:-1], self._a.open_shaken)
        trusted = Run(self._models["b"], for_b, theirs.outputs[:-1], self._b.open_shaken)
        partners = self._boundary.outputs
        fair = fair_calls(tested, trusted, partners)
        tested = tested.only(fair)
        trusted = trusted.only(fair)
        judge = Judge(tested, trusted, partners, self._stated)
        random = tuple(self._random_sides(judge, ours, theirs))
        judgments = judge.judgments(is_random=bool(random))
        if any(each.differs for each in judgments.values()) and self._may_be_flips(calls):
            judgments = judge.flips().allowed_for(judgments)
        losses = self._boundary.losses or retyped_outputs(ours.outputs[0], theirs.outputs[0], partners)
        result = attrs.evolve(self.difference(), boundary=tuple(losses), random=random)
        result = with_outputs(result, judgments)
        telling = fair[telling_call(tested, trusted, partners, judgments)]
        return result, self._evidence(calls[telling])._replace(
            verdict=worst(each.verdict for each in judgments.values()),
            random=result.random,
            outputs={"a": ours.outputs[telling], "b": theirs.outputs[telling]},
        )

    def _may_be_flips(self, calls: Sequence[Values]) -> bool:
        """Where a setting or a weight was changed, that is the likelier cause."""
        return len(calls) > 1 and self._stated is None and not is_edit(*self._models.values())

    def _random_sides(self, judge: Judge, ours: Answer, theirs: Answer) -> Iterator[str]:
        partners = self._boundary.outputs
        if any(judge.is_random(name, ours.outputs[0][name], ours.outputs[-1][name]) for name in partners):
            yield "a"
        first, *_, again = theirs.outputs
        if any(judge.is_random(name, first[partner], again[partner]) for name, partner in partners.items()):
            yield "b"

    def _answers(self, for_a: Sequence[Values], for_b: Sequence[Values]) -> list[Answer]:
        """After a refusal there is no comparison."""
        answers = answer_together((self._a, self._a.path, for_a), (self._b, self._b.path, for_b))
        for side, answer in zip((self._a, self._b), answers, strict=True):
            error = answer.last.error
            if error is not None and answer.last.is_refusal:
                error.args = (f"{side.description}: {error}",)
                raise error
        return answers

    def _on_trusted(self, call: Values) -> Reply:
        return self._b.probe(self._boundary.feeds("b", call))

    def _on_both(self, call: Values) -> Reply:
        reply = self._a.probe(self._boundary.feeds("a", call))
        return reply if reply.failure else self._on_trusted(call)

    def _may_be_invalid(self, evidence: Evidence) -> bool:
        """Whether the default backend refuses sizes that another, which may not check them, takes."""
        if evidence.failing is None or not self._is_one_model:
            return False
        _, answer = evidence.failing
        is_stricter = self._a.identity()[0] == "onnxruntime" != self._b.identity()[0]
        return is_stricter and Trial({}, answer.last).blames_sizes

    def _unshown(self, maker: CallMaker, result: Comparison) -> Iterator[str]:
        if not maker.responds:
            yield "no output answered to the made-up inputs"
        if self._is_one_model or result.verdict == "different":
            return
        ours, theirs = self._models.values()
        if ignored := ignored_inputs(ours, theirs, self._boundary.inputs):
            yield f"A ignores the input {listed(ignored)} and B reads it, but no made-up call showed that"
        changed = unseen_changes(ours, theirs, are_equal=result.verdict == "same")
        if changed and self._stated is None:
            yield f"B has other values or settings in {listed(changed)}, but no made-up call showed that"

    def _failed(self, calls: Sequence[Values], ours: Answer, theirs: Answer) -> Outcome:
        """One side's failure is a difference. If both fail, there is no comparison."""
        if ours.failure and theirs.failure:
            remedy = "if made-up inputs make no sense to the model, give real ones, or sizes with --dim"
            raise ExecutionError(f"both sides fail ({remedy}). A: {ours.failure} B: {theirs.failure}")
        side, answer = (self._a, ours) if ours.failure else (self._b, theirs)
        failure = f"{side.letter.upper()} fails: {answer.failure}"
        call = calls[min(len(answer.outputs), len(calls) - 1)]
        evidence = self._evidence(call)._replace(failing=(side, answer))
        return attrs.evolve(self.difference(), failure=failure), evidence

    def difference(self, *notes: str) -> Comparison:
        """The result before any output is known to agree."""
        return Comparison(
            verdict="different",
            a=self._a.description,
            b=self._b.description,
            boundary=tuple(self._boundary.losses),
            notes=(*self._boundary.notes, *notes),
        )

    def _evidence(self, call: Values) -> Evidence:
        return Evidence(self._a, self._b, self._is_one_model, self._boundary, call, self._stated)


def _is_same_file(a: Side, b: Side) -> bool:
    # Equal files in two folders may have other external data.
    return a.path.parent.samefile(b.path.parent) and filecmp.cmp(a.path, b.path, shallow=False)
