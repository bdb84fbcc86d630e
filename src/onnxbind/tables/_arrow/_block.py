"""Some rows of a table, on their way to becoming feeds."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._uses import ColumnUses
from onnxbind.typeinfo import Signature
from onnxbind.values import feeds_by_plan

_POSITION = re.compile(r"at \[0\], ")
_ELEMENT = re.compile(r"(.*)\[0(?:, ([0-9]+))?\]")


class Block(NamedTuple):
    """`values` has the columns that feed inputs, and `kept` Arrow arrays.

    `place` names a row for messages.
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

        def checked(start: int, stop: int) -> Any:
            columns = [
                (title, self.values[column][start:stop] if column in self.values else None)
                for column, title in enumerate(self.uses.header)
            ]
            feeds, problems = feeds_by_plan(columns, self.uses.plan, signature, strict)
            if problems:
                raise ValidationError(problems)
            return check(feeds)

        try:
            return checked(start, stop)
        except ValidationError as error:
            failure = error
        while stop - start > 1:
            middle = (start + stop) // 2
            for half in ((start, middle), (middle, stop)):
                try:
                    checked(*half)
                except ValidationError as error:
                    failure, (start, stop) = error, half
                    break
            else:  # Each half is good alone, as when their lists differ in length.
                raise failure.under(f"{self.place(start)} to {self.place(stop - 1)}: ")
        raise ValidationError(self._located(problem, start) for problem in failure.problems)

    def _located(self, problem: Problem, row: int) -> Problem:
        element = _ELEMENT.fullmatch(problem.path)
        name = element[1] if element else problem.path
        column = self.uses.plan.by_name.get(name)
        if element and element[2] and name in self.uses.plan.matrices:
            column = self.uses.plan.matrices[name][int(element[2])]
        subject = name if column is None else f"column {self.uses.header[column]!r}"
        return attrs.evolve(
            problem, path=f"{self.place(row)}, {subject}", note=_POSITION.sub("", problem.note)
        )
