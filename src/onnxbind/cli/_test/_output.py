"""What `onnxbind test` prints. All text from cases and backends passes through `_say`."""

import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import click

from onnxbind._util import and_more, printable, shortened
from onnxbind.conformance import (
    CaseResult,
    KnownFailures,
    Outcome,
    Report,
    SuiteRun,
    recorded_versions,
    settings_text,
)

T = TypeVar("T")

_MOST_ROWS = 12
_MOST_SUBJECTS = 4
_SUBJECT = re.compile(r'''[\w.:]+\(\S*\)|(?<!\w)'[^' ]+'|"[^" ]+"''')  # Add(14), seq(float) or 'Conv'
_NUMBERS = re.compile(r"(?<![\w.:])-?[0-9]+(?:, ?-?[0-9]+)*")


def _say(text: str = "", *, indent: int = 0, colour: str | None = None) -> None:
    line = " " * indent + printable(text)
    click.echo(click.style(line, fg=colour) if colour else line)


def _title(case: CaseResult) -> str:
    return case.location if "/" in case.location else case.name


def show_progress(run: SuiteRun, verbose: bool) -> None:
    """Drive the run, with a line for each case if `verbose`, or else with a bar on a terminal."""
    if verbose or not sys.stderr.isatty():
        for case in run.results(run.entries()):
            if verbose:
                _say(f"{case.outcome:<11} {_title(case)} ({case.seconds:.3f} s)")
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5) as bar:
        task = bar.add_task("listing cases", total=None)
        entries = deque(run.entries())
        bar.update(task, description="starting", total=len(entries))
        passed = failed = 0
        for case in run.results(_drained(entries)):
            passed += case.outcome is Outcome.PASSED
            failed += case.is_finding
            bar.update(task, advance=1, description=f"{passed} passed, {failed} failed")


def _drained(items: deque[T]) -> Iterator[T]:
    while items:
        yield items.popleft()


def show_report(report: Report, known: KnownFailures, verbose: bool) -> None:
    for case in report.cases:
        if case.is_finding or (verbose and case.outcome.is_failure):
            _show_failure(case)
    most = None if verbose else _MOST_ROWS
    noted = (case for case in report.cases if case.outcome is Outcome.PASSED and case.detail)
    _show_list(
        "Notes on cases that passed",
        [
            f"{_title(case)}: {line.removeprefix('note: ')}"
            for case in noted
            for line in case.detail.split("\n")
        ],
        most,
    )
    for outcome in (Outcome.UNSUPPORTED, Outcome.SKIPPED):
        cases = (case for case in report.cases if case.outcome is outcome)
        _show_list(f"{outcome.capitalize()}, by reason", _grouped(cases, most), most)
    failing = [case for case in report.findings if case.outcome in (Outcome.ERROR, Outcome.CRASHED)]
    if len(failing) > 1:
        _show_list("Errors and crashes, by cause", _grouped(failing, most), most)
    surprises = [case for case in report.cases if case.surprise is not None and not case.is_finding]
    _show_list(
        "Surprises: known failures that did not fail so",
        [f"{_title(case)} {_verb(case.outcome)}, but is {case.surprise}" for case in surprises],
        None,
    )
    _show_list("Stale known-failures entries, which match no case", list(report.stale), None)
    if report.findings or surprises:
        _show_version_changes(report, known)
    _show_summary(report)


def _verb(outcome: Outcome) -> str:
    return "passed" if outcome is Outcome.PASSED else f"is {outcome}"


def _show_failure(case: CaseResult) -> None:
    _say(f"{case.outcome.upper()} {_title(case)}", colour="red" if case.is_finding else "yellow")
    for line in case.detail.split("\n"):
        _say(line, indent=2)
    if case.known is not None:
        _say(f"known: {case.known}", indent=2)
    if case.surprise is not None:
        _say(case.surprise, indent=2)
    _say(f"repeat: {case.repeat}", indent=2)
    _say()


def _show_list(heading: str, rows: list[str], most: int | None) -> None:
    if not rows:
        return
    _say(f"{heading}:")
    for row in rows[:most]:
        _say(row, indent=2)
    if most is not None and len(rows) > most:
        _say(and_more(len(rows) - most, "{}; -v shows them all"), indent=2)
    _say()


def _grouped(cases: Iterable[CaseResult], most: int | None) -> list[str]:
    """A row for each reason, the commonest first. Reasons that differ only in names or numbers are one."""
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for case in cases:
        reason = shortened(case.detail.partition("\n")[0], 400)
        groups[_NUMBERS.sub("N", _SUBJECT.sub("...", reason))].append((reason, case.name))
    rows = []
    for pattern, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        subjects = Counter(" ".join(_SUBJECT.findall(reason)) for reason, _ in members)
        if len(subjects) == 1:
            text = f"{shortened(members[0][0], 160)} ({members[0][1]}{', ...' * (len(members) > 1)})"
        else:
            counts = [
                f"{subject} x{count}" for subject, count in subjects.most_common(most and _MOST_SUBJECTS)
            ]
            rest = and_more(len(subjects) - len(counts))
            text = f"{shortened(pattern, 160)} ({', '.join(counts)}{rest})"
        rows.append(f"{len(members):>5}  {text}")
    return rows


def _show_version_changes(report: Report, known: KnownFailures) -> None:
    now = recorded_versions(report)
    changes = [
        f"{key}: {then} then, {now.get(key, 'absent')} now"
        for file in known.files
        for key, then in file.recorded_with.items()
        if now.get(key) != then
    ]
    _show_list("The known failures were recorded with other versions", changes, None)


def _show_summary(report: Report) -> None:
    backend = f"{report.backend} {report.backend_version}".strip()
    session = ", training session" if report.session == "training" else ""
    shard = ", shard {}/{}".format(*report.shard) if report.shard else ""
    versions = ", ".join(f"{package} {version}" for package, version in report.versions.items())
    cases = f"{len(report.cases)} case{'s' * (len(report.cases) != 1)}"
    _say(f"{cases} on {backend}{session}{shard} in {report.seconds:.1f} s ({versions})")
    if settings := settings_text(report):
        _say(f"with {settings}", indent=2)
    known = Counter(case.outcome for case in report.cases if case.known is not None)
    for outcome, count in report.summary.items():
        if count or outcome == Outcome.PASSED:
            excused = known[Outcome(outcome)]
            _say(f"{count:>5} {outcome}" + f" ({excused} known)" * bool(excused), indent=2)
    _say(_verdict(report), colour="green" if report.ok else "red")


def _verdict(report: Report) -> str:
    if report.interrupted:
        return "INTERRUPTED: the report holds only the cases that had ended"
    if findings := len(report.findings):
        return f"FAILED: {findings} unexpected failure{'s' * (findings != 1)}"
    if not report.cases:
        return "FAILED: no case matches"
    return "OK" if report.ok else "FAILED: nothing passed"
