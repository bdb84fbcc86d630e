"""Unpacking zip and tar archives into a temporary folder, which no member can leave."""

import errno
import os
import posixpath
import shutil
import stat
import tempfile
import threading
from pathlib import Path, PureWindowsPath
from typing import IO

from onnxbind._util import Source, naming, resolve_inside, shortened
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._archives._tar import DECOMPRESSORS, open_tar
from onnxbind.testdata_loader._archives._zip import check_expansion, check_members, open_zip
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
        check_members(self._members)
        check_expansion(self._bytes, self._packed_size)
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
    with open_tar(path) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header.
            place = writer.admit(member.name, max(member.size, 0))
            if place is None:
                continue
            if member.issym() or member.islnk():
                writer.link(place, member.linkname, base=posixpath.dirname(place) if member.issym() else "")
            elif member.isfile() and (source := archive.extractfile(member)):
                writer.write(place, source)
