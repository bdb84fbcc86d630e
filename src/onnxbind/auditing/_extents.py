"""Which sizes a free axis takes: the multiples of a number, from a lowest to a highest.

The size doubles until it is well past every constant that could bound it, or a call fails or grows too slow.
The failures are then explained by the smallest multiple that fits them, and each end is found by bisection.
"""

import math
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np

from onnxbind.auditing._axis import VariedAxis, last_that_holds
from onnxbind.auditing._constants import Constant

_LEAST_REACH = 32
_LEAST_MULTIPLES = 4
_OVERSHOOT = 4  # A graph may compute its bound, or reshape an axis before it cuts it.
_MOST_NEIGHBOURS = 4
_MOST_ROUNDS = 3
_MOST_SECONDS = 3.0
_MOST_OUTPUT_ELEMENTS = 1 << 25
_USUAL_MULTIPLES = sorted({*range(2, 17), *(odd << power for odd in (1, 3, 5, 7) for power in range(9))})


class Extent(NamedTuple):
    """An end is None where no size beyond it was seen to fail."""

    step: int = 1
    lowest: int | None = None
    highest: int | None = None

    def allows(self, size: int) -> bool:
        return size % self.step == 0 and (self.lowest or 0) <= size <= (self.highest or size)

    def nearest(self, size: int) -> int:
        size = max(size + -size % self.step, self.lowest or 0)
        return min(size, self.highest or size)


def extent_of(axis: VariedAxis, constants: Sequence[Constant]) -> Extent | None:
    """None if the sizes that work follow no such rule."""
    for size in (axis.step, axis.start + axis.step, 2 * axis.start - axis.step):
        axis.at(max(size, axis.step))
    _climb(axis, axis.step, constants)
    if not axis.failing():
        return Extent(axis.step)
    step = _step_of(axis, constants)
    if step is None:
        return None
    axis.at(step)
    working = axis.working(step)
    failing = axis.failing(step)
    # A size of 1 may work below the lowest, because it is broadcast.
    first = next(size for size in working if size > 1)
    below = [size for size in failing if size < first]
    above = [size for size in failing if size > working[-1]]
    lowest = last_that_holds(axis.works, first, below[-1], step) if below else None
    highest = last_that_holds(axis.works, working[-1], above[0], step) if above else None
    return Extent(step, lowest, highest)


def _step_of(axis: VariedAxis, constants: Sequence[Constant]) -> int | None:
    """7, 14 and 21 may all work by luck. So a multiple stands only once no larger size comes to work."""
    multiples = _multiples_to_try(axis)
    step = None
    for _ in range(_MOST_ROUNDS):
        largest = axis.working()[-1:]
        _look_past_failure(axis, multiples)
        step = next((each for each in multiples if _all_work(axis, each)), None)
        if step is not None:
            _climb(axis, step, constants)
        if axis.working()[-1:] == largest:
            break
    return step


def _climb(axis: VariedAxis, step: int, constants: Sequence[Constant]) -> None:
    """Try the size just past each power of two, which is the least likely to work by luck."""
    reach = max(
        [
            _LEAST_REACH,
            _LEAST_MULTIPLES * step,
            *(_OVERSHOOT * each.number * max(each.stride, step) for each in constants),
        ]
    )
    size = max([axis.start // step * step, *axis.working(step)[:1]])
    seconds: list[float] = []
    while size <= reach:
        larger = ((1 << size.bit_length()) // step + 1) * step
        if not axis.allows(larger):
            axis.at(last_that_holds(axis.allows, size, larger, step))
            return
        started = monotonic()
        trial = axis.at(larger)
        seconds.append(monotonic() - started)
        elements = sum(value.size for value in trial.reply.outputs.values() if isinstance(value, np.ndarray))
        if not trial.works or elements > _MOST_OUTPUT_ELEMENTS or _next_is_too_slow(seconds):
            return
        size = larger


def _next_is_too_slow(seconds: list[float]) -> bool:
    """Attention takes four times as long for twice the size. What the first call took does not count."""
    if len(seconds) < 2:
        return False
    growth = min(max(seconds[-1] / max(seconds[-2], 1e-6), 2), 4)
    return growth * (seconds[-1] - seconds[0]) > _MOST_SECONDS


def _multiples_to_try(axis: VariedAxis) -> list[int]:
    small = [each for each in range(1, math.isqrt(axis.start) + 1) if axis.start % each == 0]
    numbers = {*_USUAL_MULTIPLES, *small, *(axis.start // each for each in small), axis.step}
    return sorted(each for each in numbers if each % axis.step == 0)


def _look_past_failure(axis: VariedAxis, multiples: list[int]) -> None:
    """A detector takes 1 to 4 and not 5, which looks like a bound until 32 is tried."""
    largest = max(axis.working(), default=0)
    failed = next((size for size in axis.failing() if size > largest), None)
    if failed is None:
        return
    grown = largest - axis.start
    for step in multiples:
        size = (failed // step + 1) * step
        # A small multiple would have shown while the size grew, and a huge one costs much to try.
        if grown // 2 <= step <= max(4 * failed, 256) and axis.works(size):
            axis.at(3 * size)
            return


def _all_work(axis: VariedAxis, step: int) -> bool:
    """Whether the multiples of `step` work, from the smallest size that did to the largest."""
    working = [size for size in axis.working() if size > 1]
    if not working:
        return False
    first = working[0] + -working[0] % step
    last = working[-1] // step * step
    if any(first <= size <= last for size in axis.failing(step)):
        return False
    doubtful = [first + 2 * step, first + 4 * step, first + 7 * step]
    doubtful += [size // step * step for size in axis.failing()[-_MOST_NEIGHBOURS:]]
    between = [size for size in doubtful if first < size < last]
    if any(axis.fails(size) for size in (first, *between, max(first, last))):
        return False
    return axis.works(first) and (axis.works(first + step) or (first > step + 1 and axis.works(first - step)))
