"""The list of cases, with its filters."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from onnxbind.conformance._reports._html._markup import FACETS, facet_values, first_case, text
from onnxbind.conformance._reports._report import CaseResult, Outcome
from onnxbind.conformance._reports._runs import CHANGES, CaseRow, change

_BUILT_AT_ONCE = 500


def _tags(row: CaseRow, compare: bool) -> list[str]:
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


def cases_section(rows: list[CaseRow], labels: list[str], compare: bool) -> Iterator[str]:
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
    names = Counter(first_case(row).name for row in rows)
    cases = (_case(row, labels, compare, namesake=names[first_case(row).name] > 1) for row in rows)
    yield '<div id="shown">'
    yield from islice(cases, _BUILT_AT_ONCE)
    # A browser that runs scripts keeps this as text, which is quick for any number of cases.
    yield '</div><noscript id="rest">'
    yield from cases
    yield "</noscript>"
    yield '<p id="none" hidden>No case matches.</p>' if rows else '<p id="none">The report has no cases.</p>'
    yield '</div></div>\n<button type="button" id="more" hidden></button></section>'


def _case(row: CaseRow, labels: list[str], compare: bool, *, namesake: bool) -> str:
    first = first_case(row)
    place = " ".join(filter(None, [first.suite, first.location]))
    title = f"<code>{text(first.name)}</code>" + (f" <small>{text(place)}</small>" if namesake else "")
    if compare and (changed := change(*row)):
        title += f' <em class="{changed}">{changed}</em>'
    elif len(row) == 1:
        title += f' <small class="gist">{text(first.detail.partition(chr(10))[0][:200])}</small>' * bool(
            first.detail
        )
    outcomes = ",".join(case.outcome if case else "" for case in row)
    operators = list(dict.fromkeys(name for case in row if case for name in case.operators))
    facts = [f"<dt>Folder</dt><dd>{text(first.location)}</dd>" * bool(first.location)]
    for facet in FACETS:
        if values := facet_values(row, facet):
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
    return f"<h3>{label}</h3>" * bool(parts and label) + "".join(parts)
