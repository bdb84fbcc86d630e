"""What changed in the constraints of the inputs, outputs and axes that two signatures share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxbind._util import listed
from onnxbind.typeinfo._constraints import Choices, Constraints, Range, column_lists, column_path
from onnxbind.typeinfo._diff_sizes import Axis, names_in
from onnxbind.typeinfo._dims import fixed_size, is_anonymous, parse_expression
from onnxbind.typeinfo._types import Dim


class Difference(NamedTuple):
    """A `Change`, before its rule has been looked up."""

    rule: str
    path: str
    message: str


class Shared(NamedTuple):
    """What both signatures have. `inputs` and `outputs` give each old name its new one."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    input_axes: Sequence[Axis]


def constraint_changes(old: Constraints, new: Constraints, shared: Shared) -> Iterator[Difference]:
    for name, successor in shared.inputs.items():
        subject = f"input {name!r}"
        yield from _range_change(name, repr(name), old.ranges.get(name), new.ranges.get(successor))
        yield from _list_change("columns", subject, name, old.columns.get(name), new.columns.get(successor))
        yield from _category_changes(name, successor, old, new)
        yield from _key_changes(name, old.keys.get(name), new.keys.get(successor))
    # A range under a name that an input has too is that input's.
    old_ranges = {name: ends for name, ends in old.ranges.items() if name not in shared.inputs}
    new_inputs = set(shared.inputs.values())
    new_ranges = {name: ends for name, ends in new.ranges.items() if name not in new_inputs}
    for axis in shared.input_axes:
        if fixed_size(axis.new) is None:  # A new fixed size is a change of type.
            yield from _size_range_change(axis, old_ranges, new_ranges)
            yield from _multiple_change(axis, old.multiples, new.multiples)
    for name, successor in shared.outputs.items():
        subject = f"output {name!r}"
        yield from _list_change("labels", subject, name, old.labels.get(name), new.labels.get(successor))


def _range_change(path: str, subject: str, old: Range | None, new: Range | None) -> Iterator[Difference]:
    old_low, old_high = _ends(old)
    new_low, new_high = _ends(new)
    message = f"{subject} took {_range_text(old)}, and now takes {_range_text(new)}"
    if new_low > old_low or new_high < old_high:
        yield Difference("range-narrowed", path, message)
    elif (new_low, new_high) != (old_low, old_high):
        yield Difference("range-widened", path, message)


def _ends(limits: Range | None) -> tuple[float, float]:
    low, high = limits or (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def _range_text(limits: Range | None) -> str:
    low, high = _ends(limits)
    return "any value" if limits is None else f"{low} to {high}"


def _naming(axis: Axis) -> tuple[str, str]:
    """The path of a change to an axis, and what its message calls the axis."""
    if isinstance(axis.old, str) and not is_anonymous(axis.old):
        return axis.old, repr(axis.old)
    return axis.path, f"input {axis.path!r} axis {axis.number}"


def _size_range_change(
    axis: Axis, old: Mapping[str, Range], new: Mapping[str, Range]
) -> Iterator[Difference]:
    after = new.get(axis.new) if isinstance(axis.new, str) else None
    size = fixed_size(axis.old)
    if size is None:
        before = old.get(axis.old) if isinstance(axis.old, str) else None
        yield from _range_change(*_naming(axis), before, after)
        return
    low, high = _ends(after)
    if not low <= size <= high:
        yield from _range_change(*_naming(axis), (size, size), after)


def _multiple_change(axis: Axis, old: Mapping[str, int], new: Mapping[str, int]) -> Iterator[Difference]:
    if not _has_multiple(axis.old, old) and not _has_multiple(axis.new, new):
        return
    before = _step(axis.old, old)
    after = _step(axis.new, new)
    path, subject = _naming(axis)
    took = _step_text(before) if fixed_size(axis.old) is None else f"a size of {before}"
    message = f"{subject} took {took}, and now takes {_step_text(after)}"
    if math.gcd(before, after) != after:
        yield Difference("multiple-narrowed", path, message)
    elif before != after and axis.old in old:
        yield Difference("multiple-widened", path, message)


def _has_multiple(dim: Dim, multiples: Mapping[str, int]) -> bool:
    return dim in multiples or any(name in multiples for name in names_in(dim))


def _step(dim: Dim, multiples: Mapping[str, int]) -> int:
    """The largest number that is known to divide every size of a dimension: 8 for `8*n`."""
    if not isinstance(dim, str):
        size = fixed_size(dim)
        return 1 if size is None else size
    stated = multiples.get(dim, 1)
    expression = parse_expression(dim)
    if expression is None:
        return stated
    least = {name: multiples.get(name, 1) for name in expression.names}
    trials = [least | {name: step * count} for name, step in least.items() for count in range(1, 8)]
    sizes = [math.floor(expression.evaluate(trial) or 0) for trial in trials]
    return math.lcm(stated, math.gcd(*sizes) or 1)


def _step_text(step: int) -> str:
    return "any size" if step == 1 else f"multiples of {step}"


class _Known(NamedTuple):
    """The categories of an input or a column, if it has any."""

    values: Choices | None = None
    is_strict: bool = False


def _known(name: str, constraints: Constraints) -> tuple[_Known, dict[int, _Known]]:
    """The categories of a whole input, and those of its columns."""
    values = constraints.categories.get(name)
    whole = _Known(values, values is not None and name not in constraints.lenient)
    columns = {
        column: _Known(entry["categories"], whole.is_strict or not entry["lenient"])
        for column, entry in column_lists(name, constraints).items()
    }
    return whole, columns


def _category_changes(name: str, successor: str, old: Constraints, new: Constraints) -> Iterator[Difference]:
    old_whole, old_columns = _known(name, old)
    new_whole, new_columns = _known(successor, new)
    found: list[Difference] = []
    for column in sorted(old_columns.keys() | new_columns.keys()):
        before = old_columns.get(column, _Known()) if old_columns else old_whole
        after = new_columns.get(column, _Known()) if new_columns else new_whole
        found += _known_changes(column_path(name, column), f"input {name!r} column {column}", before, after)
    yield from found
    told = {difference.rule for difference in found}
    for difference in _known_changes(name, f"input {name!r}", old_whole, new_whole):
        if difference.rule not in told:
            yield difference


def _known_changes(path: str, subject: str, old: _Known, new: _Known) -> Iterator[Difference]:
    if new.values is None:
        if old.values is not None:
            yield Difference("categories-dropped", path, f"{subject} no longer names its categories")
        return
    if new.is_strict and not old.is_strict:
        message = f"{subject} took any value, and now only {listed(new.values)}"
        yield Difference("categories-enforced", path, message)
    elif old.is_strict and not new.is_strict:
        yield Difference("categories-relaxed", path, f"{subject} now ignores a value outside its categories")
    elif old.values is None:
        message = f"{subject} now knows the categories {listed(new.values)}"
        yield Difference("categories-stated", path, message)
    if old.values is not None:
        yield from _member_changes("category", "categories", path, subject, old.values, new.values)


def _key_changes(name: str, old: Choices | None, new: Choices | None) -> Iterator[Difference]:
    if old is not None and new is not None:
        yield from _member_changes("key", "keys", name, f"input {name!r}", old, new)
    else:
        yield from _list_change("keys", f"input {name!r}", name, old, new)


def _member_changes(
    singular: str, plural: str, path: str, subject: str, old: Choices, new: Choices
) -> Iterator[Difference]:
    """For a list whose order means nothing to a caller."""
    for event, verb, members, others in (
        ("removed", "lost", old, set(new)),
        ("added", "gained", new, set(old)),
    ):
        changed = [member for member in members if member not in others]
        if changed:
            noun = singular if len(changed) == 1 else plural
            yield Difference(
                f"{singular}-{event}", path, f"{subject} has {verb} the {noun} {listed(changed)}"
            )


def _list_change(
    kind: str, subject: str, name: str, old: Choices | None, new: Choices | None
) -> Iterator[Difference]:
    if old == new:
        return
    if old is None:
        yield Difference(f"{kind}-stated", name, f"{subject} now has the {kind} {listed(new or ())}")
    elif new is None:
        yield Difference(f"{kind}-dropped", name, f"{subject} no longer names its {kind}")
    else:
        place = next((i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)
        where = "" if place is None else f"; they first differ at position {place}"
        message = f"{subject} had the {kind} {listed(old)}, and now has {listed(new)}{where}"
        yield Difference(f"{kind}-changed", name, message)
