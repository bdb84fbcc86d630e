"""Opening zip files, `.npz` among them, within the limits on what an archive expands to."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from onnxbind import limits
from onnxbind._util import Source, StrPath
from onnxbind.errors import FormatError

# A tensor of zeros shrinks a thousandfold, so only what expands to more than this is held to the ratio.
_RATIO_FREE_BYTES = 256 << 20
_END_RECORDS = (1 << 16) + 128  # The longest comment, and the records before it.


def check_expansion(expanded: int, packed: int) -> None:
    """Raise `FormatError` if an archive of `packed` bytes may not expand to `expanded`."""
    limits.check("archive_bytes", expanded, "the size that the archive expands to")
    if expanded > _RATIO_FREE_BYTES:
        what = f"the archive expands to {expanded} bytes; the ratio to its own size"
        limits.check("archive_ratio", expanded // max(packed, 1), what)


def check_members(count: int) -> None:
    """Raise `FormatError` if an archive may not have `count` members."""
    limits.check("archive_members", count, "the number of members in the archive")


@contextmanager
def open_zip(path: StrPath) -> Iterator[zipfile.ZipFile]:
    """Open a zip file that is within the limits. Damage met in the block becomes a `FormatError`."""
    with open(path, "rb") as file:
        Source(file).refuse_lfs_pointer()
        size = file.seek(0, os.SEEK_END)
        check_members(_claimed_members(file, size))
        try:
            with zipfile.ZipFile(file) as archive:
                _check(archive.infolist(), size)
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
            raise FormatError(f"the zip file is cut short or damaged ({error or 'it ends early'})") from None


def _claimed_members(file: BinaryIO, size: int) -> int:
    """The count in the zip64 end record, if any: zipfile would read the whole directory to tell."""
    file.seek(max(0, size - _END_RECORDS))
    tail = file.read()
    locator = tail.rfind(b"PK\x05\x06") - 20
    record = locator - 56
    if (
        record < 0
        or not tail.startswith(b"PK\x06\x07", locator)
        or not tail.startswith(b"PK\x06\x06", record)
    ):
        return 0
    return int(struct.unpack_from("<Q", tail, record + 32)[0])


def _check(members: list[zipfile.ZipInfo], size: int) -> None:
    check_members(len(members))
    check_expansion(sum(member.file_size for member in members), size)
    for member in members:
        if member.flag_bits & 1:
            raise FormatError(f"{member.filename!r} is encrypted")
        if not 0 <= member.header_offset < size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside it")
        # zipfile expands the other methods a whole block at a time, however large it turns out to be.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{member.filename!r} is compressed by a method other than deflate")
