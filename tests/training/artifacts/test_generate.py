import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator
from scipy.special import expit, log_softmax

from onnxbind import ExecutionError, FormatError, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.training import Checkpoint, TrainingSession, generate_artifacts
from onnxbind.training._artifacts import build_artifacts
from tests.paths import DATA
from tests.training.models import batch, linear, model_of, normal, regularized, session_on

STORED = DATA / "formats" / "artifacts-1"


def shifted(shape: str, **weights):
    """A model whose output is its input plus `w`, so that the gradient of `w` is that of the loss."""
    return model_of(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Add(x, w) }}", **weights)


@pytest.mark.parametrize(
    ("loss", "value", "slope"),
    [
        ("mse", lambda z, y: (z - y) ** 2, lambda z, y: 2 * (z - y)),
        ("l1", lambda z, y: abs(z - y), lambda z, y: np.sign(z - y)),
        ("bce_with_logits", lambda z, y: np.logaddexp(0, z) - y * z, lambda z, y: expit(z) - y),
    ],
)
def test_a_loss_and_its_gradient_follow_the_formula_even_on_large_logits(loss, value, slope):
    logits = np.array([[-1e4, -90, -0.5], [0.3, 90, 1e4]], np.float32)
    target = np.array([[1, 0, 0.25], [1, 0, 1]], np.float32)
    session = session_on(shifted("2,3", w=logits), loss=loss)
    outputs = session.train_step({"x": np.zeros((2, 3), np.float32), "target": target})
    assert list(outputs) == ["loss"]
    assert_allclose(outputs["loss"], value(logits.astype(float), target).mean(), rtol=1e-6)
    assert_allclose(session.gradients["w"], slope(logits.astype(float), target) / 6, rtol=1e-5, atol=1e-7)


def test_cross_entropy_takes_classes_along_axis_1():
    scores, labels = normal(2, 5, 3), np.array([[0, 4, 2], [1, 1, 3]])
    session = session_on(shifted("2,5,3", w=scores))
    assert str(session.train_signature.inputs["labels"]) == "int64[2,3]"
    loss = session.train_step([np.zeros_like(scores), labels]).at(0)
    chosen = np.eye(5)[labels].transpose(0, 2, 1)
    assert_allclose(loss, -(log_softmax(scores, 1) * chosen).sum() / 6, rtol=1e-6)
    assert_allclose(session.gradients["w"], (np.exp(log_softmax(scores, 1)) - chosen) / 6, atol=1e-6)


def test_the_models_own_loss_comes_first_and_its_other_outputs_follow():
    text = "(float[3] x) => (float total, float[3] y) { y = Mul(x, w) total = ReduceSum<keepdims=0>(y) }"
    session = session_on(model_of(text, w=normal(3)), loss=None)
    assert list(session.train_step([[1, 2, 3]])) == ["total", "y"]
    assert_array_equal(session.gradients["w"], [1, 2, 3])


def test_the_loss_and_the_extra_outputs_may_be_any_values(tmp_path):
    text = "(float[n,4] x) => (float[n,3] y) { loss = MatMul(x, w) target = Tanh(loss) y = Neg(target) }"
    model = model_of(text, w=normal(4, 3))
    session = session_on(model, loss="mse", loss_input="loss", outputs=["y"])
    x = normal(5, 4)
    outputs = session.train_step({"x": x, "target": np.zeros((5, 3))})
    assert_allclose(outputs.at(0), np.mean((x @ normal(4, 3)) ** 2), rtol=1e-5)
    assert_allclose(outputs["y"], -np.tanh(x @ normal(4, 3)), rtol=1e-5)


def test_by_default_every_weight_that_matters_is_trained():
    made = build_artifacts(regularized(), frozen=["w1"])
    assert made.checkpoint.trainable == ("scale", "bias", "w2")
    assert made.checkpoint.frozen == ("w1", "mean", "var")


def test_frozen_layers_cost_no_backward_work():
    def products(**choices):
        nodes = build_artifacts(regularized(), **choices).training_model.graph.node
        return sum(node.op_type in ("MatMul", "Gemm") for node in nodes)

    assert products(requires_grad=["w2"], frozen=["w1"]) == 3
    assert products(requires_grad=["w1", "w2"]) == 5


def test_an_old_model_that_lists_its_weights_as_inputs_trains():
    text = "(float[n,4] x, float[4,3] w, float[3] b) => (float[n,3] y) { y = Gemm(x, w, b) }"
    old = model_of(text, opset=9, w=normal(4, 3), b=normal(3))
    old.ir_version = 3
    before = old.SerializeToString()
    sessions = [session_on(model, requires_grad=["w"]) for model in (old, linear())]
    assert [list(session.train_signature.inputs) for session in sessions] == [["x", "labels"]] * 2
    assert sessions[0].train_step(batch()).at(0) == sessions[1].train_step(batch()).at(0)
    assert old.SerializeToString() == before


def test_a_spelled_out_layer_norm_is_fused_and_keeps_its_meaning():
    text = """(float[2,6] x) => (float[2,6] y) {
        h = Mul(x, w)
        mean = ReduceMean<axes=[-1]>(h)  centred = Sub(h, mean)
        squares = Pow(centred, two)  variance = ReduceMean<axes=[-1]>(squares)
        padded = Add(variance, epsilon)  root = Sqrt(padded)  unit = Div(centred, root)
        scaled = Mul(unit, scale)  y = Add(scaled, bias)
    }"""
    weights = {"w": normal(6), "scale": normal(6, seed=1), "bias": normal(6, seed=2)}
    model = model_of(text, opset=11, two=np.float32(2), epsilon=np.float32(0.01), **weights)
    assert "Pow" not in {
        node.op_type for node in build_artifacts(model, loss="mse").training_model.graph.node
    }
    fused, plain = (
        session_on(model, loss="mse", requires_grad=weights, keep_modes=keep) for keep in (False, True)
    )
    feeds = [normal(2, 6), normal(2, 6, seed=1)]
    assert_allclose(fused.train_step(feeds).at(0), plain.train_step(feeds).at(0), rtol=1e-5)
    for name in weights:
        assert_allclose(fused.gradients[name], plain.gradients[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"requires_grad": ["ww"]}, "requires_grad: expected the name of an initializer, got 'ww'.*'w'"),
        ({"requires_grad": "w"}, "requires_grad: expected a list of names"),
        ({"requires_grad": []}, "at least one weight"),
        ({"frozen": ["x"]}, "it is a value with no initializer"),
        ({"requires_grad": ["w"], "frozen": ["w"]}, "got both"),
        ({"loss": "hinge"}, "loss: expected one of 'cross_entropy'"),
        ({"loss": None}, "output 'y': expected one element, got float.n,3."),
        ({"optimizer": "adam"}, "optimizer: expected 'adamw', 'sgd'"),
        ({"max_grad_norm": 0}, "max_grad_norm: expected a finite number above 0"),
        ({"outputs": ["z"]}, "z: expected the name of a value"),
    ],
)
def test_a_wrong_choice_is_named_and_nothing_is_written(choices, message, tmp_path):
    with pytest.raises(ValidationError, match=message):
        generate_artifacts(linear(), tmp_path / "out", **choices)
    assert not (tmp_path / "out").exists()


def test_an_operator_without_a_gradient_rule_is_named():
    model = model_of("(float[n,3] x) => (float[n,3] y) { y = my.Blur(x, w) }", w=normal(3))
    model.opset_import.add(domain="my", version=1)
    with pytest.raises(UnsupportedError, match="Blur"):
        build_artifacts(model)


def test_a_weight_that_the_loss_ignores_is_warned_of():
    with pytest.warns(SignatureWarning, match="unused"):
        session = session_on(shifted("n,3", w=normal(3), unused=normal(2)), requires_grad=["w", "unused"])
    for _ in range(2):
        session.train_step([normal(2, 3), [0, 1]])
    assert_array_equal(session.gradients["unused"], [0, 0])


def test_artifacts_of_another_run_are_replaced_whole(tmp_path):
    generate_artifacts(linear(), tmp_path)
    generate_artifacts(linear(), tmp_path, optimizer=None)
    assert TrainingSession.from_directory(tmp_path).optimizer is None


def test_the_graphs_run_without_us(tmp_path):
    generate_artifacts(linear(), tmp_path)
    session = TrainingSession.from_directory(tmp_path)
    session.train_step(batch())
    feeds = batch() | dict(Checkpoint.load(tmp_path / "checkpoint").parameters)
    _, *gradients = ReferenceEvaluator(str(tmp_path / "training_model.onnx")).run(None, feeds)
    for name, gradient in zip(("w", "b"), gradients, strict=True):
        assert_allclose(gradient, session.gradients[name], atol=1e-6)


def test_stored_artifacts_of_format_1_train_without_autodiff_or_onnx_ir():
    script = f"""
import sys
from onnxbind.training import TrainingSession, set_seed
set_seed(1)
session = TrainingSession.from_directory({str(STORED)!r})
feeds = [[[1.0, 2, 3, 4], [4, 3, 2, 1], [0, 1, 0, -1]], [0, 1, 2]]
session.learning_rate = 0.05
before = session.eval_step(feeds).at(0)
for _ in range(60):
    session.train_step(feeds), session.optimizer_step(), session.lazy_reset_grad()
assert session.eval_step(feeds).at(0) < before / 10
assert not [name for name in sys.modules if name.startswith(("onnx_ir", "onnxbind.autodiff"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 9', "artifact format 9.*upgrade"),
        ('"format": 1', '"format": "1"', "damaged"),
        ('"parameters"', '"weights"', "damaged"),
        ('["w1"', '["w9"', "names the input 'w9'"),
    ],
)
def test_a_newer_or_damaged_stamp_is_refused(old, new, message):
    model = onnx.load(STORED / "training_model.onnx")
    model.metadata_props[0].value = model.metadata_props[0].value.replace(old, new)
    with pytest.raises(FormatError, match=message):
        TrainingSession(STORED / "checkpoint", model)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["eval"], "eval_model.onnx: expected the training model"),
        (["training", "training"], "training_model.onnx: expected the eval model"),
        (["training", "eval", "eval"], "eval_model.onnx: expected the optimizer model"),
    ],
)
def test_models_in_the_wrong_place_are_refused(files, message):
    with pytest.raises(FormatError, match=message):
        TrainingSession(STORED / "checkpoint", *(STORED / f"{name}_model.onnx" for name in files))


def test_a_forward_model_is_not_taken_for_a_training_model():
    with pytest.raises(FormatError, match="not a training model; make one with generate_artifacts"):
        TrainingSession(STORED / "checkpoint", linear())


def test_an_inner_name_that_is_not_utf8_trains_like_any_other():
    damaged = regularized().SerializeToString().replace(b"normed", b"norm\xffd")
    losses = [session_on(model).eval_step(batch()).at(0) for model in (damaged, regularized())]
    assert losses[0] == losses[1]


def test_the_loss_may_be_of_an_inner_value_that_has_the_labels_name():
    text = "(float[3] x) => (float[3] y) { target = Mul(x, w) y = Neg(target) }"
    session = session_on(model_of(text, w=np.float32([1, 2, 3])), loss="l1", loss_input="target")
    assert session.train_step({"x": [1, 1, 1], "target": [0, 0, 0]}).at(0) == 2


def test_a_transposed_target_is_refused():
    session = session_on(shifted("?,?", w=normal(1)), loss="mse")
    with pytest.raises(ExecutionError):
        session.train_step([normal(2, 3), normal(3, 2)])


def test_binary_cross_entropy_in_double_precision():
    logits, target = np.array([-800, 0, 1e-3, 800]), np.array([1, 1, 0, 0.5])
    model = model_of("(double[4] x) => (double[4] y) { y = Add(x, w) }", w=logits)
    session = session_on(model, loss="bce_with_logits")
    loss = session.train_step([np.zeros(4), target]).at(0)
    assert_allclose(loss, np.mean(np.logaddexp(0, logits) - target * logits), rtol=1e-12)
    assert_allclose(session.gradients["w"], (expit(logits) - target) / 4, rtol=1e-12)


@pytest.mark.parametrize("free", ["n", "?"])
@pytest.mark.parametrize("declared", ["1", "n"])
def test_a_model_whose_batch_size_was_freed_in_its_input_alone_trains(free, declared):
    x, w, b, target = normal(4, 3), normal(3, 2), normal(1, 2), normal(4, 2)
    text = f"""(float[{free},3] x) => (float[{declared},2] y)
        <float[1,2] h, float[1,2] r, int64[2] s = {{-1,2}}>
        {{ h = MatMul(x, w) r = Reshape(h, s) y = Add(r, b) }}"""
    session = session_on(model_of(text, w=w, b=b), loss="mse")
    error = x @ w + b - target
    assert_allclose(session.train_step([x, target])["loss"], np.mean(error**2), rtol=1e-5)
    assert_allclose(session.eval_step([x, target])["loss"], np.mean(error**2), rtol=1e-5)
    assert_allclose(session.gradients["b"], error.sum(axis=0, keepdims=True) / 4, rtol=1e-5)


def test_true_sizes_that_cannot_be_inferred_stay_declared():
    text = "(float[n,6] x, int64[2] s) => (float[n,6] y) { h = Add(x, w) y = Reshape(h, s) }"
    session = session_on(model_of(text, w=normal(6)), loss="mse")
    assert session.train_signature.inputs["target"].shape == ("n", 6)


def test_a_name_made_up_for_all_free_axes_of_an_output_does_not_tie_the_label_s():
    text = "(float[n,3,t] x) => (float[y_dim_0,3,y_dim_0] y) { y = Add(x, w) }"
    session = session_on(model_of(text, w=np.zeros((3, 1), np.float32)))
    assert session.train_signature.inputs["labels"].shape == (None, None)
    assert_allclose(session.train_step([np.zeros((2, 3, 4)), np.ones((2, 4), int)])["loss"], np.log(3))


def test_a_negative_label_of_any_rank_is_refused():
    session = session_on(shifted("n,3,t", w=normal(3, 1)))
    with pytest.raises(ValidationError, match="class numbers from 0, got -1"):
        session.train_step([normal(1, 3, 2), [[0, -1]]])
