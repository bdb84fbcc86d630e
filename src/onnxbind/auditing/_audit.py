"""Where a signature is untrue."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
from onnx import GraphProto

from onnxbind.auditing._formulas import formula, observed_type
from onnxbind.auditing._variables import SizeVerdict, verdicts
from onnxbind.errors import Problem, UnsupportedError
from onnxbind.graphs import dependencies, node_title
from onnxbind.sessions import StoredModel
from onnxbind.typeinfo import Dim, OptionalInfo, Signature, TypeInfo, parse_expression
from onnxbind.values import FeedChecker, dimension_names
from onnxbind.workers._session import Probe, Reply
from onnxbind.workers._sizes import Sizes, Space, with_dims
from onnxbind.workers._trials import Trial, Trials


@attrs.frozen
class Untruth:
    """The fields of a `Problem`, and the `node` that shows it, if one does."""

    kind: Literal["pinned", "untied", "overtied", "output", "unused"]
    path: str
    expected: str
    actual: str
    note: str = ""
    node: str | None = None


@attrs.frozen
class Audit:
    """`undecided` says what the calls could not tell, and `notes` what they showed that is no untruth."""

    observed: Signature
    problems: list[Untruth]
    undecided: list[str]
    notes: list[str]
    calls: int
    working_calls: int


def audit(path: Path, *, backend: str | None, dims: Sizes, timeout: float | None) -> Audit:
    """Run the model at several sizes of each dimension. Those in `dims` are where the search starts."""
    signature = Signature.from_model(path, derive=True)
    graph = _graph_of(path)
    with Probe(path, None, backend, timeout) as probe:
        probe.require_loaded()
        auditor = _Auditor(signature, graph, probe)
        try:
            auditor.run(dims)
        except UnsupportedError as error:
            auditor.undecided.append(f"no call can be made up: {error}")
        problems = [*auditor.problems, *_unused_inputs(signature, graph)]
        return Audit(
            auditor.observed, problems, auditor.undecided, auditor.notes, probe.calls, auditor.working_calls
        )


def calls_that_work(
    signature: Signature,
    probe: Callable[[Mapping[str, Any]], Reply],
    path: Path,
    dims: Sizes,
    seeds: Iterable[int],
) -> list[dict[str, Any]]:
    """Made-up calls, for a model that does not take every size that it declares. Empty if none is found."""
    space = Space(signature)
    base = Trials(space, probe).first_working(
        _graph_of(path), {k: v for k, v in dims.items() if k in space.variables}
    )
    return [space.feeds(base.sizes, seed) for seed in seeds] if base.works else []


def _graph_of(path: Path) -> GraphProto:
    stored = StoredModel(path)
    return GraphProto() if stored.is_ort_format else stored.parse().graph


def _unused_inputs(signature: Signature, graph: GraphProto) -> Iterator[Untruth]:
    needed = dependencies(graph, signature.outputs)[1]
    for name in signature.inputs if graph.output else ():
        if name not in needed:
            yield Untruth("unused", name, "an input that some output depends on", "one that nothing reads")


def describe_failure(trial: Trial, graph: GraphProto) -> str:
    sizes = ", ".join(f"{name} = {size}" for name, size in trial.sizes.items())
    where = f"with {sizes}, " if sizes else ""
    if trial.reply.node is None:
        return f"{where}the call fails: {trial.reply.failure}"
    node = graph.node[trial.reply.node]
    return f"{where}the {node.op_type} node {node_title(node)!r} fails: {trial.reply.failure}"


class _Auditor:
    def __init__(self, signature: Signature, graph: GraphProto, probe: Probe) -> None:
        self._declared = self.observed = signature
        self._graph, self._probe = graph, probe
        self.problems: list[Untruth] = []
        self.undecided: list[str] = []
        self.notes: list[str] = []
        self.working_calls = 0

    def run(self, dims: Sizes) -> None:
        space = Space(self._declared)
        space.feeds(dims)  # It refuses an unknown name.
        trials, base, found = self._explore(space, dims)
        for name in self._suspected_of_two_meanings(space, base, found):
            apart = self._explore(Space(self._declared, [name]), {k: v for k, v in dims.items() if k != name})
            if self._differ_freely(apart[0], space):
                trials, base, found = apart
                note = "the inputs that share it need different sizes"
                self.problems.append(Untruth("overtied", name, "one size", "several", note))
                break
        if not base.works:
            remedy = "--dim gives a size, and `onnxbind edit --range` the range of an input"
            self.undecided.append(f"no made-up call works ({remedy}); {describe_failure(base, self._graph)}")
            return
        working = trials.working()
        self.working_calls = len(working)
        true_dims = self._judge_inputs(trials.space, found)
        true_dims |= self._sums_that_outputs_show(trials.space, working, true_dims)
        explained = {name for dim in true_dims.values() for name in _names_in(dim)} | true_dims.keys()
        limited = {name: each.failed for name, each in found.items() if each.kind in ("limited", "unknown")}
        for name, failed in limited.items():
            if failed is not None and name not in explained and found[name].kind == "limited":
                self.notes.append(
                    f"{name} takes some sizes and not others: {describe_failure(failed, self._graph)}"
                )
        working = [each for each in working if _obeys(each.sizes, true_dims)] or working
        self._judge_outputs(working, limited)
        outputs = {name: observed_type(name, info, working) for name, info in self._declared.outputs.items()}
        self.observed = _observed(trials.space, outputs, true_dims)

    def _explore(self, space: Space, dims: Sizes) -> tuple[Trials, Trial, dict[str, SizeVerdict]]:
        trials = Trials(space, self._probe)
        base = trials.first_working(
            self._graph, {name: dims[name] for name in space.variables if name in dims}
        )
        return trials, base, verdicts(trials, base, self._graph) if base.works else {}

    def _suspected_of_two_meanings(
        self, space: Space, base: Trial, found: Mapping[str, SizeVerdict]
    ) -> list[str]:
        shared = [name for name in space.variables if len(space.inputs_with(name)) > 1]
        if base.works:
            return [
                name for name in shared if found[name].kind in ("pinned", "limited") and base.sizes[name] < 2
            ]
        return shared[::-1][:3]

    def _differ_freely(self, trials: Trials, whole: Space) -> bool:
        axes = trials.space.unnamed - whole.unnamed
        return any(len({trial.sizes[axis] for axis in axes} - {0, 1}) > 1 for trial in trials.working())

    def _judge_inputs(self, space: Space, found: Mapping[str, SizeVerdict]) -> dict[str, Dim]:
        """Gives what each variable that is not free really is."""
        true_dims: dict[str, Dim] = {}
        for name in sorted(found, key=lambda name: name not in space.unnamed):
            kind, failed, same_as = found[name]
            if failed is None:
                continue
            cause = describe_failure(failed, self._graph)
            node = None if failed.reply.node is None else node_title(self._graph.node[failed.reply.node])
            if kind == "pinned":
                true_dims[name] = same_as
                self.problems.append(Untruth("pinned", name, "any size", f"only {same_as}", cause, node))
            elif kind == "tied" and same_as in space.variables:
                if true_dims.get(str(same_as), same_as) != name:
                    true_dims[name] = true_dims.get(str(same_as), same_as)
                    actual = f"one that must equal {true_dims[name]}"
                    if name not in space.unnamed - Space(self._declared).unnamed:  # Else it was tied.
                        self.problems.append(
                            Untruth("untied", name, "a size of its own", actual, cause, node)
                        )
            elif kind == "tied":
                true_dims[name] = same_as
                self.notes.append(f"{name} must be {same_as}")
            elif kind == "unknown":
                self.undecided.append(f"whether {name} is free, as made-up values may be the cause: {cause}")
        return true_dims

    def _judge_outputs(self, working: list[Trial], limited: Collection[str]) -> None:
        """An output that follows a `limited` size need fit only some calls: the others may make no sense."""
        checker = FeedChecker(self._declared, dims="error")
        found: dict[str, list[Problem]] = {name: [] for name in self._declared.outputs}
        for trial in working:
            for problem in checker.check_outputs(trial.reply.outputs, trial.sizes):
                found[max(filter(problem.path.startswith, found), key=len)].append(problem)
        for name, problems in found.items():
            is_lenient = any(dim in limited for dim in dimension_names([self._declared.outputs[name]]))
            if problems and not (is_lenient and len(problems) < len(working)):
                first = problems[0]
                self.problems.append(Untruth("output", name, first.expected, first.actual, first.note))

    def _sums_that_outputs_show(
        self, space: Space, working: list[Trial], known: Mapping[str, Dim]
    ) -> dict[str, Dim]:
        """A total length that the model takes on trust, where an output of that length is past plus new."""
        sums: dict[str, Dim] = {}
        calls = [trial.sizes for trial in working]
        for name, info in self._declared.outputs.items():
            for axis, dim in enumerate(getattr(info, "shape", None) or ()):
                shapes = [getattr(trial.reply.outputs[name], "shape", ()) for trial in working]
                if dim not in space.variables or dim in known or any(len(each) <= axis for each in shapes):
                    continue
                others = [each for each in space.variables if each != dim]
                fitted = formula([shape[axis] for shape in shapes], calls, others)
                if dim not in sums and len(_names_in(fitted)) == 2:
                    sums[dim] = fitted
                    self.notes.append(f"{dim} must be {fitted}")
        return sums


def _names_in(dim: Dim) -> tuple[str, ...]:
    if not isinstance(dim, str):
        return ()
    expression = parse_expression(dim)
    return expression.names if expression else (dim,)


def _obeys(sizes: Sizes, true_dims: Mapping[str, Dim]) -> bool:
    for name, dim in true_dims.items():
        expression = parse_expression(dim) if isinstance(dim, str) else None
        if sizes[name] != (expression.evaluate(sizes) if expression else sizes.get(str(dim), dim)):
            return False
    return True


def _observed(
    space: Space, outputs: Mapping[str, TypeInfo | None], true_dims: Mapping[str, Dim]
) -> Signature:
    referred_to = {*true_dims.values(), *dimension_names(outputs.values())}

    def true_dim(_: int, dim: Dim) -> Dim:
        dim = true_dims.get(dim, dim) if isinstance(dim, str) else dim
        return None if dim in space.unnamed and dim not in referred_to else dim

    inputs = {}
    for name, info in space.inputs.items():
        present = with_dims(info, true_dim)
        is_optional = isinstance(space.declared.inputs[name], OptionalInfo)
        inputs[name] = OptionalInfo(present) if present and is_optional else present
    true_outputs = {name: with_dims(info, true_dim) for name, info in outputs.items()}
    return attrs.evolve(space.declared, inputs=inputs, outputs=true_outputs)
