"""What changed between the constraints of two signatures."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

from onnxbind._util import listed
from onnxbind.typeinfo._constraints import Constraints, Range

_T = TypeVar("_T")

CONSTRAINT_RULES = {
    "range-narrowed": True,
    "range-widened": False,
    "columns-changed": True,
    "columns-stated": False,
    "columns-dropped": True,  # A table would now be taken in its own order.
    "labels-changed": True,
    "labels-stated": False,
    "labels-dropped": False,
}


def constraint_changes(
    old: Constraints, new: Constraints, successors: Mapping[str, str | None]
) -> Iterator[tuple[str, str, str]]:
    """The rule, the name and the message of each change. `successors` gives old names their new ones."""
    for name, before, after in _pairs(old.ranges, new.ranges, successors):
        (old_low, old_high), (new_low, new_high) = _ends(before), _ends(after)
        message = f"{name!r} took {_range_text(before)}, and now takes {_range_text(after)}"
        if new_low > old_low or new_high < old_high:
            yield "range-narrowed", name, message
        elif (new_low, new_high) != (old_low, old_high):
            yield "range-widened", name, message
    for name, titles, new_titles in _pairs(old.columns, new.columns, successors):
        yield from _list_change("columns", f"input {name!r}", name, titles, new_titles)
    for name, classes, new_classes in _pairs(old.labels, new.labels, successors):
        yield from _list_change("labels", f"output {name!r}", name, classes, new_classes)


def _pairs(
    old: Mapping[str, _T], new: Mapping[str, _T], successors: Mapping[str, str | None]
) -> Iterator[tuple[str, _T | None, _T | None]]:
    for name, successor in successors.items():
        if successor is not None and (name in old or successor in new):
            yield name, old.get(name), new.get(successor)


def _ends(limits: Range | None) -> tuple[float, float]:
    low, high = limits or (None, None)
    return -math.inf if low is None else low, math.inf if high is None else high


def _range_text(limits: Range | None) -> str:
    low, high = _ends(limits)
    return "any value" if limits is None else f"{low} to {high}"


def _list_change(
    kind: str, subject: str, name: str, old: tuple[str | int, ...] | None, new: tuple[str | int, ...] | None
) -> Iterator[tuple[str, str, str]]:
    if old is None:
        yield f"{kind}-stated", name, f"{subject} now has the {kind} {listed(new or ())}"
    elif new is None:
        yield f"{kind}-dropped", name, f"{subject} no longer names its {kind}"
    elif old != new:
        place = next((i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), None)
        where = "" if place is None else f"; they first differ at position {place}"
        yield (
            f"{kind}-changed",
            name,
            f"{subject} had the {kind} {listed(old)}, and now has {listed(new)}{where}",
        )
