"""`client_app` under Flower's own strategies and mods."""

import sys

import ml_dtypes
import numpy as np
import pytest

from onnxbind import ValidationError
from onnxbind.federated import FlowerClient, client_app, get_arrays, get_parameters, set_arrays
from onnxbind.training import SGD, LoRA, TokenRows
from tests.federated.nodes import (
    ROWS,
    ZEROS,
    Grid,
    Node,
    assert_same,
    flower,
    narrow,
    one_weight_a_row,
    record_of,
    rows_seen,
)
from tests.training.models import batch, linear, regularized
from tests.training.tuning.exports import TEXT, opened, path_of, steps

strategies = pytest.importorskip("flwr.serverapp.strategy")
flwr = pytest.importorskip("flwr")

START = {"w": np.zeros((4, 3), np.float32), "b": np.zeros(3, np.float32)}


@pytest.fixture(autouse=True)
def _inside_a_server_app(monkeypatch):
    """Newer Flowers stamp a strategy's messages with the identity of the process."""
    identity = getattr(sys.modules[flower.Message.__module__], "TaskIdentity", None)
    for name in ("_run_id", "_node_id", "_task_id") if identity else ():
        monkeypatch.setattr(identity, name, 1)


def share_of(context):
    rows = np.split(np.arange(12), [2, 9])[context.node_config["partition-id"]]
    share = {name: array[rows] for name, array in batch(size=12).items()}
    return share, share


def node_on(data, model=None, **settings):
    return Node(client_app(model or linear(), lambda _: data, **settings))


def rows_node(load_data=lambda _: ROWS):
    settings = {"optimizer": "sgd", "steps": 1, "batch_size": 8, "shuffle": False}
    return Node(client_app(one_weight_a_row(), load_data, loss="mse", **settings))


@pytest.mark.parametrize("keys", [{}, {"arrayrecord_key": "model", "configrecord_key": "settings"}])
def test_fedavg_over_full_batches_is_central_sgd(keys, tmp_path):
    central = opened(linear(), tmp_path, optimizer=SGD(learning_rate=0.5), outputs=["y"])
    grid = Grid(client_app(tmp_path, share_of, learning_rate=0.0), 3)
    config = flower.ConfigRecord({"learning_rate": 0.5})
    result = strategies.FedAvg(**keys).start(grid, get_arrays(central), 2, train_config=config)
    data = batch(size=12)
    losses = steps(central, data, 2)
    assert list(result.arrays) == ["w", "b"]
    for name, array in result.arrays.items():
        np.testing.assert_allclose(array.numpy(), central.checkpoint.parameters[name], atol=1e-6)
    assert dict(result.train_metrics_clientapp[2]) == pytest.approx({"train_loss": losses[1], "steps": 1})
    outputs = central.eval_step(data)
    accuracy = np.mean(outputs["y"].argmax(1) == data["labels"])
    expected = {"loss": float(outputs["loss"]), "accuracy": accuracy}
    assert dict(result.evaluate_metrics_clientapp[2]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAdam", {}),
        ("FedAvgM", {"server_momentum": 0.5}),
        ("FedMedian", {}),
        ("FedProx", {"proximal_mu": 0.1}),
        ("FedYogi", {}),
        ("QFedAvg", {"client_learning_rate": 0.2}),
    ],
)
def test_the_other_strategies_lower_the_loss(name, options, tmp_path):
    session = opened(linear(), tmp_path, optimizer=SGD(learning_rate=0.2))
    before = session.eval_step(batch(size=12))["loss"]
    strategy = getattr(strategies, name)(fraction_evaluate=0, **options)
    set_arrays(
        session, strategy.start(Grid(client_app(tmp_path, share_of), 3), get_arrays(session), 3).arrays
    )
    assert session.eval_step(batch(size=12))["loss"] < before


def test_the_weight_of_a_reply_can_have_another_key():
    reply = node_on(batch(), weighted_by_key="rows", epochs=2).send("train", START)
    assert reply.content["metrics"]["rows"] == 5
    assert "num-examples" not in reply.content["metrics"]


def test_a_mod_clips_the_update():
    mod = pytest.importorskip("flwr.clientapp.mod").fixedclipping_mod
    weights = node_on(batch(), mods=[mod], learning_rate=1.0).train(START, {"clipping_norm": 0.25})
    assert np.linalg.norm(np.concatenate(weights, axis=None)) == pytest.approx(0.25)


@pytest.mark.parametrize("kind", ["fixed", "adaptive", "local"])
def test_the_mods_of_differential_privacy_let_a_node_evaluate(kind):
    mods = pytest.importorskip("flwr.clientapp.mod")
    strategy = strategies.FedAvg()
    mod = mods.LocalDpMod(1.0, 0.01, 10.0, 1e-3)
    if kind == "fixed":
        strategy = strategies.DifferentialPrivacyClientSideFixedClipping(strategy, 0.01, 1.0, 3)
        mod = mods.fixedclipping_mod
    if kind == "adaptive":
        strategy = strategies.DifferentialPrivacyClientSideAdaptiveClipping(strategy, 0.01, 3)
        mod = mods.adaptiveclipping_mod
    result = strategy.start(Grid(client_app(linear(), share_of, mods=[mod]), 3), record_of(START), 1)
    assert list(result.train_metrics_clientapp) == [1]
    assert list(result.evaluate_metrics_clientapp) == [1]


def test_a_mod_that_reads_the_reply_does_not_hide_an_error():
    mod = pytest.importorskip("flwr.clientapp.mod").arrays_size_mod
    assert "training data: expected" in node_on(None, mods=[mod]).send("train", START).error.reason


ONE_NUMBER = {"x": np.linspace(1, 2, 7)[:, None], "target": np.zeros((7, 1))}
KINDS = {
    "steps": (regularized, batch(size=13), {"steps": 2, "batch_size": 5, "warmup_steps": 5}),
    "epochs": (regularized, batch(size=13), {"epochs": 2, "batch_size": 3, "accumulation": 2, "seed": -5}),
    "batches": (
        regularized,
        [batch(seed) for seed in range(3)],
        {"steps": 2, "optimizer": SGD(momentum=0.9)},
    ),
    "no moments": (linear, batch(size=13), {"steps": 2, "batch_size": 5, "optimizer": "sgd"}),
    "reset": (linear, batch(size=13), {"steps": 2, "batch_size": 5, "reset_optimizer": True}),
    "patience": (linear, batch(), {"epochs": 3, "patience": 1, "learning_rate": 0.0}),
    "float16": (lambda: narrow(np.float16), ONE_NUMBER, {"loss": "mse", "batch_size": 2}),
    "bfloat16": (lambda: narrow(ml_dtypes.bfloat16), ONE_NUMBER, {"loss": "mse", "batch_size": 2}),
    "lora": (
        lambda: path_of("llama_genai_int4"),
        TEXT,
        {"loss": "causal_lm", "lora": LoRA(2, targets=["q_proj"], dropout=0.2), "steps": 1, "batch_size": 1},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_client_that_is_made_anew_gives_the_numbers_of_one_that_is_kept(kind):
    model, data, settings = KINDS[kind]
    kept = FlowerClient(model(), data, data, threads=1, **settings)
    node = node_on((data, data), model(), threads=1, **settings)
    weights = kept.get_parameters({})
    for number in (1, 2, 6):  # It is not chosen for rounds 3 to 5.
        expected, samples, metrics = kept.fit(weights, {})
        reply = node.send("train", weights, {"server-round": number}).content
        assert_same(reply["arrays"].to_numpy_ndarrays(), expected)
        assert reply["metrics"]["train_loss"] == metrics["loss"]
        assert reply["metrics"]["steps"] == metrics["steps"]
        assert reply["metrics"]["num-examples"] == samples
        weights = [array * np.float32(0.99) for array in expected]
        assert node.send("evaluate", weights).content["metrics"]["loss"] == kept.evaluate(weights, {})[0]


def test_nodes_of_one_app_have_their_own_places():
    first = rows_node()
    second = Node(first.app, 1)
    assert rows_seen(first.train(ZEROS)) == list(range(8))
    assert rows_seen(first.train(ZEROS)) == list(range(8, 16))
    assert rows_seen(second.train(ZEROS)) == list(range(8))


def test_a_node_that_lost_its_state_finds_its_place_by_the_round():
    assert rows_seen(rows_node().train(ZEROS, {"server-round": 3})) == list(range(16, 24))


def test_a_node_whose_data_has_shrunk_begins_a_new_epoch():
    sizes = iter([64, 64, 16, 16])
    node = rows_node(lambda _: {name: array[:size] for size in [next(sizes)] for name, array in ROWS.items()})
    assert [rows_seen(node.train(ZEROS))[0] for _ in range(4)] == [0, 8, 0, 8]


def test_the_app_can_be_pickled_for_the_workers_of_a_simulation():
    cloudpickle = pytest.importorskip("cloudpickle")
    app = cloudpickle.loads(cloudpickle.dumps(rows_node().app))
    assert rows_seen(Node(app).train(ZEROS)) == list(range(8))


def test_the_reply_has_the_keys_and_the_order_of_the_message():
    by_place = node_on(batch()).send("train", list(START.values())).content["arrays"]
    by_name = node_on(batch()).send("train", dict(reversed(START.items()))).content["arrays"]
    assert list(by_place) == ["0", "1"]
    assert list(by_name) == ["b", "w"]
    assert_same(by_name.to_numpy_ndarrays(), by_place.to_numpy_ndarrays()[::-1])


def test_a_message_needs_no_config_and_may_have_other_records():
    reply = node_on(batch()).ask("train", {"extra": record_of(ZEROS), "arrays": record_of(START)})
    assert sorted(reply.content) == ["arrays", "metrics"]


@pytest.mark.parametrize(("keys", "found"), [((), "none"), (("one", "other"), "'one', 'other'")])
def test_it_is_not_guessed_which_record_has_the_weights(keys, found):
    reply = node_on(batch()).ask("train", {key: record_of(START) for key in keys})
    assert f"expected one ArrayRecord, or one named 'arrays', got {found}" in reply.error.reason


@pytest.mark.parametrize(
    ("arrays", "config", "reason"),
    [
        (START | {"b": np.zeros(4)}, {}, "'b': expected floats of shape [3], got float64[4]"),
        (START | {"b": np.zeros(3, int)}, {}, "'b': expected floats of shape [3], got int64[3]"),
        (START | {"b": np.full(3, np.nan)}, {}, "'b': expected numbers that are finite"),
        ({"w": START["w"], "bias": START["b"]}, {}, "missing: 'b'; unknown: 'bias'"),
        (START | {"more": START["b"]}, {}, "missing: none; unknown: 'more'"),
        ({}, {}, "expected 2 arrays, got 0"),
        (START, {"epochs": 0}, "epochs: expected a whole number, 1 or more, got 0"),
        (START, {"steps": "3"}, "steps: expected a whole number, 1 or more, got '3'"),
        (START, {"steps": 1, "epochs": 1}, "steps and epochs: expected one of them"),
        (START, {"learning_rate": -1.0, "reset_optimizer": True}, "learning_rate: expected a finite number"),
        (START, {"reset_optimizer": "no"}, "reset_optimizer: expected True or False, got 'no'"),
        (START, {"proximal-mu": -1.0}, "proximal-mu: expected a finite number"),
    ],
)
def test_a_refused_round_says_why_and_loses_nothing(arrays, config, reason):
    node = node_on(batch(size=13), steps=2, batch_size=5)
    node.train(START)
    before = node.state()
    assert reason in node.send("train", arrays, config).error.reason
    assert node.state() == before


@pytest.mark.parametrize("config", [{"learning_rate": 1e30, "steps": 1}, {"learning_rate": 1e39}])
def test_a_round_that_diverges_changes_only_the_place_in_the_data(config):
    node = node_on(batch(size=23), steps=2, batch_size=5)
    node.train(START)
    counters, moments = carried_by(node)
    assert node.send("train", START, config).error.reason.startswith("Diverged: ")
    later_counters, later_moments = carried_by(node)
    assert later_counters.pop("trainer_batch") > counters.pop("trainer_batch")
    assert later_counters == counters
    assert_same(later_moments, moments)


def carried_by(node):
    state = node.context.state
    return dict(state["onnxbind.counters"]), state["onnxbind.moments"].to_numpy_ndarrays()


def with_nan(row):
    x = ROWS["x"].copy()
    x[row] = np.nan
    return ROWS | {"x": x}


@pytest.mark.parametrize("is_numbered", [False, True])
@pytest.mark.parametrize("bad", [0, 3, 7])
def test_a_bad_batch_fails_one_round_of_each_epoch(bad, is_numbered):
    node = rows_node(lambda _: with_nan(8 * bad))
    replies = [node.send("train", ZEROS, {"server-round": is_numbered * (at + 1)}) for at in range(16)]
    assert [at for at, reply in enumerate(replies) if reply.has_error()] == [bad, bad + 8]
    assert (
        f"batch {bad} of epoch 1 (rows {list(range(8 * bad, 8 * bad + 8))})" in replies[bad + 8].error.reason
    )


def test_a_node_that_diverges_is_left_out_of_the_average(tmp_path):
    def load_data(context):
        share, _ = share_of(context)
        return share | {"x": share["x"] * (1e6 if context.node_config["partition-id"] == 2 else 1)}

    session = opened(linear(), tmp_path, optimizer=SGD(learning_rate=0.5))
    app = client_app(tmp_path, load_data, epochs=3)
    with_it, without = (
        strategies.FedAvg(fraction_evaluate=0).start(Grid(app, count), get_arrays(session), 2).arrays
        for count in (3, 2)
    )
    assert_same(with_it.to_numpy_ndarrays(), without.to_numpy_ndarrays())


@pytest.mark.parametrize("testers", [(), (1,)])
def test_nodes_without_testing_data_are_left_out_of_the_evaluation(testers):
    def load_data(context):
        return batch(), batch(1) if context.node_config["partition-id"] in testers else None

    result = strategies.FedAvg().start(Grid(client_app(linear(), load_data), 2), record_of(START), 1)
    assert list(result.arrays) == ["w", "b"]
    assert len(result.evaluate_metrics_clientapp) == len(testers)
    assert "no testing data" in node_on(batch()).send("evaluate", START).error.reason


def test_data_without_a_label_gives_no_weight_of_zero_and_no_nan():
    unlabelled = batch() | {"labels": np.full(5, -100)}
    node = node_on(([unlabelled, batch(), batch()], unlabelled), steps=1, ignore_index=-100)
    assert "a label that is not ignored" in node.send("train", START).error.reason
    assert node.send("train", START).content["metrics"]["num-examples"] == 5
    assert "expected a finite loss, got nan" in node.send("evaluate", START).error.reason


def test_a_round_without_a_label_counts_no_step_and_keeps_the_moments():
    batches = [batch(), batch() | {"labels": np.full(5, -100)}]
    node = node_on((batches, None), steps=1, ignore_index=-100)
    node.train(START)
    counters, moments = carried_by(node)
    assert "none in batch 1 of epoch 0" in node.send("train", START, {"reset_optimizer": True}).error.reason
    later_counters, later_moments = carried_by(node)
    assert later_counters["trainer_step"] == counters["trainer_step"]
    assert_same(later_moments, moments)


EMPTY = [None, batch(size=0), [], {}, TokenRows([])]


@pytest.mark.parametrize("empty", EMPTY)
def test_a_node_with_empty_testing_data_only_trains(empty):
    node = node_on((batch(), empty))
    assert node.send("train", START).content["metrics"]["num-examples"] == 5
    assert "no testing data" in node.send("evaluate", START).error.reason


@pytest.mark.parametrize("empty", EMPTY)
def test_a_node_with_empty_training_data_only_evaluates(empty):
    node = node_on((empty, batch()))
    assert node.send("evaluate", START).content["metrics"]["num-examples"] == 5
    assert "training data: expected 1 or more rows, got none" in node.send("train", START).error.reason


def test_data_with_one_empty_column_is_not_taken_for_none():
    node = node_on((batch(), batch() | {"labels": np.zeros(0, int)}))
    assert "the same number of rows" in node.send("train", START).error.reason


def with_server_momentum(session, folder):
    data = batch(size=40)
    data["x"] = data["x"] / 100  # The variances fall fast, and momentum overshoots.
    grid = Grid(client_app(folder, lambda _: data, batch_size=4), 2)
    return strategies.FedAvgM(server_momentum=0.9, fraction_evaluate=0).start(grid, get_arrays(session), 3)


def test_a_variance_that_server_momentum_makes_negative_is_refused(tmp_path):
    session = opened(regularized(), tmp_path)
    result = with_server_momentum(session, tmp_path)
    assert list(result.train_metrics_clientapp) == [1, 2]
    with pytest.raises(ValidationError, match="'var': expected a running var.*FedAvgM.*freeze_batch_norm"):
        set_arrays(session, result.arrays)


def test_frozen_statistics_are_safe_from_server_momentum(tmp_path):
    session = opened(regularized(), tmp_path, freeze_batch_norm=True)
    result = with_server_momentum(session, tmp_path)
    assert list(result.train_metrics_clientapp) == [1, 2, 3]
    assert "var" not in result.arrays


def test_the_state_of_another_optimizer_is_refused():
    node = node_on(batch())
    node.train(START)
    node.app = node_on(batch(), optimizer="sgd").app
    assert "an earlier round had another model or optimizer" in node.send("train", START).error.reason


@pytest.mark.parametrize(
    ("data", "samples"),
    [
        (batch(), 5),
        ([batch()], 5),
        ([batch()] * 3, 15),
        (lambda: [batch()] * 2, 10),
        ((batch(), batch(size=7)), 5),
        (([batch()] * 2, None), 10),
    ],
)
def test_the_forms_of_data(data, samples):
    assert node_on(data).send("train", START).content["metrics"]["num-examples"] == samples


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ([batch(), batch()], "got a list of 2; make a pair a tuple"),
        ((batch(),) * 3, "got a tuple of 3"),
        (tuple(batch().values()), "training data: expected arrays by name"),
        (None, "training data: expected 1 or more rows, got none"),
    ],
)
def test_data_that_could_be_misread_is_refused(data, reason):
    assert reason in node_on(data).send("train", START).error.reason


@pytest.mark.parametrize(
    "wrong",
    [
        {"load_data": batch()},
        {"epochs": 0},
        {"schedule": "cosine"},
        {"reset_optimizer": "yes"},
        {"checkpoint_path": "state"},
        {"best_path": "best"},
        {"export_path": "model.onnx"},
        {"bundle_path": "bundle"},
    ],
)
def test_a_bad_argument_is_refused_before_any_round(wrong):
    with pytest.raises(ValidationError, match=f"^{next(iter(wrong))}: expected"):
        client_app(linear(), **{"load_data": share_of} | wrong)


def test_set_arrays_takes_a_record_of_this_model(tmp_path):
    session = opened(linear(), tmp_path)
    set_arrays(session, record_of(dict(reversed(START.items()))))
    assert_same(get_parameters(session), START.values())
    with pytest.raises(ValidationError, match="missing: 'w', 'b'.*if every round failed"):
        set_arrays(session, flower.ArrayRecord())
    with pytest.raises(ValidationError, match="expected an ArrayRecord, got dict"):
        set_arrays(session, START)


def older_records():
    handler = pytest.importorskip("flwr.client.message_handler.message_handler")
    return sys.modules[handler.recorddict_to_fitins.__module__]  # Its home differs between versions.


def test_a_node_tells_an_older_strategy_that_it_has_no_properties():
    older = older_records()
    asked = older.getpropertiesins_to_recorddict(flwr.common.GetPropertiesIns({}))
    found = older.recorddict_to_getpropertiesres(node_on(batch()).ask("get_properties", dict(asked)).content)
    assert found.properties == {}


def test_an_older_strategy_gets_errors_as_replies_and_its_training_goes_through_the_mods():
    kinds = []

    def mod(message, context, call_next):
        kinds.append(message.metadata.message_type)
        return call_next(message, context)

    older = older_records()
    node = node_on((batch(), batch() | {"x": np.full((5, 4), np.nan)}), mods=[mod])
    sent = flwr.common.ndarrays_to_parameters(list(START.values()))
    node.ask("train", dict(older.fitins_to_recorddict(flwr.common.FitIns(sent, {}), True)))
    asked = older.evaluateins_to_recorddict(flwr.common.EvaluateIns(sent, {}), True)
    assert "expected a finite loss, got nan" in node.ask("evaluate", dict(asked)).error.reason
    assert kinds == ["train"]


@pytest.mark.parametrize("form", ["client_app", "client_fn"])
def test_the_messages_of_the_older_strategies_carry_the_state_too(form):
    older = older_records()
    arguments = {"steps": 2, "batch_size": 5}
    data = batch(size=13)

    def client_fn(context):
        return FlowerClient(regularized(), data, data, context=context, **arguments).to_client()

    kept = FlowerClient(regularized(), data, data, **arguments)
    node = node_on((data, data), regularized(), **arguments)
    if form == "client_fn":
        node.app = flwr.clientapp.ClientApp(client_fn=client_fn)
    asked = older.getparametersins_to_recorddict(flwr.common.GetParametersIns({}))
    sent = older.recorddict_to_getparametersres(
        node.ask("get_parameters", dict(asked)).content, True
    ).parameters
    for _ in range(3):
        expected = kept.fit(flwr.common.parameters_to_ndarrays(sent), {})[0]
        asked = older.fitins_to_recorddict(flwr.common.FitIns(sent, {}), True)
        sent = older.recorddict_to_fitres(node.ask("train", dict(asked)).content, True).parameters
        assert_same(flwr.common.parameters_to_ndarrays(sent), expected)
    asked = older.evaluateins_to_recorddict(flwr.common.EvaluateIns(sent, {}), True)
    found = older.recorddict_to_evaluateres(node.ask("evaluate", dict(asked)).content)
    assert found.loss == kept.evaluate(expected, {})[0]
