import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.paths import ROOT

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def test_the_example_lowers_the_loss_and_moves_every_layer(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers", minversion="1")
    original, tokenizer = (
        hub.try_to_load_from_cache(REPOSITORY, f) for f in ("onnx/model.onnx", "tokenizer.json")
    )
    if not (isinstance(original, str) and isinstance(tokenizer, str)):
        pytest.skip("run examples/finetune_minilm.py once to download the model")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, ROOT / "examples" / "finetune_minilm.py", "--epochs", "3"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[0] > losses[1] > losses[2]
    trained = {tensor.name: tensor for tensor in onnx.load(tmp_path / "intents.onnx").graph.initializer}
    for tensor in onnx.load(original).graph.initializer:
        if (
            tensor.data_type == onnx.TensorProto.FLOAT and "key.bias" not in tensor.name
        ):  # Softmax cancels that.
            before, after = map(onnx.numpy_helper.to_array, (tensor, trained[tensor.name]))
            assert np.abs(after - before).max() > 1e-4, tensor.name
