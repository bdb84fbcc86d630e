"""A file as it was when it was opened, without its bytes in memory."""

import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from onnxbind._util._paths import FileVersion, StrPath, file_version
from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from onnxbind._util._wire import Source

_LARGEST_IN_MEMORY = 1 << 20  # A process may have thousands of these, and only so many open files.
_LARGEST_COPIED = 64 << 20


class HeldFile:
    """`read` gives the bytes that the file had, or raises. It never gives others.

    The file is kept open, so it may be removed, or replaced by a rename. With `copied`, one that is not too
    large is copied to a nameless temporary file, and may then be overwritten in place as well. Windows can
    neither remove nor replace an open file, so there only the path is kept, as in a process with many
    open files.
    """

    def __init__(self, path: StrPath, *, copied: bool) -> None:
        self.name = os.fsdecode(path)  # As it was given, for messages.
        self.path = self.name if os.path.isabs(self.name) else os.path.join(os.getcwd(), self.name)
        self._content: bytes | None = None
        self._descriptor: int | None = None
        with open(path, "rb") as file:
            self._status = os.fstat(file.fileno())
            self.version = FileVersion.of(self._status)
            if self.version.size <= _LARGEST_IN_MEMORY:
                self._content = file.read()
            elif sys.platform != "win32":
                self._hold(file, copied and not self.is_large)
        self.require_in_place()

    def _hold(self, file: BinaryIO, copied: bool) -> None:
        if file.fileno() > os.sysconf("SC_OPEN_MAX") // 2:  # The program needs some of its own.
            return
        copy = _nameless_copy(file) if copied else None
        self._descriptor = os.dup(file.fileno()) if copy is None else copy
        self._is_copy = copy is not None
        weakref.finalize(self, os.close, self._descriptor)

    @property
    def is_in_memory(self) -> bool:
        return self._content is not None

    @property
    def is_large(self) -> bool:
        """Whether it is too large to be copied."""
        return self.version.size > _LARGEST_COPIED

    @contextmanager
    def opened(self) -> Iterator["Source"]:
        """The bytes, to be read by position. While the file is in place, they are not read whole."""
        from onnxbind._util._wire import Source, open_source

        if self.is_in_memory or not self.is_in_place():
            yield Source(self.read())
            return
        with open_source(self.path) as source:
            yield source
        self.require_in_place()

    def is_in_place(self) -> bool:
        """Whether the path still leads to these bytes."""
        return file_version(self.path) == self.version and not self._is_rewritten()

    def _is_rewritten(self) -> bool:
        """`cp -p` sets the time of the last write back, but cannot set that of the last change."""
        try:
            now = os.stat(self.path)
        except OSError:
            return False
        has_changed = os.path.samestat(now, self._status) and now.st_ctime_ns != self._status.st_ctime_ns
        return has_changed and _other_causes(now) == _other_causes(self._status)

    def require_in_place(self) -> None:
        if not self.is_in_place():
            raise self._changed()

    def read(self) -> bytes:
        if self._content is not None:
            return self._content
        if self._descriptor is None:
            self.require_in_place()
            with open(self.path, "rb") as file:
                content = file.read()
            self.require_in_place()
            return content
        content = _read_from_start(self._descriptor, self.version.size)
        if self._is_copy:
            return content
        if FileVersion.of(os.fstat(self._descriptor)) != self.version or self._is_rewritten():
            raise self._changed()
        return content

    def _changed(self) -> FormatError:
        return FormatError(f"{self.path}: the file has changed since the session was opened")


def _other_causes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_nlink, status.st_uid, status.st_gid


def _nameless_copy(file: BinaryIO) -> int | None:
    """The descriptor of a copy, or None on a device that has no room for temporary files."""
    import shutil
    import tempfile

    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return os.dup(copy.fileno())
    except OSError:
        return None


def _read_from_start(descriptor: int, size: int) -> bytes:
    """Threads and forked processes share the file's position, so this does not use it."""
    content = b""
    while piece := os.pread(descriptor, size - len(content), len(content)):
        content += piece
    return content
