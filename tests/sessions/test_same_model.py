"""Every route and part of a session uses the weights that it opened with, and loads what onnxruntime does."""

import gc
import os
import signal
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

import onnxbind.backend
from onnxbind import FormatError, Session, SignatureWarning, UnsupportedError
from onnxbind.training import generate_artifacts
from tests.sessions.models import COUNTER, FOREVER, floats, model, on_both, session
from tests.training.models import model_of

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs links and signals")
needs_files_in_memory = pytest.mark.skipif(
    not hasattr(onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory"),
    reason="needs a later onnxruntime",
)
X = {"x": floats([1])}


def export(path, value, location="m.data"):
    text = "(float[n,1] x) => (float[n,2] y, float[n,1] z) { y = Mul(x, w) z = Neg(x) }"
    (path.parent / location).unlink(missing_ok=True)
    stored = model_of(text, w=floats(value, value))
    onnx.save(stored, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def test_a_replaced_data_file_is_not_read_for_a_part(tmp_path):
    opened = Session(export(tmp_path / "m.onnx", 1))
    export(tmp_path / "m.onnx", 2)
    assert opened.run(X)["y"].tolist() == [[1, 1]]
    with pytest.raises(FormatError, match="has changed"):
        opened.run(X, outputs=["y"])
    with pytest.raises(FormatError, match="has changed"):
        opened.subgraph(outputs=["y"])


def test_no_route_drops_weights_that_the_options_replace():
    text = """g(map(string, float) d) => (float[1,2] y) <float[2] w = {1, 1}> {
        x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(d) y = Add(x, w) }"""
    weight, options = onnxruntime.OrtValue.ortvalue_from_numpy(floats(5, 5)), onnxruntime.SessionOptions()
    options.add_initializer("w", weight)
    replaced = session(text, options=options)
    assert replaced.run({"d": {"a": 0.0}})["y"].tolist() == [[5, 5]]
    assert replaced.run({"d": {}})["y"].tolist() == [[5, 5]]  # An empty map needs the C library.


@needs_files_in_memory
def test_no_route_drops_external_data_that_the_options_replace(tmp_path):
    text = """g(map(string, float) d) => (float[1,2] y) {
        x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(d) y = Add(x, w) }"""
    stored = model(text)
    stored.graph.initializer.append(onnx.numpy_helper.from_array(floats(1, 1), "w"))
    onnx.save(stored, tmp_path / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    data = floats(5, 5)
    options = onnxruntime.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["m.data"], [data], [data.nbytes])
    assert Session(tmp_path / "m.onnx", options=options).run({"d": {}})["y"].tolist() == [[5, 5]]


def test_the_options_may_supply_the_external_data(tmp_path):
    data = export(tmp_path / "m.onnx", 3).read_bytes()
    by_folder = {"session.model_external_initializers_file_folder_path": str(tmp_path)}
    weight, in_memory = onnxruntime.OrtValue.ortvalue_from_numpy(floats(4, 4)), onnxruntime.SessionOptions()
    in_memory.add_external_initializers(["w"], [weight])
    for options, value in ((by_folder, 3), (in_memory, 4)):
        for outputs in (None, ["y"]):
            assert Session(data, options=options).run(X, outputs=outputs)["y"].tolist() == [[value, value]]


@posix_only
@on_both
def test_links_into_the_hub_caches_blobs_are_followed_and_no_others(backend, tmp_path):
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
    path = export(tmp_path / "snapshot" / "m.onnx", 3)
    for name, blob in (("m.onnx", "1a"), ("m.data", "2b")):
        path.with_name(name).rename(tmp_path / "blobs" / blob)
        path.with_name(name).symlink_to(f"../blobs/{blob}")
    for outputs in (None, ["y"]):
        assert Session(path, backend=backend).run(X, outputs=outputs)["y"].tolist() == [[3, 3]]
    generate_artifacts(path, tmp_path / "artifacts")
    (tmp_path / "blobs" / "2b").rename(tmp_path / "elsewhere" / "2b")
    path.with_name("m.data").unlink()
    path.with_name("m.data").symlink_to("../elsewhere/2b")
    with pytest.raises(FormatError, match="out of its folder"):
        Session(path, backend=backend)


def test_an_input_that_is_passed_through_on_the_device_stays_alive():
    passing = session("g(float[1000] x) => (float[1000] x, float[1000] y) { y = Neg(x) }")
    kept = passing.run({"x": np.full(1000, 7, np.float32)}, on_device=["x"])["x"].numpy()
    gc.collect()
    reusing_the_memory = [np.full(1000, -1, np.float32) for _ in range(50)]
    assert (kept.min(), kept.max(), len(reusing_the_memory)) == (7, 7, 50)


def test_an_output_of_another_element_type_gets_a_warning():
    with pytest.warns(SignatureWarning, match="int64"):
        session("g() => (float[2] y) { y = Constant<value = int64[2] {1, 2}>() }").run({})


def test_an_output_that_is_listed_twice_keeps_both_places():
    twice = model("g(float x) => (float y, float z, float y) { y = Neg(x) z = Abs(x) }")
    assert list(onnxbind.backend.prepare(twice).run([np.float32(2)])) == [-2, 2, -2]


def test_an_invalid_model_is_a_format_error():
    with pytest.raises(FormatError):
        session("g(float[2] x) => (float[2] y) { y = Slice(x) }")


def test_a_model_in_text_format_is_called_that(tmp_path):
    (tmp_path / "m.onnx").write_text(text_format.MessageToString(model(COUNTER)))
    with pytest.raises(FormatError, match="text"):
        Session(tmp_path / "m.onnx")


def test_a_graph_name_that_is_not_utf8_leaves_parts_working():
    text = "QQQQ(float x) => (float y, float z) { y = Abs(x) z = Neg(x) }"
    damaged = Session(model(text).SerializeToString().replace(b"QQQQ", b"\xd1QQQ"))
    assert damaged.run([2], outputs=["z"])["z"] == damaged.subgraph(outputs=["z"]).run([2])["z"] == -2


@posix_only
@on_both
def test_ctrl_c_ends_a_call_that_has_a_timeout(backend):
    counter = session(COUNTER, backend)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            counter.run([FOREVER], timeout=3600)
    finally:
        signal.signal(signal.SIGINT, before)
    assert signal.set_wakeup_fd(-1) == -1  # Ours would keep a later Ctrl-C, and end some other call.
    assert counter.run([3])["total"] == 3


def test_cuda_libraries_from_pip_are_loaded_first(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda **_: calls.append(1), raising=False)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(UnsupportedError, match="CUDA"), pytest.warns(UserWarning, match="CUDA"):
        session(COUNTER, providers=["cuda"])
    assert calls


def test_run_node_picks_an_opset_that_the_runtime_has():
    ones = np.ones((2, 2), np.float32)
    product = onnxbind.backend.run_node(onnx.helper.make_node("Gemm", ["a", "b"], ["y"]), [ones, ones])[0]
    assert product.tolist() == [[2, 2], [2, 2]]
