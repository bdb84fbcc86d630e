"""Artifacts that onnxruntime-training 1.19.2 generated, against what it computed from them."""

import functools
import io
import json
import tarfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from onnxbind import FormatError, Session, UnsupportedError, ValidationError
from onnxbind.autodiff import lower_legacy_graph
from onnxbind.autodiff._lowering._legacy_operators import LOWERINGS
from onnxbind.training import Checkpoint, TrainingSession, set_seed, state_of
from onnxbind.training._artifacts._legacy import convert_training
from tests.paths import DATA, ORT_TRAINING

pytest.importorskip("onnxruntime")

with tarfile.open(
    DATA / "ort-training-1.19-operators.tar.xz"
) as archive:  # From tools/fixtures/record_legacy.py.
    FILES = {member.name: archive.extractfile(member).read() for member in archive}
RECIPES = sorted({name.partition("/")[0] for name in FILES})
close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-6)


def graph_of(recipe):
    return onnx.load_from_string(FILES[f"{recipe}/training_model.onnx"])


def opened(recipe, checkpoint="checkpoint", optimizer=None, **options):
    files = (checkpoint, "training_model.onnx", "eval_model.onnx", optimizer)
    return TrainingSession(
        *(file and FILES[f"{recipe}/{file}"] for file in files), **options or {"threads": 1}
    )


def recorded(recipe, kind=""):
    golden = np.load(io.BytesIO(FILES[f"{recipe}/golden.npz"]))
    return {name.removeprefix(kind): value for name, value in golden.items() if name.startswith(kind)}


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "dropout"])
def test_a_step_gives_the_recorded_loss_gradients_and_statistics(recipe):
    session, feeds, golden = opened(recipe), recorded(recipe, "input/"), recorded(recipe)
    assert list(session.train_signature.inputs) == list(feeds)
    close(session.train_step(feeds).at(0), golden["loss"])
    gradients = recorded(recipe, "gradient/")
    assert gradients.keys() == session.gradients.keys()
    for name, gradient in gradients.items():
        close(session.gradients[name], gradient, err_msg=name, atol=1e-6 * max(1, abs(gradient).max()))
    for name, value in recorded(recipe, "frozen/").items():
        close(session.checkpoint.parameters[name], value, err_msg=name)
    close(session.eval_step(feeds).at(0), golden["eval_loss"])


def test_the_recordings_use_every_operator_that_is_lowered():
    assert LOWERINGS.keys() <= {
        (node.domain, node.op_type) for name in RECIPES for node in graph_of(name).graph.node
    }


@pytest.mark.parametrize("recipe", ["bert_static_12", "cnn", "decoder", "dropout", "lstm"])
def test_a_lowered_graph_is_standard_and_valid(recipe):
    lowered = convert_training(graph_of(recipe), Checkpoint.load(FILES[f"{recipe}/checkpoint"]).parameters)
    assert [entry.domain for entry in lowered.opset_import] == [""]
    onnx.checker.check_model(lowered, full_check=True)


@pytest.mark.parametrize("recipe", ["bert", "cnn", "concat"])
def test_other_batch_sizes_give_the_same_means(recipe):
    session, feeds = opened(recipe), recorded(recipe, "input/")
    session.train_step({name: np.concatenate([value, value]) for name, value in feeds.items()})
    for name, gradient in recorded(recipe, "gradient/").items():
        close(session.gradients[name], gradient, err_msg=name)
    assert np.isfinite(session.train_step({name: value[:1] for name, value in feeds.items()}).at(0))


@pytest.mark.parametrize("declared", ["[1,4]", "[n,4]", "[]"])
def test_broadcast_axes_are_found_whatever_is_declared(declared):
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1]>
        sums (float{declared} a, float[2,m,4] b) => (float[] y) {{
            own = Shape(a)
            other = Shape(b)
            axes, unused = com.microsoft.BroadcastGradientArgs(own, other)
            y = ReduceSum<noop_with_empty_axes = 1>(b, axes)
        }}"""
    )
    session, b = Session(lower_legacy_graph(model, {})), np.ones((2, 3, 4), np.float32)
    for rows in (1,) if declared == "[1,4]" else (1, 3):
        assert session.run([b[0, :rows], b])["y"].tolist() == [[[6 / rows] * 4] * rows]


def test_dropout_is_repeatable_and_its_gradient_follows_its_mask():
    feeds = recorded("dropout", "input/")

    def step(shift=0.0, seed=3):
        set_seed(seed)
        session = opened("dropout")
        session.checkpoint.parameters["0.bias"] += np.float32(shift)
        return session.train_step(feeds).at(0), session

    loss, session = step()
    assert loss == step()[0] != step(seed=4)[0]
    # The loss is quadratic in the bias, so the central difference is exact.
    close(session.gradients["0.bias"].sum(), step(0.5)[0] - step(-0.5)[0])
    assert session.train_step(feeds).at(0) != loss
    close(session.eval_step(feeds).at(0), recorded("dropout")["eval_loss"])


def test_binary_cross_entropy_stays_finite_on_large_logits():
    session, feeds = opened("sigmoid_bce"), recorded("sigmoid_bce", "input/")
    session.checkpoint.parameters["2.weight"] *= 0
    session.checkpoint.parameters["2.bias"] = logits = np.float32([200, -200, 0])
    target = feeds["target"]
    expected = np.mean(np.logaddexp(0, logits) - logits * target)
    close([session.train_step(feeds).at(0), session.eval_step(feeds).at(0)], [expected] * 2)
    close(session.gradients["2.bias"], ([1, 0, 0.5] - target).sum(axis=0) / target.size)


@pytest.mark.parametrize("optimizer", ["decaying", "uncorrected", "clipped", "sgd_clipped"])
def test_optimizer_settings_are_read_from_its_model(optimizer):
    session = opened("relu_mse", optimizer=f"{optimizer}.onnx")
    session.learning_rate = 0.1
    for _ in range(3):
        session.train_step(recorded("relu_mse", "input/"))
        session.optimizer_step()
        session.lazy_reset_grad()
    expected = Checkpoint.load(FILES[f"relu_mse/{optimizer}_after"])
    for name, value in expected.parameters.items():
        close(session.checkpoint.parameters[name], value, err_msg=name)
        close(
            state_of(session.checkpoint).optimizer.moments[name],
            state_of(expected).optimizer.moments[name],
            err_msg=name,
        )


def test_its_nominal_checkpoint_trains_once_it_has_values():
    session, feeds = opened("relu_mse", "nominal_checkpoint"), recorded("relu_mse", "input/")
    with pytest.raises(ValidationError, match="nominal"):
        session.train_step(feeds)
    session.from_buffer(opened("relu_mse").to_buffer())
    close(session.train_step(feeds).at(0), recorded("relu_mse")["loss"])


def test_the_reference_evaluator_runs_them_too():
    session = opened("decoder", backend="reference")
    session.train_step(recorded("decoder", "input/"))
    close(session.gradients["scale"], recorded("decoder")["gradient/scale"])


@pytest.mark.parametrize("recipe", ["batch_norm_mlp", "sigmoid_bce", "leaky_l1", "cnn"])
def test_export_gives_the_original_model_back(recipe, tmp_path):
    opened(recipe).export_for_inference(tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert list(Session(tmp_path / "model.onnx").run({"x": recorded(recipe)["input/x"]})) == ["y"]


@pytest.mark.parametrize("op_type", ["ReluGrad", "Relu"])
def test_an_unknown_operator_is_named(op_type):
    model = graph_of("relu_mse")
    node = next(node for node in model.graph.node if node.op_type == op_type)
    node.op_type, node.domain = "Mystery", "com.microsoft"
    with pytest.raises(UnsupportedError, match="Mystery"):
        TrainingSession(FILES["relu_mse/checkpoint"], model)


def test_an_unknown_optimizer_is_named():
    model = onnx.load(ORT_TRAINING / "cnn" / "optimizer_model.onnx")
    model.graph.node[0].op_type = "LambOptimizer"
    with pytest.raises(UnsupportedError, match="LambOptimizer"):
        opened("relu_mse").set_optimizer(model)
    with pytest.raises(FormatError, match="not an optimizer model"):
        opened("relu_mse").set_optimizer(FILES["relu_mse/eval_model.onnx"])


@pytest.mark.parametrize("run", ["mlp_adamw", "mlp_sgd", "cnn", "encoder"])
def test_a_reference_run_is_reproduced_across_a_resume(run):
    folder = ORT_TRAINING / run
    recipe, golden = json.loads((folder / "recipe.json").read_text()), np.load(folder / "golden.npz")
    every, schedule = recipe["accumulate"], recipe["scheduler"]
    batches = [
        [golden[f"input/{step}/{name}"] for name in recipe["input_names"]] for step in range(recipe["steps"])
    ]
    saved, losses, rates = None, [], []
    for part in (batches[: 2 * every], batches[2 * every :]):
        session = TrainingSession.from_directory(folder, checkpoint=saved, threads=1)
        session.register_linear_scheduler(
            warmup_steps=schedule["warmup"], total_steps=schedule["total"], initial_lr=schedule["initial_lr"]
        )
        for batch in part:
            losses.append(session.train_step(batch).at(0))
            if len(losses) % every == 0:
                rates.append(session.learning_rate)
                session.optimizer_step()
                session.scheduler_step()
                session.lazy_reset_grad()
        saved = session.checkpoint.to_bytes()
    exact = functools.partial(assert_allclose, rtol=1e-5, atol=1e-5)
    exact(losses, golden["loss"])
    exact(rates, golden["lr"])
    exact(session.eval_step(batches[0]).at(0), golden["eval_loss"])
    exact(session.to_buffer(), golden["buffer_trainable"])
    exact(session.to_buffer(trainable_only=False), golden["buffer_all"])
    for name, value in session.checkpoint.parameters.items():
        exact(value, golden[f"final/{name}"], err_msg=name)
