"""Adding one call to a case, beside other writers."""

import filecmp
import itertools
from pathlib import Path

from onnxbind._util import locked
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import external_files, load_model
from onnxbind.testdata_loader._case import GivenDataSet
from onnxbind.testdata_loader._layout import MODEL_FILE, Listing
from onnxbind.testdata_loader._settings import CaseSettings
from onnxbind.testdata_loader._write._files import DataSetWriter, write_case
from onnxbind.testdata_loader._write._save import became_folder, replace_case, staged


def record_call(folder: Path, model: Path, call: GivenDataSet) -> None:
    """Add `call` to the case of `model` in `folder`, as a new data set. The first call makes the case."""
    with staged(folder) as staging:
        is_first = not (folder / MODEL_FILE).exists()
        if is_first:
            write_case(staging, model, [call], CaseSettings())
        else:
            DataSetWriter(load_model(model, external_data=False)).write(staging / _set_name(0), call)
        if is_first and became_folder(staging, folder):
            return
        with locked(folder):
            check_recordable(folder, model)
            if is_first and not (folder / MODEL_FILE).exists():
                replace_case(folder, staging)
                return
            places = (folder / _set_name(number) for number in itertools.count())
            (staging / _set_name(0)).rename(next(place for place in places if not place.exists()))


def check_recordable(folder: Path, model: Path) -> None:
    """Raise if a recording would spoil what `folder` holds."""
    if not (folder / MODEL_FILE).exists():
        return
    for name, source in {MODEL_FILE: model, **external_files(model)}.items():
        if not ((folder / name).is_file() and filecmp.cmp(folder / name, source, shallow=False)):
            raise OnnxBindError(f"{folder} holds another model; record to a new folder")
    if Listing.of(folder).holds_values:  # They count only as long as the case has no other data set.
        raise OnnxBindError(f"{folder} has a data set beside its model; move that into a subfolder first")


def _set_name(number: int) -> str:
    return f"test_data_set_{number}"
