"""The row, and the cell, for which the runtime refuses a call. Smaller calls show which they are."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice
from typing import TypeAlias

from onnxbind.errors import ExecutionError, ValidationError
from onnxbind.tables import Block
from onnxbind.typeinfo import Signature

Attempt: TypeAlias = Callable[[Block, int, int], object]


def located(
    error: ExecutionError, block: Block, start: int, stop: int, attempt: Attempt, derived: Signature
) -> str:
    """The message of `error`, which `attempt` raised for these rows, after the place that is at fault.

    Where no good row is near, the constraints of `derived` may still tell the column.
    """

    def failure(part: Block, first: int, end: int) -> ExecutionError | None:
        try:
            attempt(part, first, end)
        except ExecutionError as refusal:
            return refusal
        except ValidationError:  # The cells of two rows may not fit together.
            pass
        return None

    while stop - start > 1:
        middle = (start + stop) // 2
        if found := failure(block, start, middle):
            stop = middle
        elif found := failure(block, middle, stop):
            start = middle
        else:
            return f"{block.place(start)} to {block.place(stop - 1)}: {error}"
        error = found
    column = _column_at_fault(block, start, lambda part, row: failure(part, row, row + 1) is None)
    if column is not None:
        return f"{block.place(start)}, column {block.uses.header[column]!r}: {error}"
    where = [block.place(start), *(problem.path for problem in islice(block.bad_cells(start, derived), 1))]
    return f"{', '.join(where)}: {error}"


def _column_at_fault(block: Block, row: int, works: Callable[[Block, int], bool]) -> int | None:
    """A column whose cell in `row` makes a row fail that works without it."""
    columns = sorted(block.values)
    others = [other for other in (row - 1, row + 1, block.rows - 1) if 0 <= other < block.rows]
    good = next((other for other in others if works(block, other)), None)
    if good is None:
        return None
    counts = range(1, len(columns))
    place = bisect_left(
        counts, True, key=lambda count: works(block.crossed(row, good, set(columns[:count])), 0)
    )
    return None if works(block.crossed(good, row, {columns[place]}), 0) else columns[place]
