"""The small exports of real architectures, and sessions on them."""

import json
import warnings

import numpy as np
import pytest

from onnxbind.errors import SignatureWarning
from onnxbind.training import TrainingSession, generate_artifacts
from tests.paths import ARCHITECTURES

TOKENS = np.random.default_rng(0).integers(1, 60, (2, 6))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}


def path_of(name):
    if "genai" in name:
        pytest.importorskip("onnxruntime", "1.23")  # Before, GroupQueryAttention has too few inputs.
    return ARCHITECTURES / name / "model.onnx"


def facts_of(name):
    """What `meta.json` says, the feeds, and all of `data.npz`."""
    meta = ARCHITECTURES / name / "meta.json"
    data = dict(np.load(ARCHITECTURES / name / "data.npz"))
    feeds = {key.removeprefix("in:"): value for key, value in data.items() if key.startswith("in:")}
    return json.loads(meta.read_text()) if meta.exists() else {"loss": "mse"}, feeds, data


def opened(model, folder, **choices):
    with warnings.catch_warnings(action="ignore", category=SignatureWarning):
        generate_artifacts(path_of(model) if isinstance(model, str) else model, folder, **choices)
    return TrainingSession.from_directory(folder, threads=1)


def steps(session, batch, count):
    losses = []
    for _ in range(count):
        losses.append(float(session.train_step(batch).at(0)))
        session.optimizer_step()
        session.lazy_reset_grad()
    return losses


def distance(actual, expected):
    """Of two mappings of arrays, relative to the size of the second."""
    one, other = (np.concatenate([np.ravel(each[name]) for name in expected]) for each in (actual, expected))
    return np.linalg.norm(one.astype(float) - other) / np.linalg.norm(other.astype(float))
