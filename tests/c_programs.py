"""Compiling C against onnxruntime's header, which its Python package lacks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def compile_c(source, target, *options):
    """Skips the test without a compiler or the header, unless ONNXRUNTIME_INCLUDE promises them."""
    promised = os.environ.get("ONNXRUNTIME_INCLUDE")
    header = next(Path(promised or "/usr/include/onnxruntime").rglob("onnxruntime_c_api.h"), None)
    if not (header and shutil.which("cc")):
        stop = pytest.fail if promised else pytest.skip
        stop("needs a C compiler, and onnxruntime_c_api.h under ONNXRUNTIME_INCLUDE")
    subprocess.run(
        ["cc", source, "-Wall", "-Werror", "-I", header.parent, *options, "-o", target], check=True
    )
    return target
