"""What each free size can really be, found by changing it in a call that works.

A size that works at every value tried is free, and one that works at some is limited. One that cannot change
alone is "stuck": it is tied if it changes together with others, and pinned if it does not. Where made-up
values may be what failed, the verdict is unknown.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations, permutations
from typing import Literal, NamedTuple, TypeAlias

from onnx import GraphProto

from onnxbind.auditing._causes import may_be_the_values
from onnxbind.auditing._formulas import changing, formula
from onnxbind.workers import Sizes, Trial, Trials

_Change: TypeAlias = Callable[[int, int], int]  # Of a size, made a number of times.

_MOST_PARTNERS = 12
_MOST_PAIRED = 5
_STRIDES = (2, 4, 8, 16, 32, 64, 128, 256)


class SizeVerdict(NamedTuple):
    """`failed` is a call with another size that did not work. `same_as` is what the size has to be."""

    kind: Literal["free", "limited", "pinned", "tied", "unknown"]
    failed: Trial | None = None
    same_as: int | str | None = None


def verdicts(trials: Trials, base: Trial, graph: GraphProto) -> dict[str, SizeVerdict]:
    """The verdict on each variable, from a `base` call that works."""
    variables = trials.space.variables
    sizes = _without_ones(trials, base.sizes)
    changes = {name: list(_changed_alone(trials, sizes, name)) for name in variables}
    bound = [name for name in variables if not all(trial.works for trial in changes[name])]
    stuck = [name for name in variables if _is_stuck(name, changes[name])]
    sums = dict(_sums(trials, sizes, bound[:_MOST_PAIRED], stuck))
    in_sums = set(sums).union(*sums.values())
    stuck = [name for name in stuck if name not in in_sums]
    for name in _worth_a_search(stuck, changes):
        _change_with_partners(trials, sizes, name, bound, stuck)
    stuck = [name for name in stuck if not _moves_by_a_stride(trials, sizes, name)]
    found = {name: _verdict(trials, name, changes[name], name in stuck, graph) for name in variables}
    for total, terms in sums.items():
        found[total] = SizeVerdict("tied", found[total].failed, " + ".join(terms))
    return found


def _without_ones(trials: Trials, sizes: Sizes) -> Sizes:
    """Working sizes of which as few as can be are 0 or 1, since those hide a disagreement."""
    small = [name for name in trials.space.variables if sizes[name] < 2]
    for names in (small, *([name] for name in small)):
        trial = trials.at({**sizes, **dict.fromkeys(names, 2)})
        if (
            "broadcast" in trial.reply.runtime_message
        ):  # 1 is spread over a table, and the error has its size.
            told = [size for size in trial.told_sizes[:2] if size > 2]
            trial = trials.at({**sizes, **dict.fromkeys(names, max(told, default=2))})
        if trial.works:
            sizes = trial.sizes
    return sizes


def _changed_alone(trials: Trials, sizes: Sizes, name: str) -> Iterator[Trial]:
    size = sizes[name]
    step = trials.space.step(name)
    for other in dict.fromkeys([size + step, 2 * size + step, 2 * size, size // 2, size - step, step]):
        if other in (0, size):
            continue
        trial = trials.at({**sizes, name: other})
        if trial.was_made:
            yield trial


def _is_stuck(name: str, changes: list[Trial]) -> bool:
    # A size of 1 may work only because it is broadcast.
    return not any(trial.works and trial.sizes[name] > 1 for trial in changes)


def _sums(
    trials: Trials, sizes: Sizes, bound: list[str], stuck: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """A size that is the sum of two others, as a mask covers the new tokens and the past."""

    def works(*three: int, rest: Sizes = sizes) -> bool:
        return trials.at({**rest, **dict(zip((total, new, past), three, strict=True))}).works

    for total, new, past in permutations(bound, 3):
        if total not in stuck or not new.isidentifier() or not past.isidentifier():
            continue
        if not (works(4, 1, 3) and works(6, 1, 5)):
            continue
        if works(3, 1, 5) and works(7, 1, 3):  # It is only that the size of 1 is broadcast.
            continue
        # One call with several new tokens shows what the outputs follow. Some take those in one row only.
        works(5, 2, 3, rest={name: size if name in bound else 1 for name, size in sizes.items()})
        yield total, sorted((new, past))


def _worth_a_search(stuck: list[str], changes: dict[str, list[Trial]]) -> list[str]:
    """Of a table's many columns that one node joins, a single one finds the others."""
    if len(stuck) <= _MOST_PARTNERS:
        return stuck
    by_node = {tuple(trial.reply.node for trial in changes[name]): name for name in stuck}
    return list(by_node.values())


def _change_with_partners(
    trials: Trials, sizes: Sizes, name: str, bound: list[str], stuck: list[str]
) -> None:
    """Change the size and others at once. Adding keeps equalities and sums, and doubling keeps ratios."""

    def works(names: list[str], change: _Change, times: int) -> bool:
        return trials.at({**sizes, **{each: change(sizes[each], times) for each in names}}).works

    equal = [each for each in stuck if sizes[each] == sizes[name]]
    others = [each for each in bound if each != name][:_MOST_PARTNERS]
    groups = [[name, other] for other in others]
    groups += [[*equal, other] for other in others if other not in equal]
    groups += [[name, *pair] for pair in combinations(others[:_MOST_PAIRED], 2)]
    groups += [[each for each in bound if sizes[each] == sizes[name]], equal, stuck]
    step = math.lcm(*map(trials.space.step, bound))
    for change in (_adding(step), _adding(sizes[name] or 2), _doubling):
        found = [group for group in groups if works(group, change, 1)]
        # These calls give `formula` more to fit, and show which members of a group are needed.
        for group in found:
            works(group, change, 3)
            if len(group) > 2:
                for other in group:
                    works([each for each in group if each != other], change, 1)
        if found:
            return


def _adding(step: int) -> _Change:
    return lambda size, times: size + times * step


def _doubling(size: int, times: int) -> int:
    return size + times * size


def _moves_by_a_stride(trials: Trials, sizes: Sizes, name: str) -> bool:
    """The last try before a size is called pinned: a U-Net may take 1 and 32, or 572 and 588."""
    if len(_working_sizes(trials, name)) > 1:
        return False
    size = sizes[name]
    others = [other for stride in _STRIDES for other in (size + stride - size % stride, size + stride)]
    return any(trials.at({**sizes, name: other}).works for other in others)


def _working_sizes(trials: Trials, name: str) -> set[int]:
    """Beside another size, 1 does not count, as it is broadcast."""
    sizes = {trial.sizes[name] for trial in trials.working()}
    return sizes - {1} or sizes


def _verdict(
    trials: Trials, name: str, changes: list[Trial], is_stuck: bool, graph: GraphProto
) -> SizeVerdict:
    failures = [trial for trial in changes if not trial.works]
    if not failures:
        return SizeVerdict("free")
    failed = failures[0]
    for trial in failures:
        if may_be_the_values(trial, trials, graph):
            return SizeVerdict("unknown", trial)
    if not is_stuck:
        return SizeVerdict("limited", failed)
    working = _working_sizes(trials, name)
    if len(working) == 1:
        return SizeVerdict("pinned", failed, working.pop())
    calls = [trial.sizes for trial in trials.working()]
    varied = changing(trials.space.variables, calls)
    unbroadcast = [sizes for sizes in calls if all(sizes[each] != 1 for each in varied)]
    others = [each for each in varied if each != name]
    same_as = formula([sizes[name] for sizes in unbroadcast], unbroadcast, others)
    if isinstance(same_as, str):
        return SizeVerdict("tied", failed, same_as)
    return SizeVerdict("limited", failed)
