"""Some rows of a table, on their way to becoming feeds."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._uses import ColumnUses
from onnxbind.typeinfo import Signature, TensorInfo
from onnxbind.values import FeedChecker, feeds_by_plan, holds_lists


class Block(NamedTuple):
    """Rows that were read together.

    Attributes:
        values: The columns that feed inputs, by their place.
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
                return check(feeds)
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
        problems = list(self._bad_cells(start, signature)) or problems
        raise ValidationError(problems).under(f"{self.place(start)}, ")

    def _bad_cells(self, row: int, signature: Signature) -> Iterator[Problem]:
        """Each cell of a row is judged alone, as a scalar, so that a problem can name its column."""
        constraints = attrs.evolve(signature.constraints, columns={})
        for column, name in self.uses.plan.owners().items():
            cells = self.values[column][row : row + 1]
            element_type = self.uses.types[column]
            if element_type is None or holds_lists(cells):
                continue
            (cell,) = cells.to_pylist() if hasattr(cells, "to_pylist") else cells
            scalar = Signature({name: TensorInfo(element_type, ())}, {}, constraints=constraints)
            try:
                FeedChecker(scalar).check({name: cell})
            except ValidationError as error:
                yield attrs.evolve(error.problems[0], path=f"column {self.uses.header[column]!r}")
