"""Whether one signature's sizes follow from another's, however either names or spells them.

Each free size is given a series of trial values. Two dimensions are the same when their series are, so
`past + seq` equals `s1 + s0` after a renaming, with no algebra.
"""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from onnxbind.typeinfo._dims import fixed_size, is_anonymous, parse_expression
from onnxbind.typeinfo._types import Dim

_Series: TypeAlias = tuple[int, ...]

# Small and large trials, so that both branches of a `Min` or `Max` are taken.
_TRIAL_CEILINGS = (2, 4, 8, 16, 64, 256, 4096, 1 << 20, 1 << 40) * 3


class Axis(NamedTuple):
    """One axis that both signatures have."""

    path: str
    number: int
    old: Dim
    new: Dim


class Unmet(NamedTuple):
    """For calls that fit the old inputs: the input axes on which the new signature may refuse them, and the
    output axes on which it may not give what the old one promised. `echoes` are output axes that fail only
    along with a refused input."""

    inputs: list[Axis]
    outputs: list[Axis]
    echoes: list[Axis]


def unmet(inputs: Sequence[Axis], outputs: Sequence[Axis]) -> Unmet:
    trials = random.Random(0)
    old, new = _DimensionSeries(trials), _DimensionSeries(trials)
    fed = old.choose([axis.old for axis in inputs])
    faults = dict(new.disagreements([axis.new for axis in inputs], fed))
    refused = [axis for index, axis in enumerate(inputs) if index in faults or _newly_strided(axis, inputs)]
    narrowed = {name for pair in faults.items() for index in pair for name in names_in(inputs[index].old)}
    given = new.choose([axis.new for axis in outputs])
    broken = [outputs[index] for index, _ in old.disagreements([axis.old for axis in outputs], given)]
    own = [axis for axis in broken if narrowed.isdisjoint(names_in(axis.old))]
    return Unmet(refused, own, without(broken, own))


def without(axes: list[Axis], others: list[Axis]) -> list[Axis]:
    excluded = set(others)
    return [axis for axis in axes if axis not in excluded]


def names_in(dim: Dim) -> tuple[str, ...]:
    if not isinstance(dim, str) or is_anonymous(dim):
        return ()
    expression = parse_expression(dim)
    return expression.names if expression else (dim,)


def _newly_strided(axis: Axis, inputs: Sequence[Axis]) -> bool:
    """Whether a size became a multiple, such as `8*n`, of a name that no input spells alone."""
    if not (isinstance(axis.new, str) and "*" in axis.new and (new := parse_expression(axis.new))):
        return False
    if len(new.names) != 1 or any(other.new == new.names[0] for other in inputs):
        return False
    old = parse_expression(axis.old) if isinstance(axis.old, str) else None
    start, following = (new.evaluate({new.names[0]: count}) for count in (0, 1))
    if start is None or following is None or start == following:
        return False
    fixed = fixed_size(axis.old)
    if old:
        sizes = [old.evaluate(dict.fromkeys(old.names, count)) for count in (1, 2, 3)]
    elif fixed is not None:
        sizes = [fixed]
    else:
        sizes = [1, 2, 3]
    return any(size is not None and (size - start) % (following - start) for size in sizes)


class _DimensionSeries:
    """The series of each dimension name of one signature."""

    def __init__(self, trials: random.Random) -> None:
        self._trials = trials
        self._series: dict[str, _Series] = {}

    def choose(self, dims: Sequence[Dim]) -> list[_Series]:
        """Sizes that fit `dims`, and are otherwise unrelated."""
        chosen = {}
        for index in _arithmetic_last(dims):
            dim = dims[index]
            chosen[index] = self._known(dim) or tuple(self._trials.randint(1, top) for top in _TRIAL_CEILINGS)
            if isinstance(dim, str) and not is_anonymous(dim):
                self._series[dim] = chosen[index]
        return [chosen[index] for index in range(len(dims))]

    def disagreements(self, dims: Sequence[Dim], sizes: Sequence[_Series]) -> Iterator[tuple[int, int]]:
        """Bind names to `sizes`, and give each position that does not fit with the one that bound it."""
        binders: dict[Dim, int] = {}
        for index in _arithmetic_last(dims):
            dim = dims[index]
            if (known := self._known(dim)) is not None:
                if known != sizes[index]:
                    yield index, binders.get(dim, index)
            elif isinstance(dim, str) and not is_anonymous(dim):
                self._series[dim], binders[dim] = sizes[index], index

    def _known(self, dim: Dim) -> _Series | None:
        if not isinstance(dim, str):
            size = fixed_size(dim)
            return None if size is None else (size,) * len(_TRIAL_CEILINGS)
        if is_anonymous(dim):
            return None
        expression = parse_expression(dim)
        if expression is None or not all(name in self._series for name in expression.names):
            return self._series.get(dim)
        results = (
            expression.evaluate({name: self._series[name][trial] for name in expression.names})
            for trial in range(len(_TRIAL_CEILINGS))
        )
        return tuple(-1 if result is None else math.floor(result) for result in results)


def _arithmetic_last(dims: Sequence[Dim]) -> list[int]:
    arithmetic = [isinstance(dim, str) and parse_expression(dim) is not None for dim in dims]
    return sorted(range(len(dims)), key=arithmetic.__getitem__)
