"""Reports as one HTML page that needs no other file. Its script only filters and sorts what is there."""

import base64
import hashlib
import html
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import islice

from onnxbind import __version__
from onnxbind._util import StrPath, atomic_write, printable
from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.conformance._reports._runs import (
    CHANGES,
    CaseRow,
    change,
    is_rerun,
    line_up,
    loaded_reports,
    pass_rate,
    run_labels,
    settings_text,
)
from onnxbind.errors import Problem, ValidationError
from onnxbind.testdata_loader import natural_order

_COLUMNS = ("Element type", "Opset")
_INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
_COMMON_TYPES = ("float", "double", "float16", "bfloat16", *_INTEGERS, "bool", "string")
_LEGEND = {
    "passed": "all pass",
    "partly": "some pass, the rest unsupported",
    "unsupported": "unsupported",
    "wrong": "some wrong",
    "error": "some raise or crash",
}

_BUILT_AT_ONCE = 500


def write_html(
    reports: Report | StrPath | Sequence[Report | StrPath], path: StrPath, *, compare: bool = False
) -> None:
    """Write a report as one HTML page that needs no other file, or several runs side by side.

    Each is a `Report` or its file. With `compare`, two reports are shown as before and after. Two runs of one
    backend always are. Join shards with `merge_reports` first.
    """
    if isinstance(reports, Report | str | os.PathLike):
        reports = [reports]
    runs = loaded_reports(reports, path)
    if not runs:
        raise ValidationError(Problem("reports", "one or more", "none"))
    if compare and len(runs) != 2:
        raise ValidationError(Problem("reports", "two, to compare", str(len(runs))))
    with atomic_write(path) as file:
        file.writelines(f"{part}\n".encode() for part in _page(runs, compare or is_rerun(runs)))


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
    yield from _matrix(reports, labels)
    yield from _rates(rows, labels)
    yield from _cases_section(rows, labels, compare)
    yield f"</main>\n<footer>Made by onnxbind {__version__}. Only “passed” counts as a pass.</footer>"
    yield f"<script>{script}</script>\n</body>\n</html>"


def _urgency(row: CaseRow, compare: bool) -> tuple[bool, int, str]:
    is_regression = compare and change(*row) == "regressed"
    return not is_regression, min(_rank(case) for case in row if case), _first_case(row).name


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
        f'{_bar(counts)}<ul class="tally">{tally}</ul>'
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


def _subject_of(case: CaseResult) -> str:
    """The operator that a case tests alone. Older reports do not name it."""
    return case.subject or (case.operators[0] if len(case.operators) == 1 else "")


_FACETS: dict[str, Callable[[CaseResult], Iterable[str]]] = {
    "Operator": lambda case: filter(None, [_subject_of(case)]),
    "Element type": lambda case: [case.subject_type] if case.subject_type else case.element_types,
    "Opset": lambda case: [] if case.opset is None else [str(case.opset)],
    "Suite": lambda case: [case.suite] if case.suite else [],
}


def text(raw: str) -> str:
    return html.escape(printable(raw, keep_lines=True))


def _first_case(row: CaseRow) -> CaseResult:
    return next(case for case in row if case)


def _bar(counts: Counter[Outcome]) -> str:
    # SVG attributes, as the page's policy allows no style attribute.
    parts, start = [], 0
    for outcome in filter(counts.get, Outcome):
        parts.append(
            f'<rect class="{outcome}" x="{start}" width="{counts[outcome]}" height="1">'
            f"<title>{counts[outcome]} {outcome}</title></rect>"
        )
        start += counts[outcome]
    view = f'viewBox="0 0 {start or 1} 1" preserveAspectRatio="none"'
    return f'<svg class="bar" {view} aria-hidden="true">{"".join(parts)}</svg>'


def _facet_values(row: CaseRow, facet: str) -> list[str]:
    """From every run, as one in which the case crashed may not know them."""
    return list(dict.fromkeys(value for case in row if case for value in _FACETS[facet](case)))


def _facet_order(value: str) -> tuple[bool, str]:
    """Operators of other domains come last, and opset 9 before 10."""
    return "." in value, natural_order(value.lower())


def _matrix(reports: Sequence[Report], labels: Sequence[str]) -> Iterator[str]:
    if not any(_subject_of(case) for report in reports for case in report.cases):
        return
    yield '<section id="matrix"><div class="heading"><h2>Support matrix</h2><div class="tabs scripted">'
    tabs = [f'<button type="button" data-columns="{each}">By {each.lower()}</button>' for each in _COLUMNS]
    yield "".join(tabs)
    yield '</div></div><ul class="tally">'
    yield "".join(f'<li class="{state}">{meaning}</li>' for state, meaning in _LEGEND.items())
    yield '</ul><p class="fact">A cell has the share of cases that pass, and the worst error in ULPs.</p>'
    for run, (report, label) in enumerate(zip(reports, labels, strict=True)):
        for facet in _COLUMNS:
            yield f'<div class="panel matrix" data-run="{run}" data-columns="{facet}" tabindex="0">'
            yield from _table(report, label, facet)
            yield "</div>"
    yield "</section>"


def _table(report: Report, label: str, facet: str) -> Iterator[str]:
    cells: dict[str, dict[str, list[CaseResult]]] = {}
    for case in report.cases:
        operator = _subject_of(case)
        if operator and case.outcome is not Outcome.SKIPPED:
            for column in _FACETS[facet](case):
                cells.setdefault(operator, {}).setdefault(column, []).append(case)
    columns = sorted({column for row in cells.values() for column in row}, key=_column_order)
    titles = "".join(f'<th scope="col">{text(column)}</th>' for column in columns)
    yield f'<table><thead><tr><th scope="col">{label}</th>{titles}</tr></thead><tbody>'
    for operator in sorted(cells, key=_facet_order):
        row = "".join(_cell(cells[operator].get(column, [])) for column in columns)
        yield f'<tr><th scope="row">{text(operator)}</th>{row}</tr>'
    yield "</tbody></table>"


def _column_order(column: str) -> tuple[int, str]:
    place = _COMMON_TYPES.index(column) if column in _COMMON_TYPES else len(_COMMON_TYPES)
    return place, natural_order(column)


def _cell(cases: Sequence[CaseResult]) -> str:
    if not cases:
        return "<td></td>"
    counts = Counter(case.outcome for case in cases)
    passed = counts[Outcome.PASSED]
    if counts[Outcome.WRONG]:
        state = "wrong"
    elif any(outcome.is_failure for outcome in counts):
        state = "error"
    elif passed == len(cases):
        state = "passed"
    else:
        state = "partly" if passed else "unsupported"
    worst = max((case.ulps for case in cases if case.ulps is not None), default=None)
    ulps = ""
    if worst is not None:
        ulps = f"<small>{worst:.0f}</small>" if worst < 1e4 else f"<small>{worst:.0e}</small>"
    title = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    share = f"{passed * 100 // len(cases)}%"
    return f'<td class="{state}"><button type="button" title="{title}">{share}{ulps}</button></td>'


def _rates(rows: list[CaseRow], labels: list[str]) -> Iterator[str]:
    tables: dict[str, dict[str, list[Counter[Outcome]]]] = {}
    for facet in _FACETS:
        for row in rows:
            for value in _facet_values(row, facet):
                columns = tables.setdefault(facet, {}).setdefault(value, [Counter() for _ in labels])
                for counts, case in zip(columns, row, strict=True):
                    if case:
                        counts[case.outcome] += 1
    if not tables:
        return
    yield '<section id="rates"><div class="heading"><h2>Pass rates</h2><div class="tabs scripted">'
    yield "".join(f'<button type="button" data-tab="{facet}">{facet}</button>' for facet in tables)
    yield "</div></div>"
    for facet, groups in tables.items():
        head = "".join(
            f'<th scope="col"><button type="button">{each}</button></th>' for each in [facet, *labels]
        )
        yield f'<div class="panel rates" data-facet="{facet}" tabindex="0">'
        yield f"<table><thead><tr>{head}</tr></thead><tbody>"
        for value in sorted(groups, key=_facet_order):
            cells = "".join(map(_rate_cell, groups[value]))
            yield f'<tr><th scope="row"><button type="button">{text(value)}</button></th>{cells}</tr>'
        yield "</tbody></table></div>"
    yield "</section>"


def _rate_cell(counts: Counter[Outcome]) -> str:
    passed, total = counts[Outcome.PASSED], counts.total()
    if not total:
        return '<td data-rate="2" class="quiet">not run</td>'
    return (
        f'<td data-rate="{passed / total:.6f}"><div>{_bar(counts)}'
        f"<b>{pass_rate(passed, total)}</b> <span>{passed}/{total}</span></div></td>"
    )


def _tags(row: CaseRow, compare: bool) -> list[str]:
    """The filters that show this row."""
    cases = [case for case in (row[1:] if compare else row) if case]
    tags = [case.outcome.value for case in cases]
    tags += ["unexpected" for case in cases if case.is_finding]
    tags += ["surprise" for case in cases if case.surprise is not None]
    if compare:
        tags.append(change(*row))
    elif len({case and case.outcome for case in row}) > 1:
        tags.append("differing")
    return [tag for tag in dict.fromkeys(tags) if tag]


def _cases_section(rows: list[CaseRow], labels: list[str], compare: bool) -> Iterator[str]:
    counts = Counter(tag for row in rows for tag in _tags(row, compare))
    yield '<section id="cases"><div class="heading"><h2>Cases</h2><p id="count" role="status"></p></div>'
    yield '<div class="filters scripted">'
    yield '<input id="search" type="search" aria-label="Search" placeholder="Search names, types, details">'
    yield '<span id="facets"></span>'
    for tag in filter(counts.get, (*CHANGES, "unexpected", "differing", "surprise", *Outcome)):
        colour = f' class="dotted {tag}"' if isinstance(tag, Outcome) else ""
        caption = f"{tag} <b>{counts[tag]}</b>"
        yield f'<button type="button" data-tag="{tag}"{colour} aria-pressed="false">{caption}</button>'
    yield '</div>\n<div class="panel"><div class="list"><div class="line head"><span>Case</span>'
    yield "".join(f"<span>{label if len(labels) > 1 else 'Outcome'}</span>" for label in labels) + "</div>"
    names = Counter(_first_case(row).name for row in rows)
    cases = (_case(row, labels, compare, namesake=names[_first_case(row).name] > 1) for row in rows)
    yield '<div id="shown">'
    yield from islice(cases, _BUILT_AT_ONCE)
    # A browser that runs scripts keeps this as text, which is quick for any number of cases.
    yield '</div><noscript id="rest">'
    yield from cases
    yield "</noscript>"
    yield '<p id="none" hidden>No case matches.</p>' if rows else '<p id="none">The report has no cases.</p>'
    yield '</div></div>\n<button type="button" id="more" hidden></button></section>'


def _case(row: CaseRow, labels: list[str], compare: bool, *, namesake: bool) -> str:
    first = _first_case(row)
    place = " ".join(filter(None, [first.suite, first.location]))
    title = f"<code>{text(first.name)}</code>" + (f" <small>{text(place)}</small>" if namesake else "")
    if compare and (changed := change(*row)):
        title += f' <em class="{changed}">{changed}</em>'
    elif len(row) == 1 and first.detail:
        gist = first.detail.partition("\n")[0][:200]
        title += f' <small class="gist">{text(gist)}</small>'
    outcomes = ",".join(case.outcome if case else "" for case in row)
    operators = list(dict.fromkeys(name for case in row if case for name in case.operators))
    facts = [f"<dt>Folder</dt><dd>{text(first.location)}</dd>"] if first.location else []
    for facet in _FACETS:
        if values := _facet_values(row, facet):
            items = " ".join(f"<i>{text(value)}</i>" for value in values)
            facts.append(f'<dt>{facet}</dt><dd data-facet="{facet}">{items}</dd>')
    if len(operators) > 1:
        facts.append(f"<dt>Uses</dt><dd>{text(', '.join(operators))}</dd>")
    details = [
        _detail(case, label if len(row) > 1 else "") for case, label in zip(row, labels, strict=True) if case
    ]
    return (
        f'<details class="case" data-tags="{",".join(_tags(row, compare))}" data-outcomes="{outcomes}">'
        f'<summary class="line"><span>{title}</span>{"".join(map(_outcome_cell, row))}</summary>'
        f'<div class="body"><dl>{"".join(facts)}</dl>{"".join(details)}</div></details>'
    )


def _outcome_cell(case: CaseResult | None) -> str:
    if case is None:
        return '<span class="quiet">not run</span>'
    mark = " <small>known</small>" if case.known is not None else ""
    mark += " <small>surprise</small>" if case.surprise is not None else ""
    return f'<span class="dotted {case.outcome}">{case.outcome}{mark}</span>'


def _detail(case: CaseResult, label: str) -> str:
    parts = [f"<pre>{text(case.detail)}</pre>"] if case.detail else []
    if case.known is not None:
        parts.append(f"<p>Known failure: {text(case.known)}</p>")
    if case.surprise is not None:
        parts.append(f"<p>Listed as a known failure: {text(case.surprise)}</p>")
    if case.repeat:
        parts.append(f'<pre class="repeat" title="Runs this case again">{text(case.repeat)}</pre>')
    heading = f"<h3>{label}</h3>" if parts and label else ""
    return heading + "".join(parts)
