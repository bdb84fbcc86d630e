"""Keeping other writers, in any process, out of a folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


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
