import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxbind import Session, UnsupportedError, ValidationError
from onnxbind.training import SGD, AdamW, Checkpoint, ParameterGroup, TrainingSession, state_of
from onnxbind.training._artifacts import build_artifacts
from onnxbind.training._optim._graph import optimizer_model
from tests.training.models import linear, model_of, normal, session_on, train

RATE = 0.05


def adamw(settings, p, g, m, v, t):
    (b1, b2), decay = settings.betas, 1 - RATE * settings.weight_decay
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    c1, c2 = (1 - b1**t, 1 - b2**t) if settings.correct_bias else (1, 1)
    if settings.mode == 0:
        return p * decay - RATE / c1 * m / (np.sqrt(v / c2) + settings.eps), m, v
    return (p - RATE * np.sqrt(c2) / c1 * m / (np.sqrt(v) + settings.eps)) * decay, m, v


def sgd(settings, p, g, m, v, t):
    g = g + settings.weight_decay * p
    m = settings.momentum * m + g
    return p - RATE * (g + settings.momentum * m if settings.nesterov else m), m, v


def dot(weights):
    """A model whose gradient is its input."""
    kind = {"float16": "float16", "float32": "float", "float64": "double"}[weights.dtype.name]
    text = f"({kind}[{len(weights)}] x) => ({kind} y) {{ p = Mul(x, w) y = ReduceSum<keepdims=0>(p) }}"
    return model_of(text, w=weights)


@pytest.mark.parametrize(
    "settings",
    [
        AdamW(),
        AdamW(weight_decay=0.3, betas=(0.5, 0.8), eps=0.1),
        AdamW(weight_decay=0.3, mode=0, eps=0.1),
        AdamW(correct_bias=False, betas=(0, 0.9), max_grad_norm=2),
        SGD(),
        SGD(momentum=0.9, max_grad_norm=2),
        SGD(momentum=0.8, weight_decay=0.2, nesterov=True),
    ],
    ids=repr,
)
def test_the_session_and_the_optimizer_model_both_follow_the_formula(settings):
    session = session_on(dot(normal(6)), loss=None, optimizer=settings)
    assert (session.optimizer, session.learning_rate) == (settings, 1e-3)
    session.learning_rate = RATE
    onnx.checker.check_model(optimizer_model(settings), full_check=True)
    graph = Session(optimizer_model(settings))
    state = [normal(6), *[np.zeros(6)] * (len(graph.signature.outputs) - 1)]
    p, m, v = normal(6).astype(float), 0, 0
    for step in range(1, 6):
        raw = normal(6, seed=step) * step / 3
        session.lazy_reset_grad(), session.train_step([raw]), session.optimizer_step()
        state = list(graph.run([[RATE], [step], state[0], raw, *state[1:]]).values())
        g = raw * min(1, (settings.max_grad_norm or np.inf) / np.linalg.norm(raw))
        p, m, v = (adamw if isinstance(settings, AdamW) else sgd)(settings, p, g.astype(float), m, v, step)
        assert_allclose(session.to_buffer(), p, atol=1e-6)
        assert_allclose(state[0], p, atol=1e-6)


@pytest.mark.parametrize(("dtype", "size", "tolerance"), [(np.float64, 1.0, 1e-14), (np.float16, 1e-3, 2e-3)])
def test_other_float_types_keep_their_type_and_do_not_underflow(dtype, size, tolerance):
    weights, gradient = (normal(6) / 4).astype(dtype), (normal(6, seed=1) * size).astype(dtype)
    session = session_on(dot(weights), loss=None, optimizer=AdamW(learning_rate=RATE), backend="reference")
    session.train_step([gradient]), session.optimizer_step()
    trained = Checkpoint.load(session.checkpoint.to_bytes()).parameters["w"]
    assert trained.dtype == dtype
    expected = adamw(AdamW(), weights.astype(float), gradient.astype(float), 0, 0, 1)[0]
    assert_allclose(trained, expected, rtol=0, atol=tolerance)


def test_gradients_whose_squares_overflow_are_still_clipped():
    session = session_on(
        dot(np.zeros(2, np.float32)), loss=None, optimizer=SGD(learning_rate=1), max_grad_norm=5
    )
    session.train_step([[3e30, 4e30]]), session.optimizer_step()
    assert_allclose(session.to_buffer(), [-3, -4], rtol=1e-6)


def test_idle_moments_reach_zero_without_becoming_subnormal():
    session = session_on(dot(normal(2)), loss=None)
    session.train_step([[1, 1]]), session.optimizer_step()
    session.gradients["w"] = [0, 1]
    first = state_of(session.checkpoint).optimizer.moments["w"][0]
    for _ in range(900):
        session.optimizer_step()
        assert not 0 < first[0] < np.finfo(np.float32).tiny
    assert_allclose(first, [0, 1], rtol=1e-5)


def test_the_schedule_takes_warm_up_then_total_and_follows_optimizer_steps():
    session = session_on(linear())
    with pytest.raises(UnsupportedError, match="register_linear_scheduler"):
        session.scheduler_step()
    with pytest.raises(ValidationError, match="warmup_steps: expected at most total_steps"):
        session.register_linear_scheduler(warmup_steps=6, total_steps=2, initial_lr=1)
    session.register_linear_scheduler(warmup_steps=2, total_steps=6, initial_lr=1)
    rates = []
    for _ in range(8):
        rates.append(session.learning_rate)
        session.optimizer_step(), session.scheduler_step(), session.scheduler_step()
    assert_array_equal(rates, [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0])


def test_the_state_of_another_optimizer_is_refused_until_it_is_dropped():
    session, model = session_on(linear()), build_artifacts(linear()).training_model
    train(session, [0])
    with pytest.raises(ValidationError, match="optimizer_state=False"):
        TrainingSession(session.checkpoint.to_bytes(), model, None, SGD())
    assert (
        TrainingSession(session.checkpoint.to_bytes(optimizer_state=False), model, None, SGD()).step_count
        == 0
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: AdamW(betas=(0.9, 1)), r"betas\[1\]"),
        (lambda: AdamW(betas=0.9), "betas"),
        (lambda: AdamW(eps=0), "eps"),
        (lambda: AdamW(mode=2), "mode"),
        (lambda: AdamW(mode=0, correct_bias=False), "correct_bias"),
        (lambda: SGD(learning_rate=float("nan")), "learning_rate"),
        (lambda: SGD(weight_decay="0.1"), "weight_decay"),
        (lambda: SGD(nesterov=True), "momentum"),
        (lambda: setattr(session_on(linear()), "learning_rate", -1), "learning_rate"),
    ],
)
def test_a_bad_setting_is_named(make, name):
    with pytest.raises(ValidationError, match=f"^{name}: expected"):
        make()


def test_a_group_has_its_own_settings():
    groups = [ParameterGroup(vectors=True, weight_decay=0), ParameterGroup("w", rate_factor=2)]
    session = session_on(linear(), optimizer=SGD(learning_rate=0.1, weight_decay=1, groups=groups))
    before = {name: array.copy() for name, array in session.checkpoint.parameters.items()}
    for name, array in before.items():
        session.gradients[name] = 0 * array
    session.optimizer_step()
    np.testing.assert_allclose(session.checkpoint.parameters["w"], 0.8 * before["w"], rtol=1e-6)
    np.testing.assert_array_equal(session.checkpoint.parameters["b"], before["b"])
