"""Reading zip and tar archives, `.npz` among them, within the limits on what an archive expands to.

An archive of cases is unpacked into a temporary folder, which no member can leave. One that is not whole
is refused.
"""

import bz2
import errno
import gzip
import lzma
import os
import posixpath
import shutil
import stat
import struct
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any, BinaryIO

from onnxbind import limits
from onnxbind._util import Source, StrPath, naming, resolve_inside, shortened
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._layout import UNFINISHED_MARK, is_ignored

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_CHUNK = 1 << 20
_DEEPEST = 100
_LONGEST_LINK = 4096
# What the system says of a name that cannot be a file here, as opposed to a full disk.
_NAME_ERRORS = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)

# Kept until the process ends, as paths into them are handed to callers and to other processes.
_unpacked: dict[tuple[str, int, int, int], tuple[Path, tempfile.TemporaryDirectory[str]]] = {}
_lock = threading.Lock()

# A tensor of zeros shrinks a thousandfold, so only what expands to more than this is held to the ratio.
_RATIO_FREE_BYTES = 256 << 20
_END_RECORDS = (1 << 16) + 128  # The longest comment, and the records before it.

DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
}
_PREVIEW = 8 << 20  # Of the file as it is stored: a bomb shows within that, and real weights cost little.
_LARGEST_HEADER = 2 << 20
_BLOCK = tarfile.BLOCKSIZE
_SIZE_FIELD, _TYPE_FIELD = slice(124, 136), 156
_EXTENDED_HEADERS = b"xgXLK"


def archive_stem(name: str) -> str | None:
    """`mnist` for `mnist.tar.gz`; None for a name that is not an archive's."""
    return next((name[: -len(suffix)] for suffix in _SUFFIXES if name.lower().endswith(suffix)), None)


def is_archive(path: Path) -> bool:
    """Whether the file is an archive by its name or, as browsers rename downloads, by its first bytes."""
    return archive_stem(path.name) is not None or _start(path).startswith((b"PK\x03\x04", *DECOMPRESSORS))


def unpacked(archive: Path) -> Path:
    """A folder, named after `archive`, that holds its files until this process ends."""
    status = archive.stat()
    key = (os.path.realpath(archive), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with _lock:
        if key not in _unpacked:
            temporary = tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True)
            stem = (archive_stem(archive.name) or archive.stem).strip(".") or "archive"
            folder = Path(os.path.realpath(temporary.name), stem)
            try:
                with naming(archive):
                    _unpack(archive, _MemberWriter(folder, status.st_size))
            except BaseException:
                temporary.cleanup()
                raise
            _unpacked[key] = folder, temporary
        return _unpacked[key][0]


def _start(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.read(32)


class _MemberWriter:
    """Writes members as plain files. It makes no links, so a later member cannot pass through one."""

    def __init__(self, folder: Path, packed_size: int) -> None:
        folder.mkdir()
        self._folder = folder
        self._packed_size = packed_size
        self._members = 0
        self._bytes = 0
        self._links: dict[str, str] = {}

    def admit(self, name: str, size: int) -> str | None:
        """Count a member and check its name. Gives its place in the folder, or None if it is ignored."""
        self._members += 1
        self._bytes += size
        _check_members(self._members)
        _check_expansion(self._bytes, self._packed_size)
        path = PureWindowsPath(name)  # PowerShell has written zip files with backslashes.
        if path.anchor or ".." in path.parts or "\0" in name:
            resolve_inside(self._folder, name)  # Raises, and says which it is.
        if len(path.parts) > _DEEPEST:
            raise FormatError(f"{shortened(name)!r} lies more than {_DEEPEST} folders deep")
        if not path.parts or any(is_ignored(part) and part != UNFINISHED_MARK for part in path.parts):
            return None
        return "/".join(path.parts)

    def write(self, place: str, source: IO[bytes]) -> None:
        path = self._folder / place
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "wb") as file:
                shutil.copyfileobj(source, file, _CHUNK)
        except OSError as error:
            if error.errno not in _NAME_ERRORS:
                error.filename = error.filename or str(path)  # A full disk should say which disk.
                raise
            raise FormatError(f"{shortened(place)!r} cannot be a file here: {error.strerror}") from None
        self._links.pop(place, None)

    def link(self, place: str, target: str, *, base: str) -> None:
        """Note that `place` stands for `target`, a path from the folder `base` of the archive."""
        resolved = posixpath.normpath(posixpath.join(base, target.replace("\\", "/")))
        if PureWindowsPath(resolved).anchor or resolved.split("/")[0] == ".." or "\0" in resolved:
            raise FormatError(f"{place!r} is a link to {shortened(target)!r}, which is outside the archive")
        self._links[place] = resolved

    def copy_links(self) -> None:
        """Put a copy of each link's target in its place, once no other link leads into that target."""
        for _ in range(_DEEPEST):
            holders = {folder for place in self._links for folder in _folders_above(place)}
            ready = {
                place: target
                for place, target in self._links.items()
                if target not in holders
                and target not in self._links
                and os.path.exists(self._folder / target)
            }
            for place, target in ready.items():
                del self._links[place]
                self._copy(self._folder / target, place)
            if not ready:
                break
        for place in self._links:
            raise FormatError(f"{place!r} is a link that leads in a circle, or to nothing in the archive")

    def _copy(self, source: Path, place: str) -> None:
        for path in [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]:
            name = posixpath.join(place, *path.relative_to(source).parts)
            if self.admit(name, path.stat().st_size):
                with open(path, "rb") as file:
                    self.write(name, file)


def _folders_above(place: str) -> list[str]:
    parts = place.split("/")
    return [".", *("/".join(parts[:count]) for count in range(1, len(parts)))]


def _unpack(archive: Path, writer: _MemberWriter) -> None:
    start = _start(archive)
    Source(start).refuse_lfs_pointer()
    is_zip = start.startswith((b"PK\x03\x04", b"PK\x05\x06"))
    if is_zip or (archive.suffix.lower() == ".zip" and not start.startswith(tuple(DECOMPRESSORS))):
        _unpack_zip(archive, writer)
    else:
        _unpack_tar(archive, writer)
    writer.copy_links()


def _unpack_zip(path: Path, writer: _MemberWriter) -> None:
    with open_zip(path) as archive:
        for member in archive.infolist():
            place = writer.admit(member.filename, member.file_size)
            if place is None or member.filename.endswith(("/", "\\")):
                continue
            with archive.open(member) as source:
                if stat.S_ISLNK(member.external_attr >> 16):
                    target = source.read(_LONGEST_LINK).decode(errors="replace")
                    writer.link(place, target, base=posixpath.dirname(place))
                else:
                    writer.write(place, source)


def _unpack_tar(path: Path, writer: _MemberWriter) -> None:
    with _open_tar(path) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
            place = writer.admit(member.name, max(member.size, 0))
            if place is None:
                continue
            if member.issym() or member.islnk():
                writer.link(place, member.linkname, base=posixpath.dirname(place) if member.issym() else "")
            elif member.isfile() and (source := archive.extractfile(member)):
                writer.write(place, source)


def _check_expansion(expanded: int, packed: int) -> None:
    """Raise `FormatError` if an archive of `packed` bytes may not expand to `expanded`."""
    limits.check("archive_bytes", expanded, "the size that the archive expands to")
    if expanded > _RATIO_FREE_BYTES:
        what = f"the archive expands to {expanded} bytes; the ratio to its own size"
        limits.check("archive_ratio", expanded // max(packed, 1), what)


def _check_members(count: int) -> None:
    """Raise `FormatError` if an archive may not have `count` members."""
    limits.check("archive_members", count, "the number of members in the archive")


@contextmanager
def open_zip(path: StrPath) -> Iterator[zipfile.ZipFile]:
    """Open a zip file that is within the limits. Damage met in the block becomes a `FormatError`."""
    with open(path, "rb") as file:
        Source(file).refuse_lfs_pointer()
        size = file.seek(0, os.SEEK_END)
        _check_members(_claimed_members(file, size))
        try:
            with zipfile.ZipFile(file) as archive:
                _check_zip(archive.infolist(), size)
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


def _check_zip(members: list[zipfile.ZipInfo], size: int) -> None:
    _check_members(len(members))
    _check_expansion(sum(member.file_size for member in members), size)
    for member in members:
        if member.flag_bits & 1:
            raise FormatError(f"{member.filename!r} is encrypted")
        if not 0 <= member.header_offset < size:
            raise zipfile.BadZipFile(f"{member.filename!r} lies outside it")
        # zipfile expands the other methods a whole block at a time, however large it turns out to be.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"{member.filename!r} is compressed by a method other than deflate")


@contextmanager
def _open_tar(path: Path) -> Iterator[tarfile.TarFile]:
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
        _check_expansion(self._position, self.file.tell())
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
            if header[_TYPE_FIELD] not in _EXTENDED_HEADERS:
                members += 1
            offset += _BLOCK + -(-int(size, 8) // _BLOCK) * _BLOCK
        offset -= len(chunk)
        _check_members(members)
        _check_expansion(stream.tell() + offset, stream.packed_size)
