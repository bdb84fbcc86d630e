"""The environment of onnxruntime-training 1.19.2, for the benchmark and the tests. Run this to make it."""

import shutil
import sys
from pathlib import Path

from tools.release.environments import ROOT, create

PACKAGES = ["onnxruntime-training-cpu==1.19.2", "onnx==1.16.2", "numpy==2.0.2", "torch==2.13.0"]
VENV = ROOT / "build" / "ort-training-1.19"


def peer_python() -> Path:
    """Its interpreter, which is installed at the first call."""
    if not (VENV / "ready").exists():
        base = sys.executable if sys.version_info[:2] == (3, 11) else shutil.which("python3.11")
        if base is None:
            sys.exit("onnxruntime-training needs python3.11; install it, or set ONNXBIND_ORT_TRAINING_PYTHON")
        shutil.rmtree(VENV, ignore_errors=True)
        create(VENV, *PACKAGES, python=base)
        (VENV / "ready").touch()
    return VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


if __name__ == "__main__":
    peer_python()
