"""The example, on a real SuperLink and four SuperNodes that start a new process for each round."""

import re
import runpy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from onnxbind.federated import FlowerClient
from tests.paths import ROOT

pytest.importorskip("flwr", "1.42")
aggregate = pytest.importorskip("flwr.server.strategy.aggregate").aggregate

EXAMPLE = ROOT / "examples" / "federated.py"


def output_of(command, folder):
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=600)
        finally:
            process.terminate()  # Unlike a kill, this lets it end Flower's programs.
    assert process.returncode == 0, output
    return output


def second_loss_of_kept_clients(folder, held_out):
    parts = [dict(np.load(path)) for path in folder.glob("part-*.npz")]
    settings = {"epochs": 5, "learning_rate": 0.005, "threads": 1}
    clients = [FlowerClient(folder / "artifacts", part, held_out, **settings) for part in parts]
    weights = clients[0].get_parameters({})
    for _ in range(2):
        weights = aggregate([client.fit(weights, {})[:2] for client in clients])
    return clients[0].evaluate(weights, {})[0]


def test_the_example_learns_with_four_nodes_and_after_one_is_killed(tmp_path, monkeypatch):
    output = output_of([sys.executable, EXAMPLE, "--kill-one"], tmp_path)
    replies = "".join(re.findall(r"aggregate_train: Received (\d) results", output))
    assert replies in ("444333", "444433")  # A quick node may answer once more before the kill.
    rounds = np.array(re.findall(r"^round \d: held-out loss (\S+), accuracy (\S+)%", output, re.M), float)
    losses, accuracies = rounds.T
    assert accuracies[3] >= 95
    assert accuracies[6] >= 95

    monkeypatch.syspath_prepend(EXAMPLE.parent)
    runpy.run_path(EXAMPLE)["write_files"](tmp_path)
    held_out = dict(np.load(tmp_path / "held-out.npz"))
    # Nodes that lose their moments are 3% off.
    assert losses[2] == pytest.approx(second_loss_of_kept_clients(tmp_path, held_out), rel=0.01)
    [logits] = onnxruntime.InferenceSession(tmp_path / "federated.onnx").run(
        None, {"image": held_out["image"]}
    )
    assert 100 * np.mean(logits.argmax(1) == held_out["labels"]) == pytest.approx(accuracies[6], abs=0.06)
