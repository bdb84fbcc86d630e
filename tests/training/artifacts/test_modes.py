"""Dropout and batch normalisation in train steps, in eval steps and after export."""

import contextlib

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from onnxbind import ExecutionError, Session, ValidationError
from onnxbind.training import Checkpoint, set_seed
from onnxbind.training._artifacts import build_artifacts
from tests.training.models import batch, model_of, normal, regularized, session_on, train

NORM = (
    """(float[n,3] x) => (float[n,3] y) { y = BatchNormalization<momentum=0.8>(x, scale, bias, mean, var) }"""
)
ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)


def norm_model(text=NORM):
    return model_of(text, scale=ONES, bias=ZEROS, mean=ZEROS, var=ONES)


def test_running_statistics_get_no_gradient_yet_are_updated_saved_and_exported(tmp_path):
    session = session_on(norm_model(), requires_grad=["scale", "bias", "mean", "var"], outputs=["y"])
    x, labels = normal(8, 3) * 2 + 5, np.arange(8) % 3
    assert_allclose(session.train_step([x, labels])["y"], (x - x.mean(0)) / x.std(0), atol=1e-4)
    assert list(session.gradients) == ["scale", "bias"]
    evaluated = session.eval_step([x, labels])["y"]
    saved = Checkpoint.load(session.checkpoint.to_bytes()).parameters
    assert_allclose(saved["mean"], 0.2 * x.mean(0), rtol=1e-5)
    assert_allclose(saved["var"], 0.8 + 0.2 * x.var(0), rtol=1e-5)
    assert_allclose(evaluated, (x - saved["mean"]) / np.sqrt(saved["var"]), atol=1e-4)
    session.export_for_inference(tmp_path / "model.onnx", ["y"])
    assert_allclose(Session(tmp_path / "model.onnx").run([x[:1]])["y"], evaluated[:1], atol=1e-6)


def test_a_model_exported_in_training_mode_evaluates_as_in_inference():
    text = """(float[n,3] x) => (float[n,3] y) {
        on = Constant<value=bool {1}>()
        h, new_mean, new_var = BatchNormalization<training_mode=1>(x, scale, bias, mean, var)
        y, mask = Dropout(h, , on)
    }"""
    made = build_artifacts(norm_model(text))
    for model in (made.training_model, made.eval_model):
        onnx.checker.check_model(model, full_check=True)
    x = normal(4, 3)
    assert_allclose(session_on(norm_model(text), outputs=["y"]).eval_step([x, [0] * 4])["y"], x, atol=1e-4)


def test_frozen_batch_norm_reads_its_statistics_and_leaves_them():
    session = session_on(norm_model(), freeze_batch_norm=True, outputs=["y"])
    x = normal(4, 3) + 5
    assert_allclose(session.train_step([x, [0] * 4])["y"], x, atol=1e-4)
    assert_array_equal(session.checkpoint.parameters["mean"], ZEROS)


def test_a_batch_with_a_nan_does_not_poison_the_statistics():
    session = session_on(norm_model())
    assert np.isnan(session.train_step([[[np.nan, 0, 0], [1, 2, 3]], [0, 1]]).at(0))
    assert_array_equal(session.checkpoint.parameters["mean"], ZEROS)


def test_a_layer_applied_twice_is_updated_twice():
    text = """(float[n,3] x) => (float[n,3] y) {
        a = BatchNormalization<momentum=0.5>(x, scale, bias, mean, var)
        twice = Add(x, x)
        b = BatchNormalization<momentum=0.5>(twice, scale, bias, mean, var)
        y = Add(a, b)
    }"""
    session, x = session_on(norm_model(text)), normal(4, 3) + 5
    session.train_step([x, [0] * 4])
    assert_allclose(session.checkpoint.parameters["mean"], 1.25 * x.mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "mean = Identity(bias) var = Identity(scale) y = BatchNormalization(x, scale, bias, mean, var)",
        "y = BatchNormalization(x, scale, bias, bias, scale)",
    ],
)
def test_statistics_that_an_exporter_merged_with_equal_weights_are_separated(nodes):
    model = model_of(f"(float[n,3] x) => (float[n,3] y) {{ {nodes} }}", scale=ONES, bias=ZEROS)
    session, x = session_on(model), normal(4, 3) + 5
    session.train_step([x, [0] * 4])
    expected = [*ONES, *ZEROS, *0.1 * x.mean(0), *0.9 + 0.1 * x.var(0)]
    assert session.checkpoint.trainable == ("scale", "bias")
    assert_allclose(session.to_buffer(trainable_only=False), expected, rtol=1e-5)


def random_session(first, second="Identity(w)", shape="200,333", backend=None):
    text = f"""() => (float loss, float[{shape}] a, float[{shape}] b) {{
        a = {first}  b = {second}  c = Mul(a, w)  loss = ReduceSum<keepdims=0>(c)
    }}"""
    weights = np.ones([int(size) for size in shape.split(",")], np.float32)
    return session_on(model_of(text, w=weights, ratio=np.float32(0.3)), loss=None, backend=backend)


def test_dropout_keeps_the_right_share_independently_across_nodes_steps_and_places():
    set_seed(0)
    session = random_session("Dropout(w, ratio)", "Dropout(w, ratio)")
    first = session.train_step({})
    assert_allclose(np.unique(first["a"]), [0, 1 / 0.7], rtol=1e-6)
    assert_allclose(session.gradients["w"], 2 * first["a"], rtol=1e-6)
    mask = first["a"].ravel()
    error = 4 / np.sqrt(mask.size)  # Four standard errors.
    assert abs(np.mean(mask == 0) - 0.3) < error / 2
    others = [
        first["b"],
        session.train_step({})["a"],
        *(np.roll(mask, lag) for lag in (1, 2, 333, 512, 1024)),
    ]
    for other in others:
        assert abs(np.corrcoef(mask, other.ravel())[0, 1]) < error
    assert_array_equal(session.eval_step({})["a"], 1)


@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomNormalLike<mean=1.0, scale=2.0>(w)", stats.norm(1, 2)),
        ("RandomUniform<shape=[200,333], low=-1.0, high=3.0>()", stats.uniform(-1, 4)),
    ],
)
def test_other_random_operators_are_seeded_too(node, distribution):
    draws = []
    for _ in range(2):
        set_seed(1)
        draws.append(random_session(node).train_step({})["a"].ravel())
    assert_array_equal(*draws)
    assert stats.kstest(draws[0], distribution.cdf).pvalue > 1e-3


def test_masks_are_the_same_on_every_backend():
    masks = []
    for backend in (None, "reference"):
        set_seed(2)
        masks.append(random_session("Dropout(w, ratio)", shape="3,400", backend=backend).train_step({})["a"])
    assert_array_equal(*masks)


def test_a_seed_holds_for_sessions_opened_after_it():
    sessions = []
    for seed in (1, 2, 1):
        set_seed(seed)
        sessions.append(session_on(regularized()))
    first, other, again = (train(session, range(3)) for session in sessions)
    assert first == again != other


def test_a_seed_also_restarts_an_open_session():
    session, losses = session_on(regularized()), []
    for seed in (1, 2, 1):
        set_seed(seed)
        losses.append([float(session.train_step(batch()).at(0)) for _ in range(2)])
    assert losses[0] == losses[2] != losses[1]
    assert losses[0][0] != losses[0][1]


def test_without_a_seed_runs_differ(monkeypatch):
    monkeypatch.setattr("onnxbind.training._session._seeds._request", None)
    assert train(session_on(regularized()), range(3)) != train(session_on(regularized()), range(3))
    with pytest.raises(ValidationError, match="seed"):
        set_seed(1.5)


def test_an_empty_batch_does_not_poison_the_statistics():
    session = session_on(norm_model())
    with contextlib.suppress(ExecutionError):  # Some versions of onnxruntime refuse it.
        session.train_step([normal(0, 3), np.zeros(0, int)])
    assert_array_equal(session.checkpoint.parameters["mean"], ZEROS)
