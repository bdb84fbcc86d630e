"""Writing the files of a case into an empty folder."""

import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxbind import values
from onnxbind.errors import FormatError, ValidationError
from onnxbind.graphs import (
    ModelSource,
    external_files,
    load_model,
    save_model,
)
from onnxbind.testdata_loader._case import GivenDataSet, named_data_set
from onnxbind.testdata_loader._layout import MODEL_FILE, Direction
from onnxbind.testdata_loader._read import Slots
from onnxbind.testdata_loader._settings import DATA_JSON, MAPPING_FILE, CaseSettings, mapping_text
from onnxbind.typeinfo import Signature
from onnxbind.values import coercer


def write_case(
    folder: Path, model: ModelSource, data_sets: Iterable[GivenDataSet], settings: CaseSettings
) -> None:
    """Write the case into `folder`, which nobody else reads yet."""
    writer = DataSetWriter(_write_model(folder, model))
    for index, given in enumerate(data_sets):
        writer.write(folder / f"test_data_set_{index}", given)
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
