"""The data sets of a case's folder, in each of the forms that they are stored in."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from onnxbind import limits
from onnxbind._util import StrPath, naming
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import external_tensors, load_model
from onnxbind.testdata_loader._case import DataSet
from onnxbind.testdata_loader._layout import (
    DIRECTIONS,
    Direction,
    Listing,
    bundle_name,
    file_number,
    natural_order,
    value_files,
)
from onnxbind.testdata_loader._read._matching import listed, match
from onnxbind.testdata_loader._read._npz import npz_values
from onnxbind.testdata_loader._read._stored_values import StoredValue, ValueFile, read_bundle
from onnxbind.testdata_loader._settings import CONFIG_TXT, DATA_JSON, MAPPING_FILE, FileMapping, read_mapping
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, TypeInfo
from onnxbind.values import NamedValues, compare

_SMALL_FILE = 1 << 16


class CaseFolder:
    """The files around one model. `data_sets` has a function for each set, which reads it."""

    def __init__(self, listing: Listing, model: str, mapping: FileMapping | None) -> None:
        self._listing = listing
        self._model = model
        self._given_mapping = mapping
        self._used = {model, *listing.models, MAPPING_FILE}
        self.data_sets: list[Callable[[Signature], DataSet]] = list(self._find_data_sets())

    def notes(self) -> list[str]:
        """A note on the files and folders that play no part in the case, if there are any."""
        stray = [
            name
            for name in (*self._listing.files, *self._listing.folders)
            if name not in self._used and name.lower() not in (DATA_JSON, CONFIG_TXT)
        ]
        if stray:
            model = load_model(self._listing.path / self._model, external_data=False)
            tensors = external_tensors(model)
            locations = {
                entry.value for each in tensors for entry in each.external_data if entry.key == "location"
            }
            weights = {part for location in locations for part in Path(location).parts[:1]}
            stray = [name for name in stray if name not in weights]
        return [f"ignored beside the model: {listed(stray)}"] if stray else []

    def _find_data_sets(self) -> Iterator[Callable[[Signature], DataSet]]:
        listing = self._listing
        self._used.update(name for model in listing.models for name in listing.outputs_beside(model))
        if outputs := listing.outputs_beside(self._model):
            yield partial(self._read_light, outputs)
        folders = [Listing.of(listing.path / name) for name in listing.folders]
        self._used.update(folder.path.name for folder in folders if folder.models)  # Cases of their own.
        folders = [folder for folder in folders if folder.holds_values]
        self._used.update([folder.path.name for folder in folders], listing.npz_sets)
        yield from (partial(self._read_folder, folder) for folder in folders)
        yield from (partial(self._read_npz, listing.path / name) for name in listing.npz_sets)
        if not (outputs or folders or listing.npz_sets) and listing.holds_values:
            self._used.update(*(value_files(listing.files, direction) for direction in DIRECTIONS))
            yield partial(self._read_folder, listing)

    def _mapping(self, folder: Listing) -> FileMapping:
        if self._given_mapping is not None:
            return self._given_mapping
        return _stored_mapping(folder, self._listing)

    def _read_folder(self, folder: Listing, signature: Signature) -> DataSet:
        stored = {direction: _stored_in(folder, direction) for direction in DIRECTIONS}
        notes = [] if folder is self._listing else _stray_notes(folder, stored)
        if len(stored["output"]) > len(signature.outputs) and not self._mapping(folder):
            stored["output"] = self._without_repeats(stored["output"], signature)
        return _matched(stored, signature, self._mapping(folder), folder.path, notes)

    def _without_repeats(self, stored: list[StoredValue], signature: Signature) -> list[StoredValue]:
        """A graph may list an output twice. It then has a file for each place, and is still one value."""
        model = load_model(self._listing.path / self._model, external_data=False)
        places = [output.name for output in model.graph.output]
        if [item.number for item in stored] != list(range(len(places))):
            return stored
        first: dict[str, StoredValue] = {}
        for name, item in zip(places, stored, strict=True):
            earlier = first.setdefault(name, item)
            info = signature.outputs[name]
            if earlier is not item and compare(item.read(info), earlier.read(info), rtol=0, atol=0):
                raise FormatError(f"{item.path}: it differs from {earlier.label}, though both are {name!r}")
        return [attrs.evolve(item, number=number) for number, item in enumerate(first.values())]

    def _read_npz(self, path: Path, signature: Signature) -> DataSet:
        stored, notes = npz_values(path, signature)
        return _matched(stored, signature, self._mapping(self._listing), path, notes)

    def _read_light(self, files: list[str], signature: Signature) -> DataSet:
        """ONNX's light models store outputs only, for inputs that rise evenly from 0 towards 1."""
        folder, stem = self._listing.path, Path(self._model).stem
        stored = [
            ValueFile(name, file_number(name.removeprefix(f"{stem}_")), folder / name) for name in files
        ]
        outputs, notes = match(stored, "output", signature, self._mapping(self._listing), folder)
        with naming(folder / self._model):
            inputs = NamedValues({name: _ramp(name, info) for name, info in signature.inputs.items()})
        return DataSet(inputs, outputs, name=stem, notes=tuple(notes))


def read_inputs(folder: StrPath, signature: Signature) -> NamedValues:
    """The inputs in a data set's folder."""
    listing = Listing.of(Path(folder))
    mapping = _stored_mapping(listing)
    if not mapping and (beside_model := Path(os.path.abspath(folder)).parent / MAPPING_FILE).is_file():
        mapping = read_mapping(beside_model)
    return match(_stored_in(listing, "input"), "input", signature, mapping, listing.path)[0]


def _stored_mapping(*folders: Listing) -> FileMapping:
    return next(
        (read_mapping(each.path / MAPPING_FILE) for each in folders if MAPPING_FILE in each.files), {}
    )


def _stored_in(folder: Listing, direction: Direction) -> list[StoredValue]:
    names = value_files(folder.files, direction)
    if [name.lower() for name in names] == [bundle_name(direction)]:
        return read_bundle(folder.path / names[0])
    names.sort(key=lambda name: natural_order(name.lower()))
    return [ValueFile(name, file_number(name), folder.path / name) for name in names]


def _stray_notes(folder: Listing, stored: dict[Direction, list[StoredValue]]) -> list[str]:
    used = {item.path for items in stored.values() for item in items}
    stray = [name for name in folder.files if folder.path / name not in used and name != MAPPING_FILE]
    if stray:  # Unless a value names it as its external data, which leaves the value's own file small.
        headers = b"".join(path.read_bytes() for path in used if path.stat().st_size < _SMALL_FILE)
        stray = [name for name in stray if b"location" not in headers or os.fsencode(name) not in headers]
    return [f"ignored {listed(stray)}"] if stray else []


def _matched(
    stored: dict[Direction, list[StoredValue]],
    signature: Signature,
    mapping: FileMapping,
    where: Path,
    notes: list[str],
) -> DataSet:
    inputs, input_notes = match(stored["input"], "input", signature, mapping, where)
    outputs, output_notes = match(stored["output"], "output", signature, mapping, where)
    labels = {item.label for items in stored.values() for item in items}
    if absent := [label for label, name in mapping.items() if label not in labels and name is not None]:
        notes = [*notes, f"the mapping names files that are not here: {listed(absent)}"]
    return DataSet(inputs, outputs, name=where.name, notes=(*input_notes, *output_notes, *notes))


def _ramp(name: str, info: TypeInfo | None) -> np.ndarray[Any, Any]:
    if not isinstance(info, TensorInfo) or info.element_type is not ElementType.FLOAT or info.shape is None:
        raise UnsupportedError(
            f"no input is stored, and ONNX makes one only for a float tensor, unlike {name!r}"
        )
    shape = [dim if isinstance(dim, int) and dim >= 0 else 1 for dim in info.shape]
    count = math.prod(shape)
    limits.check("dense_bytes", count * 8, f"the size of input {name!r}")
    try:
        return (np.arange(count) / max(count, 1)).astype(np.float32).reshape(shape)
    except ValueError:
        raise FormatError(f"input {name!r} has a shape that no array can have") from None
