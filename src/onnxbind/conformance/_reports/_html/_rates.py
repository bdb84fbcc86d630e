"""Pass rates by operator, element type, opset and suite."""

from collections import Counter
from collections.abc import Iterator

from onnxbind.conformance._reports._html._markup import FACETS, bar, facet_order, facet_values, text
from onnxbind.conformance._reports._report import Outcome
from onnxbind.conformance._reports._runs import CaseRow, pass_rate


def rates(rows: list[CaseRow], labels: list[str]) -> Iterator[str]:
    tables: dict[str, dict[str, list[Counter[Outcome]]]] = {}
    for facet in FACETS:
        for row in rows:
            for value in facet_values(row, facet):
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
        for value in sorted(groups, key=facet_order):
            cells = "".join(map(_rate_cell, groups[value]))
            yield f'<tr><th scope="row"><button type="button">{text(value)}</button></th>{cells}</tr>'
        yield "</tbody></table></div>"
    yield "</section>"


def _rate_cell(counts: Counter[Outcome]) -> str:
    passed, total = counts[Outcome.PASSED], counts.total()
    if not total:
        return '<td data-rate="2" class="quiet">not run</td>'
    return (
        f'<td data-rate="{passed / total:.6f}"><div>{bar(counts)}'
        f"<b>{pass_rate(passed, total)}</b> <span>{passed}/{total}</span></div></td>"
    )
