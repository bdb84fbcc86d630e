"""What the parts of the page share."""

import html
from collections import Counter
from collections.abc import Callable, Iterable

from onnxbind._util import printable
from onnxbind.conformance._reports._report import CaseResult, Outcome
from onnxbind.conformance._reports._runs import CaseRow
from onnxbind.testdata_loader import natural_order


def subject_of(case: CaseResult) -> str:
    """The operator that a case tests alone. Older reports do not name it."""
    return case.subject or (case.operators[0] if len(case.operators) == 1 else "")


FACETS: dict[str, Callable[[CaseResult], Iterable[str]]] = {
    "Operator": lambda case: filter(None, [subject_of(case)]),
    "Element type": lambda case: [case.subject_type] if case.subject_type else case.element_types,
    "Opset": lambda case: [] if case.opset is None else [str(case.opset)],
    "Suite": lambda case: [case.suite] if case.suite else [],
}


def text(raw: str) -> str:
    return html.escape(printable(raw, keep_lines=True))


def first_case(row: CaseRow) -> CaseResult:
    return next(case for case in row if case)


def bar(counts: Counter[Outcome]) -> str:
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


def facet_values(row: CaseRow, facet: str) -> list[str]:
    """From every run, as one in which the case crashed may not know them."""
    return list(dict.fromkeys(value for case in row if case for value in FACETS[facet](case)))


def facet_order(value: str) -> tuple[bool, str]:
    """Operators of other domains come last, and opset 9 before 10."""
    return "." in value, natural_order(value.lower())
