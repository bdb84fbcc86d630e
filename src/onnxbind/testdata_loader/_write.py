"""Putting a case, or one more call of it, into a folder: whole or not at all, and beside other writers.

The files are first written to a hidden folder, and then moved into place without harm to what else is there.
"""

import errno
import filecmp
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnxbind import values
from onnxbind._protos import ModelProto
from onnxbind._util import StrPath, blamed_on, locked, read_json
from onnxbind.errors import FormatError, OnnxBindError, ValidationError
from onnxbind.graphs import ModelSource, external_files, load_model, save_model
from onnxbind.testdata_loader._case import GivenDataSet, named_data_set
from onnxbind.testdata_loader._layout import (
    DIRECTIONS,
    MODEL_FILE,
    UNFINISHED_MARK,
    Direction,
    Listing,
    value_files,
)
from onnxbind.testdata_loader._read import Slots
from onnxbind.testdata_loader._settings import DATA_JSON, MAPPING_FILE, CaseSettings, mapping_text
from onnxbind.typeinfo import Signature
from onnxbind.values import coercer

_OUR_SET = re.compile(r"test_data_set_[0-9]+")


def save_case(
    directory: StrPath,
    model: ModelSource,
    data_sets: Iterable[GivenDataSet],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Write a case in ONNX's layout: `model.onnx` and `test_data_set_N/{input,output}_K.pb`.

    `model` is a path, whose external data is copied too, bytes or a `ModelProto`. Each data set is a
    `DataSet` or an `(inputs, outputs)` pair. The inputs are anything that `Session.run` takes, and the
    outputs a dict or a list. Tolerances go into `data.json`.

    A case already in `directory` is replaced, and other files there are kept. If one of them is in the
    way, `FileExistsError` is raised and nothing changes. A save that fails leaves the folder as it was.
    Of several saves at once, the last one's case stays, whole.
    """
    settings = CaseSettings(rtol=rtol, atol=atol)
    target = Path(directory)
    with _staged(target) as staging:
        _write_case(staging, model, data_sets, settings)
        if not _became_folder(staging, target):
            with locked(target):
                _replace_case(target, staging)


@contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """A hidden, empty folder for files that are to move into `target`. It is removed afterwards."""
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "a case needs a folder, and this is a file", str(target))
    # A folder that exists may be the working directory, a mount point or all that we may write to.
    parent = target if target.exists() else Path(os.path.realpath(target)).parent
    staging = parent / f".onnxbind-{os.urandom(6).hex()}.tmp"
    try:
        with blamed_on(target, staging):
            staging.mkdir(parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _became_folder(staging: Path, target: Path) -> bool:
    """Rename `staging` to `target`, unless there is such a folder by now."""
    if target.exists():
        return False
    try:
        staging.rename(os.path.realpath(target))
    except OSError:
        if not target.is_dir():
            raise
        return False
    return True


def _replace_case(target: Path, staging: Path) -> None:
    """Move the case in `staging` into `target`, in place of the one that is there."""
    new = [path.relative_to(staging) for path in sorted(staging.rglob("*")) if path.is_file()]
    old = _files_of_case(Listing.of(target))
    unchanged = {name for name in new if _same_content(target / name, staging / name)}
    for name in new:
        _check_way(target, name, replaceable=old | unchanged)
    mark = target / UNFINISHED_MARK
    was_unfinished = mark.exists()
    aside = mark / os.urandom(4).hex()
    # The model leaves first and comes last, so that other runners see no mixed case either.
    moves = [(target / name, aside / name) for name in sorted(old - unchanged, key=_is_model, reverse=True)]
    moves += [(staging / name, target / name) for name in sorted(set(new) - unchanged, key=_is_model)]
    moves.append((mark, staging / UNFINISHED_MARK))  # This one step makes the new case whole.
    begun = []
    try:
        mark.mkdir(exist_ok=True)
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not os.path.lexists(source):
                os.replace(destination, source)
        _remove_empty_folders(target, new)
        if not was_unfinished:
            shutil.rmtree(mark, ignore_errors=True)
        raise
    _remove_empty_folders(target, old)


def _is_model(name: Path) -> bool:
    return name == Path(MODEL_FILE)


def _same_content(existing: Path, staged: Path) -> bool:
    return existing.is_file() and filecmp.cmp(existing, staged, shallow=False)


def _files_of_case(listing: Listing) -> set[Path]:
    """The files of the case in this folder, which a new one replaces. Without a data set there is none."""
    folder = listing.path
    sets = [Listing.of(folder / name) for name in listing.folders]
    sets = [each for each in sets if each.holds_values]
    is_case = MODEL_FILE in listing.files or listing.unfinished
    for path in [*(each.path for each in sets), *(folder / name for name in listing.npz_sets)]:
        if not is_case or not _OUR_SET.fullmatch(path.name) or path.is_symlink():
            raise FileExistsError(
                errno.EEXIST, "this data set would be taken for part of the case", str(path)
            )
    if not (sets or listing.unfinished):
        return set()
    names = [name for name in (MODEL_FILE, MAPPING_FILE) if name in listing.files]
    if DATA_JSON in listing.files and _holds_only_tolerances(folder / DATA_JSON):
        names.append(DATA_JSON)
    for each in sets:
        files = [name for direction in DIRECTIONS for name in value_files(each.files, direction)]
        names += [f"{each.path.name}/{name}" for name in each.files if name in files or name == MAPPING_FILE]
    weights = {}
    for model in listing.with_suffix(".onnx"):
        with suppress(FormatError, OSError):
            weights[model] = set(external_files(folder / model))
    own_weights = weights.pop(MODEL_FILE, set()).difference(*weights.values())
    return {Path(name) for name in (*names, *own_weights)}


def _holds_only_tolerances(path: Path) -> bool:
    try:
        data = read_json(path)
    except FormatError:
        return False
    return isinstance(data, dict) and set(data) <= {"rtol", "atol"}


def _check_way(target: Path, name: Path, replaceable: set[Path]) -> None:
    blocking = [folder for folder in name.parents[:-1] if _is_no_plain_folder(target / folder)]
    if name not in replaceable and os.path.lexists(target / name):
        blocking.append(name)
    if blocking:
        message = "in the way, and not part of a test case; move it, or save to another folder"
        raise FileExistsError(errno.EEXIST, message, str(target / blocking[0]))


def _is_no_plain_folder(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_dir())


def _remove_empty_folders(target: Path, files: Iterable[Path]) -> None:
    for folder in sorted({folder for name in files for folder in name.parents[:-1]}, reverse=True):
        with suppress(OSError):
            (target / folder).rmdir()


def record_call(folder: Path, model: Path, call: GivenDataSet) -> None:
    """Add `call` to the case of `model` in `folder`, as a new data set. The first call makes the case."""
    with _staged(folder) as staging:
        is_first = not (folder / MODEL_FILE).exists()
        if is_first:
            _write_case(staging, model, [call], CaseSettings())
        else:
            DataSetWriter(load_model(model, external_data=False)).write(staging / _set_name(0), call)
        if is_first and _became_folder(staging, folder):
            return
        with locked(folder):
            check_recordable(folder, model)
            if is_first and not (folder / MODEL_FILE).exists():
                _replace_case(folder, staging)
                return
            places = (folder / _set_name(number) for number in itertools.count())
            (staging / _set_name(0)).rename(next(place for place in places if not place.exists()))


def check_recordable(folder: Path, model: Path) -> None:
    """Raise if a recording would spoil what `folder` holds."""
    if not (folder / MODEL_FILE).exists():
        return
    for name, source in {MODEL_FILE: model, **external_files(model)}.items():
        if not _same_content(folder / name, source):
            raise OnnxBindError(f"{folder} holds another model; record to a new folder")
    if Listing.of(folder).holds_values:  # They count only as long as the case has no other data set.
        raise OnnxBindError(f"{folder} has a data set beside its model; move that into a subfolder first")


def _set_name(number: int) -> str:
    return f"test_data_set_{number}"


def _write_case(
    folder: Path, model: ModelSource, data_sets: Iterable[GivenDataSet], settings: CaseSettings
) -> None:
    """Write the case into `folder`, which nobody else reads yet."""
    writer = DataSetWriter(_write_model(folder, model))
    for index, given in enumerate(data_sets):
        writer.write(folder / _set_name(index), given)
    if settings.rtol is not None or settings.atol is not None:
        stated = {"rtol": settings.rtol, "atol": settings.atol}
        text = json.dumps({key: value for key, value in stated.items() if value is not None})
        (folder / DATA_JSON).write_text(text + "\n", encoding="ascii")


def _write_model(folder: Path, source: ModelSource) -> ModelProto:
    if not isinstance(source, str | os.PathLike):
        model = load_model(source, external_data=True)
        save_model(model, folder / MODEL_FILE)
        return model
    model = load_model(source, external_data=False)
    for location, path in external_files(source).items():
        if location in (MODEL_FILE, DATA_JSON):
            raise FormatError(f"{source}: its external data is called {location!r}, a name that a case needs")
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / location)
    shutil.copyfile(source, folder / MODEL_FILE)
    return model


class DataSetWriter:
    """Writes the data sets of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._signature = Signature.from_model(model)
        self._output_places = [output.name for output in model.graph.output]  # One may be listed twice.

    def write(self, folder: Path, given: GivenDataSet) -> None:
        """Write one data set into `folder`, which is new."""
        signature = self._signature
        data_set = named_data_set(given, 0, signature)
        folder.mkdir()
        inputs, outputs = data_set.inputs, data_set.outputs
        _write_values(folder, "input", inputs.items(), signature.inputs | signature.overridable)
        names = self._output_places if len(outputs) == len(signature.outputs) else list(outputs)
        _write_values(folder, "output", [(name, outputs[name]) for name in names], signature.outputs)
        if 0 < len(outputs) < len(signature.outputs):  # Else the others would be taken for lost files.
            mapping = {f"output_{number}.pb": name for number, name in enumerate(outputs)}
            (folder / MAPPING_FILE).write_text(mapping_text(mapping), encoding="ascii")


def _write_values(
    folder: Path, direction: Direction, given: Iterable[tuple[str, Any]], declared: Slots
) -> None:
    for number, (name, value) in enumerate(given):
        try:
            if values.is_ort_value(value):
                value = values.from_ort(value)
            info = declared[name] or values.infer(value)
            values.save(folder / f"{direction}_{number}.pb", coercer(info)(value), info, name=name)
        except ValidationError as error:
            raise error.under(f"{folder.name}, {direction} {name!r}") from None
