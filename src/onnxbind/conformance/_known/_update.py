"""Bringing a known-failures file up to date with a run, keeping its comments and its order.

The text is cut at table headers and each piece is edited alone, because tomlkit would gather the tables of
one kind in one place.
"""

import glob
import re
import tomllib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import attrs
import tomlkit

from onnxbind._util import locked, naming, printable, read_text, shortened, write_atomically
from onnxbind.conformance._known._files import FORMAT, parse_toml
from onnxbind.conformance._known._rules import Failure, KnownEntry, KnownFailures, RuleIndex
from onnxbind.conformance._reports import CaseResult, Outcome, Report
from onnxbind.conformance._selection import is_glob
from onnxbind.conformance._versions import recorded_versions
from onnxbind.errors import FormatError

_NEW_FILE = f"""\
# Cases that are expected to fail. `onnxbind test --update-known-failures` keeps comments and order.
format = {FORMAT}
"""


class KnownFailuresEditor:
    """A TOML file that is to be updated after a run, and need not exist before it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._stored = self._content()
        self._text = read_text(path) if self._stored else _NEW_FILE
        with naming(path):
            self.rules = parse_toml(self._text)
            if {"failure", "skip", "tolerance"} & tomllib.loads(next(_pieces(self._text))).keys():
                raise FormatError("to be updated, each entry must be a table of its own, such as [[failure]]")

    def update(self, known: KnownFailures, report: Report, suites: Collection[str]) -> tuple[Report, str]:
        """Add the run's new failures, and drop only what it shows to be untrue.

        Gives the report as the new file makes it, and a line that tells what changed.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.path.parent, purpose=f"{self.path.name}-"):
            return self._update(known, report, suites)

    def _update(self, known: KnownFailures, report: Report, suites: Collection[str]) -> tuple[Report, str]:
        if self._content() != self._stored:
            raise FormatError(f"{self.path} changed during the run, so it was not updated")
        names = Counter(result.name for result in report.cases)
        replacements = _replacements(self.rules.failures, known, report, suites, names)
        pieces = list(_pieces(self._text))
        failures = [index for index, piece in enumerate(pieces) if "failure" in tomllib.loads(piece)]
        for position, changes in replacements.items():
            pieces[failures[position]] = _edited(pieces[failures[position]], changes)
        text = "".join(_with_versions(pieces, report)).rstrip() + "\n"
        text += "".join(f"\n{table}" for table in _new_tables(report.findings, names))

        with naming(self.path):
            after = KnownFailures(parse_toml(text) if file is self.rules else file for file in known.files)
        write_atomically(self.path, text.replace("\n", "\r\n") if b"\r\n" in self._stored else text)

        dropped = [pattern for changes in replacements.values() for pattern in changes]
        cases = [after.marked(attrs.evolve(case, known=None, surprise=None)) for case in report.cases]
        stale = tuple(pattern for pattern in report.stale if pattern not in dropped)
        change = f"updated {self.path}: {len(report.findings)} added, {len(dropped)} removed or narrowed"
        return attrs.evolve(report, cases=cases, stale=stale), printable(change)

    def _content(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""


def _replacements(
    own: Collection[Failure],
    known: KnownFailures,
    report: Report,
    suites: Collection[str],
    names: Mapping[str, int],
) -> dict[int, dict[str, list[str]]]:
    """For each table, the patterns that are no longer true, each with the names that take its place."""
    index = RuleIndex(own)
    ran: dict[tuple[KnownEntry, str], list[CaseResult]] = defaultdict(list)
    for result in report.cases:
        if result.outcome is not Outcome.SKIPPED:
            for match in index.matches(result):
                ran[match].append(result)

    replacements: dict[int, dict[str, list[str]]] = defaultdict(dict)
    for rule in own:
        for pattern in rule.patterns:
            if is_glob(pattern) and rule.suite and rule.suite not in suites:
                continue  # It may cover cases of that suite which this run has not seen.
            results = ran[rule, pattern]
            still = [result for result in results if result.outcome in rule.outcomes]
            gone = rule.suite in suites and not known.listed[rule, pattern]
            if gone or len(still) < len(results) == known.listed[rule, pattern]:
                replacements[rule.position][pattern] = [_pattern(result, names) for result in still]
    return replacements


def _pattern(result: CaseResult, names: Mapping[str, int]) -> str:
    text = result.name
    if names[result.name] > 1 and result.location:
        text = result.location if "/" in result.location else f"./{result.location}"
    # TOML cannot hold the lone surrogates that stand for bytes in a file name that is not UTF-8.
    return re.sub("[\ud800-\udfff]", "?", glob.escape(text))


def _pieces(text: str) -> Iterator[str]:
    """The top-level keys, then each table with its subtables and the comments that follow it."""
    piece = ""
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        if re.match(r"[ \t]*\[(?:\[|[^.#]*\])", line) and _parses(piece):  # If not, we are inside a value.
            yield piece
            piece = ""
        piece += line
    yield piece


def _parses(text: str) -> bool:
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return False
    return True


def _edited(piece: str, changes: Mapping[str, list[str]]) -> str:
    document = tomlkit.parse(piece)
    table = document["failure"][0]
    if isinstance(table["cases"], str):
        table["cases"] = [str(table["cases"])]
    cases = table["cases"]
    for index in reversed(range(len(cases))):
        if (names := changes.get(str(cases[index]))) is not None:
            for name in reversed(names):
                cases.insert(index + 1, name)
            del cases[index]
    return tomlkit.dumps(document) if cases else _closing_comments(piece)


def _closing_comments(piece: str) -> str:
    """The comments after a table's last key, which introduce the next table."""
    lines = re.findall(r"[^\n]*\n|[^\n]+", piece)
    end = len(lines)
    while lines[end - 1].strip()[:1] in ("", "#") and _parses("".join(lines[: end - 1])):
        end -= 1
    return "".join(lines[end:]).lstrip("\n")


def _with_versions(pieces: list[str], report: Report) -> list[str]:
    versions = tomlkit.inline_table()
    versions.update(recorded_versions(report))
    for index, piece in enumerate(pieces):
        if (recorded := tomllib.loads(piece).get("recorded_with")) is not None:
            if recorded != versions:
                document = tomlkit.parse(piece)
                document["recorded_with"] = versions if index == 0 else dict(versions)
                pieces[index] = tomlkit.dumps(document)
            return pieces
    # Before the comments that touch the first table, which are about that table.
    head = pieces[0] if pieces[0].endswith("\n") or not pieces[0] else pieces[0] + "\n"
    about_table = re.search(r"(?m)(?:^[ \t]*#.*\n)*\Z", head) if len(pieces) > 1 else None
    cut = about_table.start() if about_table else len(head)
    keys = head[:cut].rstrip("\n")
    line = f"recorded_with = {versions.as_string()}\n"
    pieces[0] = f"{keys}\n" * bool(keys) + line + "\n" * (len(pieces) > 1) + head[cut:]
    return pieces


def _new_tables(findings: list[CaseResult], names: Mapping[str, int]) -> Iterator[str]:
    groups: dict[tuple[str, Outcome, str], list[str]] = defaultdict(list)
    for result in findings:
        reason = shortened(printable(result.detail.partition("\n")[0]), 200)
        groups[result.suite, result.outcome, reason].append(_pattern(result, names))
    for (suite, outcome, reason), patterns in groups.items():
        cases = tomlkit.array()
        cases.extend(dict.fromkeys(patterns))
        table = {"suite": suite} if suite else {}
        keys = {**table, "cases": cases.multiline(len(cases) > 1), "outcome": outcome.value, "reason": reason}
        yield f"[[failure]]\n{tomlkit.dumps(keys)}"
