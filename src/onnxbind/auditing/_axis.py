"""The calls along one free axis, in which every other size stays or follows as it must."""

import math
from collections.abc import Callable, Mapping
from itertools import chain

from onnxbind.auditing._causes import ran_out
from onnxbind.typeinfo import Dim
from onnxbind.workers import Sizes, Trial, Trials, size_of


def obeying(sizes: Sizes, true_dims: Mapping[str, Dim]) -> dict[str, int]:
    """`sizes`, with those that are not free set as `true_dims` say."""
    result = dict(sizes)
    for _ in true_dims:  # One may follow another that follows a third.
        following = {name: int(size_of(dim, result) or 0) for name, dim in true_dims.items()}
        if following.items() <= result.items():
            break
        result |= following
    return result


def last_that_holds(holds: Callable[[int], bool], good: int, bad: int, step: int = 1) -> int:
    """Bisect from a size that is `good` towards one that is `bad`, which may be the smaller."""
    while abs(bad - good) > step:
        middle = (good + bad) // (2 * step) * step
        if holds(middle):
            good = middle
        else:
            bad = middle
    return good


class VariedAxis:
    """The variable `name` around the working call `anchor`. `step` is its stated multiple."""

    def __init__(self, trials: Trials, name: str, anchor: Sizes, true_dims: Mapping[str, Dim]) -> None:
        self.trials = trials
        self.name = name
        self.start = anchor[name]
        self.equals = [name, *(each for each, dim in true_dims.items() if dim == name)]
        self.inputs = list(dict.fromkeys(chain(*map(trials.space.inputs_with, self.equals))))
        self.step = math.lcm(*map(trials.space.step, self.equals))
        self._anchor = anchor
        self._true_dims = true_dims

    def sizes(self, size: int) -> dict[str, int]:
        return obeying({**self._anchor, self.name: size}, self._true_dims)

    def allows(self, size: int) -> bool:
        return self.trials.space.allows(self.sizes(size))

    def at(self, size: int) -> Trial:
        return self.trials.at(self.sizes(size))

    def works(self, size: int) -> bool:
        return self.at(size).works

    def fails(self, size: int) -> bool:
        trial = self.at(size)
        return not trial.works and not ran_out(trial)

    def working(self, step: int = 1) -> list[int]:
        """The multiples of `step` that were seen to work, in order."""
        return [size for size in self._tried(step) if self.works(size)]

    def failing(self, step: int = 1) -> list[int]:
        return [size for size in self._tried(step) if self.fails(size)]

    def _tried(self, step: int) -> list[int]:
        calls = [trial.sizes for trial in self.trials.made()]
        sizes = [each[self.name] for each in calls if each == self.sizes(each[self.name])]
        return sorted(size for size in sizes if size > 0 and size % step == 0)
