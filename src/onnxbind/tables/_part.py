"""A part of a table whose cells have types of their own: every source but CSV."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from onnxbind.typeinfo import ElementType


@attrs.define
class Part(ABC):
    """Some rows. Another part of the same table may have other titles, or have them in another order.

    Attributes:
        place: Names a row for messages.
    """

    titles: Sequence[str]
    rows: int
    place: Callable[[int], str]

    @abstractmethod
    def column(self, place: int) -> Any:
        """A column as it came: an Arrow array or a list."""

    def cells(self, place: int, element_type: ElementType | None) -> Any:
        """A column for an input of that type."""
        return self.column(place)

    @abstractmethod
    def maps(self, span: slice, without: Sequence[str], element_type: ElementType | None) -> list[Any]:
        """Those rows as dicts of values of that type, without the columns of some titles."""

    def has_no_order(self, place: int) -> bool:
        """Whether the column's place among the others is unknown, as that of a partition is."""
        return False


def numbered(start: int, prefix: str = "") -> Callable[[int], str]:
    return lambda row: f"{prefix}row {start + row + 1}"
