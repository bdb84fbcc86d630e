"""Checking the lists of names that a call is given."""

from collections import Counter
from collections.abc import Collection, Iterable

from onnxbind._util import MOST_SUGGESTIONS, listed, suggestion
from onnxbind.errors import Problem, ValidationError


def distinct_names(names: Iterable[str], argument: str) -> tuple[str, ...]:
    listing = (names,) if isinstance(names, str) else tuple(names)
    if len(set(listing)) != len(listing):
        ((twice, _),) = Counter(listing).most_common(1)
        raise ValidationError(Problem(argument, "each name once", f"{twice!r} twice"))
    return listing


def some_outputs(names: Iterable[str]) -> tuple[str, ...]:
    outputs = distinct_names(names, "outputs")
    if not outputs:
        raise ValidationError(Problem("outputs", "at least one name", "none"))
    return outputs


def unknown_names(names: Iterable[str], known: Collection[str], what: str, note: str = "") -> list[Problem]:
    problems: list[Problem] = []
    for name in names:
        if name not in known:
            hint = suggestion(str(name), known) if len(problems) < MOST_SUGGESTIONS else ""
            problems.append(
                Problem(str(name), f"one of the {what} ({listed(known)})", "another name", hint or note)
            )
    return problems
