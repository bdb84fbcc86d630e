"""Compiling C and C++ against onnxruntime's headers, which its Python package lacks."""

import os
import shutil
import subprocess
from pathlib import Path

import onnxruntime
import pytest


def header_folder(compiler):
    """Skips the test without a compiler or the header, unless ONNXRUNTIME_INCLUDE promises them."""
    promised = os.environ.get("ONNXRUNTIME_INCLUDE")
    header = next(Path(promised or "/usr/include/onnxruntime").rglob("onnxruntime_c_api.h"), None)
    if not (header and shutil.which(compiler)):
        stop = pytest.fail if promised else pytest.skip
        stop(f"needs the compiler {compiler}, and onnxruntime_c_api.h under ONNXRUNTIME_INCLUDE")
    return header.parent


def linking(folder):
    """The options that link a program in `folder` to the library in onnxruntime's Python package."""
    library = next((Path(onnxruntime.__file__).parent / "capi").glob("libonnxruntime.so.*"), None)
    if library is None:
        pytest.skip("this onnxruntime comes without its C library")
    (folder / "libonnxruntime.so.1").symlink_to(library)
    return [library, f"-Wl,-rpath,{folder}"]


def compile_c(source, target, *options):
    command = ["cc", source, "-Wall", "-Werror", "-I", header_folder("cc"), *options, "-o", target]
    subprocess.run(command, check=True)
    return target
