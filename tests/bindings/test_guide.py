"""The guide to TypeScript and C++, with each of its commands run by a shell."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from onnxbind.bindings import write_binding
from tests.bindings.programs import PACKAGES, node_folder, tsc
from tests.package.test_docs import GUIDE, blocks, lines_of
from tests.paths import EXPORTED_MODELS, ROOT

EXAMPLES = ROOT / "examples" / "bindings"
needs_tools = pytest.mark.skipif(
    not all(map(shutil.which, ["npm", "micromamba", "c++"])),
    reason="needs npm, micromamba and a C++ compiler",
)


def test_the_code_in_the_guide_is_that_of_the_examples():
    files = [path for pattern in ("*.ts", "*.cpp") for path in EXAMPLES.glob(pattern)]
    known = {line.strip() for path in files for line in path.read_text("utf-8").splitlines()}
    shown = [
        line.strip() for block in blocks(GUIDE) if block.language in ("ts", "cpp") for line in lines_of(block)
    ]
    assert len(shown) > 20
    assert set(shown) <= known


@contextmanager
def serving(command, **options):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    line = "exec " + command.replace("8000", str(port))
    with subprocess.Popen(["bash", "-c", line], stdout=subprocess.PIPE, **options) as server:
        try:
            assert b"Serving" in server.stdout.readline()
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.terminate()


def classified(page, **sizes):
    for name, size in sizes.items():
        page.fill(f"[name={name}]", str(size))
    page.evaluate("document.querySelector('output').value = ''")
    page.get_by_role("button", name="Classify").click()
    page.wait_for_function("document.querySelector('output').value")
    return page.get_by_role("status").inner_text()


@pytest.mark.slow
@needs_tools
def test_the_guide_ends_in_a_page_and_a_program_that_agree_with_scikit_learn(browser, tmp_path, monkeypatch):
    shutil.copytree(
        EXAMPLES, tmp_path / "examples" / "bindings", ignore=shutil.ignore_patterns(PACKAGES.name)
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    namespace = {}
    printed = ""
    for block in blocks(GUIDE):
        if block.language == "python":
            exec(block.text, namespace)
        for line in lines_of(block) if block.language == "sh" else []:
            if "http.server" in line:
                server = line
                continue
            done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
            assert done.returncode == line.endswith("# exits with 1"), done.stdout + done.stderr
            printed += done.stdout

    def expected(flower):
        classifier = namespace["classifier"]
        scores = zip(classifier.classes_, classifier.predict_proba([flower])[0], strict=True)
        return [f"{label} {score:.2f}" for label, score in scores]

    first = expected([5.1, 3.5, 1.4, 0.2])
    assert "\n".join(first) in printed
    assert "\n".join(first) in GUIDE.read_text("utf-8")
    with serving(server) as address, browser.new_page() as page:
        page.goto(address)
        assert classified(page) == ", ".join(first)
        assert classified(page, petal_length=4.9, petal_width=1.6) == ", ".join(
            expected([5.1, 3.5, 4.9, 1.6])
        )
        refusal = classified(page, petal_width=20)
        assert refusal == "X[0, 3]: expected values of 0 to 10, got 20.0"
        assert refusal in GUIDE.read_text("utf-8")
        loading = """async () => {
            const { Model } = await import("./iris.js");
            await Model.load(await import("onnxruntime-web"), "absent.onnx");
        }"""
        with pytest.raises(Exception, match="absent.onnx: HTTP 404"):
            page.evaluate(loading)


@pytest.mark.slow
def test_the_example_of_a_stream_grows_its_cache(tmp_path):
    shutil.copy(EXPORTED_MODELS / "torch_dynamo_kv_cache" / "model.onnx", tmp_path / "decoder.onnx")
    shutil.copy(EXAMPLES / "decode.ts", node_folder(tmp_path))
    write_binding(tmp_path / "decoder.onnx", tmp_path / "decoder.ts")
    assert tsc(tmp_path, "--skipLibCheck") == ""  # The types of onnxruntime-node need those of Node.js.
    printed = subprocess.run(["node", "decode.js"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert re.sub(" ", "", printed.stdout).split() == ["[1,1,16][1,2,1,4]", "[1,1,16][1,2,2,4]"]
