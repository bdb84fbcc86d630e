"""Reports as one HTML page that needs no other file. Its script only filters and sorts what is there."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.resources import files

from onnxbind import __version__
from onnxbind._util import StrPath, atomic_write
from onnxbind.conformance._reports._html._cases import cases_section
from onnxbind.conformance._reports._html._markup import bar, first_case, text
from onnxbind.conformance._reports._html._matrix import matrix
from onnxbind.conformance._reports._html._rates import rates
from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.conformance._reports._runs import (
    CHANGES,
    CaseRow,
    change,
    is_rerun,
    line_up,
    pass_rate,
    run_labels,
    settings_text,
)
from onnxbind.errors import Problem, ValidationError


def write_html(reports: Report | Sequence[Report], path: StrPath, *, compare: bool = False) -> None:
    """Write a report as one HTML page that needs no other file, or several runs side by side.

    With `compare`, two reports are shown as before and after. Two runs of one backend always are.
    """
    if isinstance(reports, Report):
        reports = [reports]
    if compare and len(reports) != 2:
        raise ValidationError(Problem("reports", "two, to compare", str(len(reports))))
    with atomic_write(path) as file:
        file.writelines(f"{part}\n".encode() for part in _page(reports, compare or is_rerun(reports)))


def _asset(name: str) -> tuple[str, str]:
    """A style sheet or script, and the source expression that lets it alone apply."""
    content = files(__package__).joinpath(name).read_text(encoding="utf-8")
    return content, f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def _page(reports: Sequence[Report], compare: bool) -> Iterator[str]:
    labels = [text(label) for label in run_labels(reports)]
    rows = sorted(line_up(reports), key=lambda row: _urgency(row, compare))
    (style, style_source), (script, script_source) = _asset("_page.css"), _asset("_page.js")
    yield '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    policy = f"default-src 'none'; style-src {style_source}; script-src {script_source}"
    yield f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    yield f"<title>ONNX conformance: {', '.join(labels)}</title>\n<style>{style}</style>\n</head>\n<body>"
    yield "<header><h1>ONNX conformance</h1>"
    if compare:
        changes = Counter(change(*row) for row in rows)
        told = [f'<em class="{kind}">{changes[kind]} {kind}</em>' for kind in CHANGES if changes[kind]]
        yield f"<p>From {labels[0]} to {labels[1]}: {' '.join(told) or 'no outcome changed'}</p>"
    yield '</header>\n<main>\n<section class="runs" aria-label="Summary">'
    yield from map(_run_card, reports, labels)
    yield "</section>"
    if len(labels) > 1:
        options = "".join(f'<option value="{run}">{label}</option>' for run, label in enumerate(labels))
        yield '<label id="runs" class="scripted">Runtime <select id="run"><option value="">All</option>'
        yield f"{options}</select></label>"
    yield from matrix(reports, labels)
    yield from rates(rows, labels)
    yield from cases_section(rows, labels, compare)
    yield f"</main>\n<footer>Made by onnxbind {__version__}. Only “passed” counts as a pass.</footer>"
    yield f"<script>{script}</script>\n</body>\n</html>"


def _urgency(row: CaseRow, compare: bool) -> tuple[bool, int, str]:
    is_regression = compare and change(*row) == "regressed"
    return not is_regression, min(_rank(case) for case in row if case), first_case(row).name


def _rank(case: CaseResult) -> int:
    """Failures that are not known come first, then known ones, other misses, and passes."""
    if case.is_finding:
        return 0
    if case.outcome.is_failure:
        return 1
    return 3 if case.outcome is Outcome.PASSED else 2


def _run_card(report: Report, label: str) -> str:
    counts = Counter(case.outcome for case in report.cases)
    passed, total = counts[Outcome.PASSED], len(report.cases)
    tally = "".join(
        f'<li class="{each}"><b>{counts[each]}</b> {each}</li>' for each in Outcome if counts[each]
    )
    return (
        f'<article class="run"><h2>{label}</h2>'
        f'<p class="rate"><b>{pass_rate(passed, total)}</b> {passed} of {total} passed</p>'
        f'{bar(counts)}<ul class="tally">{tally}</ul>'
        + "".join(f'<p class="alert">{alert}</p>' for alert in _alerts(report))
        + "".join(f'<p class="fact">{text(fact)}</p>' for fact in _facts(report))
        + "</article>"
    )


def _alerts(report: Report) -> Iterator[str]:
    if report.interrupted:
        yield "Incomplete: the run was interrupted, or a shard is missing."
    if report.findings:
        yield f"Unexpected failures: {len(report.findings)}"
    if not report.summary["passed"]:
        yield "Nothing passed."


def _facts(report: Report) -> Iterator[str]:
    facts = {
        "Settings": settings_text(report),
        "Known failures": sum(case.outcome.is_failure for case in report.cases) - len(report.findings),
        "Listed as failing, but did not": sum(case.surprise is not None for case in report.cases),
        "Stale entries": ", ".join(report.stale),
    }
    if report.shard:
        yield "Shard {} of {}".format(*report.shard)
    yield from (f"{title}: {fact}" for title, fact in facts.items() if fact)
    yield " · ".join([*map(" ".join, report.versions.items()), f"{report.seconds:.1f} s"])
