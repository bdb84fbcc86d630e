"""Where a signature is untrue.

The audit finds one call that works, and then changes each free size in it. A size that cannot change alone
is pinned or tied to others. The calls that worked then show what the outputs really are.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import attrs
from onnx import GraphProto

from onnxbind.auditing._formulas import formula, observed_type, size_of
from onnxbind.auditing._results import Audit, Untruth
from onnxbind.auditing._variables import SizeVerdict, verdicts
from onnxbind.errors import Problem, UnsupportedError
from onnxbind.graphs import ModelSource, dependencies, node_title, rereadable
from onnxbind.sessions import StoredModel
from onnxbind.typeinfo import Dim, OptionalInfo, Signature, TypeInfo, parse_expression
from onnxbind.values import FeedChecker, dimension_names
from onnxbind.workers import Sizes, Space, Trial, Trials, WorkerSession, with_dims

_MOST_SUSPECTS = 3


def audit(
    model: ModelSource,
    *,
    backend: str | None = None,
    dims: Mapping[str, int] | None = None,
    timeout: float | None = 120.0,
) -> Audit:
    """Run a model at several sizes of each dimension, and report where its signature is untrue.

    This is `onnxbind check MODEL`. The model runs in a worker process, so a crash is one failed call.

    Args:
        model: A path, bytes or a `ModelProto`.
        backend: The backend that runs it, by name. The default is onnxruntime.
        dims: Sizes of named dimensions that work, for the search to start from.
        timeout: The seconds that one call may take, or None for no limit.
    """
    model = rereadable(model)
    stored = StoredModel(model)
    graph = GraphProto() if stored.is_ort_format else stored.parse().graph
    signature = Signature.from_model(model, derive=True)
    with WorkerSession(backend, timeout=timeout) as session:
        session.load(model).raise_failure()
        auditor = _Auditor(signature, graph, session)
        try:
            auditor.run(dims or {})
        except UnsupportedError as error:
            auditor.undecided.append(f"no call can be made up: {error}")
    return Audit(
        observed=auditor.observed,
        problems=[*auditor.problems, *_unused_inputs(signature, graph)],
        undecided=auditor.undecided,
        notes=auditor.notes,
        calls=session.calls,
        working_calls=auditor.working_calls,
    )


def _unused_inputs(signature: Signature, graph: GraphProto) -> Iterator[Untruth]:
    if not graph.output:
        return
    _, needed = dependencies(graph, signature.outputs)
    for name in signature.inputs:
        if name not in needed:
            yield Untruth("unused", name, "an input that some output depends on", "one that nothing reads")


class _Exploration(NamedTuple):
    """The calls in one space. `base` is the first that worked, or else the one that got furthest."""

    trials: Trials
    base: Trial
    verdicts: Mapping[str, SizeVerdict]


class _Auditor:
    def __init__(self, signature: Signature, graph: GraphProto, session: WorkerSession) -> None:
        self._declared = signature
        self._space = Space(signature)
        self._graph = graph
        self._session = session
        self._true_dims: dict[str, Dim] = {}  # What each variable that is not free really is.
        self.observed = signature
        self.problems: list[Untruth] = []
        self.undecided: list[str] = []
        self.notes: list[str] = []
        self.working_calls = 0

    def run(self, dims: Sizes) -> None:
        self._space.feeds(dims)  # It refuses an unknown name.
        explored = self._explore(self._space, dims)
        trials, base, found = self._with_a_name_split(explored, dims) or explored
        if not base.works:
            remedy = "--dim gives a size, and `onnxbind edit --range` the range of an input"
            self.undecided.append(f"no made-up call works ({remedy}); {base.describe_failure(self._graph)}")
            return
        space = trials.space
        working = trials.working()
        self.working_calls = len(working)
        for name in sorted(found, key=lambda name: name not in space.unnamed):
            self._judge_size(space, name, found[name])
        self._find_sums_in_outputs(space, working)
        self._note_limited_sizes(found)
        working = [trial for trial in working if self._obeys_true_dims(trial.sizes)] or working
        self._judge_outputs(working, [name for name in found if found[name].kind in ("limited", "unknown")])
        outputs = {name: observed_type(name, info, working) for name, info in self._declared.outputs.items()}
        self.observed = _observed(space, outputs, self._true_dims)

    def _explore(self, space: Space, dims: Sizes) -> _Exploration:
        trials = Trials(space, self._session.probe)
        base = trials.first_working(self._graph, dims)
        if not base.works:
            return _Exploration(trials, base, {})
        return _Exploration(trials, base, verdicts(trials, base, self._graph))

    def _with_a_name_split(self, whole: _Exploration, dims: Sizes) -> _Exploration | None:
        """The exploration in which each axis of some name has a size of its own, if the model needs that."""
        for name in self._suspected_of_two_meanings(whole):
            apart = self._explore(Space(self._declared, [name]), dims)
            axes = apart.trials.space.unnamed - self._space.unnamed
            if any(_differ_freely(trial, axes) for trial in apart.trials.working()):
                note = "the inputs that share it need different sizes"
                self.problems.append(Untruth("overtied", name, "one size", "several", note))
                return apart
        return None

    def _suspected_of_two_meanings(self, whole: _Exploration) -> list[str]:
        shared = [name for name in self._space.variables if len(self._space.inputs_with(name)) > 1]
        if not whole.base.works:
            return shared[::-1][:_MOST_SUSPECTS]
        held_back = [name for name in shared if whole.verdicts[name].kind in ("pinned", "limited")]
        return [name for name in held_back if whole.base.sizes[name] < 2]

    def _judge_size(self, space: Space, name: str, verdict: SizeVerdict) -> None:
        kind, failed, same_as = verdict
        if failed is None:
            return
        cause = failed.describe_failure(self._graph)
        node = None if failed.reply.node is None else node_title(self._graph.node[failed.reply.node])
        if kind == "unknown":
            self.undecided.append(f"whether {name} is free, as made-up values may be the cause: {cause}")
        elif kind == "pinned":
            self._true_dims[name] = same_as
            self.problems.append(Untruth("pinned", name, "any size", f"only {same_as}", cause, node))
        elif kind == "tied" and same_as not in space.variables:
            self._true_dims[name] = same_as
            self.notes.append(f"{name} must be {same_as}")
        elif kind == "tied":
            partner = self._true_dims.get(str(same_as), same_as)
            if partner == name:  # The tie was reported from its other end.
                return
            self._true_dims[name] = partner
            if name in self._space.variables:  # Else it is part of a split name, which declared the tie.
                actual = f"one that must equal {partner}"
                self.problems.append(Untruth("untied", name, "a size of its own", actual, cause, node))

    def _find_sums_in_outputs(self, space: Space, working: list[Trial]) -> None:
        """A total length that the model takes on trust, where an output of that length is past plus new."""
        calls = [trial.sizes for trial in working]
        for name, info in self._declared.outputs.items():
            shapes = [getattr(trial.reply.outputs[name], "shape", ()) for trial in working]
            rank = min(map(len, shapes))
            for axis, dim in enumerate(getattr(info, "shape", None) or ()):
                if dim not in space.variables or dim in self._true_dims or axis >= rank:
                    continue
                others = [each for each in space.variables if each != dim]
                fitted = formula([shape[axis] for shape in shapes], calls, others)
                if len(_names_in(fitted)) == 2:
                    self._true_dims[dim] = fitted
                    self.notes.append(f"{dim} must be {fitted}")

    def _note_limited_sizes(self, found: Mapping[str, SizeVerdict]) -> None:
        explained = set(self._true_dims).union(*map(_names_in, self._true_dims.values()))
        for name, (kind, failed, _) in found.items():
            if kind == "limited" and failed is not None and name not in explained:
                cause = failed.describe_failure(self._graph)
                self.notes.append(f"{name} takes some sizes and not others: {cause}")

    def _obeys_true_dims(self, sizes: Sizes) -> bool:
        return all(sizes[name] == size_of(dim, sizes) for name, dim in self._true_dims.items())

    def _judge_outputs(self, working: list[Trial], limited: Collection[str]) -> None:
        """An output that follows a `limited` size need fit only some calls: the others may make no sense."""
        checker = FeedChecker(self._declared, dims="error")
        found: dict[str, list[Problem]] = {name: [] for name in self._declared.outputs}
        for trial in working:
            for problem in checker.check_outputs(trial.reply.outputs, trial.sizes):
                output = max(filter(problem.path.startswith, found), key=len)
                found[output].append(problem)
        for name, problems in found.items():
            is_lenient = any(dim in limited for dim in dimension_names([self._declared.outputs[name]]))
            if not problems or (is_lenient and len(problems) < len(working)):
                continue
            first = problems[0]
            self.problems.append(Untruth("output", name, first.expected, first.actual, first.note))


def _differ_freely(trial: Trial, axes: Collection[str]) -> bool:
    """Sizes of 0 and 1 do not count, as they may be empty or broadcast."""
    return len({trial.sizes[axis] for axis in axes} - {0, 1}) > 1


def _names_in(dim: Dim) -> tuple[str, ...]:
    if not isinstance(dim, str):
        return ()
    expression = parse_expression(dim)
    return expression.names if expression else (dim,)


def _observed(
    space: Space, outputs: Mapping[str, TypeInfo | None], true_dims: Mapping[str, Dim]
) -> Signature:
    referred_to = {*true_dims.values(), *dimension_names(outputs.values())}

    def true_dim(_: int, dim: Dim) -> Dim:
        if isinstance(dim, str):
            dim = true_dims.get(dim, dim)
        if dim in space.unnamed and dim not in referred_to:
            return None
        return dim

    inputs = {}
    for name, info in space.inputs.items():
        present = with_dims(info, true_dim)
        is_optional = isinstance(space.declared.inputs[name], OptionalInfo)
        inputs[name] = OptionalInfo(present) if present and is_optional else present
    true_outputs = {name: with_dims(info, true_dim) for name, info in outputs.items()}
    return attrs.evolve(space.declared, inputs=inputs, outputs=true_outputs)
