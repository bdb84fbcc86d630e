"""Published models, for the tests marked `slow`. Each is downloaded or built once."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

MINILM = "Xenova/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT = Path(os.environ.get("ONNXBIND_TEST_MODELS") or Path(tempfile.gettempdir(), "onnxbind-test-models"))


def download(repository, file):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


def minilm(file="model.onnx"):
    return download(MINILM, f"onnx/{file}")


def smollm(precision):
    """The folder that onnxruntime-genai's builder writes."""
    weights = download(SMOLLM, "model.safetensors")
    package = importlib.util.find_spec("onnxruntime_genai")
    if package is None:
        pytest.skip("needs onnxruntime-genai")
    builder = Path(package.origin).parent / "models" / "builder.py"
    folder = BUILT / f"smollm-{precision}"
    BUILT.mkdir(exist_ok=True)
    with FileLock(BUILT / "lock"):
        if not (folder / "tokenizer.json").exists():
            options = ["-m", SMOLLM, "-p", precision, "-e", "cpu", "-o", folder, "-c", weights.parents[3]]
            command = [sys.executable, builder, *options, "--extra_options", "hf_token=false"]
            subprocess.run(command, check=True, capture_output=True, cwd=BUILT)
    return folder
