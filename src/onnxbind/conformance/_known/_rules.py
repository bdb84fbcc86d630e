"""What known-failures files say, and how that bears on a case."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from fnmatch import translate
from typing import Generic, TypeVar

import attrs

from onnxbind.conformance._entry import Entry
from onnxbind.conformance._reports import CaseResult, Outcome
from onnxbind.conformance._selection import is_glob
from onnxbind.conformance._suites import suite_names


@attrs.frozen(kw_only=True, eq=False)
class KnownEntry:
    """An entry of a file. Its `patterns` are names or globs.

    With a `suite`, it does not hold in other suites. It does for cases from paths, which may be an export.
    """

    patterns: tuple[str, ...]
    reason: str = ""
    suite: str = ""


@attrs.frozen(kw_only=True, eq=False)
class Failure(KnownEntry):
    """`position` counts the file's `[[failure]]` tables, from 0."""

    outcomes: tuple[Outcome, ...]
    position: int = 0


@attrs.frozen(kw_only=True, eq=False)
class ToleranceEntry(KnownEntry):
    rtol: float | None = None
    atol: float | None = None


@attrs.define(kw_only=True)
class Rules:
    """The entries of one file that hold for the installed versions.

    Each of `filters` gives its reason for skipping a case, or `None`.
    """

    failures: list[Failure] = attrs.Factory(list)
    skips: list[KnownEntry] = attrs.Factory(list)
    filters: list[Callable[[Entry], str | None]] = attrs.Factory(list)
    tolerances: list[ToleranceEntry] = attrs.Factory(list)
    default_tolerances: list[ToleranceEntry] = attrs.Factory(list)
    recorded_with: Mapping[str, str] = attrs.Factory(dict)


R = TypeVar("R", bound=KnownEntry)


class RuleIndex(Generic[R]):
    """Finds the rules that name a case. A pattern with a slash is matched against the case's location."""

    def __init__(self, rules: Iterable[R]) -> None:
        self.rules = list(rules)
        self._exact: dict[str, list[int]] = {}
        self._globs: list[tuple[int, str, re.Pattern[str]]] = []
        for number, rule in enumerate(self.rules):
            for pattern in rule.patterns:
                self._exact.setdefault(pattern, []).append(number)
                if is_glob(pattern):
                    self._globs.append((number, pattern, re.compile(translate(pattern))))

    def matches(self, case: Entry | CaseResult) -> list[tuple[R, str]]:
        """Each rule that names the case, in file order, with the pattern that does."""
        if not self.rules:
            return []
        place = f"./{case.location}" if "/" not in case.location else case.location
        found = {(number, text) for text in (case.name, place) for number in self._exact.get(text, ())}
        found.update(
            (number, pattern)
            for number, pattern, glob in self._globs
            if glob.match(place if "/" in pattern else case.name)
        )
        named = [(self.rules[number], pattern) for number, pattern in sorted(found)]
        return [
            (rule, pattern) for rule, pattern in named if not case.suite or rule.suite in ("", case.suite)
        ]


class KnownFailures:
    """The rules of several files. Where two disagree, the first decides."""

    def __init__(self, files: Iterable[Rules]) -> None:
        self.files = list(files)
        self.listed: Counter[tuple[KnownEntry, str]] = Counter()
        self.failures = RuleIndex(rule for file in self.files for rule in file.failures)
        self._skips = RuleIndex(rule for file in self.files for rule in file.skips)
        self._tolerances = RuleIndex(rule for file in self.files for rule in file.tolerances)
        self._filters = [test for file in self.files for test in file.filters]
        self._default_tolerances = [rule for file in self.files for rule in file.default_tolerances]

    def count(self, entry: Entry) -> None:
        """Note that the case exists, whether or not it is run."""
        for index in (self.failures, self._skips, self._tolerances):
            self.listed.update(index.matches(entry))

    def stale(self, suites: Collection[str]) -> Iterator[str]:
        """The patterns that name no case that was counted, but for those of suites left out."""
        unlisted = set(suite_names()).difference(suites)
        for rule in (*self.failures.rules, *self._skips.rules, *self._tolerances.rules):
            if rule.suite not in unlisted:
                yield from (pattern for pattern in rule.patterns if not self.listed[rule, pattern])

    def skip_reason(self, entry: Entry) -> str | None:
        if named := self._skips.matches(entry):
            return named[0][0].reason or "on a skip list"
        return next((reason for test in self._filters if (reason := test(entry))), None)

    def tolerance(self, entry: Entry) -> tuple[float | None, float | None]:
        """The rtol and atol that override the case's own."""
        rules = [rule for rule, _ in self._tolerances.matches(entry)] + self._default_tolerances
        return (
            next((rule.rtol for rule in rules if rule.rtol is not None), None),
            next((rule.atol for rule in rules if rule.atol is not None), None),
        )

    def expected(self, case: Entry | CaseResult) -> list[Failure]:
        return [rule for rule, _ in self.failures.matches(case)]

    def marked(self, result: CaseResult) -> CaseResult:
        """The result, with `known` set if a rule expects its outcome, or `surprise` if none of them does."""
        rules = self.expected(result)
        for rule in rules:
            if result.outcome in rule.outcomes:
                return result if result.outcome is Outcome.PASSED else attrs.evolve(result, known=rule.reason)
        if not rules or result.outcome is Outcome.SKIPPED:
            return result
        listed_as = " or ".join(rules[0].outcomes)
        return attrs.evolve(result, surprise=f"listed as {listed_as}: {rules[0].reason}".removesuffix(": "))
