"""Where things live, and what a move must not break."""

import io
import pickle
import zipfile
from importlib import import_module

import numpy as np
import pytest

from onnxbind import TensorInfo, typeinfo
from onnxbind.training import SGD, AdamW
from tests.paths import DATA, ROOT
from tools.docs.api_reference import MODULES, public_names

RELEASED = zipfile.ZipFile(DATA / "formats" / "pickles-45ffb20.zip")


def released(name):
    return pickle.loads(RELEASED.read(name))


def test_no_folder_holds_more_than_twenty_files():
    folders = {path.parent for top in ("src", "tests", "tools") for path in (ROOT / top).rglob("*.py")}
    sizes = {folder: sum(path.is_file() for path in folder.iterdir()) for folder in folders}
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


@pytest.mark.parametrize("module", MODULES)
def test_public_classes_go_by_their_public_name(module):
    for _, item in public_names(module):
        if isinstance(item, type):
            assert "._" not in item.__module__
            assert pickle.loads(pickle.dumps(item)) is item


@pytest.mark.parametrize("name", RELEASED.namelist())
def test_a_released_pickle_loads_and_pickles_again(name):
    loaded = released(name)
    assert type(pickle.loads(pickle.dumps(loaded))) is type(loaded)


def test_errors_survive_the_pickling_that_dask_installs():
    support = pytest.importorskip("tblib.pickling_support")
    errors = released("errors")
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {type(error): support.pickle_exception for error in errors}
    pickler.dump(errors)
    again = pickle.loads(stream.getvalue())
    assert [(type(error), str(error)) for error in again] == [(type(error), str(error)) for error in errors]


def test_a_released_pickle_of_a_public_name_is_todays_object():
    for path, item in released("names").items():
        module, _, name = path.partition(":")
        assert item == getattr(import_module(f"onnxbind.{module}"), name)


def test_released_pickles_hold_what_they_held(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert released("types")[0] == TensorInfo("float", ("n", 3))
    assert released("signature").inputs == {"X": typeinfo.parse("float[?,4]")}
    assert released("signature").diff(released("signature")) == []
    assert released("optimizers") == [AdamW(learning_rate=0.5, weight_decay=0.1), SGD(momentum=0.9)]
    assert released("training_parameters").optimizer == SGD(momentum=0.5)
    assert released("report").shard == (1, 2)
    assert released("stored_case").signature == released("signature")
    np.testing.assert_array_equal(released("values")["x"], [-1, 2])


@pytest.mark.parametrize("name", ["checkpoint", "live_checkpoint"])
def test_a_released_pickle_of_a_checkpoint_still_saves(name, tmp_path):
    checkpoint = released(name)
    checkpoint.save(tmp_path / "checkpoint")
    again = type(checkpoint).load(tmp_path / "checkpoint")
    assert list(again.parameters) == ["w", "b"]
    np.testing.assert_array_equal(again.parameters["w"], checkpoint.parameters["w"])
