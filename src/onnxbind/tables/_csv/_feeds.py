"""A whole CSV text, as people save it, read as the feeds of one call."""

from collections.abc import Callable
from typing import Any

from onnxbind.errors import Problem
from onnxbind.tables._csv._cells import CellReader
from onnxbind.tables._csv._rows import CsvChoices, after_lines, find_grid, read_rows
from onnxbind.tables._uses import TableRequest
from onnxbind.values import feeds_by_plan


def feeds_from_csv(
    text: str, request: TableRequest, choices: CsvChoices, note: Callable[[str], None]
) -> tuple[dict[str, Any], list[Problem]]:
    """The feeds, and the cells and columns that do not fit. What stays ambiguous is a `FormatError`."""
    grid = find_grid(text, request.signature, choices.header)
    reader = CellReader(grid, request, choices, note)
    rows = read_rows(after_lines(text, grid.first_line - 1), grid.dialect, grid.first_line)
    values, problems = reader.columns(reader.table_rows(rows, at_end=True))
    plan, failed = reader.uses.plan, {problem.path for problem in problems}
    readable = plan._replace(
        by_name={name: column for name, column in plan.by_name.items() if name not in failed},
        matrices={name: columns for name, columns in plan.matrices.items() if name not in failed},
    )
    columns = [(title, values.get(column)) for column, title in enumerate(grid.header)]
    feeds, others = feeds_by_plan(columns, readable, request.signature, strict=False)
    return feeds, others + problems
