"""Opening tar files within the limits on what an archive expands to, and noticing when one is not whole."""

import bz2
import gzip
import lzma
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from onnxbind.errors import FormatError
from onnxbind.testdata_loader._archives._zip import check_expansion, check_members

DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_CHUNK = 1 << 20
_PREVIEW = 8 << 20  # Of the file as it is stored: a bomb shows within that, and real weights cost little.
_LARGEST_HEADER = 2 << 20
_BLOCK = tarfile.BLOCKSIZE
_SIZE_FIELD, _TYPE_FIELD = slice(124, 136), 156
_EXTENDED_HEADERS = b"xgXLK"


@contextmanager
def open_tar(path: Path) -> Iterator[tarfile.TarFile]:
    """Open a tar file, to be read once to its end. Damage met in the block becomes a `FormatError`."""
    with open(path, "rb") as file:
        _preview(_Stream(file))
        stream = _Stream(file)
        try:
            yield tarfile.TarFile(fileobj=stream, tarinfo=_BoundedHeader)  # type: ignore[arg-type]
        except FormatError:
            raise
        except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
            raise FormatError(f"the archive is cut short, damaged or not a tar file ({error})") from None
        # tarfile takes a missing or damaged header for the end, which would lose later cases in silence.
        if stream.last_block != bytes(_BLOCK):
            raise FormatError("the archive is cut short or damaged (it has no end mark)")
        while stream.read(_CHUNK):  # The checksum of a compressed stream comes last.
            pass


class _BoundedHeader(tarfile.TarInfo):
    """Refuses a long extended header by its claim, as tarfile would hold it in memory whole."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        # tarfile's source names this method as the one for subclasses to override.
        if self.type in _EXTENDED_HEADERS and not 0 <= self.size <= _LARGEST_HEADER:
            raise FormatError(f"the archive has a header that claims {self.size} bytes")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


class _Stream:
    """What tarfile reads from. It bounds what is expanded."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.packed_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(8)
        file.seek(0)
        self._expanded = next(
            (decompress(file) for magic, decompress in DECOMPRESSORS.items() if start.startswith(magic)), file
        )
        self._position = 0
        self.last_block = b""

    def read(self, size: int) -> bytes:
        if size < 0:
            raise FormatError("the archive is damaged (a size in it is negative)")
        try:
            data: bytes = self._expanded.read(size)
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, "errno", None) is not None:  # The disk's fault, not the archive's.
                raise
            raise FormatError(f"the archive is cut short or damaged ({error})") from None
        self._position += len(data)
        # Against what has been read so far, so that a bomb is stopped early however long it is.
        check_expansion(self._position, self.file.tell())
        self.last_block = data[-_BLOCK:]
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise FormatError("the archive is damaged (its members overlap)")
        while self._position < position and self.read(min(_CHUNK, position - self._position)):
            pass


def _preview(stream: _Stream) -> None:
    """Hold the start of the archive to the limits before any file is made. tarfile is far slower."""
    members = offset = 0
    while stream.file.tell() < _PREVIEW and (chunk := stream.read(_CHUNK)):
        while offset + _BLOCK <= len(chunk):
            header = chunk[offset : offset + _BLOCK]
            size = header[_SIZE_FIELD].strip(b" \0")
            if not size or size.strip(b"01234567"):  # The end, or something for tarfile to judge.
                return
            members += header[_TYPE_FIELD] not in _EXTENDED_HEADERS
            offset += _BLOCK + -(-int(size, 8) // _BLOCK) * _BLOCK
        offset -= len(chunk)
        check_members(members)
        check_expansion(stream.tell() + offset, stream.packed_size)
