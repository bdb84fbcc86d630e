import gc
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxbind import ExecutionError, Session, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.training import AdamW, Checkpoint, TrainingSession, core_of, set_seed
from onnxbind.training._artifacts import build_artifacts
from tests.training.models import batch, linear, model_of, normal, regularized, session_on, train

BACKENDS = pytest.mark.parametrize("backend", [None, "reference"])


def gradient_of(feeds):
    session = session_on(linear())
    session.train_step(feeds)
    return session.gradients["w"]


@BACKENDS
def test_gradients_add_up_until_the_step_after_a_reset(backend):
    session = session_on(linear(), backend=backend)
    session.train_step(batch(1))
    first = session.gradients["w"]
    session.train_step(batch(2, size=9))
    session.eval_step(batch(3))
    session.lazy_reset_grad()
    assert_allclose(session.gradients["w"], first + gradient_of(batch(2, size=9)), atol=1e-6)
    session.train_step(batch(3))
    assert_allclose(session.gradients["w"], gradient_of(batch(3)), atol=1e-6)
    assert_allclose(first, gradient_of(batch(1)), atol=1e-6)


def test_an_assigned_gradient_is_what_the_optimizer_uses():
    session = session_on(linear(), optimizer="sgd")
    session.train_step(batch())
    with pytest.raises(ValueError, match="read-only"):
        session.gradients["b"][0] = 1
    with pytest.raises(ValidationError, match=r"b: expected float\[3\], got float\[2\]"):
        session.gradients["b"] = [1, 2]
    session.gradients["b"] = [1, 2, 3]
    session.optimizer_step()
    assert_allclose(session.checkpoint.parameters["b"], normal(3) - [1e-3, 2e-3, 3e-3], atol=1e-7)


def test_outputs_belong_to_the_caller():
    session = session_on(linear(), outputs=["y", "b", "x"])
    feeds = batch(1)
    kept = session.train_step(feeds)
    copy = pickle.loads(pickle.dumps(kept))
    feeds["x"][:] = 0
    train(session, range(3))
    session.close()
    gc.collect()
    for name, value in copy.items():
        assert_array_equal(kept[name], value)


def test_feeds_are_converted_and_checked_as_in_inference():
    session, feeds = session_on(linear()), batch()
    expected = session.eval_step(feeds).at(0)
    for x in (feeds["x"].tolist(), np.asfortranarray(feeds["x"]), feeds["x"].astype(">f4")):
        assert session.train_step([x, feeds["labels"].astype(np.int32)]).at(0) == expected
    with pytest.raises(ValidationError) as caught:
        session.train_step({"x": normal(5, 7), "labels": [0.5], "w": normal(4, 3)})
    assert {problem.path.partition("[")[0] for problem in caught.value.problems} == {"x", "labels", "w"}


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_labels_of_another_batch_size_are_never_broadcast(loss):
    labels = [1] if loss == "cross_entropy" else normal(1, 3)
    with pytest.warns(SignatureWarning), pytest.raises(ExecutionError, match="likely cause.*n is 5"):
        session_on(linear(), loss=loss).train_step([normal(5, 4), labels])


def test_a_negative_label_is_refused_unless_it_is_the_ignored_one():
    feeds = batch() | {"labels": [0, 1, 2, -1, -1]}
    for choices in ({}, {"ignore_index": -100}):
        with pytest.raises(ValidationError, match="labels: expected class numbers from 0, got -1"):
            session_on(linear(), **choices).train_step(feeds)
    session = session_on(linear(), ignore_index=-1)
    session.train_step(feeds)
    assert_allclose(session.gradients["w"], gradient_of([feeds["x"][:3], [0, 1, 2]]), atol=1e-6)


@pytest.mark.parametrize("reset", [False, True])
@pytest.mark.parametrize("label", [3, 10**9])
def test_a_step_that_fails_changes_nothing(reset, label):
    def run(*, fail):
        set_seed(3)
        session = session_on(regularized())
        session.train_step(batch(0))
        if reset:
            session.lazy_reset_grad()
        if fail:
            with pytest.raises(ExecutionError, match=f"'labels' goes up to {label}"):
                session.train_step(batch(1) | {"labels": [0, 0, 0, 0, label]})
        state = session.checkpoint.to_bytes(), session.gradients["w2"].tobytes()
        return state, train(session, [1, 2]), session.checkpoint.to_bytes()

    assert run(fail=True) == run(fail=False)


@BACKENDS
def test_an_assigned_parameter_is_seen_at_once(backend):
    session = session_on(linear(), requires_grad=["w"], frozen=["b"], backend=backend)
    session.train_step(batch()), session.eval_step(batch())
    session.checkpoint.parameters["w"] = np.zeros((4, 3), np.float32)
    session.checkpoint.parameters["b"][:] = 0
    assert_allclose(
        [session.train_step(batch()).at(0), session.eval_step(batch()).at(0)], np.log(3), rtol=1e-6
    )


def test_sessions_that_share_a_checkpoint_take_turns_on_one_state():
    made = build_artifacts(linear())
    first, second = (TrainingSession(made.checkpoint, made.training_model, None, AdamW()) for _ in range(2))
    losses = train(first, [0]) + train(second, [1]) + train(first, [2, 3])
    assert losses == train(session_on(linear()), range(4))
    assert second.step_count == 4


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_resumed_run_equals_an_unbroken_one(optimizer, tmp_path):
    build_artifacts(regularized(), optimizer=optimizer).save(tmp_path)

    def run(steps, checkpoint=None):
        with TrainingSession.from_directory(tmp_path, checkpoint=checkpoint, threads=1) as session:
            session.register_linear_scheduler(warmup_steps=2, total_steps=10, initial_lr=0.05)
            for step in steps:
                train(session, [step])
                session.scheduler_step()
        return session.checkpoint

    set_seed(5)
    unbroken = run(range(8))
    set_seed(5)
    run(range(4)).save(tmp_path / "half")
    set_seed(6)
    run([])  # The seed in force is now another.
    assert run(range(4, 8), tmp_path / "half").to_bytes() == unbroken.to_bytes()


def test_buffers_follow_the_models_order_and_both_calls_default_to_the_trainable():
    session = session_on(linear(), requires_grad=["b"], frozen=["w"])
    assert session.parameter_names == ("w", "b")
    session.from_buffer(session.to_buffer() + 1)
    assert_array_equal(session.to_buffer(trainable_only=False), [*normal(4, 3).ravel(), *normal(3) + 1])
    with pytest.raises(ValidationError, match=r"expected float\[3\], got float\[15\]; trainable_only=True"):
        session.from_buffer(np.zeros(15))
    session.from_buffer(np.arange(15), trainable_only=False)
    assert_array_equal(session.checkpoint.parameters["w"], np.arange(12).reshape(4, 3))


def test_a_nominal_checkpoint_trains_once_it_is_filled(tmp_path):
    made = build_artifacts(linear(), requires_grad=["b"], frozen=["w"])
    made.checkpoint.save(tmp_path / "nominal", nominal=True)
    whole, nominal = (
        TrainingSession(c, made.training_model) for c in (made.checkpoint, tmp_path / "nominal")
    )
    nominal.from_buffer(whole.to_buffer())
    with pytest.raises(ValidationError, match="'w'; the checkpoint is nominal"):
        nominal.train_step(batch())
    nominal.from_buffer(whole.to_buffer(trainable_only=False), trainable_only=False)
    assert nominal.train_step(batch()) == whole.train_step(batch())


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: Checkpoint({"w": normal(4, 3)}), r"'b': expected float\[3\], got nothing"),
        (
            lambda: Checkpoint({"w": normal(3, 4), "b": normal(3)}),
            r"'w': expected float\[4,3\], got float\[3,4\]",
        ),
        (
            lambda: Checkpoint({"w": normal(4, 3), "b": np.zeros(3)}),
            r"'b': expected float\[3\], got double\[3\]",
        ),
        (
            lambda: Checkpoint({"w": normal(4, 3), "b": normal(3)}, frozen=["b"]),
            "a trainable one, got a frozen",
        ),
    ],
)
def test_another_models_checkpoint_is_refused(checkpoint, message):
    with pytest.raises(ValidationError, match=message):
        TrainingSession(checkpoint(), build_artifacts(linear()).training_model)


def test_calls_name_the_model_that_they_lack(tmp_path):
    made = build_artifacts(linear())
    session = TrainingSession(made.checkpoint, made.training_model, None, None)
    session.train_step(batch())
    for call in (
        lambda: session.eval_step(batch()),
        lambda: session.export_for_inference(tmp_path / "m", ["y"]),
    ):
        with pytest.raises(UnsupportedError, match="needs an eval model"):
            call()
    for call in (session.optimizer_step, session.scheduler_step, lambda: session.learning_rate):
        with pytest.raises(UnsupportedError, match="needs an optimizer model"):
            call()


def test_a_closed_session_refuses_steps_and_keeps_its_checkpoint():
    with session_on(linear()) as session:
        train(session, [0])
    for call in (
        lambda: session.train_step(batch()),
        lambda: session.eval_step(batch()),
        session.optimizer_step,
    ):
        with pytest.raises(ExecutionError, match="closed"):
            call()
    assert Checkpoint.load(session.checkpoint.to_bytes()).optimizer_steps == 1


def test_export_is_pruned_to_the_named_values_and_holds_the_trained_weights(tmp_path):
    session = session_on(regularized())
    train(session, range(3))
    session.export_for_inference(tmp_path / "part.onnx", ["h"])
    onnx.checker.check_model(part := onnx.load(tmp_path / "part.onnx"), full_check=True)
    assert ([t.name for t in part.graph.initializer], list(part.metadata_props)) == (["w1"], [])
    x = normal(5, 4)
    assert_allclose(Session(part).run([x])["h"], x @ session.checkpoint.parameters["w1"], atol=1e-6)
    session.export_for_inference(tmp_path / "whole.onnx")
    assert list(Session(tmp_path / "whole.onnx").signature.outputs) == ["y"]
    with pytest.raises(ValidationError, match="logits: expected the name of a value"):
        session.export_for_inference(tmp_path / "none.onnx", ["logits"])


def test_a_model_that_takes_strings_trains():
    text = """(string[n] word) => (float[n,3] y) {
        index = ai.onnx.ml.LabelEncoder<keys_strings=["cat", "dog"], values_int64s=[0, 1]>(word)
        y = Gather(table, index)
    }"""
    model = model_of(text, table=np.zeros((2, 3), np.float32))
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    session = session_on(model, loss="mse")
    session.train_step([["dog"], [[3, 0, -3]]])
    assert_allclose(session.gradients["table"], [[0, 0, 0], [-2, 0, 2]], rtol=1e-6)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_embedding_taken_as_rows_trains_as_a_dense_one_does(threads, monkeypatch):
    text = "(int64[n,3] ids) => (float[n,3,64] y) { rows = Gather(table, ids) y = Mul(rows, w) }"
    model = model_of(text, w=normal(64), table=normal(9000, 64))
    choices = {"loss": "mse", "optimizer": AdamW(weight_decay=0.1, max_grad_norm=0.2, learning_rate=0.1)}
    sparse = session_on(model, threads=threads, **choices)
    monkeypatch.setattr("onnxbind.training._session._graphs.find_tables", lambda *_: {})
    dense = session_on(model, **choices)
    assert list(core_of(sparse).graphs.tables) == ["table"]
    for step, ids in enumerate(
        [[[5, 5, -1], [8999, 2, 5]], [[7, 2, 0]], [[1, 1, 1]], [[9, 5, 3]], [[4, 6, 8]]]
    ):
        for session in (sparse, dense):
            session.train_step([ids, normal(len(ids), 3, 64)])
            if step == 2:
                session.gradients["table"] = session.gradients["table"] + 1e-3
            if step:
                session.optimizer_step()
                session.lazy_reset_grad()
        assert_allclose(sparse.gradients["table"], dense.gradients["table"], atol=1e-6)
        assert_allclose(sparse.to_buffer(), dense.to_buffer(), atol=1e-5)


def test_an_extra_output_may_be_a_scalar_in_one_step_only():
    text = "(float[n,4] x) => (float[n,1] h, float[] y) { h = MatMul(x, w) y = Squeeze(h) }"
    session = session_on(model_of(text, w=normal(4, 1)), loss="mse", outputs=["y"])
    shapes = [session.train_step([normal(size, 4), normal(size, 1)])["y"].shape for size in (1, 4, 1)]
    assert shapes == [(), (4,), ()]
