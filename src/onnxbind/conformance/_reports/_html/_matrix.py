"""The support matrix: each operator by element type and by opset, from cases with one operator."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxbind.conformance._reports._html._markup import FACETS, facet_order, subject_of, text
from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.testdata_loader import natural_order

_COLUMNS = ("Element type", "Opset")
_COMMON_TYPES = (
    "float",
    "double",
    "float16",
    "bfloat16",
    "int64",
    "int32",
    "int16",
    "int8",
    "uint64",
    "uint32",
    "uint16",
    "uint8",
    "bool",
    "string",
)
_LEGEND = {
    "passed": "all pass",
    "partly": "some pass, the rest unsupported",
    "unsupported": "unsupported",
    "wrong": "some wrong",
    "error": "some raise or crash",
}


def matrix(reports: Sequence[Report], labels: Sequence[str]) -> Iterator[str]:
    if not any(subject_of(case) for report in reports for case in report.cases):
        return
    yield '<section id="matrix"><div class="heading"><h2>Support matrix</h2><div class="tabs scripted">'
    yield "".join(
        f'<button type="button" data-columns="{facet}">By {facet.lower()}</button>' for facet in _COLUMNS
    )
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
        for column in FACETS[facet](case) if subject_of(case) and case.outcome is not Outcome.SKIPPED else ():
            cells.setdefault(subject_of(case), {}).setdefault(column, []).append(case)
    columns = sorted({column for row in cells.values() for column in row}, key=_column_order)
    titles = "".join(f'<th scope="col">{text(column)}</th>' for column in columns)
    yield f'<table><thead><tr><th scope="col">{label}</th>{titles}</tr></thead><tbody>'
    for operator in sorted(cells, key=facet_order):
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
    else:
        state = "passed" if passed == len(cases) else "partly" if passed else "unsupported"
    worst = max((case.ulps for case in cases if case.ulps is not None), default=None)
    ulps = (
        ""
        if worst is None
        else f"<small>{worst:.0f}</small>"
        if worst < 1e4
        else f"<small>{worst:.0e}</small>"
    )
    title = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    share = f"{passed * 100 // len(cases)}%"
    return f'<td class="{state}"><button type="button" title="{title}">{share}{ulps}</button></td>'
