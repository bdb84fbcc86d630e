"""Some rows of a table, on their way to becoming feeds."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import attrs
import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._uses import ColumnUses
from onnxbind.typeinfo import Signature, TensorInfo
from onnxbind.values import CanonicalFeeds, FeedChecker, cells_of, coercer, feeds_by_plan


class Block(NamedTuple):
    """Rows that were read together.

    Attributes:
        values: The columns that feed inputs, by their place: numpy arrays, Arrow arrays or lists.
        kept: The columns to copy into the results, as Arrow arrays.
        place: Names a row for messages.
    """

    uses: ColumnUses
    rows: int
    values: Mapping[int, Any]
    kept: list[Any]
    place: Callable[[int], str]

    def feeds(
        self,
        start: int,
        stop: int,
        signature: Signature,
        strict: bool,
        check: Callable[[dict[str, Any]], Any],
    ) -> Any:
        """What `check` makes of the feeds of these rows. An error names the first bad row."""
        columns = [
            (title, self.values[column][start:stop] if column in self.values else None)
            for column, title in enumerate(self.uses.header)
        ]
        try:
            feeds, problems = feeds_by_plan(columns, self.uses.plan, signature, strict)
            if not problems:
                return check(CanonicalFeeds(feeds))
        except ValidationError as error:
            problems = error.problems
        if stop - start > 1:  # The half that holds the bad row raises.
            middle = (start + stop) // 2
            self.feeds(start, middle, signature, strict, check)
            self.feeds(middle, stop, signature, strict, check)
            # Each half is good alone, as when their lists differ in length.
            raise ValidationError(problems).under(f"{self.place(start)} to {self.place(stop - 1)}: ")
        if not self.rows:
            raise ValidationError(problems)
        problems = list(self.bad_cells(start, signature)) or problems
        raise ValidationError(problems).under(f"{self.place(start)}, ")

    def bad_cells(self, row: int, signature: Signature) -> Iterator[Problem]:
        """Each cell of a row is judged alone, as a scalar, so that a problem can name its column."""
        constraints = attrs.evolve(signature.constraints, columns={})
        for column, name in self.uses.plan.owners().items():
            element_type = self.uses.types[column]
            if element_type is None or column in self.uses.lists:
                continue
            (cell,) = cells_of(self.values[column][row : row + 1])
            if cell is None and self.uses.makes_maps:
                continue
            info = TensorInfo(element_type, ())
            checker = FeedChecker(Signature({name: info}, {}, constraints=constraints))
            try:
                checker.check({name: coercer(info, rounds=True)(cell)})
            except ValidationError as error:
                yield attrs.evolve(error.problems[0], path=f"column {self.uses.header[column]!r}")

    def crossed(self, row: int, donor: int, columns: Collection[int]) -> "Block":
        """A block of one row, which has the cells of the row `donor` in `columns`."""
        values = {}
        for column, cells in self.values.items():
            taken = donor if column in columns else row
            values[column] = cells[taken : taken + 1]
        return self._replace(rows=1, values=values)


def one_block(blocks: Sequence[Block]) -> Block:
    """The inputs of a table's blocks, as if they had been read together."""
    blocks = [block for block in blocks if block.rows] or blocks[:1]
    starts = [0, *accumulate(block.rows for block in blocks)]

    def place(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return blocks[number].place(row - starts[number])

    values = {column: _joined([block.values[column] for block in blocks]) for column in blocks[0].values}
    return Block(blocks[0].uses, starts[-1], values, [], place)


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    if all(hasattr(part, "type") and part.type == parts[0].type for part in parts):
        from onnxbind.tables._arrow import concatenated

        return concatenated(parts)
    return [item for part in parts for item in cells_of(part)]
