"""A small untrained network and scikit-learn's digits, for the browser, C and federated examples.

python examples/digits.py FOLDER    # writes a bundle there, with the digits in data.safetensors

A state that is already trained there stays as it is. One that cannot be read is moved aside.
"""

import argparse
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from sklearn.datasets import load_digits

from onnxbind import OnnxBindError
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


def new_session(artifacts: str) -> TrainingSession:
    """An untrained session, which can take any state of the bundle with `load_bundle`."""
    generate_artifacts(network(), artifacts, optimizer=AdamW(learning_rate=0.003))
    session = TrainingSession.from_directory(artifacts)
    session.reseed(0)  # Each run writes the same files, so a browser carries on with its training of them.
    return session


def write_bundle(folder: Path) -> None:
    move_aside_if_damaged(folder / "state.safetensors")
    with tempfile.TemporaryDirectory() as artifacts, new_session(artifacts) as session:
        try:
            session.export_bundle(folder)
        except FileExistsError:
            if not (folder / "state.safetensors").exists():
                raise
            write_around_the_state(session, folder)
            print(f"{folder} keeps its state of {session.step_count} steps. Delete the folder to start over.")
    for name, arrays in zip(("data", "held-out"), training_and_held_out(), strict=True):
        draft = folder / f"{name}.safetensors.new"
        draft.write_bytes(save(arrays))
        draft.replace(folder / f"{name}.safetensors")


def move_aside_if_damaged(state: Path) -> None:
    """A file that is cut short may still hold most of a long training."""
    if not state.is_file():
        return
    try:
        load_file(state)
    except (SafetensorError, AttributeError, TypeError):  # The last two are for a type that numpy lacks.
        names = (state.with_name(f"{state.name}.damaged-{number}") for number in itertools.count(1))
        aside = state.rename(next(name for name in names if not name.exists()))
        print(f"{state} cannot be read, and is now {aside}. An untrained state takes its place.")


def write_around_the_state(session: TrainingSession, folder: Path) -> None:
    """Renew the bundle's other files, if its trained state is one of this network."""
    state = folder / "state.safetensors"
    with tempfile.TemporaryDirectory(dir=folder) as new:
        session.export_bundle(new)
        shutil.copy(state, new)
        try:
            session.load_bundle(new)
        except OnnxBindError as error:
            reason = "holds training that this network cannot take. Delete it, or choose another folder"
            raise FileExistsError(f"{state} {reason}") from error
        for name in ("step.onnx", "eval.onnx", "manifest.json"):
            Path(new, name).replace(folder / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Write a bundle that learns to read digits.")
    parser.add_argument("folder", type=Path)
    try:
        write_bundle(parser.parse_args().folder)
    except OSError as error:
        sys.exit(str(error))
