"""What to report of the ends of a free axis: a problem, a note, or a question."""

import math
from collections.abc import Sequence

from onnxbind.auditing._axis import VariedAxis
from onnxbind.auditing._causes import failing_node, may_be_the_values
from onnxbind.auditing._constants import Constant
from onnxbind.auditing._cuts import Cut, cut_of
from onnxbind.auditing._extents import Extent, extent_of
from onnxbind.auditing._findings import Findings
from onnxbind.auditing._outputs import misfits
from onnxbind.auditing._results import Untruth
from onnxbind.auditing._subject import Subject
from onnxbind.typeinfo import parse_expression
from onnxbind.workers import Trials, dims_of

_MOST_SPARE_ROWS = 8  # A table of positions may start with rows for padding.


class Bounds:
    def __init__(
        self, subject: Subject, trials: Trials, constants: Sequence[Constant], findings: Findings
    ) -> None:
        self._subject = subject
        self._graph = subject.graph
        self._trials = trials
        self._space = trials.space
        self._constants = constants
        self._findings = findings

    def judged(self, axis: VariedAxis) -> Extent | None:
        name = axis.name
        extent = extent_of(axis, self._constants)
        if extent is None:
            cause = axis.at(axis.failing()[0]).describe_failure(self._graph)
            self._findings.leave_open(
                name, f"which sizes {name} takes, as some work and some do not: {cause}"
            )
            return None
        if extent.step != axis.step:
            failed = next(size for size in axis.failing() if size % extent.step)
            cause = axis.at(failed).describe_failure(self._graph)
            self._findings.note(f"{name} must be a multiple of {extent.step}: {cause}")
        if extent.lowest is not None:
            cause = axis.at(extent.lowest - extent.step).describe_failure(self._graph)
            self._findings.note(f"{name} must be at least {extent.lowest}: {cause}")
        cut = cut_of(self._subject, axis, extent.step, self._constants)
        if cut is not None and cut.constant is None:
            self._findings.note(f"only the first {cut.length} of {name} were seen to change an output")
        if cut is not None and cut.constant is not None and not self._declares_cut(name, cut.length):
            self._report_cut(axis, cut, cut.constant)
            extent = extent._replace(highest=cut.length)
        elif extent.highest is not None:
            extent = self._judge_highest(axis, extent, extent.highest)
        else:
            self._judge_reach(axis, extent.step)
        return extent

    def _declares_cut(self, name: str, cut: int) -> bool:
        """Whether an output has a size such as `min(seq, 128)`."""
        dims = [dim for info in self._space.declared.outputs.values() for dim in dims_of(info)]
        expressions = filter(None, map(parse_expression, map(str, dims)))
        return any(name in each.names and cut in each.steps for each in expressions)

    def _report_cut(self, axis: VariedAxis, cut: Cut, constant: Constant) -> None:
        used = f"{cut.length} of it" if cut.input is None else f"{cut.length} of it in {cut.input!r}"
        cause = f"the model takes a longer {axis.name}, but uses only {used}: see {constant}"
        declared = self._space.declared
        untrue = misfits(declared, axis.at(axis.working()[-1]))
        for name in misfits(declared, axis.at(cut.length)):
            untrue.pop(name, None)
        for name, problem in untrue.items():
            self._findings.add(
                Untruth("output", name, problem.expected, problem.actual, cause, constant.node)
            )
        if not untrue:
            self._findings.add(self._bounded(axis.name, cut.length, cause, constant.node))

    def _judge_highest(self, axis: VariedAxis, extent: Extent, highest: int) -> Extent:
        failed = axis.at(highest + extent.step)
        cause = failed.describe_failure(self._graph)
        node = failing_node(failed, self._graph)
        is_in_graph = any(
            each.node == node and abs(each.number - highest) <= _MOST_SPARE_ROWS for each in self._constants
        )
        if is_in_graph or not may_be_the_values(failed, self._trials, self._graph):
            self._findings.add(self._bounded(axis.name, highest, cause, node))
            return extent
        question = f"whether {axis.name} can be over {highest}, as the values may be the cause: {cause}"
        self._findings.leave_open(axis.name, question)
        return extent._replace(highest=None)

    def _bounded(self, name: str, highest: int, cause: str, node: str | None) -> Untruth:
        _, stated = self._space.bounds(name)
        expected = f"a size up to {stated}" if stated < math.inf else "any size"
        return Untruth("bounded", name, expected, f"at most {highest}", cause, node)

    def _judge_reach(self, axis: VariedAxis, step: int) -> None:
        """Say where the calls had to stop short."""
        working = axis.working(step)
        longest = max(working, default=0)
        if not axis.allows(longest + step):
            return
        if len(working) < 2:
            cause = axis.at(longest + step).describe_failure(self._graph)
            self._findings.leave_open(axis.name, f"whether {axis.name} is free: {cause}")
        untried = next((each for each in self._constants if each.number >= longest), None)
        if untried is not None:
            self._findings.note(
                f"{axis.name} was tried only up to {longest}, for time or size, and not past {untried}"
            )
