"""A training step of ResNet18 and of MobileNetV2 beside PyTorch eager, and the same step from a bundle.

Method. Forward, backward and AdamW on all weights, at batch 8 of 128x128 with two threads. Batch
normalisation uses each batch's statistics. Each contender has a process of its own; they take turns, and
each one's best step counts. The bundle runs on bare onnxruntime, with its outputs fed back as arrays. It has
only standard operators, so its peer is a session that is kept from the blocked kernels.
"""

import json
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

from tools.bench.processes import race, serve, session_step, torch_step
from tools.bench.timing import print_header, print_row, print_speed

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


def export(model, images: np.ndarray, path: Path) -> None:
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.from_numpy(images),),
            path,
            input_names=["images"],
            dynamic_axes={"images": {0: "batch"}},
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            dynamo=False,
        )


def prepare(name: str, folder: Path) -> None:
    from onnxbind.training import TrainingSession, generate_artifacts

    export(network(name), BATCH["images"], folder / "model.onnx")
    generate_artifacts(folder / "model.onnx", folder)
    TrainingSession.from_directory(folder).export_bundle(folder / "bundle")


def ours(folder: str) -> None:
    serve(session_step(Path(folder), BATCH, THREADS))


def plain(folder: str) -> None:
    with mock.patch("onnxbind.training._session._runtime.channel_block", return_value=None):
        ours(folder)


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
    for name, speedup in (("ResNet18", 1), ("MobileNetV2", 1.2)):
        with tempfile.TemporaryDirectory() as folder:
            prepare(name, Path(folder))
            contenders = {
                "onnxbind": ["ours", folder],
                "PyTorch": ["theirs", name],
                "plain kernels": ["plain", folder],
                "bundle": ["bundled", Path(folder, "bundle")],
            }
            found = race(MODULE, contenders, ROUNDS, THREADS)
        times = {key: each["seconds"] for key, each in found.items()}
        print_speed(f"{name}: step", {key: times[key] for key in ("onnxbind", "PyTorch")}, speedup)
        peak, peer = found["onnxbind"]["peak"], found["PyTorch"]["peak"]
        sizes = f"{peak:.0f} MB", f"{peer:.0f} MB (PyTorch)", f"{peak / peer:.0%}"
        print_row(f"{name}: peak memory", *sizes, "no more", peak <= peer)
        print_speed(f"{name}: blocked kernels", {key: times[key] for key in ("onnxbind", "plain kernels")}, 1)
        print_speed(
            f"{name}: a bundle's step",
            {"onnxbind": times["bundle"], "a session on plain kernels": times["plain kernels"]},
            1 / 1.3,
        )


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    {role.__name__: role for role in (main, ours, plain, theirs, bundled)}[(*sys.argv, "main")[1]](
        *sys.argv[2:]
    )
