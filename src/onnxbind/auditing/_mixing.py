"""Whether a row of a batch has the same result, whatever the other rows are and however many."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from onnxbind._util import listed
from onnxbind.auditing._axis import VariedAxis
from onnxbind.auditing._blending import blended, louder, made_up, quieter, taken
from onnxbind.auditing._findings import Findings
from onnxbind.auditing._noise import drawn_values
from onnxbind.auditing._quantisers import dynamic_quantisers, fix_scales, unfused
from onnxbind.auditing._results import Untruth
from onnxbind.auditing._rows import WATCHED, BatchAxis, Rows, inner_values, mixing_node
from onnxbind.auditing._subject import Subject
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import nested_nodes, node_phrase, node_title
from onnxbind.typeinfo import NameHint, without_optional
from onnxbind.workers import Space, Values, dims_of, holds_lengths

_USUAL_ROWS = 4
_DEAFENING = 10  # Whisper's features are held to within 8 of the loudest, and pixels over 1 are rescaled.
_BATCH = re.compile(r"batch|^(bs|bsz)$", re.IGNORECASE)
# These turn a last bit into a whole step, and the last bits do change with the number of rows.
_STEPPING = re.compile(r"Quantiz|^QLinear|^(Round|Floor|Ceil|Sign|Cast|Arg...|TopK|Less.*|Greater.*|Equal)$")


def is_batch(space: Space, variable: str) -> bool:
    """Whether the signature names this variable as a batch, by its name or by ONNX's denotation."""
    if variable not in space.unnamed and _BATCH.search(variable):
        return True
    for name, info in space.inputs.items():
        denotations = getattr(without_optional(space.declared.inputs[name]), "dim_denotations", ())
        if (variable, "DATA_BATCH") in zip(dims_of(info), denotations, strict=False):
            return True
    return False


class _Difference(NamedTuple):
    """The feeds of three calls, and the outputs whose watched row differs between `many` and `other`."""

    many: BatchAxis
    few: BatchAxis
    other: BatchAxis
    outputs: list[str]


class MixingTest:
    """`sizes` are numbers of rows that work, in order."""

    def __init__(self, subject: Subject, axis: VariedAxis, sizes: list[int], findings: Findings) -> None:
        self._subject = subject
        self._axis = axis
        self._findings = findings
        self._rows = next((size for size in sizes[1:] if size >= _USUAL_ROWS), sizes[-1])
        self._few = sizes[0]
        # A size that follows the values may equal the number of rows once, but not in all of these calls.
        self._earlier = [BatchAxis(axis.at(size).reply.outputs, size) for size in sizes]
        self._compared = 0
        self._random: set[str] = set()

    def run(self) -> None:
        name = self._axis.name
        call = self._subject.working_call(self._axis.trials, self._axis.sizes(self._rows))
        if call is not None:
            with self._subject.steadied():
                self._judge(call)
            self._note_noise(BatchAxis(call, self._rows))
        if self._random:
            self._findings.note(
                f"the rows of {listed(sorted(self._random))} are random, and were not compared"
            )
        if not self._compared:
            self._findings.leave_open(name, f"whether the rows of {name} mix, as no call with others works")

    def _note_noise(self, call: BatchAxis) -> None:
        if self._subject.steady is self._subject.model:
            return
        noisy = sorted(Rows(self._results(call), []).changed(self._results(call)) - self._random)
        if noisy:
            self._findings.note(
                f"the rows of {listed(noisy)} are random, and were compared without the noise"
            )

    def _judge(self, feeds: Values) -> None:
        model = self._subject.steady
        difference = next(self._differences(feeds), None)
        if difference is None:
            return
        if not model.graph.node:
            question = f"whether the rows of {self._axis.name} mix, or differ only by dynamic quantisation"
            self._findings.leave_open(self._axis.name, question)
            return
        quantisers = dynamic_quantisers(model)
        if not quantisers:
            self._report(model, feeds)
            return
        fixed = unfused(model)
        (seen,) = inner_values(self._subject, fixed, [difference.many])
        fix_scales(fixed, seen.values)
        self._compared = 0
        with self._subject.replaced_by(fixed):
            self._report(fixed, difference.many.values)
        self._findings.note(
            f"the rows of {self._axis.name} move one another a little, as dynamic quantisation takes one "
            f"scale for all: see {node_phrase(quantisers[0])}"
        )

    def _report(self, model: ModelProto, feeds: Values) -> None:
        for difference in self._differences(feeds):
            output = difference.outputs[0]
            calls = inner_values(self._subject, model, [difference.many, difference.few, difference.other])
            node = mixing_node(model, output, *calls)
            is_number = difference.other.rows != difference.many.rows
            if is_number and node and any(_STEPPING.search(each.op_type) for each in nested_nodes([node])):
                continue
            changed = "the number of rows" if is_number else "the other rows"
            cause = f"a row of {listed(difference.outputs)} changes with {changed}"
            if node is not None:
                cause += f", from {node_phrase(node)} on"
            title = node_title(node) if node else None
            expected = "rows that are independent"
            self._findings.add(Untruth("mixed", self._axis.name, expected, "rows that mix", cause, title))
            return

    def _differences(self, feeds: Values) -> Iterator[_Difference]:
        """Other values come first, as they show the least doubtful difference."""
        for kept, others in self._kept_and_others(feeds):
            many = BatchAxis(kept, self._rows)
            few = BatchAxis(taken(kept, self._axis, [WATCHED] * self._few), self._few, 0)
            results = [self._results(many), self._results(few)]
            if not all(each.values for each in results):
                continue
            rows = Rows(results[0], [results[1], *self._earlier])
            self._random |= rows.changed(self._results(many))
            among_others = BatchAxis(
                blended(kept, others, self._axis, slice(WATCHED, WATCHED + 1)), self._rows
            )
            for other in (among_others, few):
                result = results[1] if other is few else self._results(other)
                if not result.values:
                    continue
                if other is among_others and not _are_equal(kept, other.values):
                    self._compared += 1
                outputs = rows.differing(result)
                # A random label may have come twice by chance, so here the graph counts too.
                self._random.update(name for name in outputs if self._is_drawn(name))
                outputs = [name for name in outputs if name not in self._random]
                if outputs:
                    yield _Difference(many, few, other, outputs)

    def _results(self, call: BatchAxis) -> BatchAxis:
        return call._replace(values=self._subject.run(call.values).outputs)

    @cached_property
    def _drawn(self) -> set[str]:
        return drawn_values(self._subject.graph)

    def _is_drawn(self, path: str) -> bool:
        return path in self._drawn or path.partition("[")[0] in self._drawn

    def _kept_and_others(self, feeds: Values) -> Iterator[tuple[Values, Values]]:
        """Pairs of calls: one for the watched row, and one for the rest. A real call may be all zeros."""
        yield feeds, louder(feeds, self._axis)
        try:
            first, second = (made_up(feeds, self._axis, self._rows, seed) for seed in (1, 2))
        except (FormatError, UnsupportedError):
            return
        yield feeds, first
        yield feeds, self._padded(first)
        yield first, louder(second, self._axis, -1)
        # A maximum over the batch shows only in a row that is far from holding it.
        yield self._padded(quieter(first, self._axis)), louder(second, self._axis, _DEAFENING)

    def _padded(self, feeds: Values) -> Values:
        """Rows that end early, by their masks and their lengths. Made-up rows are all full."""
        padded = dict(feeds)
        for name, value in feeds.items():
            if holds_lengths(name, value):
                padded[name] = np.minimum(value, 1)
            elif NameHint.MASK.fits(name) and getattr(value, "ndim", 0) > 1:
                padded[name] = value.copy()
                padded[name][..., 1:] = 0
        return padded


def _are_equal(feeds: Values, others: Values) -> bool:
    return all(np.array_equal(value, others[name]) for name, value in feeds.items())
