"""Where a file's external data may lie, and reading it while the file is being replaced."""

import os
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import NamedTuple, TypeVar

from onnxbind._util._files import resolve_inside
from onnxbind._util._paths import StrPath, file_version
from onnxbind.errors import FormatError

_T = TypeVar("_T")
_MOST_READS = 100


class DataFolder(NamedTuple):
    """The folder in which the locations of external data start.

    `real` is where the file that names them really is. In the Hugging Face cache a model and its data
    are both links into one folder of blobs, so a link may lead there too.
    """

    path: Path
    real: Path

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def data_folder(path: StrPath) -> DataFolder:
    """The folder of the external data that the file at `path` names."""
    return DataFolder(Path(path).absolute().parent, Path(os.path.realpath(path)).parent)


def find_data_file(folder: StrPath, location: str) -> Path:
    """The real path of `location`. As ONNX rules, it is relative and does not climb out of `folder`."""
    allowed = [Path(os.path.realpath(folder))]
    if isinstance(folder, DataFolder):
        allowed.append(folder.real)
    as_written = os.path.join(folder, location)
    if _stays_below(location) and os.path.lexists(as_written):
        found = Path(os.path.realpath(as_written))
        if any(map(found.is_relative_to, allowed)):
            return found
    # This says what is wrong with a location, also with one that was written on another system.
    return resolve_inside(folder, location)


def _stays_below(location: str) -> bool:
    normal = PurePath(os.path.normpath(location))
    return bool(location) and not normal.anchor and ".." not in normal.parts


def read_whole(path: StrPath, read: Callable[[], _T]) -> _T:
    """Call `read`, and again if it failed while the file at `path` was being replaced.

    A writer replaces the file and then removes the old one's external data, which a reader may still want.
    """
    for _ in range(_MOST_READS):
        version = file_version(path)
        try:
            return read()
        except (FormatError, FileNotFoundError):
            if file_version(path) == version or not os.path.isfile(path):
                raise
    raise FormatError(f"{os.fspath(path)}: the file is replaced faster than it can be read")
