"""The three models of the training benchmark, as ONNX files and as PyTorch modules, with their batches."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

BATCHES = 64
VOCABULARY, WIDTH, HEADS, LAYERS = 30522, 384, 12, 6


class Encoder(nn.Module):
    """MiniLM-L6's architecture, without dropout as in its ONNX file, under the benchmark's head."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(512, WIDTH)
        self.types = nn.Embedding(2, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, input_ids, attention_mask, token_type_ids):
        positions = self.positions(torch.arange(input_ids.shape[1]))
        hidden = self.norm(self.words(input_ids) + self.types(token_type_ids) + positions)
        for layer in self.layers:
            hidden = layer(hidden, src_key_padding_mask=attention_mask == 0)
        return self.head(hidden.mean(1))


def module(workload: str) -> nn.Module:
    torch.manual_seed(0)
    if workload == "mlp":
        return nn.Sequential(
            nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
        )
    if workload == "cnn":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
        )
    return Encoder()


def batches(workload: str) -> dict[str, np.ndarray]:
    """Each input, stacked over the batches. Tokens are drawn evenly from the whole vocabulary."""
    random = np.random.default_rng(0)
    if workload == "minilm":
        tokens = random.integers(0, VOCABULARY, (BATCHES, 8, 64))
        return {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
            "labels": random.integers(0, 4, (BATCHES, 8)),
        }
    shape = (BATCHES, 64, 784) if workload == "mlp" else (BATCHES, 32, 1, 28, 28)
    return {"input": random.standard_normal(shape, np.float32), "labels": random.integers(0, 10, shape[:2])}


def prepare(workload: str, folder: Path) -> None:
    """Write `model.onnx`, with dynamic shapes at opset 17, and `batches.npz`."""
    data = batches(workload)
    np.savez(folder / "batches.npz", **data)
    if workload == "minilm":
        onnx.save(_minilm(), folder / "model.onnx")
        return
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module(workload),
            (torch.from_numpy(data["input"][0]),),
            folder / "model.onnx",
            input_names=["input"],
            output_names=["logits"],
            dynamic_axes={"input": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )


def _minilm() -> onnx.ModelProto:
    from huggingface_hub import hf_hub_download

    # onnxruntime-training cannot add its loss at the file's own opset, 11.
    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model = onnx.version_converter.convert_version(model, 17)
    model.ir_version = 8
    graph = model.graph
    weight = np.random.default_rng(0).normal(0, 0.02, (WIDTH, 4)).astype(np.float32)
    graph.initializer.append(numpy_helper.from_array(weight, "head.weight"))
    graph.initializer.append(numpy_helper.from_array(np.zeros(4, np.float32), "head.bias"))
    graph.node.append(helper.make_node("ReduceMean", ["last_hidden_state"], ["pooled"], axes=[1], keepdims=0))
    graph.node.append(helper.make_node("Gemm", ["pooled", "head.weight", "head.bias"], ["logits"]))
    del graph.output[:], graph.value_info[:]
    graph.output.append(helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch_size", 4]))
    return model
