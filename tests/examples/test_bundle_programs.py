"""train.mjs and train.c take the steps that the session takes, and lose no state."""

import os
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from onnxbind.training import SGD, TrainingSession
from tests.c_programs import compile_c, linking
from tests.examples import bundles
from tests.examples.bundles import BROWSER, STATE, change, contents, needs_packages
from tests.paths import DATA, ROOT
from tests.training.models import model_of, normal
from tests.training.tuning.bundled import session_and_batch
from tests.training.tuning.exports import steps


@pytest.fixture(scope="module", params=[pytest.param("node", marks=[pytest.mark.slow, needs_packages]), "c"])
def program(request, tmp_path_factory):
    if request.param == "node":
        return ["node", BROWSER / "train.mjs"]
    folder = tmp_path_factory.mktemp("c")
    return [compile_c(ROOT / "examples" / "c" / "train.c", folder / "train", *linking(folder))]


def losses_of(program, folder, count):
    printed = subprocess.run([*program, folder, str(count)], stdout=subprocess.PIPE, text=True, check=True)
    return [float(word) for word in printed.stdout.split()]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def refusal(program, folder, *arguments, status=1):
    """The message of a run that must fail and change no file."""
    before = files_in(folder)
    result = subprocess.run([*program, folder, *arguments], capture_output=True, text=True)
    assert result.returncode == status
    assert files_in(folder) == before
    assert "    at " not in result.stderr  # A stack trace.
    return result.stderr


def follows_the_session(program, session, batch, folder, tolerance=1e-4):
    expected = steps(session, batch, 22)
    np.testing.assert_allclose(losses_of(program, folder, 20), expected[:20], atol=tolerance)
    again = TrainingSession.from_directory(folder / "artifacts")
    again.load_bundle(folder)
    np.testing.assert_allclose(steps(again, batch, 2), expected[20:], atol=tolerance)


@pytest.mark.parametrize("kind", ["cnn", "transformer", "lora", "qlora"])
def test_an_architecture_follows_the_session(program, kind, tmp_path):
    session, batch = session_and_batch(kind, tmp_path / "artifacts")
    session.export_bundle(tmp_path)
    arrays = {name: np.ascontiguousarray(value) for name, value in batch.items()}
    save_file(arrays, tmp_path / "data.safetensors")
    follows_the_session(program, session, batch, tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_each_float_type_trains(program, dtype, tmp_path):
    session, batch = bundles.all_in(dtype, tmp_path)
    follows_the_session(program, session, batch, tmp_path, tolerance=5e-3)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64"])
def test_each_other_type_is_fed_and_saved_as_it_is(program, dtype, tmp_path):
    session, batch = bundles.with_constant(dtype, tmp_path, is_batch=True)
    before = contents((tmp_path / STATE).read_bytes())
    follows_the_session(program, session, batch, tmp_path)
    assert contents((tmp_path / STATE).read_bytes())["base"] == before["base"]


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_a_narrow_base_trains(program, dtype, tmp_path):
    follows_the_session(program, *bundles.with_constant(dtype, tmp_path), tmp_path)


def test_a_stored_bundle_of_format_1_trains(program, tmp_path):
    session, batch = session_and_batch("cnn", tmp_path / "artifacts")
    shutil.copytree(DATA / "formats" / "bundle-1", tmp_path, dirs_exist_ok=True)
    save_file(batch, tmp_path / "data.safetensors")
    session.load_bundle(tmp_path)
    follows_the_session(program, session, batch, tmp_path)


def test_odd_names_a_scalar_input_and_a_mask_train(program, tmp_path):
    text = """(float[n,4] x, float gain) => (float[n,3] y) {
        h = MatMul(x, shape) scaled = Mul(h, gain) masked = Add(scaled, format) y = Sigmoid(masked)
    }"""
    model = model_of(text, shape=normal(4, 3), format=np.float32([0, 0, -np.inf]))
    batch = {"x": normal(5, 4), "gain": np.float32(2), "target": normal(5, 3)}
    choices = {"loss": "mse", "optimizer": SGD(learning_rate=0.1), "requires_grad": ["shape", "format"]}
    session = bundles.exported(model, batch, tmp_path, **choices)
    follows_the_session(program, session, batch, tmp_path)


def test_a_second_run_goes_on_through_the_data(program, tmp_path):
    session, data = bundles.line(tmp_path, rows=70)
    expected = []
    for first in (0, 32, 64, 0):
        expected += steps(session, {name: array[first : first + 32] for name, array in data.items()}, 1)
    losses = losses_of(program, tmp_path, 1) + losses_of(program, tmp_path, 3)
    np.testing.assert_allclose(losses, expected, atol=1e-5)
    assert sorted(files_in(tmp_path)) == [
        "data.safetensors",
        "eval.onnx",
        "manifest.json",
        STATE,
        "step.onnx",
    ]


def test_no_steps_change_nothing(program, tmp_path):
    bundles.line(tmp_path)
    before = files_in(tmp_path)
    assert losses_of(program, tmp_path, 0) == []
    assert files_in(tmp_path) == before


def test_a_late_nan_in_the_data_is_not_saved(program, tmp_path):
    _, data = bundles.line(tmp_path, rows=70)
    data["x"][40] = np.nan
    change(tmp_path / "data.safetensors", x=data["x"])
    message = refusal(program, tmp_path, "3")
    assert "step 2 failed: the loss is" in message
    assert "(rows 32 to 63 of data.safetensors)" in message


@pytest.mark.parametrize(("rate", "count"), [(100, 1), (100, 3), (1e25, 1), (2, 12)])
def test_finite_weights_that_have_blown_up_are_not_saved(program, rate, count, tmp_path):
    bundles.line(tmp_path, rate=rate)
    change(tmp_path / "data.safetensors", x=np.ones((5, 1), np.float32), target=np.zeros((5, 1), np.float32))
    assert "the training has diverged" in refusal(program, tmp_path, str(count))


@pytest.mark.parametrize(("rate", "is_saved"), [(16, True), (17, False)])
def test_a_loss_may_grow_a_thousandfold(program, rate, is_saved, tmp_path):
    bundles.line(tmp_path, rate=rate)  # The loss goes from 1 to (1 - 2 * rate) ** 2.
    change(tmp_path / "data.safetensors", x=np.ones((5, 1), np.float32), target=np.zeros((5, 1), np.float32))
    subprocess.run([*program, tmp_path, "1"], capture_output=True)
    assert load_file(tmp_path / STATE)["optimizer/step"] == int(is_saved)


def test_a_network_that_dies_after_a_blow_up_is_not_saved(program, tmp_path):
    bundles.digits()["write_bundle"](tmp_path)
    bundles.change_manifest(tmp_path, learning_rate=30)
    assert "step 2 failed: the training has diverged" in refusal(program, tmp_path, "5")


def test_a_hard_batch_is_no_divergence(program, tmp_path):
    _, data = bundles.line(tmp_path, rows=64, rate=1e-6)
    data["target"][32:] = 1000
    change(tmp_path / "data.safetensors", target=data["target"])
    easy, hard = losses_of(program, tmp_path, 2)
    assert hard > 1000 * max(easy, 1)


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_refused_with_its_rows(program, label, tmp_path):
    _, data = bundles.classifier(tmp_path)
    data["labels"][35] = label
    change(tmp_path / "data.safetensors", labels=data["labels"])
    message = refusal(program, tmp_path, "2")
    assert "(rows 32 to 39 of data.safetensors)" in message
    assert ("labels must be class numbers from 0" in message) == (label < 0)


def test_training_goes_on_past_a_batch_whose_labels_are_all_ignored(program, tmp_path):
    session, data = bundles.classifier(tmp_path)
    data["labels"][32:] = -100
    change(tmp_path / "data.safetensors", labels=data["labels"])
    expected = []
    for first in (0, 32, 0):
        expected += steps(session, {name: array[first : first + 32] for name, array in data.items()}, 1)
    np.testing.assert_allclose(losses_of(program, tmp_path, 3), [expected[0], 0, expected[2]], atol=1e-5)


def test_the_last_weights_are_tried_on_a_batch_that_has_labels(program, tmp_path):
    _, data = bundles.classifier(tmp_path)
    data["labels"][:32] = -100
    change(tmp_path / "data.safetensors", labels=data["labels"])
    bundles.change_manifest(tmp_path, learning_rate=1e9)
    assert "after step 2: the training has diverged" in refusal(program, tmp_path, "2")


@pytest.mark.parametrize(("size", "firsts"), [(1, [0, 1, 2]), (16, [0, 16, 0]), (32, [0, 0, 0])])
def test_a_fixed_batch_size_is_used_without_the_rows_left_over(program, size, firsts, tmp_path):
    session, data = bundles.classifier(tmp_path, size=size)
    expected = []
    for first in firsts:
        expected += steps(session, {name: array[first : first + size] for name, array in data.items()}, 1)
    np.testing.assert_allclose(losses_of(program, tmp_path, 3), expected, atol=1e-5)


def test_fewer_rows_than_a_fixed_batch_are_refused(program, tmp_path):
    bundles.classifier(tmp_path, size=41)
    assert "it has 40 rows, and the model takes batches of 41" in refusal(program, tmp_path, "1")


def test_weights_that_overflow_under_a_finite_loss_are_not_saved(program, tmp_path):
    _, data = bundles.line(tmp_path, rate=1e38)
    change(tmp_path / "data.safetensors", x=data["x"] * 100)
    assert "would not be finite" in refusal(program, tmp_path, "1")


def test_float16_weights_that_overflow_are_not_saved(program, tmp_path):
    bundles.all_in(np.float16, tmp_path)
    change(tmp_path / STATE, **{"optimizer/master/w": np.full((4, 3), -1e5, np.float32)})
    assert "would not be finite" in refusal(program, tmp_path, "1")


@pytest.mark.parametrize("arguments", [[], [""], ["many"], ["-1"], ["2.5"], ["2", "3"]], ids=str)
def test_bad_arguments_give_the_usage(program, arguments, tmp_path):
    bundles.line(tmp_path)
    assert "BUNDLE STEPS" in refusal(program, tmp_path, *arguments, status=2)


@pytest.mark.parametrize("name", ["manifest.json", "step.onnx", STATE, "data.safetensors"])
def test_a_damaged_file_is_named(program, name, tmp_path):
    bundles.line(tmp_path)
    whole = (tmp_path / name).read_bytes()
    for how in ("missing", "halved", "html"):
        (tmp_path / name).write_bytes(whole)
        bundles.damage(tmp_path / name, how)
        assert name in refusal(program, tmp_path, "1")


@pytest.mark.parametrize(
    ("arrays", "reason"),
    [
        ({"x": normal(0, 1), "target": normal(0, 1)}, "no rows"),
        ({"target": normal(1, 1)}, "numbers of rows"),
        ({"target": None}, "target"),
        ({"x": normal(5, 1).astype(ml_dtypes.float8_e4m3fn)}, "has the type F8_E4M3"),
    ],
)
def test_unusable_data_is_refused(program, arrays, reason, tmp_path):
    bundles.line(tmp_path)
    change(tmp_path / "data.safetensors", **arrays)
    message = refusal(program, tmp_path, "1")
    assert "data.safetensors" in message
    assert reason in message


def test_a_shape_that_does_not_fill_its_bytes_is_refused(program, tmp_path):
    bundles.line(tmp_path)
    whole = (tmp_path / STATE).read_bytes()
    (tmp_path / STATE).write_bytes(whole.replace(b'"shape":[1,1]', b'"shape":[1,0]'))
    assert "does not fill" in refusal(program, tmp_path, "1")


def test_a_save_that_is_cut_short_leaves_the_old_state(program, tmp_path):
    bundles.line(tmp_path)
    without_room = ["sh", "-c", 'trap "" XFSZ; ulimit -f 0; exec "$@"', "sh", *program]
    assert "cannot be written" in refusal(without_room, tmp_path, "1")


def test_a_state_that_changes_during_the_run_is_kept_and_so_is_the_result(program, tmp_path):
    bundles.line(tmp_path)
    data = (tmp_path / "data.safetensors").read_bytes()
    # Node reads the state before the data, and C reads it before it prints more than a pipe can hold.
    if program[0] == "node":
        (tmp_path / "data.safetensors").unlink()
        os.mkfifo(tmp_path / "data.safetensors")
    count = 3 if program[0] == "node" else 20_000
    command = [*program, tmp_path, str(count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        if program[0] == "node":
            with (tmp_path / "data.safetensors").open("wb") as pipe:
                change(tmp_path / STATE, w=np.float32([[7]]))
                pipe.write(data)
        else:
            run.stdout.readline()
            change(tmp_path / STATE, w=np.float32([[7]]))
        _, message = run.communicate()
    assert run.returncode == 1
    assert load_file(tmp_path / STATE)["w"] == 7
    (result,) = tmp_path.glob(f"{STATE}.*")
    assert str(result) in message
    assert load_file(result)["optimizer/step"] == count
