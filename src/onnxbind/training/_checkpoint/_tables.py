"""Reading flatbuffer tables from a file that may be damaged.

The flatbuffers package checks no bounds when it reads, and needs the whole file in memory.
"""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind._util import Source
from onnxbind.errors import FormatError


class CheckedSource:
    """Checks every read against the size of the file.

    Many offsets may point at one large item, so the total that may be read is bounded too.
    """

    def __init__(self, source: Source) -> None:
        source.refuse_lfs_pointer()
        self._source = source
        self.size = source.size
        # Writers share vtables and names, so sound files are read more than once over.
        self._budget = 4 * self.size + (1 << 20)

    def require(self, position: int, length: int) -> None:
        if position < 0 or position + length > self.size:
            raise FormatError(
                f"the file is cut short or damaged: it has {self.size} bytes, "
                f"but refers to {length} at offset {position}"
            )

    def _spend(self, position: int, length: int) -> None:
        self.require(position, length)
        self._budget -= length
        if self._budget < 0:
            raise FormatError("the file is damaged: it refers to the same bytes again and again")

    def read(self, position: int, length: int) -> bytes:
        self._spend(position, length)
        return bytes(self._source.read(position, position + length))

    def array(self, position: int, length: int) -> NDArray[np.uint8]:
        """Like `read`, but straight into a new array."""
        self._spend(position, length)
        data = np.empty(length, np.uint8)
        self._source.read_into(data.data, position)
        return data

    def scalar(self, position: int, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(position, struct.calcsize(f"<{code}")))[0]

    def follow(self, position: int) -> int:
        """Where the offset that is stored at `position` points."""
        offset: int = self.scalar(position, "I")
        if offset == 0 or (position + offset) % 4:
            raise FormatError(f"the file is damaged: the offset at byte {position} points at no item")
        return position + offset

    def string(self, position: int) -> bytes:
        data = self.read(position + 4, self.scalar(position, "I") + 1)
        if data[-1]:
            raise FormatError(f"the file is damaged: the string at byte {position} has no end")
        return data[:-1]


class Table:
    """One table, whose fields are asked for by slot."""

    _MOST_SLOTS = 8  # More than any table of a checkpoint has.

    def __init__(self, source: CheckedSource, position: int) -> None:
        self.source = source
        self._position = position
        vtable = position - source.scalar(position, "i")
        vtable_size, self._size = struct.unpack("<HH", source.read(vtable, 4))
        if vtable % 2 or vtable_size % 2 or vtable_size < 4:
            raise FormatError(f"the file is damaged: the table at byte {position} has no layout")
        source.require(vtable, vtable_size)
        source.require(position, self._size)
        slots = min(vtable_size // 2 - 2, self._MOST_SLOTS)
        self._fields: tuple[int, ...] = struct.unpack(f"<{slots}H", source.read(vtable + 4, 2 * slots))

    def _field(self, slot: int, size: int) -> int | None:
        offset = self._fields[slot] if slot < len(self._fields) else 0
        if offset and not 4 <= offset <= self._size - size:
            raise FormatError(f"the file is damaged: a field lies outside the table at byte {self._position}")
        return self._position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._field(slot, 4)
        return None if position is None else self.source.follow(position)

    def scalar(self, slot: int, code: str, default: float = 0) -> Any:
        """The number in `slot`; `code` is its type, as `struct` spells it."""
        position = self._field(slot, struct.calcsize(f"<{code}"))
        return default if position is None else self.source.scalar(position, code)

    def text(self, slot: int) -> str | None:
        position = self._target(slot)
        try:
            return None if position is None else self.source.string(position).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the file is damaged: the text at byte {position} is not UTF-8") from None

    def table(self, slot: int) -> "Table | None":
        position = self._target(slot)
        return None if position is None else Table(self.source, position)

    def vector(self, slot: int, item_size: int) -> tuple[int, int]:
        """Where the items of a vector start, and how many there are."""
        position = self._target(slot)
        if position is None:
            return 0, 0
        count = self.source.scalar(position, "I")
        self.source.require(position + 4, count * item_size)
        return position + 4, count

    def tables(self, slot: int) -> Iterator["Table"]:
        return (Table(self.source, position) for position in self._items(slot))

    def strings(self, slot: int) -> Iterator[bytes]:
        return map(self.source.string, self._items(slot))

    def _items(self, slot: int) -> Iterator[int]:
        start, count = self.vector(slot, 4)
        return (self.source.follow(start + 4 * index) for index in range(count))
