"""What the files and folders of a case are called, and the order that they are taken in."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypeAlias

import attrs

Direction: TypeAlias = Literal["input", "output"]
DIRECTIONS: tuple[Direction, ...] = ("input", "output")

MODEL_FILE = "model.onnx"
# Present while `save_case` replaces the files in a folder, which is no whole case until it is gone.
UNFINISHED_MARK = ".onnxbind-unfinished"

_NUMBERED = re.compile(r"(input|output)_([0-9]{1,18})\.pb", re.IGNORECASE)
_NPZ_SET = re.compile(r"(test_data.*|io)\.npz", re.IGNORECASE | re.DOTALL)  # `io.npz` is tract's.
# What macOS adds to a zip file, and what a tar that knows no pax headers makes of them.
_ARCHIVE_DEBRIS = re.compile(r"__MACOSX|@?PaxHeaders?(\.[0-9]+)?|pax_global_header")
_DIGITS = re.compile(r"[0-9]+")


def is_ignored(name: str) -> bool:
    """Whether a file or folder of this name is passed over everywhere."""
    return name.startswith(".") or _ARCHIVE_DEBRIS.fullmatch(name) is not None


def natural_order(name: str) -> str:
    """A sort key that puts `set_10` after `set_9`."""
    return f"{_DIGITS.sub(lambda digits: digits[0].zfill(10), name)}\0{name}"


@attrs.frozen
class Listing:
    """The names in one folder, in natural order, without the ignored ones."""

    path: Path
    files: list[str]
    folders: list[str]
    unfinished: bool

    @classmethod
    def of(cls, path: Path) -> "Listing":
        files, folders, unfinished = [], [], False
        with os.scandir(path) as entries:
            for entry in entries:
                if is_ignored(entry.name):
                    unfinished |= entry.name == UNFINISHED_MARK
                elif entry.is_symlink() and not os.path.exists(entry):
                    files.append(entry.name)  # Kept, so that a case which needs it fails by its name.
                elif entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_file():  # Not a pipe or a device, whose reader could wait for ever.
                    files.append(entry.name)
        files.sort(key=natural_order)
        folders.sort(key=natural_order)
        return cls(path, files, folders, unfinished)

    def with_suffix(self, suffix: str) -> list[str]:
        return [name for name in self.files if name.lower().endswith(suffix)]

    @property
    def models(self) -> list[str]:
        """The files that each make a case of this folder."""
        models = self.with_suffix(".onnx") or self.with_suffix(".ort")
        return [MODEL_FILE] if MODEL_FILE in models else models

    @property
    def npz_sets(self) -> list[str]:
        return [name for name in self.files if _NPZ_SET.fullmatch(name)]

    @property
    def holds_values(self) -> bool:
        """Whether the folder has the files of a data set."""
        if any(file_number(name) is not None or name.lower() in _BUNDLES for name in self.files):
            return True
        return all(value_files(self.files, direction) for direction in DIRECTIONS)

    def outputs_beside(self, model: str) -> list[str]:
        """The files `X_output_K.pb` of the model `X.onnx`, as ONNX's light models have them."""
        prefix = f"{Path(model).stem}_"
        return [
            name
            for name in self.files
            if name.startswith(f"{prefix}output_") and file_number(name.removeprefix(prefix)) is not None
        ]


def file_number(name: str) -> int | None:
    """The K of `input_K.pb` or `output_K.pb`."""
    match = _NUMBERED.fullmatch(name)
    return int(match[2]) if match else None


def bundle_name(direction: Direction) -> str:
    """The file in which onnxruntime keeps all of a data set's inputs, or outputs."""
    return f"{direction}s.pb"


_BUNDLES = [bundle_name(direction) for direction in DIRECTIONS]


def value_files(files: Iterable[str], direction: Direction) -> list[str]:
    """The numbered files of one direction; or else its bundle; or else the `.pb` files that mention it."""
    candidates = [name for name in files if name.lower().endswith(".pb") and _direction(name) == direction]
    return (
        [name for name in candidates if file_number(name) is not None]
        or [name for name in candidates if name.lower() == bundle_name(direction)]
        or candidates
    )


def _direction(name: str) -> str | None:
    match = re.search("input|output", name.lower())
    return match[0] if match else None
