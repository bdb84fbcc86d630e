"""A bundle on bare onnxruntime takes the steps that the session takes."""

import json
import shutil

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

from onnxbind import FormatError, Session, ValidationError
from onnxbind.training import SGD, TrainingSession
from tests.paths import ROOT
from tests.training.models import model_of, normal
from tests.training.tuning.bundled import session_and_batch
from tests.training.tuning.exports import opened, steps

STORED = ROOT / "tests" / "data" / "formats" / "bundle-1"


def bare_steps(folder, batch, count):
    manifest, state = (
        json.loads((folder / "manifest.json").read_text()),
        load_file(folder / "state.safetensors"),
    )
    runtime = onnxruntime.InferenceSession(folder / "step.onnx")
    rate, losses = np.array(manifest["learning_rate"], np.float32), []
    for _ in range(count):
        loss, *values = runtime.run(["loss", *manifest["state"]], {**batch, **state, "learning_rate": rate})
        state.update(zip(manifest["state"].values(), values, strict=True))
        losses.append(float(loss))
    save_file(state, folder / "state.safetensors")
    return losses


@pytest.mark.parametrize("kind", ["cnn", "pointwise", "transformer", "lora", "qlora", "float16"])
def test_a_bundle_follows_the_session_and_its_state_carries_on(kind, tmp_path):
    session, batch = session_and_batch(kind, tmp_path / "artifacts")
    steps(session, batch, 2)
    session.export_bundle(tmp_path / "bundle")
    expected = steps(session, batch, 23)
    tolerance = 5e-3 if kind == "float16" else 1e-4
    np.testing.assert_allclose(bare_steps(tmp_path / "bundle", batch, 20), expected[:20], atol=tolerance)
    again = TrainingSession.from_directory(tmp_path / "artifacts")
    again.load_bundle(tmp_path / "bundle")
    assert again.step_count == 22
    np.testing.assert_allclose(steps(again, batch, 3), expected[20:], atol=tolerance)
    evaluation = Session(tmp_path / "bundle" / "eval.onnx")
    assert set(evaluation.signature.inputs) <= {*batch, *load_file(tmp_path / "bundle" / "state.safetensors")}


def test_a_bundle_runs_as_a_stream(tmp_path):
    session, batch = session_and_batch("cnn", tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    state = json.loads((tmp_path / "manifest.json").read_text())["state"]
    stream = Session(tmp_path / "step.onnx").stream(state=state)
    stream.state = load_file(tmp_path / "state.safetensors")
    losses = [float(stream.run({**batch, "learning_rate": 0.01})["loss"]) for _ in range(5)]
    np.testing.assert_allclose(losses, steps(session, batch, 5), atol=1e-4)


def test_a_state_that_does_not_fit_changes_nothing(tmp_path):
    session, _ = session_and_batch("cnn", tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    before, state = session.to_buffer(), load_file(tmp_path / "state.safetensors")
    save_file(state | {"w": state["w"] + 1, "bias": state["bias"] * np.nan}, tmp_path / "state.safetensors")
    with pytest.raises(ValidationError, match=r"'bias'.*finite"):
        session.load_bundle(tmp_path)
    (tmp_path / "state.safetensors").write_bytes(b"short")
    with pytest.raises(FormatError, match=r"state\.safetensors"):
        session.load_bundle(tmp_path)
    session.set_optimizer(SGD())
    with pytest.raises(ValidationError, match="adamw"):
        session.load_bundle(tmp_path)
    np.testing.assert_array_equal(session.to_buffer(), before)


def test_a_stored_bundle_of_format_1_opens(tmp_path):
    session, batch = session_and_batch("cnn", tmp_path / "artifacts")
    session.load_bundle(STORED)
    shutil.copytree(STORED, tmp_path / "bundle")
    assert session.step_count == 2
    np.testing.assert_allclose(steps(session, batch, 2), bare_steps(tmp_path / "bundle", batch, 2), atol=1e-4)


@pytest.mark.parametrize("frozen", [["base"], []], ids=["parameter", "base"])
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_a_constant_that_safetensors_cannot_read_stays_in_the_graphs(dtype, frozen, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxbind.training._artifacts._build._SMALLEST_BASE", 1)
    text = "(float[n,256] x) => (float[n,3] y) { b = Cast<to=1>(base) h = MatMul(x, b) y = MatMul(h, w) }"
    model = model_of(text, 21, base=normal(256, 512).astype(dtype), w=normal(512, 3) / 400)
    model.ir_version = 10
    onnx.save(model, tmp_path / "model.onnx")
    session = opened(tmp_path / "model.onnx", tmp_path / "artifacts", requires_grad=["w"], frozen=frozen)
    batch = {"x": normal(5, 256), "labels": np.arange(5) % 3}
    session.export_bundle(tmp_path / "bundle")
    expected = steps(session, batch, 3)
    np.testing.assert_allclose(bare_steps(tmp_path / "bundle", batch, 2), expected[:2], atol=1e-4)
    session.load_bundle(tmp_path / "bundle")
    np.testing.assert_allclose(steps(session, batch, 1), expected[2:], atol=1e-4)
    assert "base" not in Session(tmp_path / "bundle" / "eval.onnx").signature.inputs


def test_the_manifest_names_the_batch_and_the_base(tmp_path):
    session, batch = session_and_batch("cnn", tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert sorted(manifest["batch"]) == sorted(batch)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"base": "another"}))
    with pytest.raises(ValidationError, match="other frozen weights"):
        session.load_bundle(tmp_path)


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (np.float32([1]), r"got float32\[1\]"),
        (np.float64([1, 2]), "got float64"),
        (np.float32([1, np.inf]), "finite"),
    ],
)
def test_a_tensor_of_another_shape_or_type_or_with_an_infinity_is_refused(bias, message, tmp_path):
    session, _ = session_and_batch("cnn", tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    save_file(load_file(tmp_path / "state.safetensors") | {"bias": bias}, tmp_path / "state.safetensors")
    with pytest.raises(ValidationError, match=f"'bias'.*{message}"):
        session.load_bundle(tmp_path)


def test_a_float16_weight_that_was_edited_in_place_reaches_its_master(tmp_path):
    text = "(float16[n,4] x) => (float16[n,3] y) { y = MatMul(x, w) }"
    session = opened(model_of(text, w=normal(4, 3).astype(np.float16)), tmp_path / "artifacts")
    session.checkpoint.parameters["w"][...] = 2
    session.export_bundle(tmp_path)
    np.testing.assert_array_equal(load_file(tmp_path / "state.safetensors")["optimizer/master/w"], 2)


def classifier(folder, **choices):
    model = model_of("(float[n,4] x) => (float[n,3] y) { y = MatMul(x, w) }", w=normal(4, 3))
    session = opened(model, folder / "artifacts", **choices)
    session.export_bundle(folder)
    return session


LOSS_CHOICES = [{}, {"ignore_index": -1}, {"label_smoothing": 0.1}, {"class_weights": [1, 2, 3]}]


@pytest.mark.parametrize("choices", LOSS_CHOICES, ids=str)
def test_a_negative_label_fails_both_graphs(choices, tmp_path):
    classifier(tmp_path, **choices)
    batch = {"x": normal(3, 4), "labels": np.array([0, -2, 1])}
    with pytest.raises(Exception, match="labels must be class numbers from 0"):
        bare_steps(tmp_path, batch, 1)
    with pytest.raises(Exception, match="labels must be class numbers from 0"):
        onnxruntime.InferenceSession(tmp_path / "eval.onnx").run(None, {**batch, "w": normal(4, 3)})


@pytest.mark.parametrize("kind", ["lora", "qlora"])
def test_a_negative_token_label_fails_the_step(kind, tmp_path):
    session, batch = session_and_batch(kind, tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    with pytest.raises(Exception, match="labels must be class numbers from 0"):
        bare_steps(tmp_path, batch | {"labels": np.full_like(batch["labels"], -1)}, 1)


@pytest.mark.parametrize("choices", LOSS_CHOICES, ids=str)
def test_ignored_labels_train_as_in_the_session_even_if_no_other_is_left(choices, tmp_path):
    session = classifier(tmp_path, **choices)
    ignored = choices.get("ignore_index", -100)
    some = {"x": normal(3, 4), "labels": np.array([0, ignored, 1])}
    none = some | {"labels": np.full(3, ignored)}
    np.testing.assert_allclose(bare_steps(tmp_path, some, 1), steps(session, some, 1), atol=1e-5)
    assert bare_steps(tmp_path, none, 1) == [0]
    steps(session, none, 1)
    np.testing.assert_allclose(bare_steps(tmp_path, some, 1), steps(session, some, 1), atol=1e-5)
