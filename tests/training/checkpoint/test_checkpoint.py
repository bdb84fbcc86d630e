import json
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from onnxbind import FormatError, ValidationError
from onnxbind.training import Checkpoint, state_of
from tests.paths import DATA, ORT_TRAINING

RUNS = ["mlp_adamw", "mlp_sgd", "cnn", "encoder"]


def small():
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}
    return Checkpoint(weights, frozen=["b"], properties={"epoch": 3})


def assert_same(actual, expected):
    assert (actual.trainable, actual.frozen) == (expected.trainable, expected.frozen)
    assert dict(actual.properties) == dict(expected.properties)
    for name, array in expected.parameters.items():
        assert_array_equal(actual.parameters[name], array, strict=True)
    assert actual.optimizer_steps == expected.optimizer_steps
    if state_of(expected).optimizer is not None:
        np.testing.assert_equal(state_of(actual).optimizer.moments, state_of(expected).optimizer.moments)
        assert (
            state_of(actual).optimizer.initial_learning_rate
            == state_of(expected).optimizer.initial_learning_rate
        )


@pytest.mark.parametrize("run", RUNS)
def test_reads_what_onnxruntime_training_wrote(run):
    folder = ORT_TRAINING / run
    recipe, golden = json.loads((folder / "recipe.json").read_text()), np.load(folder / "golden.npz")
    first, last = Checkpoint.load(folder / "checkpoint"), Checkpoint.load(folder / "checkpoint_after")
    for tensor in onnx.load(folder / "model.onnx").graph.initializer:
        if tensor.name in recipe["requires_grad"] + recipe["frozen"]:
            assert_array_equal(first.parameters[tensor.name], onnx.numpy_helper.to_array(tensor), strict=True)
            assert_array_equal(last.parameters[tensor.name], golden[f"final/{tensor.name}"], strict=True)
    assert set(last.trainable) == set(recipe["requires_grad"])
    assert set(last.frozen) == set(recipe["frozen"])
    assert dict(last.properties) == recipe["properties"]
    assert (first.optimizer_steps, last.optimizer_steps) == (None, recipe["steps"] // recipe["accumulate"])


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("run", RUNS)
def test_a_saved_checkpoint_loads_as_it_was(run, external_data, tmp_path):
    checkpoint = Checkpoint.load((ORT_TRAINING / run / "checkpoint_after").read_bytes())
    checkpoint.save(tmp_path / "saved", external_data=external_data)
    assert_same(Checkpoint.load(str(tmp_path / "saved")), checkpoint)
    assert {path.name for path in tmp_path.iterdir()} == (
        {"saved", "saved.data"} if external_data else {"saved"}
    )


def test_optimizer_state_can_be_left_out():
    checkpoint = Checkpoint.load(ORT_TRAINING / "cnn" / "checkpoint_after")
    assert Checkpoint.load(checkpoint.to_bytes(optimizer_state=False)).optimizer_steps is None


def test_the_stored_sample_of_version_2_opens():
    assert_same(Checkpoint.load(DATA / "formats" / "checkpoint-2"), small())


@pytest.mark.parametrize("external_data", [False, True])
def test_every_kind_of_tensor_survives(external_data, tmp_path):
    arrays = {
        "scalar": np.array(2.5),
        "empty": np.zeros((2, 0, 3), np.float32),
        "odd bytes": np.array([True, False, True]),
        "counts": np.array([-(2**63), 5]),
        "bfloat16": np.array([0.25, -3], ml_dtypes.bfloat16),
        "int4": np.array([[-8, 7, 1]], ml_dtypes.int4),
        "text": np.array(["é\0", b"\xff", ""], object),
        "名前\0": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    }
    Checkpoint(arrays).save(tmp_path / "saved", external_data=external_data)
    loaded = Checkpoint.load(tmp_path / "saved")
    for name, array in arrays.items():
        assert_array_equal(loaded.parameters[name], array, strict=True)
        loaded.parameters[name] = array


def test_big_endian_arrays_keep_their_values():
    checkpoint = Checkpoint({"w": np.array([1, 2], ">f4")})
    assert Checkpoint.load(checkpoint.to_bytes()).parameters["w"].tolist() == [1, 2]


def test_saving_copies_no_array_and_loading_makes_one(tmp_path):
    checkpoint = Checkpoint({"w": np.ones(2 << 20, np.float32)})
    tracemalloc.start()
    try:
        checkpoint.save(tmp_path / "saved")
        saving = tracemalloc.get_traced_memory()[1]
        Checkpoint.load(tmp_path / "saved")
        loading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 1 << 20
    assert 8 << 20 < loading < 9 << 20


def test_assignment_writes_into_the_live_array():
    checkpoint = small()
    live, value = checkpoint.parameters["b"], np.full(3, 7, np.float32)
    checkpoint.parameters["b"] = value
    value[:] = 0
    assert live.tolist() == [7, 7, 7]
    checkpoint.parameters["b"] = [1, 2, 3]
    assert checkpoint.parameters["b"] is live


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros((3, 2), np.float32), r"w: expected float\[2,3\], got float\[3,2\]"),
        (np.zeros(3, np.float32), r"got float\[3\]"),
        (np.zeros((2, 3), np.float64), "w: expected float.*got double"),
        (None, "w: expected"),
    ],
)
def test_a_refused_assignment_changes_nothing(value, message):
    checkpoint = small()
    with pytest.raises(ValidationError, match=message):
        checkpoint.parameters["w"] = value
    assert_same(checkpoint, small())


def test_parameters_cannot_be_added():
    with pytest.raises(KeyError, match="other"):
        small().parameters["other"] = np.ones(3, np.float32)
    with pytest.raises(ValidationError, match="other"):
        Checkpoint({}, frozen=["other"])


def test_properties_keep_their_type_and_read_the_same_after_a_save():
    checkpoint = small()
    checkpoint.properties.update(
        {"zero": 0, "least": -(2**63), "whole": 2.0, "tenth": 0.1, "minus": -0.0, "inf": float("inf"), "": ""}
    )
    checkpoint.properties.update({"epoch": "é\0x", "loss": np.array(0.5, np.float32), "n": np.int8(4)})
    loaded = Checkpoint.load(checkpoint.to_bytes()).properties
    assert {name: repr(value) for name, value in loaded.items()} == {
        name: repr(value) for name, value in checkpoint.properties.items()
    }
    assert (loaded["tenth"], repr(loaded["loss"]), repr(loaded["n"])) == (float(np.float32(0.1)), "0.5", "4")


@pytest.mark.parametrize("value", [2**63, 1e39, None, True, b"x", [1], "\ud800", 1j])
def test_a_property_that_the_file_cannot_hold_is_refused(value):
    with pytest.raises(ValidationError, match=r"properties\['p'\]"):
        small().properties["p"] = value


def test_our_counters_are_saved_but_are_not_the_callers_properties():
    checkpoint = small()
    state_of(checkpoint).counters["seed"] = 7
    loaded = Checkpoint.load(checkpoint.to_bytes())
    assert (state_of(loaded).counters, dict(loaded.properties)) == ({"seed": 7}, {"epoch": 3})
    with pytest.raises(ValidationError, match="does not start with 'onnxbind.'"):
        loaded.properties["onnxbind.seed"] = 1


def test_a_nominal_checkpoint_waits_for_its_values(tmp_path):
    small().save(tmp_path / "nominal", nominal=True)
    checkpoint = Checkpoint.load(tmp_path / "nominal")
    assert Checkpoint.load(checkpoint.to_bytes()).is_nominal
    assert "w" in checkpoint.parameters
    with pytest.raises(ValidationError, match="nominal"):
        checkpoint.parameters["w"]
    checkpoint.parameters["w"] = small().parameters["w"]
    with pytest.raises(ValidationError, match=r"none for \['b'\]"):
        checkpoint.to_bytes()
    checkpoint.parameters["b"] = small().parameters["b"]
    assert not checkpoint.is_nominal
    assert_same(Checkpoint.load(checkpoint.to_bytes()), small())


def test_a_checkpoint_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxbind.training._checkpoint._writer._MOST_INLINE_BYTES", 20)
    small().save(tmp_path / "saved")
    assert (tmp_path / "saved.data").exists()
    with pytest.raises(FormatError, match="needs external data"):
        small().to_bytes()


def test_a_checkpoint_can_go_to_another_process():
    assert_same(pickle.loads(pickle.dumps(small())), small())
