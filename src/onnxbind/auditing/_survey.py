"""The sizes that a model takes, for one setting of its switches.

The survey starts from one call that works, and changes each free size in it. A size that cannot change alone
is pinned or tied to others. Each that can is then followed to its ends, and a batch is tested for mixing.
"""

from collections.abc import Iterator, Mapping, Sequence

from onnxbind.auditing._axis import VariedAxis, obeying
from onnxbind.auditing._bounds import Bounds
from onnxbind.auditing._causes import failing_node
from onnxbind.auditing._constants import Constant
from onnxbind.auditing._extents import Extent
from onnxbind.auditing._findings import Findings
from onnxbind.auditing._formulas import formula, names_in
from onnxbind.auditing._mixing import MixingTest, is_batch
from onnxbind.auditing._results import Untruth
from onnxbind.auditing._subject import Subject
from onnxbind.auditing._variables import SizeVerdict
from onnxbind.typeinfo import Dim, NameHint, sounds_like_state, state_stem
from onnxbind.workers import Sizes, Trial, Trials, dims_of


class Survey:
    """`true_dims` says what each variable that is not free really is, and `extents` what the others take.

    `irregular` are those of which neither is known.
    """

    def __init__(
        self, subject: Subject, trials: Trials, constants: Sequence[Constant], findings: Findings
    ) -> None:
        self._subject = subject
        self._graph = subject.graph
        self._trials = trials
        self._space = trials.space
        self._bounds = Bounds(subject, trials, constants, findings)
        self._findings = findings
        self.true_dims: dict[str, Dim] = {}
        self.extents: dict[str, Extent] = {}
        self.irregular: set[str] = set()

    def run(self, verdicts: Mapping[str, SizeVerdict]) -> None:
        # The first end of a tie is declared by the second: an unnamed axis by a named one, `m` by `n + 1`.
        named_last = sorted(verdicts, key=lambda name: name not in self._space.unnamed)
        for name in sorted(named_last, key=lambda name: " - " in str(verdicts[name].same_as)):
            self._judge_size(name, verdicts[name])
        self._find_sums_in_outputs()
        free = [name for name in verdicts if name not in self.true_dims and name not in self.irregular]
        home = self._home()
        least = self._least(home, free)
        followed = {name for dim in self.true_dims.values() for name in names_in(dim)}
        for name in free:
            anchor: Sizes = obeying({**least, name: home[name]}, self.true_dims)
            # A failure that was seen beside larger sizes must not get lost beside small ones.
            has_failed = verdicts[name].kind == "limited" and name not in followed
            if has_failed or not self._trials.at(anchor).works:
                anchor = home
            extent = self._bounds.judged(VariedAxis(self._trials, name, anchor, self.true_dims))
            if extent is None:
                self.irregular.add(name)
            else:
                self.extents[name] = extent
        home = self._vary_within_extents(home)
        for name in self.extents:
            equals = VariedAxis(self._trials, name, home, self.true_dims).equals
            if any(is_batch(self._space, each) for each in equals):
                self._test_rows(name, [home, least])

    def working(self) -> list[Trial]:
        """The calls that worked, but for those that did only by luck, as by broadcasting."""
        working = self._trials.working()
        return [trial for trial in working if self._is_regular(trial.sizes)] or working

    def lost_calls(self) -> Iterator[tuple[str, Sizes]]:
        """Each call that worked only by luck, with the dimension or the input whose true sizes refuse it."""
        for trial in self._trials.working():
            tied = obeying(trial.sizes, self.true_dims)
            for name, size in trial.sizes.items():
                if tied[name] != size:
                    yield from ((each, trial.sizes) for each in self._space.inputs_with(name))
                elif name in self.extents and not self.extents[name].allows(size):
                    yield name, trial.sizes

    def _is_regular(self, sizes: Sizes) -> bool:
        is_within = all(extent.allows(sizes[name]) for name, extent in self.extents.items())
        return is_within and obeying(sizes, self.true_dims) == sizes

    def _judge_size(self, name: str, verdict: SizeVerdict) -> None:
        kind, failed, same_as = verdict
        if failed is None:
            return
        cause = failed.describe_failure(self._graph)
        node = failing_node(failed, self._graph)
        if kind == "unknown":
            self.irregular.add(name)
            values = "made-up" if self._trials.real is None else "the call's"
            question = f"whether {name} is free, as {values} values may be the cause: {cause}"
            self._findings.leave_open(name, question)
        elif kind == "pinned":
            self.true_dims[name] = same_as
            self._findings.add(Untruth("pinned", name, "any size", f"only {same_as}", cause, node))
        elif kind == "tied":
            self._judge_tie(name, self.true_dims.get(str(same_as), same_as), cause, node)

    def _judge_tie(self, name: str, partner: Dim, cause: str, node: str | None) -> None:
        if any(name in names_in(self.true_dims.get(each, each)) for each in names_in(partner)):
            return  # The tie was reported from its other end.
        self.true_dims[name] = partner
        if partner not in self._space.variables or self._is_unnamed_state(name, str(partner)):
            self._findings.note(f"{name} must be {partner}")
        elif name not in self._space.split:  # Else a name declared the tie, before it was split.
            actual = f"one that must equal {partner}"
            self._findings.add(Untruth("untied", name, "a size of its own", actual, cause, node))

    def _is_unnamed_state(self, *pair: str) -> bool:
        """A caller feeds back the state that the model returned, and so chooses no size for it."""
        if not self._space.unnamed.issuperset(pair):
            return False
        returned = set(map(state_stem, self._space.declared.outputs))
        inputs = [name for variable in pair for name in self._space.inputs_with(variable)]
        return any(sounds_like_state(name) and state_stem(name) in returned for name in inputs)

    def _find_sums_in_outputs(self) -> None:
        """A total length that the model takes on trust, where an output of that length is past plus new."""
        working = self._trials.working()
        calls = [trial.sizes for trial in working]
        for name, info in self._space.declared.outputs.items():
            shapes = [getattr(trial.reply.outputs[name], "shape", ()) for trial in working]
            rank = min(map(len, shapes))
            for axis, dim in enumerate(getattr(info, "shape", None) or ()):
                if dim not in self._space.variables or dim in self.true_dims or axis >= rank:
                    continue
                others = [each for each in self._space.variables if each != dim]
                fitted = formula([shape[axis] for shape in shapes], calls, others)
                if len(names_in(fitted)) == 2:
                    self.true_dims[dim] = fitted
                    self._findings.note(f"{dim} must be {fitted}")

    def _home(self) -> Sizes:
        """The first working call among those with the fewest sizes of 0 and 1, which hide faults."""
        first = self._trials.working()[0]
        self._trials.at(obeying(first.sizes, self.true_dims))
        calls = [trial.sizes for trial in self.working()]
        return min(calls, key=lambda sizes: sum(size < 2 for size in sizes.values()))

    def _least(self, sizes: Sizes, free: list[str]) -> Sizes:
        """The smallest call that works. One size can grow furthest in it."""
        for name in free:
            for size in (0, 1) if NameHint.PAST_LENGTH.fits(name) else (1,):
                smaller = obeying(self._space.nearest({**sizes, name: size}), self.true_dims)
                if self._trials.at(smaller).works:
                    sizes = smaller
                    break
        return sizes

    def _vary_within_extents(self, home: Sizes) -> Sizes:
        """The outputs are judged by regular calls, and the first calls may have worked by luck."""
        inside = {name: extent.nearest(home[name]) for name, extent in self.extents.items()}
        moved = obeying({**home, **inside}, self.true_dims)
        if moved == home:
            return home
        self._trials.at(moved)
        for name, extent in self.extents.items():
            for size in (2 * moved[name], moved[name] // 2):
                self._trials.at(obeying({**moved, name: extent.nearest(max(size, 1))}, self.true_dims))
        return moved

    def _test_rows(self, name: str, anchors: list[Sizes]) -> None:
        extent = self.extents[name]
        if any(name in names_in(dim) and dim != name for dim in self._sizing_dims()):
            self._findings.note(f"the rows of {name} were not compared, as another size is computed from it")
            return
        for anchor in anchors:
            axis = VariedAxis(self._trials, name, anchor, self.true_dims)
            wanted = {extent.nearest(size) for size in (1, 2, 3, 4, extent.nearest(1) + extent.step)}
            sizes = sorted({*filter(axis.works, wanted), *filter(extent.allows, axis.working())})
            if len(sizes) > 1:
                MixingTest(self._subject, axis, sizes, self._findings).run()
                return

    def _sizing_dims(self) -> list[Dim]:
        declared = [dim for info in self._space.inputs.values() for dim in dims_of(info)]
        return [*declared, *self.true_dims.values()]
