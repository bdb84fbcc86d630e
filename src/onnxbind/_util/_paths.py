"""Naming a file in an error, and telling one version of a file from the next."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from onnxbind.errors import FormatError

StrPath: TypeAlias = str | os.PathLike[str]


@contextmanager
def naming(source: StrPath) -> Iterator[None]:
    """Put `source` before the message of a `FormatError` raised in the block."""
    try:
        yield
    except FormatError as error:
        raise type(error)(f"{os.fspath(source)}: {error}") from None


class FileVersion(NamedTuple):
    """What changes when a file is replaced or written to."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> "FileVersion":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def file_version(path: StrPath) -> FileVersion | None:
    """The version of the file at `path`, or None if there is none."""
    try:
        return FileVersion.of(os.stat(path))
    except OSError:
        return None
