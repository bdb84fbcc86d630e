"""What an audit has to say, less what the caller accepts, with problems of one cause as one."""

import re
from collections.abc import Iterable, Iterator
from typing import get_args

import attrs

from onnxbind._util import suggestion
from onnxbind.auditing._results import Kind, Untruth
from onnxbind.errors import Problem, ValidationError

_KINDS = (*get_args(Kind), "undecided")
_SMALLEST_GROUP = 3


class Findings:
    """Each kind of problem is kept once for a name, and so is each question."""

    def __init__(self, ignore: str | Iterable[str]) -> None:
        self._accepted = list(_parsed([ignore] if isinstance(ignore, str) else ignore))
        self._problems: list[Untruth] = []
        self.undecided: list[str] = []
        self.notes: list[str] = []
        self.ignored: list[str] = []
        self._seen: set[tuple[str, str]] = set()

    def add(self, problem: Untruth) -> None:
        key = (problem.kind, problem.path)
        if key in self._seen:
            return
        self._seen.add(key)
        if self._accepts(*key):
            self.ignored.append(str(problem))
        else:
            self._problems.append(problem)

    def leave_open(self, name: str, question: str) -> None:
        """`name` is the dimension or the input that the question is about, if there is one."""
        listing = self.ignored if self._accepts("undecided", name) else self.undecided
        if question not in listing:
            listing.append(question)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def problems(self) -> list[Untruth]:
        groups: dict[tuple[str | None, ...], list[Untruth]] = {}
        for problem in self._problems:
            # Sizes that must all equal one are one fault, whichever nodes join them.
            node = None if problem.kind == "untied" else problem.node
            groups.setdefault((problem.kind, problem.expected, problem.actual, node), []).append(problem)
        problems = []
        for group in groups.values():
            if len(group) < _SMALLEST_GROUP:
                problems += group
            else:
                problems.append(attrs.evolve(group[0], others=tuple(each.path for each in group[1:])))
        return problems

    def _accepts(self, kind: str, name: str) -> bool:
        return any(kind == accepted and names.fullmatch(name) for accepted, names in self._accepted)


def _parsed(texts: Iterable[str]) -> Iterator[tuple[str, re.Pattern[str]]]:
    """The kind and the names of each `KIND[:NAME]`. Only `*` is special, as `x[0]` is a name."""
    for entry in (entry.strip() for text in texts for entry in text.split(",")):
        kind, colon, name = entry.partition(":")
        if kind not in _KINDS:
            expected = f"one of {', '.join(_KINDS)}"
            raise ValidationError(Problem("ignore", expected, repr(kind), suggestion(kind, _KINDS)))
        if colon and not name:
            raise ValidationError(Problem("ignore", "a name after the colon", repr(entry)))
        pattern = ".*".join(map(re.escape, (name or "*").split("*")))
        yield kind, re.compile(pattern, re.DOTALL)
