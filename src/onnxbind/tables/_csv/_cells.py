"""A column of CSV cells, as one run of UTF-8 bytes and the place at which each cell starts."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import count
from typing import Any

import attrs
import numpy as np

from onnxbind.tables._csv._marking import CELL_END
from onnxbind.values import Array

_LONGEST_SHORT_CELL = 64  # Bytes.
PADDING = bytes(_LONGEST_SHORT_CELL)
_FIRST_BYTES = np.tri(_LONGEST_SHORT_CELL + 1, _LONGEST_SHORT_CELL, -1, bool)  # A mask for each length.


@attrs.frozen
class Cells:
    """Arrow lays text out in the same way. `offsets` has one more item than there are cells."""

    data: bytes
    offsets: Array

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Cells":
        cells = [text.encode() for text in texts]
        return cls(b"".join(cells), np.cumsum([0, *map(len, cells)]))

    @classmethod
    def gathered(cls, source: bytes, starts: Array, lengths: Array) -> "Cells":
        """The cells at those places of a text that ends in `PADDING`."""
        offsets = np.zeros(len(starts) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        width = int(lengths.max(initial=1))
        if width > _LONGEST_SHORT_CELL:
            spans = map(slice, starts.tolist(), (starts + lengths).tolist())
            return cls(b"".join(map(source.__getitem__, spans)), offsets)
        # Each cell is copied as if it were the longest, and then cut to its own length.
        windows = np.ndarray(len(source) - width + 1, f"V{width}", source, strides=(1,))
        is_own = _FIRST_BYTES[:, :width].take(lengths, axis=0)
        return cls(windows[starts].view(np.uint8)[is_own.ravel()].tobytes(), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def taken(self, chosen: Array) -> "Cells":
        if chosen.all():
            return self
        return Cells.gathered(self.data + PADDING, self.offsets[:-1][chosen], np.diff(self.offsets)[chosen])

    def joined(self) -> bytes:
        """The cells, each after a `CELL_END`."""
        return np.insert(np.frombuffer(self.data, np.uint8), self.offsets[:-1], ord(CELL_END)).tobytes()

    def distinct(self) -> tuple[list[str], Array]:
        """Each text once, in order, and for each cell the number of its text."""
        if sys.modules.get("pyarrow") is not None:  # The same result, several times sooner.
            encoded = self.to_arrow().dictionary_encode()
            return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
        cells = self.joined().split(CELL_END)[1:]
        numbers: dict[bytes, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(numbers.__getitem__, cells), np.intp, len(cells))
        return list(map(bytes.decode, numbers)), codes

    def consist_of(self, alphabet: bytes) -> Array:
        """Which cells have these bytes alone, and at least one."""
        found = np.asarray(self.offsets[1:] > self.offsets[:-1])
        if self.data.translate(None, alphabet):
            others = np.flatnonzero(~np.isin(np.frombuffer(self.data, np.uint8), list(alphabet)))
            found[np.searchsorted(self.offsets, others, side="right") - 1] = False
        return found

    def parsed(self, kind: type[int] | type[float]) -> Array:
        """The numbers that the cells spell as Python does. Raises `ValueError` or `OverflowError`."""
        dtype = np.dtype(np.int64 if kind is int else np.float64)
        if sys.modules.get("pyarrow") is None:
            return np.fromiter(map(kind, self.joined().split(CELL_END)[1:]), dtype, len(self))
        numbers = self.to_arrow().cast(dtype.name)  # The same numbers, several times sooner.
        return np.frombuffer(numbers.buffers()[1], dtype, len(self))

    def to_arrow(self) -> Any:
        from onnxbind.tables._arrow import text_array

        return text_array(self.data, self.offsets)
