"""Values by name and by position."""

from typing import Any


class NamedValues(dict[str, Any]):
    """A `dict` of names to values in signature order, which can also be addressed by position.

    It holds the values that it is given and copies nothing.
    """

    __slots__ = ()

    def at(self, index: int) -> Any:
        """The value at a position; a negative one counts from the end."""
        return self[self._name_at(index)]

    def set_at(self, index: int, value: Any) -> None:
        """Replace the value at a position, keeping its name and the order."""
        self[self._name_at(index)] = value

    def copy(self) -> "NamedValues":
        """A new `NamedValues` that holds the same values."""
        return NamedValues(self)

    def _name_at(self, index: int) -> str:
        try:
            return list(self)[index]
        except IndexError:
            raise IndexError(f"no value at position {index}: there are {len(self)}") from None
