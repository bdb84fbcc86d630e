"""Bundles of each element type, damage to their files, and a server for the browser example."""

import json
import runpy
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from onnxbind.training import SGD
from tests.paths import ROOT
from tests.training.models import model_of, normal
from tests.training.tuning.exports import opened

BROWSER = ROOT / "examples" / "browser"
DIGITS = ROOT / "examples" / "digits.py"
STATE = "state.safetensors"
needs_packages = pytest.mark.skipif(
    not (shutil.which("node") and (BROWSER / "node_modules").is_dir()),
    reason="needs Node.js, and npm install in examples/browser",
)


def digits():
    return runpy.run_path(str(DIGITS))


def onnx_type(dtype):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return code, onnx.TensorProto.DataType.Name(code).lower()


def exported(model, data, folder, **choices):
    session = opened(model, folder / "artifacts", **choices)
    session.export_bundle(folder)
    arrays = {name: np.array(value, order="C") for name, value in data.items()}
    save_file(arrays, folder / "data.safetensors")
    return session


def line(folder, rows=5, rate=0.1):
    """A session on y = x * w, and its data. Its bundle is in `folder`."""
    model = model_of("(float[n,1] x) => (float[n,1] y) { y = MatMul(x, w) }", w=np.ones((1, 1), np.float32))
    data = {"x": normal(rows, 1), "target": normal(rows, 1, seed=1)}
    return exported(model, data, folder, loss="mse", optimizer=SGD(learning_rate=rate)), data


def classifier(folder, rows=40, size="n"):
    """A session on three classes, and its data. `size` is the first axis of its input."""
    model = model_of(f"(float[{size},4] x) => (float[{size},3] y) {{ y = MatMul(x, w) }}", w=normal(4, 3))
    data = {"x": normal(rows, 4), "labels": np.arange(rows) % 3}
    return exported(model, data, folder), data


def change_manifest(folder, **fields):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def all_in(dtype, folder):
    """The weights, the batch, the loss and the output `y` all have this float type."""
    code, name = onnx_type(dtype)
    text = f"""({name}[n,4] x) => ({name} cost, {name}[n,3] y) {{
        a = Cast<to=1>(x) b = Cast<to=1>(w) h = MatMul(a, b) y = Cast<to={code}>(h)
        squares = Mul(h, h) mean = ReduceMean<keepdims=0>(squares) cost = Cast<to={code}>(mean)
    }}"""
    batch = {"x": normal(5, 4).astype(dtype)}
    model = model_of(text, w=normal(4, 3).astype(dtype))
    return exported(model, batch, folder, loss=None, optimizer=SGD(learning_rate=0.05)), batch


def with_constant(dtype, folder, *, is_batch=False):
    """A frozen weight has this type, and the batch if `is_batch`."""
    batch = {"x": np.arange(20).reshape(5, 4) % 3, "labels": np.arange(5) % 3}
    batch["x"] = batch["x"].astype(dtype if is_batch else np.float32)
    text = f"""({onnx_type(batch["x"].dtype)[1]}[n,4] x) => (float[n,3] y) {{
        a = Cast<to=1>(x) b = Cast<to=1>(base) h = MatMul(a, b) y = MatMul(h, w)
    }}"""
    model = model_of(text, 21, base=(np.arange(16).reshape(4, 4) % 5).astype(dtype), w=normal(4, 3) / 20)
    model.ir_version = 10
    return exported(model, batch, folder, requires_grad=["w"], frozen=["base"]), batch


def contents(data):
    """The type, shape and bytes of each tensor in a safetensors file."""
    return dict(safetensors.deserialize(bytes(data)))


def change(path, **arrays):
    """Replace arrays in a safetensors file. None removes one."""
    merged = load_file(path) | arrays
    save_file({name: array for name, array in merged.items() if array is not None}, path)


def damage(path, how):
    whole = path.read_bytes()
    path.unlink()
    if how == "empty":
        path.write_bytes(b"")
    if how == "halved":
        path.write_bytes(whole[: len(whole) // 2])
    if how == "shortened":
        path.write_bytes(whole[:-3])
    if how == "html":
        path.write_bytes(b"<!doctype html><h1>502 Bad Gateway</h1>")


DAMAGES = ["missing", "empty", "halved", "shortened", "html"]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Serves the example's files and `folder`'s own, as `python -m http.server` does."""
    for path in BROWSER.iterdir():
        if path.name != "bundle":
            (folder / path.name).symlink_to(path)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
