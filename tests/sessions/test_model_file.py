"""A session on a file keeps no copy of it in memory, and still means one model when the file changes."""

import gc
import os
import pickle
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxbind
from onnxbind import FormatError, Session
from onnxbind._util import HeldFile, _held_file
from onnxbind.sessions import StoredModel
from tests.sessions.models import floats, model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced there")
X = {"x": floats(1)}


def save(path, factor, size=3):
    proto = model(f"g(float[1] x) => (float[{size}] y, float[1] z) {{ y = Mul(x, w) z = Neg(x) }}")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, factor, np.float32), "w"))
    onnx.save(proto, path)
    return path


def overwrite(path):
    save(path, 2, size=4)


def rename_over(path):
    save(path.with_suffix(".new"), 2, size=4).replace(path)


@pytest.fixture
def treat_as(monkeypatch):
    def treat(kind):
        if kind != "small":
            monkeypatch.setattr(_held_file, "_LARGEST_IN_MEMORY", 0)
        if kind == "large":
            monkeypatch.setattr(_held_file, "_LARGEST_COPIED", 0)
        if kind == "no room":
            monkeypatch.setattr("tempfile.tempdir", os.devnull)
        if kind == "many files":
            monkeypatch.setattr(os, "sysconf", lambda _: 2)

    return treat


def later_uses(session):
    yield lambda: session.run(X, outputs=["y"])["y"]
    yield lambda: session.subgraph(outputs=["y"]).run(X)["y"]
    yield lambda: pickle.loads(pickle.dumps(session)).run(X)["y"]


@pytest.mark.parametrize("change", [overwrite, rename_over, os.unlink])
@pytest.mark.parametrize("kind", ["small", "medium", "large", "no room", "many files"])
def test_later_uses_get_the_first_model_or_an_error(kind, change, treat_as, tmp_path):
    treat_as(kind)
    session = Session(save(tmp_path / "m.onnx", 1))
    change(tmp_path / "m.onnx")
    is_lost = kind == "many files" or (change is overwrite and kind in ("large", "no room"))
    assert session.run(X)["y"].tolist() == [1, 1, 1]
    for use in later_uses(session):
        if is_lost:
            with pytest.raises(FormatError, match="m.onnx: the file has changed"):
                use()
        else:
            assert use().tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", ["small", "medium", "large"])
def test_an_overwrite_that_keeps_the_size_and_the_time(kind, treat_as, tmp_path):
    treat_as(kind)
    path = save(tmp_path / "m.onnx", 1)
    before = path.stat()
    stored = StoredModel(path)
    content = path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock of files is coarse.
        os.utime(save(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    if kind == "large":
        with pytest.raises(FormatError, match="has changed"):
            stored.for_runtime()
    else:
        assert stored.for_runtime() == content


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), lambda path: os.link(path, f"{path}2")])
def test_what_changes_no_byte_is_no_change(change, treat_as, tmp_path):
    treat_as("large")
    path = save(tmp_path / "m.onnx", 1)
    session = Session(path)
    change(path)
    assert [use().tolist() for use in later_uses(session)] == [[1, 1, 1]] * 3


def test_a_file_that_is_only_known_by_its_path_is_read_again(treat_as, tmp_path, monkeypatch):
    treat_as("many files")
    monkeypatch.chdir(tmp_path)
    session = Session(save(tmp_path / "m.onnx", 1).name)
    monkeypatch.chdir(tmp_path.parent)
    assert [use().tolist() for use in later_uses(session)] == [[1, 1, 1]] * 3


@pytest.mark.parametrize("change", [overwrite, rename_over])
@pytest.mark.parametrize("kind", ["small", "medium"])
def test_the_drop_in_keeps_its_model_too(kind, change, treat_as, tmp_path):
    treat_as(kind)
    session = onnxbind.InferenceSession(save(tmp_path / "m.onnx", 1))
    change(tmp_path / "m.onnx")
    assert str(session.signature.outputs["y"]) == "float[3]"
    if kind == "medium" and change is overwrite:
        with pytest.raises(FormatError, match="has changed"):
            pickle.dumps(session)
    else:
        assert pickle.loads(pickle.dumps(session)).run(["y"], X)[0].tolist() == [1, 1, 1]


@pytest.fixture
def replaced_at_load(monkeypatch, tmp_path):
    path = save(tmp_path / "m.onnx", 1)
    load = onnxruntime.InferenceSession.__init__

    def replace_first(self, *arguments, **keywords):
        rename_over(path)
        load(self, *arguments, **keywords)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", replace_first)
    return path


def test_a_file_that_is_replaced_just_before_the_runtime_reads_it(replaced_at_load):
    assert Session(replaced_at_load).run(X)["y"].tolist() == [1, 1, 1]


def test_the_drop_in_then_has_no_signature_of_the_other_model(replaced_at_load):
    session = onnxbind.InferenceSession(replaced_at_load)
    assert session.run(["y"], X)[0].tolist() == [2, 2, 2, 2]
    with pytest.raises(FormatError, match="changed while it was being opened"):
        _ = session.signature


@pytest.mark.parametrize("kind", ["medium", "large"])
def test_a_program_is_lent_the_first_model(kind, treat_as, tmp_path):
    treat_as(kind)
    path = save(tmp_path / "m.onnx", 1)
    content = path.read_bytes()
    stored = StoredModel(path)
    with stored.as_file() as lent:
        assert (lent == path) == (kind == "large")
    rename_over(path)
    with stored.as_file() as lent:
        assert lent.read_bytes() == content


def test_a_change_while_the_file_is_scanned_is_noticed(treat_as, tmp_path):
    treat_as("large")
    path = save(tmp_path / "m.onnx", 1)
    content = path.read_bytes()
    held = HeldFile(path, copied=False)
    with pytest.raises(FormatError, match="has changed"), held.opened():
        rename_over(path)
    with held.opened() as source:
        assert source.read(0, source.size) == content


@pytest.mark.parametrize("name", ["unused", "location"])
@pytest.mark.parametrize("open_session", [Session, onnxbind.InferenceSession])
def test_opening_never_reads_the_weights_into_memory(open_session, name, tmp_path):
    path = save(tmp_path / "m.onnx", 1)
    proto = onnx.load(path)
    weights = np.frombuffer(b"location" * (1 << 20), np.uint8)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(proto, path)
    open_session(path)  # What this imports does not count.
    tracemalloc.start()
    try:
        open_session(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_file_is_let_go_with_the_session(treat_as, tmp_path):
    treat_as("medium")
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    with Session(save(tmp_path / "m.onnx", 1)) as session:
        session.run(X)
        assert len(os.listdir("/dev/fd")) == before + 1
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize("place", [0, 1])
def test_external_data_is_found_beside_large_inline_weights(place, tmp_path):
    proto = onnx.load(save(tmp_path / "m.onnx", 1, size=5000))
    outside = onnx.TensorProto(name="far", data_type=1, dims=[1], data_location=1)
    outside.external_data.add(key="location", value="../far.data")
    proto.graph.initializer.insert(place, outside)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(FormatError, match="inside its folder"):
        Session(tmp_path / "m.onnx")
