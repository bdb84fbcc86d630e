"""Artifacts that we generate follow the runs recorded on onnxruntime-training 1.19.2."""

import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from onnxbind import Session
from onnxbind.training import TrainingSession, generate_artifacts
from tests.paths import ORT_TRAINING

LOSSES = {"CrossEntropyLoss": "cross_entropy", "MSELoss": "mse"}
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize(
    ("run", "backend"),
    [("mlp_adamw", None), ("mlp_sgd", None), ("cnn", None), ("encoder", None), ("mlp_adamw", "reference")],
)
def test_a_recorded_run_is_reproduced(run, backend, tmp_path):
    recipe = json.loads((ORT_TRAINING / run / "recipe.json").read_text())
    golden = np.load(ORT_TRAINING / run / "golden.npz")
    generate_artifacts(
        ORT_TRAINING / run / "model.onnx",
        tmp_path,
        requires_grad=recipe["requires_grad"],
        frozen=recipe["frozen"],
        loss=LOSSES[recipe["loss"]],
        optimizer=recipe["optimizer"].lower(),
        outputs=recipe["forward_outputs"],
    )
    for name in ("training", "eval", "optimizer"):
        model = onnx.load(tmp_path / f"{name}_model.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""}

    def feeds(step):
        return [golden[f"input/{step}/{name}"] for name in recipe["input_names"]]

    session = TrainingSession.from_directory(tmp_path, backend=backend, threads=1)
    assert (
        list(session.train_signature.inputs) == list(session.eval_signature.inputs) == recipe["input_names"]
    )
    schedule = recipe["scheduler"]
    session.register_linear_scheduler(
        warmup_steps=schedule["warmup"], total_steps=schedule["total"], initial_lr=schedule["initial_lr"]
    )
    losses, rates = [], []
    for step in range(recipe["steps"]):
        losses.append(session.train_step(feeds(step)).at(0))
        if (step + 1) % recipe["accumulate"] == 0:
            rates.append(session.learning_rate)
            session.optimizer_step()
            session.scheduler_step()
            session.lazy_reset_grad()

    assert_allclose(losses, golden["loss"], **CLOSE)
    assert_allclose(rates, golden["lr"], rtol=1e-6)
    evaluated = session.eval_step(feeds(0))
    assert_allclose(evaluated.at(0), golden["eval_loss"], **CLOSE)
    for name in recipe["requires_grad"] + recipe["frozen"]:
        assert_allclose(session.checkpoint.parameters[name], golden[f"final/{name}"], **CLOSE, err_msg=name)
    assert_allclose(session.to_buffer(), golden["buffer_trainable"], **CLOSE)
    assert_allclose(session.to_buffer(trainable_only=False), golden["buffer_all"], **CLOSE)

    session.export_for_inference(tmp_path / "trained.onnx", recipe["forward_outputs"])
    onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)
    assert_allclose(Session(tmp_path / "trained.onnx").run(feeds(0)[:-1]).at(0), evaluated.at(1), **CLOSE)
