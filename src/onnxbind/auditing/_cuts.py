"""A length past which the model silently ignores its input.

Two long calls with different values exchange all but their start, their end, both, or their middle. If
neither result changes, that part decides alone, and bisection finds how short it can be. One input may be cut
while another is not, so each is also changed alone.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from onnxbind.auditing._agreement import are_equal, tensors_of
from onnxbind.auditing._axis import VariedAxis, last_that_holds
from onnxbind.auditing._blending import blended, louder, made_up, taken
from onnxbind.auditing._constants import Constant
from onnxbind.auditing._subject import Subject
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.typeinfo import NameHint
from onnxbind.workers import Values, holds_lengths

_MOST_CHEAP_ELEMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 21
_MOST_INPUTS_ALONE = 4
_MOST_FILLINGS = 6
_SHORTEST_CUT = 3  # Taking the first or the last element or two is a choice, and no limit on the length.


class Cut(NamedTuple):
    """No `constant` explains it where a model picks its first frame, whose width the kernels decide."""

    length: int
    constant: Constant | None
    input: str | None = None  # If the others are not cut.


class _Call(NamedTuple):
    feeds: Values
    outputs: Values


def cut_of(subject: Subject, axis: VariedAxis, step: int, constants: Sequence[Constant]) -> Cut | None:
    working = axis.working(step)
    constants = [each for each in constants if each.number >= _SHORTEST_CUT]
    if not constants or len(working) < 2:
        return None
    longest = working[-1]
    # A stride may drop the last few elements of any length, so a good part must be ignored.
    shorter = longest * 3 // 4 // step * step
    if not axis.allows(longest + step):
        shorter = max([shorter, *(each.length for each in constants if each.length < longest)])
    earlier = axis.at(shorter).reply.outputs
    if _grown_elements(axis.at(longest).reply.outputs, earlier) > _MOST_ELEMENTS:
        return None
    with subject.steadied():
        first = _long_call(subject, axis, longest)
        if first is None:
            return None
        elements = _grown_elements(first.outputs, earlier)
        if elements > _MOST_ELEMENTS:
            return None
        if elements > _MOST_CHEAP_ELEMENTS and _reads_past(subject, axis, first, shorter):
            return None
        cut = _cut_in(_LongCalls(subject, axis, first, longest, axis.inputs), shorter, step, constants)
        if cut is not None or not 1 < len(axis.inputs) <= _MOST_INPUTS_ALONE:
            return cut
        for name in axis.inputs:
            if NameHint.MASK.fits(name):
                continue
            cut = _cut_in(_LongCalls(subject, axis, first, longest, [name]), shorter, step, constants)
            if cut is not None and cut.constant is not None:
                return cut._replace(input=name)
    return None


def _cut_in(calls: "_LongCalls", shorter: int, step: int, constants: Sequence[Constant]) -> Cut | None:
    for crop in constants:
        if crop.op_type == "CenterCropPad" and crop.length <= shorter and calls.is_middle_enough(crop.length):
            return Cut(crop.length, crop)
    if calls.is_start_enough(shorter):
        length = last_that_holds(calls.is_start_enough, shorter, 0, step)
        near = [each for each in constants if _explains(each, length, step)]
        constant = min(near, key=lambda each: abs(each.length - length), default=None)
        if constant is not None and constant.stride == 1 and not constant.is_shifted:
            # The last few elements before a cut may not move a label, a maximum or a network that forgets.
            length = max(length, constant.length // step * step)
        return Cut(length, constant) if length >= _SHORTEST_CUT else None
    if calls.is_end_enough(shorter):
        length = last_that_holds(calls.is_end_enough, shorter, 0, step)
        # A recurrent network forgets with no cut, so here the constant must fit exactly.
        return next((Cut(length, each) for each in constants if each.length == length), None)
    return _head_and_tail(calls, shorter // 2, constants)


def _head_and_tail(calls: "_LongCalls", most: int, constants: Sequence[Constant]) -> Cut | None:
    """A long text may lose its middle. Here too the constants must fit exactly."""
    if not calls.are_ends_enough(most, most):
        return None
    head = last_that_holds(lambda length: calls.are_ends_enough(length, most), most, 0)
    tail = last_that_holds(lambda length: calls.are_ends_enough(head, length), most, 0)
    by_length = {each.length: each for each in constants}
    return Cut(head + tail, by_length[head]) if head in by_length and tail in by_length else None


def _explains(constant: Constant, length: int, step: int) -> bool:
    """A kernel or a class token shifts the cut a little, and a Reshape may have joined elements to frames."""
    is_near = abs(length - constant.length) <= constant.length // 8 + 1
    return is_near or length == constant.length * step


def _grown_elements(outputs: Values, earlier: Values) -> int:
    """Outputs that still grow with the axis are seldom cut, so the larger they are, the less is tested."""
    shapes = _shapes(outputs)
    return 0 if shapes == _shapes(earlier) else sum(map(math.prod, shapes.values()))


def _reads_past(subject: Subject, axis: VariedAxis, first: _Call, length: int) -> bool:
    changed = blended(first.feeds, louder(first.feeds, axis), axis, slice(length))
    return not _same(first.outputs, subject.run(changed).outputs)


def _long_call(subject: Subject, axis: VariedAxis, length: int) -> _Call | None:
    """Its rows are full if that works, as what lies past a row's given length is ignored rightly."""
    for feeds in axis.trials.feeds(axis.sizes(length)):
        full = dict(feeds)
        for name, value in feeds.items():
            if holds_lengths(name, value):
                full[name] = np.full(value.shape, length).astype(value.dtype)
        for each in (full, feeds):
            reply = subject.run(each)
            if not reply.failure:
                return _Call(each, reply.outputs)
    return None


class _LongCalls:
    """One call, and others of its shape that differ in the inputs `names`, and give other outputs."""

    def __init__(
        self, subject: Subject, axis: VariedAxis, first: _Call, length: int, names: Collection[str]
    ) -> None:
        self._subject = subject
        self._axis = axis
        self._first = first
        self._length = length
        self._names = names
        feeds = first.feeds
        # Tokens are only reversed by `louder`, which a maximum over many of them does not notice.
        changed = [louder(feeds, axis), louder(feeds, axis, -1), taken(feeds, axis, [0] * length)]
        self._others = list(self._answering(changed)) or list(islice(self._answering(self._strangers()), 2))

    def _answering(self, changed: Iterable[Values]) -> Iterator[_Call]:
        for feeds in changed:
            other = self._called({**self._first.feeds, **{name: feeds[name] for name in self._names}})
            if other.outputs and not _same(other.outputs, self._first.outputs):
                yield other

    def _strangers(self) -> Iterator[Values]:
        """A real call may be the same all along. And a label may move only if one token fills the axis."""
        try:
            feeds = made_up(self._first.feeds, self._axis, self._length, 1)
        except (FormatError, UnsupportedError):
            return
        yield feeds
        for place in range(min(_MOST_FILLINGS, self._length)):
            yield taken(feeds, self._axis, [place] * self._length)

    def is_start_enough(self, length: int) -> bool:
        return self._is_enough(slice(length))

    def is_end_enough(self, length: int) -> bool:
        return self._is_enough(slice(-length, None))

    def are_ends_enough(self, head: int, tail: int) -> bool:
        return self._is_enough(list(range(-tail, head)))

    def is_middle_enough(self, length: int) -> bool:
        start = (self._length - length) // 2
        return self._is_enough(slice(start, start + length))

    def _is_enough(self, part: slice | list[int]) -> bool:
        pairs = [pair for other in self._others for pair in permutations((self._first, other))]
        return bool(pairs) and all(self._stays(kept, other, part) for kept, other in pairs)

    def _stays(self, kept: _Call, other: _Call, part: slice | list[int]) -> bool:
        return _same(kept.outputs, self._called(blended(kept.feeds, other.feeds, self._axis, part)).outputs)

    def _called(self, feeds: Values) -> _Call:
        return _Call(feeds, self._subject.run(feeds).outputs)


def _shapes(outputs: Values) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tensors_of(outputs).items()}


def _same(outputs: Values, others: Values) -> bool:
    """To the last bit, as one element among a million moves a mean by no more."""
    if _shapes(outputs) != _shapes(others):
        return False
    partners = tensors_of(others)
    return all(are_equal(array, partners[name]) for name, array in tensors_of(outputs).items())
