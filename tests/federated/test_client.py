"""`FlowerClient`, kept or made anew, and the lists of weights that it exchanges."""

import itertools
from pathlib import Path

import attrs
import ml_dtypes
import numpy as np
import pytest

from onnxbind import ValidationError, federated
from onnxbind.training import SGD, Diverged, LoRA, Optimizer, Trainer, TrainingParameters, TrainingSession
from tests.federated.nodes import ROWS, ZEROS, assert_same, context_of, narrow, one_weight_a_row, rows_seen
from tests.training.models import batch, linear, model_of, regularized
from tests.training.tuning.exports import TEXT, opened, path_of, steps

aggregate = pytest.importorskip("flwr.server.strategy.aggregate").aggregate


def test_a_round_of_full_batch_sgd_is_the_central_step(tmp_path):
    central, data = opened(linear(), tmp_path, optimizer=SGD(learning_rate=0.5)), batch(size=12)
    shares = [{name: array[rows] for name, array in data.items()} for rows in np.split(np.arange(12), [2, 9])]
    clients = [federated.FlowerClient(tmp_path, share) for share in shares]
    shared = federated.get_parameters(central)
    for _ in range(2):
        results = [client.fit(shared, {}) for client in clients]
        assert [samples for _, samples, _ in results] == [2, 7, 3]
        shared, [loss] = aggregate([result[:2] for result in results]), steps(central, data, 1)
        assert federated.average_metrics([result[1:] for result in results])["loss"] == pytest.approx(loss)
        for ours, expected in zip(shared, federated.get_parameters(central), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_only_adapters_and_running_statistics_are_sent(tmp_path):
    lora = LoRA(2, targets=["q_proj"])
    client = federated.FlowerClient(path_of("llama_genai_int4"), TEXT, loss="causal_lm", lora=lora)
    assert [array.shape for array in client.get_parameters({})] == [(2, 64), (64, 2)] * 2
    opened(regularized(), tmp_path, requires_grad=["w2"], frozen=["w1"])
    assert [a.shape for a in federated.FlowerClient(tmp_path, batch()).get_parameters({})] == [
        (8,),
        (8,),
        (8, 3),
    ]


def test_the_optimizer_can_start_afresh_in_each_round(tmp_path):
    opened(linear(), tmp_path)
    client = federated.FlowerClient(tmp_path, batch(), batch(), reset_optimizer=True, steps=3, shuffle=False)
    start = client.get_parameters({})
    first, second = (client.fit(start, {})[0][0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, client.fit(start, {"reset_optimizer": False})[0][0])
    assert client.evaluate(start, {})[1] == 5


@pytest.mark.parametrize("bias", [np.zeros(4), np.full(3, np.nan), np.full(3, 1e300)])
def test_a_bad_update_is_refused_whole(bias, tmp_path):
    session = opened(linear(), tmp_path)
    before = session.to_buffer()
    with pytest.raises(ValidationError, match="'b'"):
        federated.set_parameters(session, [np.zeros((4, 3)), bias])
    np.testing.assert_array_equal(session.to_buffer(), before)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_running_variance_is_known_by_its_use_and_may_not_be_negative(layers, tmp_path):
    again = "BatchNormalization(h, scale, bias, var, mean)" if layers == 2 else "Identity(h)"
    body = f"h = BatchNormalization(x, scale, bias, var, mean) y = {again}"
    text = f"(float[n,1] x) => (float[n,1] y) {{ {body} }}"
    stored = {name: np.ones(1, np.float32) for name in ("scale", "bias", "var", "mean")}
    session = opened(model_of(text, **stored), tmp_path, loss="mse")
    federated.set_parameters(session, [[-1.0], [-1.0], [-1.0], [0.0]])
    with pytest.raises(ValidationError, match="'mean': expected a running variance of 0 or more, got -0.001"):
        federated.set_parameters(session, [[1.0], [1.0], [1.0], [-0.001]])
    assert session.checkpoint.parameters["mean"] == 0


def test_the_variances_of_onnxruntimes_artifacts_are_known_too():
    with TrainingSession.from_directory(Path(__file__).parents[1] / "data/ort-training-1.19/cnn") as session:
        negative = [np.full_like(array, -1) for array in federated.get_parameters(session)]
        with pytest.raises(ValidationError, match="running_var': expected a running variance"):
            federated.set_parameters(session, negative)


def test_an_evaluation_whose_loss_is_not_finite_raises():
    client = federated.FlowerClient(linear(), batch(), batch() | {"x": np.full((5, 4), np.nan)})
    with pytest.raises(ValidationError, match="expected a finite loss, got nan"):
        client.evaluate(client.get_parameters({}), {})


def test_a_list_of_another_length_is_refused(tmp_path):
    with pytest.raises(ValidationError, match="expected 2 arrays, got 1"):
        federated.set_parameters(opened(linear(), tmp_path), [np.zeros((4, 3))])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_updates_below_the_rounding_of_a_narrow_weight_add_up_over_rounds(dtype):
    data = {"x": np.ones((1, 1)), "target": np.zeros((1, 1))}
    weights = [np.ones((1, 1), np.float32)]
    for _ in range(3):
        client = federated.FlowerClient(narrow(dtype), data, loss="mse", optimizer=SGD(learning_rate=1e-5))
        weights = client.fit(weights, {})[0]
    assert client.session.checkpoint.parameters["w"] == 1
    assert weights[0].dtype == np.float32
    assert weights[0].item() == pytest.approx(1 - 3 * 2e-5, abs=2e-7)


def test_a_number_that_a_narrow_weight_cannot_hold_is_refused(tmp_path):
    session = opened(narrow(np.float16), tmp_path, loss="mse")
    federated.set_parameters(session, [np.full((1, 1), 6e4)])
    with pytest.raises(ValidationError, match="finite in float16"):
        federated.set_parameters(session, [np.full((1, 1), 7e4)])


def test_what_is_written_into_a_narrow_weight_is_sent(tmp_path):
    session = opened(narrow(np.float16), tmp_path, loss="mse")
    session.checkpoint.parameters["w"][:] = 3
    assert federated.get_parameters(session)[0] == 3


def test_the_rate_of_the_config_lasts_one_round():
    client = federated.FlowerClient(linear(), batch(), learning_rate=0.1, optimizer="sgd", shuffle=False)
    start = client.get_parameters({})
    usual = client.fit(start, {})[0]
    assert_same(client.fit(start, {"learning_rate": 0.0})[0], start)
    assert_same(client.fit(start, {})[0], usual)
    client.session.learning_rate = 0.0
    client.fit(start, {"learning_rate": 0.3})
    assert_same(client.fit(start, {})[0], start)


def test_the_warm_up_and_the_schedule_scale_the_rate_of_the_config():
    settings = {"steps": 3, "warmup_steps": 5, "schedule": lambda step: 0.9**step}
    sent = federated.FlowerClient(linear(), batch(), learning_rate=0.7, **settings)
    given = federated.FlowerClient(linear(), batch(), learning_rate=0.1, **settings)
    start = given.get_parameters({})
    assert_same(sent.fit(start, {"learning_rate": 0.1})[0], given.fit(start, {})[0])


def rows_client(data=ROWS, **settings):
    return federated.FlowerClient(one_weight_a_row(), data, loss="mse", optimizer="sgd", **settings)


def eights():
    for start in range(0, 64, 8):
        yield {name: array[start : start + 8] for name, array in ROWS.items()}


def endless():
    return itertools.cycle(eights())


@pytest.mark.parametrize("key", ["server-round", "server_round"])
@pytest.mark.parametrize("length", [{"steps": 2}, {"epochs": 2}, {"steps": 1, "accumulation": 2}])
def test_a_new_client_finds_its_rows_masks_and_rate_by_the_round(key, length):
    def new():
        settings = {"optimizer": "sgd", "learning_rate": 0.1, "warmup_steps": 9, "batch_size": 4, **length}
        return federated.FlowerClient(regularized(), batch(size=12), **settings)

    kept = new()
    weights = kept.get_parameters({})
    for number in range(1, 5):
        expected = kept.fit(weights, {})[0]
        assert_same(new().fit(weights, {key: number})[0], expected)
        weights = expected


@pytest.mark.parametrize("data", [eights, endless])
def test_a_new_client_finds_its_place_in_the_batches_of_a_function(data):
    assert rows_seen(rows_client(data, steps=1).fit(ZEROS, {"server-round": 3})[0]) == list(range(16, 24))
    assert rows_seen(rows_client(data, steps=1).fit(ZEROS, {"server-round": 10})[0]) == list(range(8, 16))


@pytest.mark.parametrize("config", [{}, {"server_round": "1"}, {"server-round": 0}])
@pytest.mark.parametrize(("data", "shuffle"), [(ROWS, True), (ROWS, False), (endless, False)])
def test_a_new_client_moves_on_though_no_round_is_sent(data, shuffle, config):
    weights = ZEROS
    for _ in range(6):
        weights = rows_client(data, steps=1, batch_size=8, shuffle=shuffle).fit(weights, config)[0]
    assert len(rows_seen(weights)) > 16


def test_without_a_round_other_weights_give_another_order_and_other_masks():
    draws = []

    def batches(request):
        draws.append(request.rng.random())
        return [batch(size=40)]

    def loss_from(mean):
        client = federated.FlowerClient(regularized(), batches)
        weights = client.get_parameters({})
        running_mean = client.session.parameter_names.index("mean")  # A train step does not read it.
        weights[running_mean] += mean
        return client.fit(weights, {})[2]["loss"]

    losses = [loss_from(mean) for mean in (0, 1, 2, 2)]
    assert len(set(losses)) == 3
    assert len(set(draws)) == 3


@pytest.mark.parametrize("carries", [False, True])
def test_a_first_round_begins_with_the_first_rows(carries):
    client = rows_client(eights, steps=1, context=context_of() if carries else None)
    start = [ZEROS[0] + 0.5 * carries]
    assert rows_seen([client.fit(start, {})[0][0] - start[0]]) == list(range(8))


def test_a_round_of_epochs_has_whole_epochs():
    client = rows_client(batch_size=8, steps=3)
    assert client.fit(ZEROS, {})[1] == 24
    weights, samples, metrics = client.fit(ZEROS, {"epochs": 2})
    assert len(rows_seen(weights)) == 64
    assert samples == 64
    assert metrics["steps"] == 16


def test_a_failed_round_leaves_a_kept_client_its_weights_and_moments():
    client, other = (federated.FlowerClient(regularized(), [batch()] * 3, steps=2) for _ in "ab")
    weights = client.fit(client.get_parameters({}), {})[0]
    other.fit(other.get_parameters({}), {})
    with pytest.raises(Diverged):
        client.fit([array + 1 for array in weights], {"learning_rate": 1e30, "reset_optimizer": True})
    assert_same(client.get_parameters({}), weights)
    assert_same(client.fit(weights, {})[0], other.fit(weights, {})[0])


@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_error_has_the_rows_of_a_shuffled_batch(accumulation):
    target = ROWS["target"].copy()
    target[30] = np.nan
    client = rows_client(ROWS | {"target": target}, batch_size=1, accumulation=accumulation)
    with pytest.raises(Diverged, match=r"is nan, in batch \d+ of epoch 0 \(rows \[30\]\)"):
        client.fit(ZEROS, {})


@pytest.mark.parametrize("carrier", ["kept", "context", "checkpoint"])
def test_a_client_goes_on_after_a_batch_that_it_refuses(carrier, tmp_path):
    batches = list(eights())
    batches[2] = {"x": batches[2]["x"]}
    settings = {
        "kept": {},
        "context": {"context": context_of()},
        "checkpoint": {"checkpoint_path": tmp_path / "state", "resume": True},
    }[carrier]
    client = rows_client(batches, steps=2, **settings)
    client.fit(ZEROS, {})
    with pytest.raises(ValidationError, match="^batch 2 of epoch 0: target: expected"):
        client.fit(ZEROS, {})
    if carrier != "kept":
        client = rows_client(batches, steps=2, **settings)
    assert rows_seen(client.fit(ZEROS, {})[0]) == list(range(24, 40))


@pytest.mark.parametrize(("period", "samples"), [(None, 12), (1, 6), (3, 12)])
def test_a_round_that_patience_ends_counts_the_labels_of_one_epoch(period, samples):
    settings = {"epochs": 50, "patience": 1, "learning_rate": 0.0, "batch_size": 3}
    client = federated.FlowerClient(linear(), batch(size=12), batch(), evaluation_period=period, **settings)
    assert client.fit(client.get_parameters({}), {})[1] == samples


def test_a_step_that_the_optimizer_leaves_half_done_is_undone():
    @attrs.frozen(kw_only=True)
    class Fussy(Optimizer):
        moments = ()

        def step(self, tensors, rate, count):
            tensors[0].weights[...] += 1
            if rate == 1:
                raise MemoryError

    client = federated.FlowerClient(linear(), batch(), optimizer=Fussy(learning_rate=0.5))
    start = client.get_parameters({})
    with pytest.raises(MemoryError):
        client.fit(start, {"learning_rate": 1})
    assert_same(client.get_parameters({}), start)
    assert client.fit(start, {})[1] == 5


def line_client(x, target, **settings):
    model = model_of("(float[n,1] x) => (float[n,1] y) { y = MatMul(x, w) }", w=np.ones((1, 1), np.float32))
    data = {"x": np.reshape(x, (-1, 1)), "target": np.reshape(target, (-1, 1))}
    settings = {"optimizer": "sgd", "batch_size": 1, "shuffle": False} | settings
    return federated.FlowerClient(model, data, loss="mse", **settings)


ONE = [np.ones((1, 1))]


def test_a_last_step_that_raises_the_loss_a_thousandfold_is_refused():
    # The error is multiplied by 1 - 2 * rate.
    client = line_client([1], [-1])
    assert client.fit(ONE, {"learning_rate": 16})[0][0] == -63
    with pytest.raises(Diverged, match=r"from 4 to 4.36e\+03"):
        client.fit(ONE, {"learning_rate": 17})


def test_a_loss_near_zero_may_grow_a_thousandfold():
    assert line_client([1], [0.999]).fit(ONE, {"learning_rate": 500})[0][0] == pytest.approx(0, abs=1e-3)


def test_a_blow_up_is_refused_though_dead_units_hide_it():
    text = "(float[n,1] x) => (float[n,1] y) { h = MatMul(x, w) y = Relu(h) }"
    data = {"x": np.ones((1, 1)), "target": np.full((1, 1), 2)}
    model = model_of(text, w=np.ones((1, 1), np.float32))
    client = federated.FlowerClient(model, data, loss="mse", optimizer="sgd", learning_rate=50, epochs=3)
    with pytest.raises(Diverged, match=r"from 1 to 9.8e\+03"):
        client.fit(ONE, {})


def test_a_hard_batch_is_no_blow_up():
    weights = line_client([1, 1], [1, 1001], learning_rate=0.001).fit(ONE, {})[0]
    assert weights[0] == pytest.approx(3)


def test_moments_that_overflow_are_not_kept():
    with pytest.raises(Diverged, match="the optimizer's .* of w' is not finite"):
        line_client([1e15], [0], optimizer="adamw").fit(ONE, {})


@pytest.mark.parametrize("key", ["proximal-mu", "proximal_mu"])
def test_fedprox_pulls_toward_the_received_weights(key):
    w = 1.0
    for _ in range(3):
        w -= 0.1 * (2 * (w - 5) + 0.7 * (w - 1))
    assert line_client([1], [5], learning_rate=0.1, epochs=3).fit(ONE, {key: 0.7})[0][0] == pytest.approx(w)


def test_rounds_are_one_run_of_the_trainer():
    settings = {"batch_size": 5, "learning_rate": 0.05, "warmup_steps": 3, "seed": 7}
    trainer = Trainer(TrainingParameters(regularized(), steps=8, **settings), training_batches=batch(size=13))
    trainer.run()
    client = federated.FlowerClient(regularized(), batch(size=13), steps=2, **settings)
    for _ in range(4):
        client.fit(client.get_parameters({}), {})
    assert_same(client.get_parameters({}), federated.get_parameters(trainer.session))


def test_testing_data_is_read_in_a_round_only_for_a_setting_that_needs_it():
    reads = []

    def testing():
        reads.append(1)
        return [batch()]

    client = federated.FlowerClient(linear(), batch(), testing, epochs=9, learning_rate=0.0)
    assert client.fit(client.get_parameters({}), {})[2]["steps"] == 9
    assert reads == []
    client = federated.FlowerClient(linear(), batch(), testing, epochs=9, learning_rate=0.0, patience=2)
    assert client.fit(client.get_parameters({}), {})[2]["steps"] == 3


def test_a_context_must_be_flowers():
    with pytest.raises(ValidationError, match="context: expected Flower's Context, got dict"):
        federated.FlowerClient(linear(), batch(), context={})


def test_doubles_are_sent_whole():
    model = model_of("(double[n,1] x) => (double[n,1] y) { y = MatMul(x, w) }", w=np.full((1, 1), 0.1))
    client = federated.FlowerClient(model, {"x": ONE[0], "target": ONE[0]}, loss="mse", learning_rate=0.0)
    assert client.fit([np.full((1, 1), 0.3)], {})[0][0].item() == 0.3


def test_the_first_round_calls_a_function_of_batches_once():
    epochs = []

    def batches(request):
        epochs.append(request.epoch)
        return eights()

    rows_client(batches).fit(ZEROS, {"server-round": 1})
    assert epochs == [0]


def test_a_checkpoint_carries_the_state_without_a_context(tmp_path):
    settings = {"steps": 2, "batch_size": 5}
    kept = federated.FlowerClient(regularized(), batch(size=13), **settings)
    settings |= {"checkpoint_path": tmp_path / "state", "resume": True}
    weights = kept.get_parameters({})
    for number in (1, 4, 5):
        client = federated.FlowerClient(regularized(), batch(size=13), **settings)
        expected = kept.fit(weights, {})[0]
        assert_same(client.fit(weights, {"server-round": number})[0], expected)
        weights = [array * np.float32(0.99) for array in expected]


def test_weights_that_overflow_on_the_testing_data_are_not_saved(tmp_path):
    model = model_of("(float[n,1] x) => (float[n,1] y) { y = MatMul(x, w) }", w=np.ones((1, 1), np.float32))
    training = {"x": ONE[0], "target": 100 * ONE[0]}
    testing = {"x": 1e18 * ONE[0], "target": ONE[0]}
    settings = {
        "loss": "mse",
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "checkpoint_path": tmp_path / "state",
    }
    client = federated.FlowerClient(model, training, testing, **settings)
    with pytest.raises(Diverged, match="the evaluation loss of step 1"):
        client.fit(ONE, {})
    assert client.fit(ONE, {"learning_rate": 0.01})[0][0] == pytest.approx(2.98)
