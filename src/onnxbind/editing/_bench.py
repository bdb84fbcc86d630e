"""Running a model beside what a step of an edit makes of it.

The calls are those that `compare` makes up, and its judge says whether the results agree.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from typing import Any

from onnx import GraphProto, ModelProto

from onnxbind.auditing import drawn_values, noisy_values, without_noise
from onnxbind.comparing import Judge, Judgment, Run, fair_calls, made_up_calls, opened
from onnxbind.editing._store import Store
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.graphs import model_nodes
from onnxbind.testdata_loader import read_feeds
from onnxbind.typeinfo import Signature
from onnxbind.values import FeedChecker
from onnxbind.workers import KnownValues, Reply, Space, Trial, Trials, Values, WorkerSession

_TIMEOUT = 300.0


class EditFails(ValidationError):
    """The edit is a valid request, but it cannot be made or its result does not work."""


def failed(how: str) -> EditFails:
    return EditFails(Problem("", "an edited model that works", f"one that {how}"))


class Bench:
    """A worker for the model `before` a step, and one for that `after` it. Each starts when it is needed.

    `unverified` gives the reason for each output that some step could not hold to its original.
    """

    def __init__(self, store: Store, inputs: Any, encoding: str | None) -> None:
        self.store = store
        self.unverified: dict[str, str] = {}
        self._inputs = inputs
        self._encoding = encoding
        self._workers = ExitStack()
        self._original = store.model

    def close(self) -> None:
        self._workers.close()

    @cached_property
    def before(self) -> WorkerSession:
        return self._workers.enter_context(WorkerSession(timeout=_TIMEOUT))

    @cached_property
    def after(self) -> WorkerSession:
        return self._workers.enter_context(WorkerSession(timeout=_TIMEOUT))

    def real_call(self, signature: Signature) -> Values | None:
        """The call that the user gave, which must fit `signature`."""
        if self._inputs is None:
            return None
        if isinstance(self._inputs, str | os.PathLike):
            self._inputs = read_feeds(self._inputs, signature, encoding=self._encoding, dims="ignore")
        return dict(FeedChecker(signature, dims="ignore").check(self._inputs).values)

    def load(self, session: WorkerSession, model: ModelProto) -> Reply:
        """Noise would hide a difference, so the model is loaded without any."""
        return session.load(*self.store.for_workers(without_noise(model)))

    def load_original(self, model: ModelProto) -> None:
        self._original = model
        self.load(self.before, model).raise_failure()

    def load_edited(self, model: ModelProto) -> None:
        loading = self.load(self.after, model)
        if isinstance(loading.error, UnsupportedError):
            raise loading.error
        if loading.failure:
            raise failed(f"does not load: {loading.failure}")

    def run_edited(self, model: ModelProto, call: Values, space: Space) -> Trial:
        """A call of the `model` that is loaded, which must work."""
        return require_working(model, Trial(space.sizes_in(call), self.after.probe(call)))

    def open(self, model: ModelProto) -> Callable[[Values], Values]:
        """Load a model in the place of the edited one. The function that calls it raises if it fails."""
        loadable, folder = self.store.for_workers(model)
        return opened(self.after, folder, loadable)

    def calls(
        self, model: ModelProto, signature: Signature, run: Callable[[Values], Reply], real: Values | None
    ) -> tuple[list[Values], list[Values]]:
        """The `real` call and made-up ones for `signature` that `run` takes, and what it gave for each."""
        made: dict[int, tuple[Values, Reply]] = {}  # A call is kept here, so that its identity stays its own.

        def noted(call: Values) -> Reply:
            made[id(call)] = (call, run(call))
            return made[id(call)][1]

        space = Space(signature, known=KnownValues([model.graph]))
        calls = []
        if real is not None:
            _require_original(self._original, Trial(space.sizes_in(real), noted(real)))
            calls.append(real)
        with suppress(UnsupportedError) if calls else nullcontext():
            calls += made_up_calls(model, signature, noted)
        if not calls:
            search = Trials(space, noted)
            _require_original(self._original, search.first_working(model.graph, {}))
            calls.append(search.good_feeds)
        return calls, [made[id(call)][1].outputs for call in calls]

    def require_agreement(self, trusted: Run, actual: Sequence[Values], again: Values) -> set[str]:
        """Hold the `actual` outputs to the `trusted` ones. Gives the steady outputs that could show no fault.

        `again` is what the trusted side gave when its first call was repeated.
        """
        tested = trusted._replace(outputs=actual)
        judge = Judge(tested, trusted, {name: name for name in actual[0]})
        graph = trusted.model.graph
        noisy = _outputs_among(graph, noisy_values(graph))
        random = _outputs_among(graph, drawn_values(graph))
        random += [name for name in again if judge.is_random(name, trusted.outputs[0][name], again[name])]
        doubts = {}
        for name, judgment in _judgments(tested, trusted, [name for name in actual[0] if name not in random]):
            if judgment.differs:
                raise failed(f"gives another {name!r} than the original: {judgment}")
            if doubt := judgment.doubt or _lack_of_evidence(judgment):
                doubts[name] = doubt
        self.unverified |= dict.fromkeys(noisy, "it is random, and was compared only without its noise")
        self.unverified |= dict.fromkeys(random, "it is random") | doubts
        return set(doubts)

    def run_of(self, model: ModelProto, calls: Sequence[Values], outputs: Sequence[Values]) -> Run:
        return Run(model, calls, outputs, lambda shaken: self.open(without_noise(shaken)))


def require_working(model: ModelProto, trial: Trial) -> Trial:
    if not trial.works:
        raise failed(f"fails: {trial.describe_failure(model.graph)}")
    return trial


def _require_original(model: ModelProto, trial: Trial) -> None:
    if not trial.works:
        note = f"give inputs that work, or turn the check off; {trial.describe_failure(model.graph)}"
        raise ValidationError(Problem("", "an original that runs on these inputs", "one that fails", note))


def _judgments(tested: Run, trusted: Run, names: list[str]) -> Iterable[tuple[str, Judgment]]:
    if not names:
        return ()
    partners = {name: name for name in names}
    fair = fair_calls(tested, trusted, partners)
    judge = Judge(tested.only(fair), trusted.only(fair), partners)
    judgments = judge.judgments()
    if any(each.differs for each in judgments.values()):
        # New sizes change what the runtime fuses, and then a long call always flips some step of a quantiser.
        is_quantised = any("Quantize" in node.op_type for node in model_nodes(trusted.model))
        judgments = judge.flips().allowed_for(judgments, in_every_call=is_quantised)
    return judgments.items()


def _lack_of_evidence(judgment: Judgment) -> str:
    pair = judgment.pair
    if pair.expected.size or pair.strings:
        return ""
    return "no call gave a finite number" if pair.shared_non_finite else "it was empty in every call"


def _outputs_among(graph: GraphProto, names: set[str]) -> list[str]:
    return [value.name for value in graph.output if value.name in names]
