"""Reports as one HTML page that needs no other file. Its script only filters and sorts what is there."""

import base64
import hashlib
import html
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files

from onnxbind import __version__
from onnxbind._files import StrPath, atomic_write
from onnxbind._text import printable
from onnxbind.conformance._report import CaseResult, Outcome, Report
from onnxbind.conformance._runs import CHANGES, Row, change, is_rerun, line_up, pass_rate, run_labels
from onnxbind.testdata_loader._layout import natural_order

_FACETS: dict[str, Callable[[CaseResult], Iterable[str]]] = {
    "Operator": lambda case: case.operators,
    "Element type": lambda case: case.element_types,
    "Opset": lambda case: [] if case.opset is None else [str(case.opset)],
    "Suite": lambda case: [case.suite] if case.suite else [],
}


def write_html(reports: Sequence[Report], path: StrPath, *, compare: bool = False) -> None:
    """Write the reports side by side. With `compare`, or for two runs of one backend, as before and after."""
    with atomic_write(path) as file:
        file.writelines(f"{part}\n".encode() for part in _page(reports, compare or is_rerun(reports)))


def _text(text: str) -> str:
    return html.escape(printable(text, keep_lines=True))


def _asset(name: str) -> tuple[str, str]:
    """A style sheet or script, and the source expression that lets it alone apply."""
    content = files(__package__).joinpath(name).read_text(encoding="utf-8")
    return content, f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


def _page(reports: Sequence[Report], compare: bool) -> Iterator[str]:
    labels = [_text(label) for label in run_labels(reports)]
    rows = sorted(line_up(reports), key=lambda row: _urgency(row, compare))
    (style, style_source), (script, script_source) = _asset("_html.css"), _asset("_html.js")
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
    yield from _rates(rows, labels)
    yield from _cases(rows, labels, compare)
    yield f"</main>\n<footer>Made by onnxbind {__version__}. Only “passed” counts as a pass.</footer>"
    yield f"<script>{script}</script>\n</body>\n</html>"


def _urgency(row: Row, compare: bool) -> tuple[bool, int, str]:
    """Regressions first, then failures that are not known, known ones, other misses, and passes."""
    rank = min(
        0 if case.is_finding else 1 if case.outcome.is_failure else 2 if case.outcome != "passed" else 3
        for case in row
        if case
    )
    return not (compare and change(*row) == "regressed"), rank, _first(row).name


def _first(row: Row) -> CaseResult:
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


def _run_card(report: Report, label: str) -> str:
    counts = Counter(case.outcome for case in report.cases)
    passed, total = counts[Outcome.PASSED], len(report.cases)
    tally = "".join(
        f'<li class="{each}"><b>{counts[each]}</b> {each}</li>' for each in Outcome if counts[each]
    )
    known = sum(case.outcome.is_failure for case in report.cases) - len(report.findings)
    surprises = sum(case.surprise is not None for case in report.cases)
    alerts = [
        "Incomplete: the run was interrupted, or a shard is missing." * report.interrupted,
        f"Unexpected failures: {len(report.findings)}" * bool(report.findings),
        "Nothing passed." * (not passed),
    ]
    facts = [
        "Shard {} of {}".format(*report.shard) if report.shard else "",
        f"Known failures: {known}" * bool(known),
        f"Listed as failing, but did not: {surprises}" * bool(surprises),
        f"Stale entries: {', '.join(report.stale)}" * bool(report.stale),
        " · ".join([*map(" ".join, report.versions.items()), f"{report.seconds:.1f} s"]),
    ]
    return (
        f'<article class="run"><h2>{label}</h2>'
        f'<p class="rate"><b>{pass_rate(passed, total)}</b> {passed} of {total} passed</p>'
        f'{_bar(counts)}<ul class="tally">{tally}</ul>'
        + "".join(f'<p class="alert">{alert}</p>' for alert in alerts if alert)
        + "".join(f'<p class="fact">{_text(fact)}</p>' for fact in facts if fact)
        + "</article>"
    )


def _facet_values(row: Row, facet: str) -> list[str]:
    """From every run, as one in which the case crashed may not know them."""
    return list(dict.fromkeys(value for case in row if case for value in _FACETS[facet](case)))


def _rates(rows: list[Row], labels: list[str]) -> Iterator[str]:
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
            yield f'<tr><th scope="row"><button type="button">{_text(value)}</button></th>{cells}</tr>'
        yield "</tbody></table></div>"
    yield "</section>"


def _facet_order(value: str) -> tuple[bool, str]:
    """Operators of other domains come last, and opset 9 before 10."""
    return "." in value, natural_order(value.lower())


def _rate_cell(counts: Counter[Outcome]) -> str:
    passed, total = counts[Outcome.PASSED], counts.total()
    if not total:
        return '<td data-rate="2" class="quiet">not run</td>'
    return (
        f'<td data-rate="{passed / total:.6f}"><div>{_bar(counts)}'
        f"<b>{pass_rate(passed, total)}</b> <span>{passed}/{total}</span></div></td>"
    )


def _tags(row: Row, compare: bool) -> list[str]:
    """The filters that show this row."""
    cases = [case for case in (row[1:] if compare else row) if case]
    tags = [case.outcome.value for case in cases]
    tags += ["unexpected"] * any(case.is_finding for case in cases)
    tags += ["surprise"] * any(case.surprise is not None for case in cases)
    if compare:
        tags.append(change(*row))
    elif len({case and case.outcome for case in row}) > 1:
        tags.append("differing")
    return [tag for tag in dict.fromkeys(tags) if tag]


def _cases(rows: list[Row], labels: list[str], compare: bool) -> Iterator[str]:
    counts = Counter(tag for row in rows for tag in _tags(row, compare))
    yield '<section id="cases"><div class="heading"><h2>Cases</h2><p id="count" role="status"></p></div>'
    yield '<div class="filters scripted">'
    yield '<input id="search" type="search" aria-label="Search" placeholder="Search names, types, details">'
    yield '<button type="button" id="facet" title="Remove this filter" hidden></button>'
    for tag in filter(counts.get, (*CHANGES, "unexpected", "differing", "surprise", *Outcome)):
        colour = f' class="dotted {tag}"' if isinstance(tag, Outcome) else ""
        caption = f"{tag} <b>{counts[tag]}</b>"
        yield f'<button type="button" data-tag="{tag}"{colour} aria-pressed="false">{caption}</button>'
    yield '</div>\n<div class="panel"><div class="list"><div class="line head"><span>Case</span>'
    yield "".join(f"<span>{label if len(labels) > 1 else 'Outcome'}</span>" for label in labels) + "</div>"
    names = Counter(_first(row).name for row in rows)
    yield from (_case(row, labels, compare, namesake=names[_first(row).name] > 1) for row in rows)
    yield '<p id="none" hidden>No case matches.</p>' if rows else '<p id="none">The report has no cases.</p>'
    yield '</div></div>\n<button type="button" id="more" hidden></button></section>'


def _case(row: Row, labels: list[str], compare: bool, *, namesake: bool) -> str:
    first = _first(row)
    place = " ".join(filter(None, [first.suite, first.location]))
    title = f"<code>{_text(first.name)}</code>" + (f" <small>{_text(place)}</small>" if namesake else "")
    if compare and (changed := change(*row)):
        title += f' <em class="{changed}">{changed}</em>'
    elif len(row) == 1:
        title += f' <small class="gist">{_text(first.detail.partition(chr(10))[0][:200])}</small>' * bool(
            first.detail
        )
    facts = [f"<dt>Folder</dt><dd>{_text(first.location)}</dd>" * bool(first.location)]
    for facet in _FACETS:
        if values := _facet_values(row, facet):
            items = " ".join(f"<i>{_text(value)}</i>" for value in values)
            facts.append(f'<dt>{facet}</dt><dd data-facet="{facet}">{items}</dd>')
    details = [
        _detail(case, label if len(row) > 1 else "") for case, label in zip(row, labels, strict=True) if case
    ]
    return (
        f'<details class="case" data-tags="{",".join(_tags(row, compare))}">'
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
    parts = [f"<pre>{_text(case.detail)}</pre>"] if case.detail else []
    if case.known is not None:
        parts.append(f"<p>Known failure: {_text(case.known)}</p>")
    if case.surprise is not None:
        parts.append(f"<p>Listed as a known failure: {_text(case.surprise)}</p>")
    if case.repeat:
        parts.append(f'<pre class="repeat" title="Runs this case again">{_text(case.repeat)}</pre>')
    return f"<h3>{label}</h3>" * bool(parts and label) + "".join(parts)
