import json
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxbind import Session
from onnxbind.training import Checkpoint, TrainingSession
from tests.training.test_metrics import curves
from tests.training.trainer_models import classifier, samples


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(dropout=True), "net.onnx")
    np.savez("data.npz", **samples(100))
    return lambda *arguments: cli("train", "net.onnx", "data.npz", "--threads", 1, "--lr", 0.05, *arguments)


def test_it_writes_a_model_metrics_and_a_plot(train):
    result = train("--epochs", 10)
    assert result.exit_code == 0
    assert "labels: int64[batch]" in result.stdout
    assert "step 30: evaluation loss" in result.stdout
    header, *records = map(json.loads, Path("net-trained/metrics.jsonl").read_text().splitlines())
    assert header == {"format": 1}
    assert [record["step"] for record in records if record["kind"] == "step"] == list(range(1, 31))
    assert (records[-1]["kind"], records[-1]["samples"]) == ("evaluation", 10)
    drawn = curves(Path("net-trained/loss.svg").read_text())
    assert {name: len(points) for name, points in drawn.items()} == {"training": 30, "evaluation": 10}
    fresh = samples(200, seed=5)
    logits = Session("net-trained/model.onnx").run({"x": fresh["x"]})["logits"]
    assert np.mean(logits.argmax(1) == fresh["labels"]) > 0.75  # Chance is a third.


def test_ctrl_c_saves_and_resume_gives_the_files_of_an_unbroken_run(train, monkeypatch):
    train("--epochs", 3, "-o", "whole")
    step, handler = TrainingSession.optimizer_step, signal.getsignal(signal.SIGINT)

    def interrupted(session):
        step(session)
        if session.step_count == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TrainingSession, "optimizer_step", interrupted)
    stopped = train("--epochs", 3, "-o", "broken")
    assert (stopped.exit_code, Checkpoint.load("broken/checkpoint").optimizer_steps) == (1, 4)
    assert signal.getsignal(signal.SIGINT) is handler
    with open("broken/metrics.jsonl", "a") as file:  # As a kill between two checkpoints leaves it.
        file.write('{"kind": "step", "step": 5, "loss": 9.0}\n{"kind": "st')
    refused = train("--epochs", 3, "-o", "broken")
    assert (refused.exit_code, "resume from it" in refused.stderr) == (2, True)
    assert "Resuming after step 4 of 9" in train("--epochs", 3, "-o", "broken", "--resume").stdout
    for name in ("model.onnx", "metrics.jsonl", "loss.svg"):
        assert Path("broken", name).read_bytes() == Path("whole", name).read_bytes()


def test_a_target_means_regression(train):
    data = samples()
    np.savez("data.npz", x=data["x"], target=data["x"][:, :3])
    result = train("--test-data", "data.npz", "--optimizer", "sgd", "--momentum", 0.5, "--freeze", "b")
    assert (result.exit_code, "on 50 samples" in result.stdout, "accuracy" in result.stdout) == (
        0,
        True,
        False,
    )
    assert "b" in Checkpoint.load("net-trained/checkpoint").frozen


def test_a_non_finite_loss_is_a_finding(train):
    np.savez("data.npz", **samples() | {"x": np.full((50, 4), np.inf, np.float32)})
    result = train()
    assert (result.exit_code, "the loss of step 1 is nan" in result.stderr) == (1, True)
    assert not Path("net-trained/model.onnx").exists()


@pytest.mark.parametrize(
    ("arrays", "arguments", "message"),
    [
        ({"x": samples()["x"], "y": samples()["labels"]}, [], "the model takes 'x', 'labels'"),
        (samples() | {"labels": np.zeros(3, int)}, [], "the same number of rows"),
        (samples() | {"labels": np.full(50, 7)}, [], "label"),
        ({"x": np.array([{}], object)}, [], "data.npz"),
        (samples(), ["--steps", 1, "--epochs", 1], "one of them"),
        (samples(), ["--momentum", 0.9], "needs --optimizer sgd"),
        (samples(), ["--freeze", "absent"], "'absent'"),
        (samples(), ["--holdout", "nan"], "--holdout"),
        (samples(), ["--lora-alpha", 2], "need --lora RANK"),
        (samples(), ["--loss", "logits=none"], "'none' is not one of"),
        (samples(), ["--loss", "mse", "--loss", "logits=l1"], "OUTPUT=KIND"),
        (samples(), ["--loss-weight", "logits=much"], "OUTPUT=FACTOR"),
    ],
)
def test_unusable_input_is_one_line(train, arrays, arguments, message):
    np.savez("data.npz", **arrays)
    result = train(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_the_model_is_never_overwritten(cli, tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **samples())
    result = cli("train", tmp_path / "model.onnx", tmp_path / "data.npz", "-o", tmp_path)
    assert (result.exit_code, onnx.load(tmp_path / "model.onnx")) == (2, classifier())
