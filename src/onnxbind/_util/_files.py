"""Handling files safely: atomic writes, a folder's lock, and paths that stay inside their folder."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from onnxbind._util._paths import StrPath
from onnxbind.errors import FormatError, OnnxBindError

# Windows opens no folder, and some network file systems flush none.
_CANNOT_FLUSH = (errno.EACCES, errno.EPERM, errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def _sibling(path: Path) -> Path:
    # Readers ignore names that start with a dot, so what a killed writer leaves is never read.
    return path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}.tmp")


@contextmanager
def blamed_on(path: StrPath, temporary: Path) -> Iterator[None]:
    """Make an OSError that names `temporary`, something in it, or no file, name the caller's `path`."""
    try:
        yield
    except OSError as error:
        is_ours = error.filename is None or temporary.name in f"{error.filename} {error.filename2}"
        if error.errno is None or not is_ours:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


@contextmanager
def atomic_write(path: StrPath, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends without an error.

    With `durable`, a power cut during the block leaves a whole file, and one after it leaves the new file.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    if mode is not None and not stat.S_ISREG(mode):  # A pipe or a device cannot be replaced.
        with open(path, "wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    temporary = _sibling(target)
    try:
        with blamed_on(path, temporary):
            with open(temporary, "xb") as file:
                if mode is not None:
                    os.chmod(temporary, stat.S_IMODE(mode))
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, target)
            if durable:
                flush_folder(target.parent)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def flush_folder(folder: Path) -> None:
    """Bring the folder's names to the disk. Until then, a power cut may undo a rename."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_FLUSH:
            raise


def write_atomically(path: StrPath, data: bytes | str) -> None:
    """Replace `path` with `data`; text is written as UTF-8."""
    with atomic_write(path) as file:
        file.write(data.encode() if isinstance(data, str) else data)


@contextmanager
def atomic_directory(path: StrPath) -> Iterator[Path]:
    """Give an empty folder that becomes `path`, whole, when the block ends without an error.

    If another writer has filled a folder there by then, that is left alone, and `OSError` is raised.
    """
    import shutil

    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _sibling(target)
    try:
        with blamed_on(path, temporary):
            temporary.mkdir()
            yield temporary
            temporary.rename(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def refuse_overwriting(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Raise if a file to be written is one that is read, under any of its names."""
    read = {file_identity(path): path for path in inputs if path is not None}
    read.pop(None, None)
    for output in outputs:
        if output is not None and file_identity(output) in read:
            source = os.fspath(read[file_identity(output)])
            raise OnnxBindError(f"{os.fspath(output)}: writing it would overwrite the input {source}")


def file_identity(path: StrPath) -> tuple[int, int] | None:
    """What tells a file or folder from all others, under any of its names."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
        return status.st_dev, status.st_ino
    return None  # A terminal may be both read and written.


def resolve_inside(folder: StrPath, location: str) -> Path:
    """The path of `location`, a relative name read from a file, which must stay inside `folder`."""
    as_windows = PureWindowsPath(location)  # Sees both separators, and drives.
    if not location or "\0" in location:
        raise FormatError(f"{location!r} is not a file name")
    if as_windows.anchor:
        raise FormatError(f"{location!r} is an absolute path; it must stay inside its folder")
    if ".." in as_windows.parts:
        raise FormatError(f"{location!r} uses '..'; it must stay inside its folder")
    root = Path(os.path.realpath(folder))
    resolved = Path(os.path.realpath(root / location))
    if not resolved.is_relative_to(root):
        raise FormatError(f"{location!r} is a link that leads out of its folder")
    return resolved


@contextmanager
def locked(folder: Path, *, purpose: str = "", wait: bool = True) -> Iterator[None]:
    """Hold the folder's lock for that `purpose`.

    Its file is removed, as such folders are kept in repositories.
    """
    from filelock import FileLock, Timeout

    path = folder / f".onnxbind-{purpose[:100]}lock"
    while True:
        with open(path, "ab") as opened:
            lock = FileLock(path)
            try:
                lock.acquire(timeout=-1 if wait else 0)
            except Timeout:
                raise OSError(errno.EBUSY, "another run is writing to this folder", str(folder)) from None
            try:
                # A file that the last writer removed locks nothing.
                if not _is_removed(opened.fileno(), path):
                    try:
                        yield
                    finally:
                        with suppress(OSError):  # Windows does not remove an open file.
                            path.unlink()
                    return
            finally:
                lock.release()


def _is_removed(descriptor: int, path: Path) -> bool:
    try:
        return not os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return True
