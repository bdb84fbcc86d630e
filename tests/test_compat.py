import json
import os
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxbind import Session, UnsupportedError, ValidationError, compat
from onnxbind.compat import CheckpointState, LinearLRScheduler, Module, Optimizer
from onnxbind.training import Checkpoint
from tests.paths import DATA, ORT_TRAINING

old_api_script = pytest.importorskip("tests.training.old_api_script", reason="needs onnxruntime")

OLD_PYTHON = os.environ.get("ONNXBIND_ORT_TRAINING_PYTHON")


def opened(run):
    folder = ORT_TRAINING / run
    state = CheckpointState.load_checkpoint(folder / "checkpoint")
    module = Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    return state, module, Optimizer(folder / "optimizer_model.onnx", module)


def assert_same_observations(actual, expected):
    actual, expected = np.load(actual), np.load(expected)
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if value.dtype.kind == "f":
            assert_allclose(actual[name], value, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)
        else:
            assert_array_equal(actual[name], value, err_msg=name)


def test_a_script_sees_what_it_saw_on_the_old_package(tmp_path):
    run = ORT_TRAINING / "cnn"
    old_api_script.main("onnxbind", run, tmp_path / "ours", run / "checkpoint_after")
    assert_same_observations(tmp_path / "ours" / "seen.npz", DATA / "ort-training-1.19-script.npz")
    assert list(Session(tmp_path / "ours" / "exported.onnx").signature.inputs) == ["input"]


@pytest.mark.skipif(not OLD_PYTHON, reason="ONNXBIND_ORT_TRAINING_PYTHON names no interpreter")
@pytest.mark.parametrize(("run", "external_data"), [("cnn", True), ("mlp_adamw", False), ("mlp_sgd", False)])
@pytest.mark.slow
def test_the_old_package_resumes_from_our_checkpoint_as_we_do(run, external_data, tmp_path):
    run = ORT_TRAINING / run
    old_api_script.main("onnxbind", run, tmp_path / "start")
    Checkpoint.load(tmp_path / "start" / "saved").save(tmp_path / "ours", external_data=external_data)
    command = [OLD_PYTHON, old_api_script.__file__, "onnxruntime", run, tmp_path / "old", tmp_path / "ours"]
    subprocess.run(command, check=True, cwd=tmp_path)
    old_api_script.main("onnxbind", run, tmp_path / "new", tmp_path / "ours")
    assert_same_observations(tmp_path / "new" / "seen.npz", tmp_path / "old" / "seen.npz")
    assert Checkpoint.load(tmp_path / "old" / "saved").optimizer_steps == 6


@pytest.mark.parametrize("swapped", [False, True])
def test_the_scheduler_gives_the_recorded_rates(swapped, recwarn):
    folder = ORT_TRAINING / "mlp_adamw"
    schedule, golden = (
        json.loads((folder / "recipe.json").read_text())["scheduler"],
        np.load(folder / "golden.npz"),
    )
    optimizer = opened("mlp_adamw")[2]
    counts = sorted([schedule["warmup"], schedule["total"]], reverse=swapped)
    scheduler = LinearLRScheduler(optimizer, *counts, schedule["initial_lr"])
    assert ["swapped" in str(warning.message) for warning in recwarn] == [True] * swapped
    for rate in golden["lr"]:
        assert optimizer.get_learning_rate() == pytest.approx(rate, 1e-6)
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("trainable_only", [False, True])
def test_a_buffer_goes_back_where_it_came_from(trainable_only):
    _, module, _ = opened("cnn")
    buffer = module.get_contiguous_parameters(trainable_only).numpy() + 1
    module.copy_buffer_to_parameters(buffer)
    assert_array_equal(module.get_contiguous_parameters(trainable_only).numpy(), buffer)


def test_optimizer_state_is_saved_only_when_asked_for(tmp_path):
    CheckpointState.save_checkpoint(opened("mlp_sgd")[0], tmp_path / "saved")
    assert Checkpoint.load(tmp_path / "saved").optimizer_steps is None


def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path):
    model, common = ORT_TRAINING / "cnn" / "model.onnx", {"artifact_directory": tmp_path}
    with pytest.raises(UnsupportedError, match="ort_format"):
        compat.generate_artifacts(model, ort_format=True, **common)
    with pytest.raises(ValidationError, match="a loss of your own"):
        compat.generate_artifacts(model, loss=object(), **common)
    with pytest.raises(ValidationError, match="device"):
        Module(model, opened("cnn")[0], device="tpu")
    assert not any(tmp_path.iterdir())
