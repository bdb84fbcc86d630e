"""A training step of ResNet18 and of MobileNetV2 beside PyTorch eager, and the same step from a bundle.

Method. Forward, backward and AdamW on all weights, at batch 8 of 128x128 with two threads. Batch
normalisation uses each batch's statistics. Each contender has a process of its own; they take turns, and
each one's best step counts. The bundle runs on bare onnxruntime, with its outputs fed back as arrays.
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

from tools.bench.processes import race, serve, session_step, torch_step
from tools.bench.timing import print_header, print_speed

MODULE, THREADS, RATE, ROUNDS = "tools.bench.vision", 2, 1e-3, 25
BATCH = {
    "images": np.random.default_rng(0).standard_normal((8, 3, 128, 128), np.float32),
    "labels": np.arange(8),
}


def network(name: str):
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "ResNet18":
        config = transformers.ResNetConfig(
            layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
        )
    else:
        config = transformers.MobileNetV2Config(tf_padding=False)
    config.num_labels = 10
    return transformers.AutoModelForImageClassification.from_config(config).train()


def prepare(name: str, folder: Path) -> None:
    import torch

    from onnxbind.training import TrainingSession, generate_artifacts

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network(name),
            (torch.from_numpy(BATCH["images"]),),
            folder / "model.onnx",
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            dynamo=False,
        )
    generate_artifacts(folder / "model.onnx", folder)
    TrainingSession.from_directory(folder).export_bundle(folder / "bundle")


def ours(folder: str) -> None:
    serve(session_step(Path(folder), BATCH, THREADS))


def theirs(name: str) -> None:
    import torch

    torch.set_num_threads(THREADS)
    model, (images, labels) = network(name), map(torch.from_numpy, BATCH.values())
    serve(torch_step(model, lambda: model(images, labels=labels).loss, RATE))


def bundled(folder: str) -> None:
    import onnxruntime
    from safetensors.numpy import load_file

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(Path(folder, "step.onnx"), options)
    pairs = json.loads(Path(folder, "manifest.json").read_text())["state"]
    feeds = (
        load_file(Path(folder, "state.safetensors")) | BATCH | {"learning_rate": np.array(RATE, np.float32)}
    )

    def step() -> float:
        loss, *state = session.run(["loss", *pairs], feeds)
        feeds.update(zip(pairs.values(), state, strict=True))
        return float(loss)

    serve(step)


def main() -> None:
    print_header()
    for name in ("ResNet18", "MobileNetV2"):
        with tempfile.TemporaryDirectory() as folder:
            prepare(name, Path(folder))
            contenders = {
                "onnxbind": ["ours", folder],
                "PyTorch": ["theirs", name],
                "bundle": ["bundled", Path(folder, "bundle")],
            }
            times = {
                key: found["seconds"] for key, found in race(MODULE, contenders, ROUNDS, THREADS).items()
            }
        print_speed(f"{name}: step", {key: times[key] for key in ("onnxbind", "PyTorch")}, 1)
        print_speed(
            f"{name}: a bundle's step",
            {"onnxbind": times["bundle"], "the session": times["onnxbind"]},
            1 / 1.3,
        )


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    {role.__name__: role for role in (main, ours, theirs, bundled)}[(*sys.argv, "main")[1]](*sys.argv[2:])
