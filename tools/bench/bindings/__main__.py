"""The cost of a call through a generated binding, beside a hand-written call of the same session.

The tiny model is Relu on a float32 [2,3] tensor. MiniLM encodes one text of 16 tokens. The classifier gives
one row of probabilities, which the hand-written C++ leaves in onnxruntime's maps and the hand-written
JavaScript in a matrix. Sessions have one thread. A hand-written call wraps the caller's data, runs and reads
the output's data; it checks nothing. A time is the best of many short interleaved rounds.

It needs `npm install --ignore-scripts` in examples/bindings, and onnxruntime's headers under
ONNXRUNTIME_INCLUDE.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import onnxruntime
from huggingface_hub import hf_hub_download

from onnxbind.bindings import write_binding
from tools.bench import timing
from tools.bench.calls import unary

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
PACKAGES = ROOT / "examples" / "bindings" / "node_modules"
IRIS = ROOT / "tests" / "data" / "exported-models" / "sklearn_zipmap_string_labels" / "model.onnx"
TARGETS = {"tiny": 1.5, "minilm": 1.05}


def prepare(folder: Path) -> None:
    (folder / "tiny.onnx").write_bytes(unary("Relu", "float"))
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")
    shutil.copy(IRIS, folder / "iris.onnx")
    for name in ("tiny", "minilm", "iris"):
        for suffix in ("ts", "hpp"):
            write_binding(folder / f"{name}.onnx", folder / f"{name}.{suffix}")


def report(where: str, command: list[object], folder: Path) -> None:
    """The program prints a line for each model: its name, our seconds and the hand-written call's."""
    for line in subprocess.check_output(list(map(str, command)), cwd=folder, text=True).splitlines():
        name, ours, theirs = line.split()
        ratio = float(ours) / float(theirs)
        target = TARGETS.get(name)
        timing.print_row(
            f"{name}, {where}",
            timing.duration(float(ours)),
            f"{timing.duration(float(theirs))} (hand-written)",
            f"{ratio:.3g}x its time",
            "none" if target is None else f"within {target}x",
            target is None or ratio <= target,
        )


def javascript(folder: Path) -> None:
    (folder / "node_modules").symlink_to(PACKAGES)
    (folder / "package.json").write_text(json.dumps({"type": "module"}))
    shutil.copy(ROOT / "examples" / "bindings" / "tsconfig.json", folder)
    shutil.copy(HERE / "calls.mjs", folder)
    subprocess.run([PACKAGES / ".bin" / "tsc"], cwd=folder, check=True)
    for runtime in ("onnxruntime-node", "onnxruntime-web"):
        report(runtime, ["node", "calls.mjs", runtime], folder)


def cpp(folder: Path) -> None:
    include = next(Path(os.environ["ONNXRUNTIME_INCLUDE"]).rglob("onnxruntime_cxx_api.h")).parent
    library = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*"))
    (folder / "libonnxruntime.so.1").symlink_to(library)
    options = ["-std=c++20", "-O2", f"-I{include}", f"-I{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run(["c++", *options, HERE / "calls.cpp", library, "-o", folder / "calls"], check=True)
    report("C++", [folder / "calls"], folder)


if __name__ == "__main__":
    timing.print_header()
    with tempfile.TemporaryDirectory() as temporary:
        prepare(Path(temporary))
        javascript(Path(temporary))
        cpp(Path(temporary))
