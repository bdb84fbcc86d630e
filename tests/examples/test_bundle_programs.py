"""Bundles in Node, in a browser and in C take the steps that the session takes."""

import re
import runpy
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from onnxbind.training import TrainingSession
from tests.c_programs import compile_c
from tests.paths import ROOT
from tests.training.tuning.bundled import session_and_batch
from tests.training.tuning.exports import opened, steps

BROWSER = ROOT / "examples" / "browser"
needs_packages = pytest.mark.skipif(
    not (shutil.which("node") and (BROWSER / "node_modules").is_dir()),
    reason="needs Node.js, and npm install in examples/browser",
)


def follows_the_session(program, kind, folder):
    session, batch = session_and_batch(kind, folder / "artifacts")
    session.export_bundle(folder)
    save_file(
        {name: np.ascontiguousarray(value) for name, value in batch.items()}, folder / "data.safetensors"
    )
    printed = subprocess.run([*program, folder, "20"], stdout=subprocess.PIPE, text=True, check=True).stdout
    expected = steps(session, batch, 22)
    np.testing.assert_allclose(list(map(float, printed.split())), expected[:20], atol=1e-4)
    again = TrainingSession.from_directory(folder / "artifacts")
    again.load_bundle(folder)
    np.testing.assert_allclose(steps(again, batch, 2), expected[20:], atol=1e-4)


@pytest.mark.slow
@needs_packages
@pytest.mark.parametrize("kind", ["cnn", "transformer", "lora", "qlora"])
def test_node(kind, tmp_path):
    follows_the_session(["node", BROWSER / "train.mjs"], kind, tmp_path)


def test_c(tmp_path):
    library = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*"), None)
    if library is None:
        pytest.skip("this onnxruntime comes without its C library")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    compile_c(ROOT / "examples" / "c" / "train.c", tmp_path / "train", library, f"-Wl,-rpath,{tmp_path}")
    follows_the_session([tmp_path / "train"], "cnn", tmp_path)


@pytest.fixture
def site(tmp_path):
    for path in BROWSER.iterdir():
        if path.name != "bundle":
            (tmp_path / path.name).symlink_to(path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@needs_packages
def test_the_page_learns_reads_a_drawing_and_saves_its_state(browser, site, tmp_path):
    digits = runpy.run_path(str(ROOT / "examples" / "digits.py"))
    digits["write_bundle"](tmp_path / "bundle")
    page, requests = browser.new_page(viewport={"width": 1000, "height": 620}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(site)
    page.click("#train")
    page.get_by_text("Train more").wait_for(timeout=120_000)
    assert float(re.search(r"(\S+)%", page.inner_text("#status"))[1]) > 95
    pad = page.locator("#pad").bounding_box()
    ring = [
        (pad["x"] + 112 + 45 * np.cos(at), pad["y"] + 112 + 80 * np.sin(at)) for at in np.linspace(0, 6.3, 30)
    ]
    page.mouse.move(*ring[0])
    page.mouse.down()
    for point in ring:
        page.mouse.move(*point)
    page.mouse.up()
    page.get_by_text("It reads a 0").wait_for()
    page.screenshot(path=tmp_path / "page.png")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "bundle" / "state.safetensors")
    session = opened(digits["network"](), tmp_path / "artifacts")
    session.load_bundle(tmp_path / "bundle")
    assert session.eval_step(digits["training_and_held_out"]()[1]).at(0) < 0.2
    assert all(url.removeprefix("blob:").startswith(site) for url in requests)
