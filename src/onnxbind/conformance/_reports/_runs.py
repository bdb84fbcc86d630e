"""Several reports: shards merged into runs, and the cases of runs lined up and compared."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from onnxbind._util import StrPath, public, refuse_overwriting
from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.conformance._settings import Settings, recorded_settings
from onnxbind.errors import FormatError, Problem, ValidationError

# One case in each of several runs; None where a run does not have it.
CaseRow: TypeAlias = list[CaseResult | None]
CasePair: TypeAlias = tuple[CaseResult | None, CaseResult | None]

CHANGES = ("regressed", "fixed", "changed", "added", "removed")


@attrs.frozen
class ReportedRun:
    """The merged `report` of the files `sources`. It is `interrupted` if a shard is among the `missing`."""

    report: Report
    sources: tuple[str, ...]
    missing: tuple[str, ...]


@public
@attrs.frozen(kw_only=True)
class ReportChanges:
    """How a run differs from an earlier one. `compare_reports` gives it.

    Each kind of change is a list of `(before, after)` pairs of `CaseResult`, with None where a run lacks
    the case.

    Attributes:
        regressed: Cases that passed and do not, or that fail and did not.
        fixed: Cases that pass and did not.
        changed: Cases with any other change of outcome.
        added, removed: Cases that only the later run has, or only the earlier one.
        added_failing: Those of `added` that fail, and are no known failures.
        versions: For each package whose version changed, the earlier one and the later.
        settings: A sentence for each setting in which the runs differ.
        ok: Whether the later run is whole, passed something, and has no `regressed` or `added_failing`.
    """

    regressed: list[CasePair]
    fixed: list[CasePair]
    changed: list[CasePair]
    added: list[CasePair]
    removed: list[CasePair]
    added_failing: list[CasePair]
    versions: Mapping[str, tuple[str, str]]
    settings: list[str]
    ok: bool


def merge_reports(*reports: Report | StrPath) -> Report:
    """Join the shards of one run into one report, as `onnxbind report` does. Each is a `Report` or its file.

    The result is `interrupted` if a shard is missing. Reports of different runs raise `FormatError`.
    """
    if not reports:
        raise ValidationError(Problem("reports", "one or more", "none"))
    first, *others = group_by_run(reports)
    if others:
        cause = "they differ in backend, versions or settings, or hold the same cases"
        raise FormatError(f"{first.sources[0]} and {others[0].sources[0]} are not shards of one run: {cause}")
    return first.report


def compare_reports(before: Report | StrPath, after: Report | StrPath) -> ReportChanges:
    """What changed from a baseline to a later run. Each is a `Report` or its file.

    The result is `ok` when `onnxbind report AFTER --baseline BEFORE` exits with 0.
    """
    before = merge_reports(before)
    after = merge_reports(after)  # A lone shard is no whole run.
    kinds: dict[str, list[CasePair]] = {kind: [] for kind in CHANGES}
    for old, new in line_up([before, after]):
        if kind := change(old, new):
            kinds[kind].append((old, new))
    failing: list[CasePair] = [(old, new) for old, new in kinds["added"] if new and new.is_finding]
    versions = {
        package: (before.versions[package], version)
        for package, version in after.versions.items()
        if before.versions.get(package, version) != version
    }
    is_worse = bool(kinds["regressed"] or failing)
    return ReportChanges(
        **kinds,
        added_failing=failing,
        versions=versions,
        settings=_unlike_settings(before, after),
        ok=not is_worse and not after.interrupted and after.summary["passed"] > 0,
    )


def loaded_reports(reports: Iterable[Report | StrPath], target: StrPath) -> list[Report]:
    """Each report, read from its file where it is one. None of those files may be `target`."""
    reports = list(reports)
    refuse_overwriting([target], [each for each in reports if not isinstance(each, Report)])
    return [each if isinstance(each, Report) else Report.load(each) for each in reports]


def group_by_run(reports: Iterable[Report | StrPath]) -> list[ReportedRun]:
    """Join the reports that share backend and versions but no case."""
    groups: list[dict[str, Report]] = []
    for number, report in enumerate(reports, 1):
        source = f"report {number}"
        if not isinstance(report, Report):
            source = os.fspath(report)
            report = Report.load(source)
        if any(source in group for group in groups):
            raise FormatError(f"{source} is given twice")
        home = next((group for group in groups if _belongs(source, report, group)), None)
        if home is None:
            groups.append({source: report})
        else:
            home[source] = report
    return [_merged(group) for group in groups]


def _setup(report: Report) -> tuple[object, ...]:
    # Python's version decides no outcome, and the machines of one CI run may differ in it.
    versions = {package: version for package, version in report.versions.items() if package != "python"}
    return report.backend, report.backend_version, report.session, versions


def _unlike_settings(one: Report, other: Report) -> list[str]:
    """Each setting that both reports record, with other values."""
    return [
        f"{name} is {value} in one and {other.settings[name]} in the other"
        for name, value in one.settings.items()
        if name in other.settings and other.settings[name] != value
    ]


def settings_text(report: Report) -> str:
    """The settings that are not at their defaults."""
    usual = recorded_settings(Settings())
    chosen = {name: value for name, value in report.settings.items() if value != usual.get(name, False)}
    told = [f"{name} {value}" for name, value in chosen.items() if value is not None or name in usual]
    return ", ".join(told)


def _belongs(source: str, report: Report, group: dict[str, Report]) -> bool:
    keys = {case.key for case in report.cases}
    for other_source, other in group.items():
        if _setup(other) != _setup(report) or (report.shard is None) != (other.shard is None):
            return False
        unlike = _unlike_settings(other, report)
        if unlike and report.shard:
            raise FormatError(f"{other_source} and {source} are not shards of one run: {'; '.join(unlike)}")
        if unlike:
            return False
        shared = next((case for case in other.cases if case.key in keys), None)
        if report.shard and other.shard and (shared or report.shard[1] != other.shard[1]):
            fault = f"both hold {shared.name}" if shared else "their shard counts differ"
            raise FormatError(f"{other_source} and {source} are not shards of one run: {fault}")
        if shared:
            return False
    return True


def _merged(group: dict[str, Report]) -> ReportedRun:
    parts = sorted(group.values(), key=lambda part: part.shard or (0, 0))
    missing = _missing_shards([part.shard for part in parts if part.shard])
    cases = [case for part in parts for case in part.cases]
    report = attrs.evolve(
        parts[0],
        cases=sorted(cases, key=lambda case: case.key) if len(parts) > 1 else cases,
        shard=None,
        interrupted=bool(missing) or any(part.interrupted for part in parts),
        seconds=sum(part.seconds for part in parts),
        stale=tuple(pattern for pattern in parts[0].stale if all(pattern in part.stale for part in parts)),
    )
    return ReportedRun(report, tuple(group), missing)


def _missing_shards(shards: list[tuple[int, int]]) -> tuple[str, ...]:
    """At most ten. Each index is due as often as any other, as several suites may be sharded alike."""
    if not shards:
        return ()
    seen = Counter(index for index, _ in shards)
    due = max(seen.values())
    _, count = shards[0]
    candidates = range(1, min(count, len(shards) + 10) + 1)
    return tuple(f"{index}/{count}" for index in candidates if seen[index] < due)[:10]


def line_up(reports: Sequence[Report]) -> list[CaseRow]:
    """A row for each case of any report.

    A name that no report has twice identifies its case, so that a suite lines up with its exported folder.
    """
    ambiguous = {
        name
        for report in reports
        for name, count in Counter(case.name for case in report.cases).items()
        if count > 1
    }
    rows: dict[object, CaseRow] = {}
    for column, report in enumerate(reports):
        seen: Counter[tuple[str, str, str]] = Counter()
        for case in report.cases:
            seen[case.key] += 1
            key = (case.key, seen[case.key]) if case.name in ambiguous else case.name
            rows.setdefault(key, [None] * len(reports))[column] = case
    return list(rows.values())


def change(before: CaseResult | None, after: CaseResult | None) -> str:
    """`regressed`, `fixed`, `changed` (between outcomes that are no pass), `added`, `removed` or nothing."""
    if before is None or after is None:
        return "added" if after else "removed"
    if before.outcome is after.outcome:
        return ""
    if after.outcome is Outcome.PASSED:
        return "fixed"
    if before.outcome is Outcome.PASSED or (after.outcome.is_failure and not before.outcome.is_failure):
        return "regressed"
    return "changed"


def is_rerun(reports: Sequence[Report]) -> bool:
    """Whether these are two runs of one backend, to be read as before and after."""
    return len({(report.backend, report.session) for report in reports}) == 1 and len(reports) == 2


def run_labels(reports: Sequence[Report]) -> list[str]:
    """A distinct name for each run."""
    labels = [
        " ".join(filter(None, [report.backend, report.backend_version]))
        + ("" if report.session == "inference" else f", {report.session}")
        for report in reports
    ]
    return [
        f"{label} (run {labels[: index + 1].count(label)})" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


def pass_rate(passed: int, total: int) -> str:
    """A percentage, rounded down, so that only a full pass reads as 100%."""
    return f"{passed * 1000 // total / 10:g}%" if total else "no cases"
