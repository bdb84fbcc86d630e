"""A small untrained network and scikit-learn's digits, for the browser, C and federated examples.

python examples/digits.py FOLDER    # writes a bundle there, with the digits in data.safetensors
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

from onnxbind.training import AdamW, TrainingSession, generate_artifacts

NETWORK = """<ir_version: 8, opset_import: ["": 18]>
digits (float[batch,1,8,8] image) => (float[batch,10] logits) {
    edges = Conv <pads = [1,1,1,1]> (image, first)
    active = Relu(edges)
    strokes = Conv <pads = [1,1,1,1]> (active, second)
    strong = Relu(strokes)
    pooled = MaxPool <kernel_shape = [2,2], strides = [2,2]> (strong)
    features = Flatten(pooled)
    kept = Dropout(features)
    logits = Gemm <transB = 1> (kept, last)
}"""
SHAPES = {"first": (16, 1, 3, 3), "second": (32, 16, 3, 3), "last": (10, 512)}


def network() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        values = random.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def training_and_held_out() -> list[dict[str, np.ndarray]]:
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int64)
    order = np.random.default_rng(0).permutation(len(labels))
    return [{"image": images[rows], "labels": labels[rows]} for rows in np.split(order, [1440])]


def write_bundle(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as artifacts:
        generate_artifacts(network(), artifacts, optimizer=AdamW(learning_rate=0.003))
        with TrainingSession.from_directory(artifacts) as session:
            session.export_bundle(folder)
    for name, arrays in zip(("data", "held-out"), training_and_held_out(), strict=True):
        save_file(arrays, folder / f"{name}.safetensors")


if __name__ == "__main__":
    write_bundle(Path(sys.argv[1]))
