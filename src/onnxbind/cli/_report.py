"""`onnxbind report`: merge the JSON reports of shards, and compare runs and backends."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxbind._util import and_more, printable, refuse_overwriting, shortened

if TYPE_CHECKING:
    from onnxbind.conformance import CaseResult, ReportChanges, ReportedRun

_FILE = click.Path(dir_okay=False, path_type=Path)
_LONGEST_LIST = 20


@click.command("report")
@click.argument("reports", metavar="REPORT...", nargs=-1, required=True, type=_FILE)
@click.option(
    "--baseline",
    multiple=True,
    type=_FILE,
    help="An earlier run to compare with. Repeat it for each of that run's shards.",
)
@click.option("--json", "json_path", type=_FILE, help="Write the merged report as JSON.")
@click.option("--junit", type=_FILE, help="Write the merged report as JUnit XML.")
@click.option("--html", type=_FILE, help="Write one page that shows every run side by side.")
@click.pass_context
def command(
    ctx: click.Context,
    reports: tuple[Path, ...],
    baseline: tuple[Path, ...],
    json_path: Path | None,
    junit: Path | None,
    html: Path | None,
) -> None:
    """Merge and compare reports that 'onnxbind test --json' wrote.

    Shards of one run are merged. Two runs of one backend, the older first, are compared, as is any run
    with --baseline: the exit status is then 1 if a case regressed or a new one fails. Otherwise it is 1
    if a run has a failure that is not known, passed nothing, or lacks a shard.

    \b
    Example:
      onnxbind report shard-*.json --json all.json --junit all.xml
      onnxbind report today.json --baseline yesterday.json
      onnxbind report onnxruntime.json openvino.json --html scoreboard.html
    """
    from onnxbind.conformance import compare_reports, group_by_run, is_rerun, write_html, write_junit

    for flag, path in {"--junit": junit, "--html": html}.items():
        if (
            path and path.suffix == ".json"
        ):  # A forgotten file name in `--html *.json` must not cost a report.
            raise click.UsageError(f"{flag} would write over {path}, which seems to be a JSON report.")
    refuse_overwriting([json_path, junit, html], [*reports, *baseline])
    runs = group_by_run(reports)
    for flag, given in {"--baseline": baseline, "--json": json_path, "--junit": junit}.items():
        if given:
            _require_one(runs, flag)
    if baseline:
        runs = [_require_one(group_by_run(baseline), "--baseline"), *runs]
    merged = [run.report for run in runs]
    compare = bool(baseline) or is_rerun(merged)
    if json_path:
        merged[-1].save(json_path)
    if junit:
        write_junit(merged[-1], junit)
    if html:
        write_html(merged, html, compare=compare)
    _show_summaries(runs)
    if compare:
        changes = compare_reports(*merged)
        _show_changes(changes)
        ok = changes.ok
    else:
        ok = all(report.ok for report in merged)
        if len(merged) == 1:
            _show_cases("Unexpected failures", [(None, case) for case in merged[0].findings], full=True)
    ctx.exit(0 if ok else 1)


def _require_one(runs: list[ReportedRun], flag: str) -> ReportedRun:
    if len(runs) > 1:
        raise click.UsageError(
            f"{flag} needs the reports of one run, but {runs[0].sources[0]} and {runs[1].sources[0]} differ "
            "in backend, versions or settings, or hold the same cases."
        )
    return runs[0]


def _say(text: str, colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def _show_summaries(runs: list[ReportedRun]) -> None:
    from onnxbind.conformance import pass_rate, run_labels, settings_text

    for run, label in zip(runs, run_labels([run.report for run in runs]), strict=True):
        counts, total = run.report.summary, len(run.report.cases)
        passed = counts.pop("passed")
        others = "".join(f", {count} {outcome}" for outcome, count in counts.items() if count)
        _say(f"{label}: {passed} of {total} passed ({pass_rate(passed, total)}){others}")
        _say(f"  from {shortened(', '.join(run.sources), 200)}")
        if settings := settings_text(run.report):
            _say(f"  with {settings}")
        if run.missing:
            _say(f"  incomplete: no report of shard {', '.join(run.missing)}", "red")
        elif run.report.interrupted:
            _say("  incomplete: the run was interrupted", "red")
        if len(runs) > 1 and run.report.findings:
            _say(f"  unexpected failures: {len(run.report.findings)}")


def _show_changes(changes: ReportChanges) -> None:
    from onnxbind.conformance import CHANGES

    for package, (before, after) in changes.versions.items():
        _say(f"{package} went from {before} to {after}")
    for difference in changes.settings:
        _say(f"the runs differ: {difference}", "yellow")
    for kind in CHANGES:
        _show_cases(kind.capitalize(), getattr(changes, kind), full=kind == "regressed")
    _show_cases("Added and failing", changes.added_failing, full=True)
    _say("")
    _say(", ".join(f"{len(getattr(changes, kind))} {kind}" for kind in CHANGES))


def _show_cases(
    title: str, pairs: Sequence[tuple[CaseResult | None, CaseResult | None]], *, full: bool
) -> None:
    """A list of cases, before and after. In `full` it is not cut, and has details and commands."""
    if not pairs:
        return
    _say("")
    _say(f"{title} ({len(pairs)})", "red" if full else None)
    for pair in pairs if full else pairs[:_LONGEST_LIST]:
        cases = [case for case in pair if case]
        latest = cases[-1]
        place = f" ({latest.location})" if latest.location not in ("", latest.name) else ""
        _say(f"  {latest.name}{place}: {' -> '.join(case.outcome for case in cases)}")
        if full:
            for line in latest.detail.splitlines():
                _say(f"    {line}")
            if latest.repeat:
                _say(f"    repeat: {latest.repeat}")
    if not full and len(pairs) > _LONGEST_LIST:
        _say(and_more(len(pairs) - _LONGEST_LIST, "  {}, which --html lists"))
