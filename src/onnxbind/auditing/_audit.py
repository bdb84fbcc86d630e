"""Where a signature is untrue.

The audit finds one call that works, and a `Survey` goes on from it to the sizes that the model takes. A
switch such as `use_cache_branch` picks another graph, so each of its settings has a survey. The calls that
worked then show what the outputs really are.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto

from onnxbind._util import StrPath, listed
from onnxbind.auditing._agreement import is_floating, tensors_of
from onnxbind.auditing._causes import failing_node, fails_any_call, ran_out
from onnxbind.auditing._constants import constants_of
from onnxbind.auditing._findings import Findings
from onnxbind.auditing._observed import observed_signature
from onnxbind.auditing._outputs import untrue_outputs
from onnxbind.auditing._results import Audit, Untruth
from onnxbind.auditing._subject import Subject
from onnxbind.auditing._survey import Survey
from onnxbind.auditing._variables import SizeVerdict, verdicts
from onnxbind.errors import UnsupportedError
from onnxbind.graphs import ModelSource, dependencies, is_op, rereadable
from onnxbind.sessions import StoredModel
from onnxbind.tables import CsvChoices
from onnxbind.testdata_loader import read_call
from onnxbind.typeinfo import ElementType, Signature, TensorInfo
from onnxbind.values import FeedChecker
from onnxbind.workers import KnownValues, Sizes, Space, Trial, Trials, Values, WorkerSession

_MOST_SUSPECTS = 3
_TIMEOUT = 120.0


def audit(
    model: ModelSource,
    *,
    inputs: Any = None,
    encoding: str | None = None,
    ignore: str | Iterable[str] = (),
    backend: str | None = None,
    dims: Mapping[str, int] | None = None,
    timeout: float | None = _TIMEOUT,
) -> Audit:
    """Run a model at many sizes of each dimension, and report where its signature is untrue.

    This is `onnxbind check MODEL`. The model runs in a worker process, so a crash is one failed call.

    Args:
        model: A path, bytes or a `ModelProto`.
        inputs: A real call, or the path of any file that `onnxbind run` takes. It is cut and repeated
            along the free axes. Without it, the values are made up.
        encoding: The encoding of that file, if it is text and not Unicode.
        ignore: What to accept, each as `KIND` or `KIND:NAME`. A kind is that of a problem, or `undecided`.
        backend: The backend that runs it, by name. The default is onnxruntime.
        dims: Sizes of named dimensions that work, for the search to start from.
        timeout: The seconds that one call may take, or None for no limit.
    """
    findings = Findings(ignore)
    model = rereadable(model)
    stored = StoredModel(model)
    signature = Signature.from_model(model, derive=True)
    real = None if inputs is None else _real_call(inputs, encoding, signature, findings)
    with WorkerSession(backend, timeout=timeout) as session:
        return _observed(Subject(model, stored, session), signature, real, dims or {}, findings).audit


class Observation(NamedTuple):
    """An audit, with what is needed to declare its signature.

    `unnamed` are the names that it made up for axes. `lost` has the sizes of a call that worked and that the
    observed signature refuses, under the dimension or the input that refuses it.
    `working` has every call that worked.
    """

    audit: Audit
    unnamed: frozenset[str]
    lost: Mapping[str, Sizes]
    working: list[Trial]


def observe(model: ModelProto, folder: StrPath | None, *, real: Values | None) -> Observation:
    """The audit of a model whose external data is in `folder`."""
    with WorkerSession(timeout=_TIMEOUT) as session:
        subject = Subject(model, StoredModel(model, folder), session)
        return _observed(subject, Signature.from_model(model, derive=True), real, {}, Findings(()))


def _observed(
    subject: Subject, signature: Signature, real: Values | None, dims: Sizes, findings: Findings
) -> Observation:
    auditor = _Auditor(subject, signature, real, dims, findings)
    try:
        auditor.run()
    except UnsupportedError as error:
        findings.leave_open("", f"no call can be made up: {error}")
    for name in _unused_inputs(signature, subject.graph):
        findings.add(
            Untruth("unused", name, "an input that some output depends on", "one that nothing reads")
        )
    result = Audit(
        observed=observed_signature(auditor.space, auditor.surveys) if auditor.surveys else signature,
        problems=findings.problems(),
        undecided=findings.undecided,
        notes=findings.notes,
        calls=subject.calls,
        working_calls=len(auditor.working),
        ignored=findings.ignored,
    )
    lost = {name: sizes for survey in auditor.surveys for name, sizes in survey.lost_calls()}
    return Observation(result, frozenset(auditor.space.unnamed), lost, auditor.working)


def _real_call(inputs: Any, encoding: str | None, signature: Signature, findings: Findings) -> Values:
    """The names of the dimensions are not held against it, as they are what may be untrue."""
    if isinstance(inputs, str | os.PathLike):
        choices = CsvChoices(encoding)
        return dict(read_call(Path(inputs), signature, findings.note, dims="ignore", choices=choices).values)
    return dict(FeedChecker(signature, dims="ignore").check(inputs).values)


def _unused_inputs(signature: Signature, graph: GraphProto) -> list[str]:
    if not graph.output:
        return []
    _, needed = dependencies(graph, signature.outputs)
    return [name for name in signature.inputs if name not in needed]


class _Exploration(NamedTuple):
    """The calls in one space. `base` is the first that worked, or else the one that got furthest."""

    trials: Trials
    base: Trial
    verdicts: Mapping[str, SizeVerdict]


class _Auditor:
    def __init__(
        self, subject: Subject, signature: Signature, real: Values | None, dims: Sizes, findings: Findings
    ) -> None:
        self._subject = subject
        self._graph = subject.graph
        self._declared = signature
        self._real = real
        self._dims = dims
        self._findings = findings
        self._known = KnownValues([subject.graph])
        self.space = self._space_with([])
        self.surveys: list[Survey] = []
        self.working: list[Trial] = []

    def run(self) -> None:
        if self._dims:
            self.space.feeds(self._dims)  # It refuses an unknown name.
        if self._real is not None and not self._takes(self._real):
            return
        self._note_blind_spots()
        constants = constants_of(self._subject.model)
        for held in self._settings():
            explored = self._explore(self.space, held)
            if not self.surveys:
                explored = self._with_a_name_split(explored) or explored
            if not explored.base.works:
                self._report_no_call(explored)
                continue
            self.space = explored.trials.space
            survey = Survey(self._subject, explored.trials, constants, self._findings)
            survey.run(explored.verdicts)
            self.surveys.append(survey)
            self.working += explored.trials.working()
            for problem in untrue_outputs(self._declared, survey.working(), survey.irregular):
                self._findings.add(problem)
            if not any(map(_gave_a_number, explored.trials.working())):
                self._findings.leave_open("", "whether the model works, as every call returned only NaN")

    def _space_with(self, apart: Collection[str]) -> Space:
        return Space(self._declared, apart, known=self._known)

    def _note_blind_spots(self) -> None:
        if not self._graph.output:
            self._findings.note("the .ort format shows no nodes, so no constant was tried as a bound")
        for name, info in self.space.inputs.items():
            if name in self.space.packed:
                self._findings.note(f"{name} is part of a sequence, so its axes were not varied")
            elif isinstance(info, TensorInfo) and info.shape is None:
                self._findings.note(f"{name} declares no shape, so its axes were not varied")

    def _takes(self, real: Values) -> bool:
        """Make the real call as it is. If it works, each name that has two sizes in it is split."""
        trial = Trial(self.space.sizes_in(real), self._subject.probe(real))
        if not trial.works:
            cause = trial.describe_failure(self._graph)
            if ran_out(trial):
                self._findings.leave_open("", f"whether the given call works: {cause}")
            else:
                self._report_failure("the given one, which fails", trial)
            return False
        clashing = [
            str(dim) for dim, size in self.space.axes_in(real) if trial.sizes.get(str(dim), size) != size
        ]
        for name in clashing:
            self._report_overtied(name)
        self.space = self._space_with(clashing)
        return True

    def _settings(self) -> Iterator[Values]:
        """The switches as the real call has them or else all off, and then with each one turned over."""
        conditions = [node.input[0] for node in self._graph.node if is_op(node, "If")]
        _, deciding = dependencies(self._graph, conditions)
        first = {}
        for name, info in self.space.inputs.items():
            is_flag = isinstance(info, TensorInfo) and info.element_type is ElementType.BOOL
            if name in deciding and is_flag and getattr(info, "shape", None) in ((), (1,)):
                given = (self._real or {}).get(name)
                first[name] = np.zeros((1,) * len(self.space.shapes[name]), bool) if given is None else given
        yield first
        for name, value in first.items():
            yield {**first, name: np.asarray(~value)}

    def _explore(self, space: Space, held: Values) -> _Exploration:
        trials = Trials(space, self._subject.probe, real=self._real, held=held)
        base = trials.first_working(self._graph, self._dims)
        if not base.works:
            return _Exploration(trials, base, {})
        return _Exploration(trials, base, verdicts(trials, base, self._graph))

    def _with_a_name_split(self, whole: _Exploration) -> _Exploration | None:
        """The exploration in which each axis of some name has a size of its own, if the model needs that."""
        for name in self._suspected_of_two_meanings(whole):
            apart = self._explore(self._space_with([*self.space.apart, name]), whole.trials.held)
            axes = apart.trials.space.split - self.space.split
            if any(_differ_freely(trial, axes) for trial in apart.trials.working()):
                self._report_overtied(name)
                return apart
        return None

    def _suspected_of_two_meanings(self, whole: _Exploration) -> list[str]:
        shared = [name for name in self.space.variables if len(self.space.inputs_with(name)) > 1]
        if not whole.base.works:
            return shared[::-1][:_MOST_SUSPECTS]
        held_back = [name for name in shared if whole.verdicts[name].kind in ("pinned", "limited")]
        return [name for name in held_back if whole.base.sizes[name] < 2]

    def _report_overtied(self, name: str) -> None:
        note = "the inputs that share it need different sizes"
        self._findings.add(Untruth("overtied", name, "one size", "several", note))

    def _report_no_call(self, explored: _Exploration) -> None:
        trials, furthest, _ = explored
        if not trials.held and fails_any_call(furthest, trials, self._graph):
            self._report_failure("none, whatever the inputs are", furthest)
            return
        setting = listed([f"{name} = {value.item()}" for name, value in trials.held.items()])
        calls = f"no call with {setting}" if trials.held else "no made-up call"
        remedy = "--inputs gives a real one, and --dim a size"
        question = f"{calls} works ({remedy}); {furthest.describe_failure(self._graph)}"
        self._findings.leave_open(next(iter(trials.held), ""), question)

    def _report_failure(self, summary: str, trial: Trial) -> None:
        node = failing_node(trial, self._graph)
        cause = trial.describe_failure(self._graph)
        self._findings.add(Untruth("fails", node or "", "a call that works", summary, cause, node))


def _gave_a_number(trial: Trial) -> bool:
    """Text, empty results and containers count: only NaN shows nothing."""
    arrays = tensors_of(trial.reply.outputs).values()
    return not arrays or any(
        not is_floating(each) or not each.size or not np.isnan(each).all() for each in arrays
    )


def _differ_freely(trial: Trial, axes: Collection[str]) -> bool:
    """Sizes of 0 and 1 do not count, as they may be empty or broadcast."""
    return len({trial.sizes[axis] for axis in axes} - {0, 1}) > 1
