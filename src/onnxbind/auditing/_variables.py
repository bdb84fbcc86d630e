"""What each free size can really be, found by changing it in a call that works."""

import re
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import Literal, NamedTuple

from onnx import GraphProto

from onnxbind.auditing._formulas import formula
from onnxbind.graphs import dependencies, is_op, used_names
from onnxbind.workers._sizes import Sizes
from onnxbind.workers._trials import Trial, Trials, is_about_sizes

# The operands whose values, and not only their shapes, decide the shape of the result.
_SIZING_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Pad", "TopK", "OneHot", "Compress"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique", "If"), (0,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "SplitToSequence", "SequenceAt", "Upsample"), (1,)),
    **dict.fromkeys(("Range", "Loop", "NonMaxSuppression"), (0, 1, 2)),
    "Slice": (1, 2, 3, 4),
    "Resize": (2, 3),
}
_BAD_VALUE = re.compile(r"out of (data )?(bounds|range)|indices|sequence_lens|invalid value", re.IGNORECASE)
_MOST_PARTNERS = 12
_MOST_PAIRED = 5


class SizeVerdict(NamedTuple):
    """`failed` is a call with another size that did not work. `same_as` is what the size has to be."""

    kind: Literal["free", "limited", "pinned", "tied", "unknown"]
    failed: Trial | None = None
    same_as: int | str | None = None


def verdicts(trials: Trials, base: Trial, graph: GraphProto) -> dict[str, SizeVerdict]:
    variables = trials.space.variables
    base = _without_ones(trials, base, variables)
    changes = {
        name: [trials.at({**base.sizes, name: size}) for size in _others(trials, base, name)]
        for name in variables
    }
    # A size of 1 may work only because it is broadcast.
    stuck = [
        name for name in variables if not any(each.works and each.sizes[name] > 1 for each in changes[name])
    ]
    bound = [name for name in variables if not all(each.works for each in changes[name])]
    sums = dict(_sums(trials, base, bound[:_MOST_PAIRED], stuck))
    in_sums = {name for total, terms in sums.items() for name in (total, *terms)}
    stuck = [name for name in stuck if name not in in_sums]
    for name in stuck:
        _change_with_partners(trials, base, name, bound, stuck)
    found = {name: _verdict(trials, name, changes[name], name in stuck, graph) for name in variables}
    for total, terms in sums.items():
        found[total] = SizeVerdict("tied", found[total].failed, " + ".join(terms))
    return found


def _sums(trials: Trials, base: Trial, bound: list[str], stuck: list[str]) -> Iterator[tuple[str, list[str]]]:
    """A size that is the sum of two others, as a mask covers the new tokens and the past."""

    def works(*sizes: int, rest: Sizes = base.sizes) -> bool:
        return trials.at({**rest, **dict(zip((total, new, past), sizes, strict=True))}).works

    for total, new, past in permutations(bound, 3):
        is_spelt = new.isidentifier() and past.isidentifier()
        if not (total in stuck and is_spelt and works(4, 1, 3) and works(6, 1, 5)):
            continue
        if not (works(3, 1, 5) and works(7, 1, 3)):  # Else it is the size of 1 that is broadcast.
            works(5, 2, 3, rest={name: size if name in bound else 1 for name, size in base.sizes.items()})
            yield total, sorted((new, past))


def _without_ones(trials: Trials, base: Trial, variables: list[str]) -> Trial:
    """A call in which as few sizes as can be are 0 or 1, since those hide a disagreement."""
    small = [name for name in variables if base.sizes[name] < 2]
    for names in (small, *([name] for name in small)):
        trial = trials.at({**base.sizes, **{name: max(2, base.sizes[name]) for name in names}})
        base = trial if trial.works else base
    return base


def _others(trials: Trials, base: Trial, name: str) -> list[int]:
    size, (low, high) = base.sizes[name], trials.space.bounds(name)
    sizes = [size + 1, 2 * size + 1, 2 * size, size // 2, size - 1, 1]
    return [each for each in dict.fromkeys(sizes) if each != size and max(low, 1) <= each <= high]


def _change_with_partners(
    trials: Trials, base: Trial, name: str, variables: list[str], stuck: list[str]
) -> None:
    """Add to the size and to others at once, which keeps equalities and sums."""

    def works(names: list[str], step: int) -> bool:
        return trials.at({**base.sizes, **{each: base.sizes[each] + step for each in names}}).works

    equal = [each for each in stuck if base.sizes[each] == base.sizes[name]]
    others = [each for each in variables if each != name][:_MOST_PARTNERS]
    groups = [[name, other] for other in others] + [[*equal, other] for other in others if other not in equal]
    groups += [[name, *pair] for pair in combinations(others[:_MOST_PAIRED], 2)]
    groups.append([each for each in variables if base.sizes[each] == base.sizes[name]])
    for step in dict.fromkeys((1, base.sizes[name] or 2)):
        found = [group for group in (*groups, equal, stuck) if works(group, step)]
        for group in found:
            works(group, 3 * step)
            for other in group if len(group) > 2 else ():
                works([each for each in group if each != other], step)
        if found:
            return


def _verdict(
    trials: Trials, name: str, changes: list[Trial], is_stuck: bool, graph: GraphProto
) -> SizeVerdict:
    failed = next((trial for trial in changes if not trial.works), None)
    if failed is None:
        return SizeVerdict("free")
    if any(_may_be_the_values(trial, graph) for trial in changes if not trial.works):
        return SizeVerdict("unknown", failed)
    if not is_stuck:
        return SizeVerdict("limited", failed)
    calls = [trial.sizes for trial in trials.working()]
    if len({sizes[name] for sizes in calls}) == 1:
        return SizeVerdict("pinned", failed, calls[0][name])
    changing = [each for each in calls[0] if len({sizes[each] for sizes in calls}) > 1]
    unbroadcast = [sizes for sizes in calls if all(sizes[each] != 1 for each in changing)]
    others = [each for each in trials.space.variables if each != name]
    found = [sizes[name] for sizes in unbroadcast]
    same_as = formula(found, unbroadcast, others) if found else None
    return (
        SizeVerdict("tied", failed, same_as) if isinstance(same_as, str) else SizeVerdict("limited", failed)
    )


def _may_be_the_values(trial: Trial, graph: GraphProto) -> bool:
    """Whether the call may have failed because its made-up values make no sense, and not for its sizes."""
    if trial.reply.node is None or not is_about_sizes(trial.reply.failure):
        return True
    weights = {tensor.name for tensor in graph.initializer}
    from_values = {value.name for value in graph.input} - weights
    failing = graph.node[trial.reply.node]
    before = dependencies(graph, failing.output)[0]
    for node in before:
        if not is_op(node, "Shape", "Size") and not from_values.isdisjoint(used_names(node)):
            from_values.update(node.output)
        sizing = [node.input[at] for at in _SIZING_OPERANDS.get(node.op_type, ()) if at < len(node.input)]
        if not from_values.isdisjoint(sizing):
            return True
    return bool(_BAD_VALUE.search(trial.reply.failure)) and not from_values.isdisjoint(failing.input[1:])
