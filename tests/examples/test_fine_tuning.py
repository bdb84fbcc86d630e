"""The examples that train published models."""

import re
import subprocess
import sys

import pytest

from tests.paths import ROOT
from tests.real_models import download, minilm, smollm

pytestmark = pytest.mark.slow


def printed_by(example, folder, *arguments):
    command = [sys.executable, ROOT / "examples" / example, *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def scores(text):
    return [float(score) for score in re.findall(r"held-out .*: (\S+)%", text)]


def test_resnet_learns_the_digits(tmp_path):
    pytest.importorskip("transformers")
    download("microsoft/resnet-18", "model.safetensors")
    before, after = scores(printed_by("finetune_resnet.py", tmp_path))
    assert before < 30 < 80 < after


def test_the_quantised_minilm_learns_to_match_dates(tmp_path):
    minilm("model_quantized.onnx")
    before, after = scores(printed_by("finetune_minilm.py", tmp_path))
    assert after > before + 15


def test_the_4_bit_language_model_learns_a_fact(tmp_path):
    before, after = printed_by("teach_a_fact.py", tmp_path, smollm("int4")).split("After:")
    assert "watering can" not in before
    assert "blue watering can" in after
