"""Tensor bytes that bypass protobuf: those left in the source, and those in external files."""

import mmap
import os
import stat
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from onnxbind._util import Source, StrPath, find_data_file, shortened, string_field
from onnxbind.errors import FormatError

# Random, so that no stored payload can pass for a ticket.
_TICKET_PREFIX = os.urandom(16)
TICKET_SIZE = len(_TICKET_PREFIX) + 8


# OSError's layout must come first, or `__new__` refuses the class when Dask unpickles it.
class MissingExternalData(FileNotFoundError, FormatError):
    """The file that a tensor names is not there."""


def mapped(file: BinaryIO) -> memoryview:
    """A read-only view of a whole file. The mapping ends with the last array that views it."""
    if os.fstat(file.fileno()).st_size == 0:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


class Payloads:
    """Where one decoding finds its tensors' bytes. With `views`, they are not copied."""

    def __init__(
        self, source: Source | None = None, base_dir: StrPath | None = None, *, views: bool = False
    ) -> None:
        self.views = views
        self.has_tickets = False
        self._source = source or Source(b"")
        self._base_dir = base_dir
        self._held: dict[bytes, range | NDArray[np.uint8]] = {}
        self._mappings: dict[str, memoryview] = {}

    def ticket_for(self, payload: range | NDArray[np.uint8]) -> bytes:
        """What stands in `raw_data` for a span of the source, or for bytes that are already decoded."""
        ticket = _TICKET_PREFIX + len(self._held).to_bytes(8)
        self._held[ticket] = payload
        self.has_tickets = True
        return ticket

    def raw(self, raw_data: bytes, size: int) -> NDArray[np.uint8]:
        """The `size` bytes that `raw_data` is, or is the ticket for."""
        payload = self._held.get(raw_data, raw_data) if len(raw_data) == TICKET_SIZE else raw_data
        if len(payload) != size:
            raise FormatError(f"the dims require {size} bytes of data, but the payload has {len(payload)}")
        if isinstance(payload, range):
            return self._read(self._source, payload.start, size)
        return np.frombuffer(bytearray(payload), np.uint8) if isinstance(payload, bytes) else payload

    def external(self, entries: Iterable[Any], size: int) -> NDArray[np.uint8]:
        """The `size` bytes that a tensor's `external_data` points to."""
        settings = {entry.key: string_field(entry.value, "the external data entry") for entry in entries}
        location = settings.get("location", "")
        if not location:
            raise FormatError("the tensor's data is external, but it has no location")
        if self._base_dir is None:
            raise FormatError(f"the tensor's data is in the external file {location!r}; pass base_dir")
        offset, length = _number(settings, "offset"), _number(settings, "length")
        if length not in (0, size):  # Some writers leave the length at 0; the dims say what it is.
            raise FormatError(f"the dims require {size} bytes of data, but the external length is {length}")
        if location in self._mappings:
            return self._read_external(Source(self._mappings[location]), location, offset, size)
        with _open_data_file(self._base_dir, location) as file:
            if self.views:
                self._mappings[location] = mapped(file)
            return self._read_external(Source(self._mappings.get(location, file)), location, offset, size)

    def _read_external(self, source: Source, location: str, offset: int, size: int) -> NDArray[np.uint8]:
        if offset + size > source.size:
            source.refuse_lfs_pointer()
            raise FormatError(
                f"external data {location!r} has {source.size} bytes:"
                f" {size} bytes at offset {offset} run past its end"
            )
        return self._read(source, offset, size)

    def _read(self, source: Source, start: int, size: int) -> NDArray[np.uint8]:
        if self.views:
            return np.frombuffer(source.buffer[start : start + size].toreadonly(), np.uint8)
        data = np.empty(size, np.uint8)
        source.read_into(data.data, start)
        return data


def _open_data_file(folder: StrPath, location: str) -> BinaryIO:
    try:
        path = find_data_file(folder, location)
        if stat.S_ISREG(path.stat().st_mode):
            return open(path, "rb", buffering=0)
    except FormatError as error:
        raise FormatError(f"external data: {error}") from None
    except OSError as error:
        kind = MissingExternalData if isinstance(error, FileNotFoundError) else FormatError
        raise kind(f"external data {shortened(location)!r}: {error.strerror}") from None
    raise FormatError(f"external data {location!r} is not a regular file")


def _number(settings: dict[str, str], key: str) -> int:
    written = settings.get(key, "") or "0"
    if not (written.isascii() and written.isdigit() and len(written) < 20):
        raise FormatError(f"the external data {key} {shortened(written)!r} is not a number of bytes")
    return int(written)
