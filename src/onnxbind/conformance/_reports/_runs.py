"""Several reports: shards merged into runs, and the cases of runs lined up and compared."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import attrs

from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.conformance._settings import Settings, recorded_settings
from onnxbind.errors import FormatError

# One case in each of several runs; None where a run does not have it.
CaseRow: TypeAlias = list[CaseResult | None]


@attrs.frozen
class ReportedRun:
    """The merged `report` of the files `sources`. It is `interrupted` if a shard is among the `missing`."""

    report: Report
    sources: tuple[str, ...]
    missing: tuple[str, ...]


def merge(reports: Iterable[tuple[str, Report]]) -> list[ReportedRun]:
    """Join the reports, given with their file names, that share backend and versions but no case."""
    groups: list[dict[str, Report]] = []
    for source, report in reports:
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


def unlike_settings(one: Report, other: Report) -> list[str]:
    """Each setting that both reports record, with other values."""
    shared = [name for name in one.settings if name in other.settings]
    pairs = [(name, one.settings[name], other.settings[name]) for name in shared]
    return [
        f"{name} is {first} in one and {second} in the other"
        for name, first, second in pairs
        if first != second
    ]


def settings_text(report: Report) -> str:
    """The settings that are not at their defaults."""
    usual = recorded_settings(Settings())
    chosen = {name: value for name, value in report.settings.items() if value != usual.get(name, False)}
    return ", ".join(
        f"{name} {value}" for name, value in chosen.items() if value is not None or name in usual
    )


def _belongs(source: str, report: Report, group: dict[str, Report]) -> bool:
    keys = {case.key for case in report.cases}
    for other_source, other in group.items():
        if _setup(other) != _setup(report) or (report.shard is None) != (other.shard is None):
            return False
        unlike = unlike_settings(other, report)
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
    due, count = max(seen.values()), shards[0][1]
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


CHANGES = ("regressed", "fixed", "changed", "added", "removed")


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
