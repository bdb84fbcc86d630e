import shutil

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import numpy_helper, parser
from scipy.special import log_softmax

from examples import train_digits
from onnxbind import Session, ValidationError
from onnxbind.training import Checkpoint, Diverged, Trainer, TrainingParameters, generate_artifacts
from tests.paths import DATA as DATA_FOLDER
from tests.paths import ORT_TRAINING
from tests.training.trainer_models import classifier, samples

DATA, HELD_OUT = samples(), samples(23, seed=2)


def settings(model=None, **changes):
    return TrainingParameters(model or classifier(), **{"learning_rate": 0.1, "threads": 1} | changes)


def weights(trainer):
    return dict(trainer.session.checkpoint.parameters)


def rows(start, stop, data=DATA):
    return {name: array[start:stop] for name, array in data.items()}


def test_it_learns_evaluates_and_exports(tmp_path):
    parameters = settings(
        epochs=12, batch_size=8, eval_batch_size=10, export_path=tmp_path / "new" / "m.onnx"
    )
    seen, totals = [], []

    def on_error(feeds, outputs):
        seen.append((len(feeds["x"]), list(outputs)))
        return {"wrong": np.sum(outputs["logits"].argmax(1) != feeds["labels"])}

    with Trainer(
        parameters,
        training_batches=DATA,
        testing_batches=HELD_OUT,
        on_error=on_error,
        on_evaluation=totals.append,
    ) as trainer:
        assert trainer.total_steps == 84
        result = trainer.run()
    assert (result.steps, len(result.losses), result.stopped) == (84, 84, False)
    assert [evaluation.step for evaluation in totals] == list(range(7, 85, 7))
    assert seen[:4] == [(size, ["loss", "logits"]) for size in (10, 10, 3, 10)]
    logits = Session(parameters.export_path).run({"x": HELD_OUT["x"]})["logits"]
    last, right = result.evaluations[-1], logits.argmax(1) == HELD_OUT["labels"]
    assert last.loss == pytest.approx(-log_softmax(logits, 1)[np.arange(23), HELD_OUT["labels"]].mean(), 1e-5)
    assert (last.samples, last.accuracy, last.totals) == (23, right.mean(), {"wrong": (~right).sum()})
    assert last.accuracy > 0.85


def test_it_shows_what_it_expects():
    assert Trainer(settings(), training_batches=DATA).describe().splitlines() == [
        "Inputs:",
        "  x: float[batch,4]",
        "  labels: int64[batch]",
        "Outputs:",
        "  loss: float",
        "  logits: float[batch,3]",
        "Trainable: 15 values in 2 parameters",
        "Memory: about 1 MB, beside the runtime's own",
    ]


def test_accumulated_batches_act_as_one_large_batch():
    common = {"optimizer": "sgd", "shuffle": False, "epochs": 2}
    small = Trainer(settings(batch_size=10, accumulation=2, **common), training_batches=DATA)
    large = Trainer(settings(batch_size=20, **common), training_batches=DATA)
    assert_allclose(small.run().losses, large.run().losses, rtol=1e-5)
    assert_allclose(weights(small)["w"], weights(large)["w"], atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0, 0.05, 0.1, 0.1, 0.1, 0.1]), ("linear", [0, 0.05, 0.1, 0.075, 0.05, 0.025])],
)
def test_the_rate_follows_the_schedule(schedule, rates):
    steps = []
    parameters = settings(epochs=3, warmup_steps=2, schedule=schedule)
    Trainer(parameters, training_batches=lambda: iter([DATA, DATA]), on_step=steps.append).run()
    assert_allclose([step.learning_rate for step in steps], rates)
    assert [(step.step, step.epoch) for step in steps] == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2), (6, 2)]


def test_the_seed_decides_the_order():
    def losses(**changes):
        return (
            Trainer(settings(batch_size=10, epochs=2, learning_rate=0, **changes), training_batches=DATA)
            .run()
            .losses
        )

    first = losses(seed=1)
    assert first == losses(seed=1) != losses(seed=2)
    assert first[:5] != first[5:]
    assert np.mean(first[:5]) == pytest.approx(np.mean(first[5:]))  # Each epoch has every row once.
    assert losses(shuffle=False) == losses(shuffle=False)[:5] * 2


def noisy_batches(request):
    for start in range(0, 50, request.batch_size):
        batch = rows(start, start + request.batch_size)
        yield batch | {"x": batch["x"] + request.rng.normal(size=batch["x"].shape)}


@pytest.mark.parametrize("stop_at", [2, 3, 4])
@pytest.mark.parametrize("batches", [DATA, noisy_batches], ids=["arrays", "callback"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(batches, stop_at, tmp_path):
    unbroken = settings(classifier(dropout=True), epochs=3, batch_size=10, accumulation=2, schedule="linear")
    whole = Trainer(unbroken, training_batches=batches)
    expected = whole.run().losses
    resumable = attrs.evolve(unbroken, checkpoint_path=tmp_path / "checkpoint", resume=True)
    first = Trainer(
        resumable, training_batches=batches, on_step=lambda done: done.step == stop_at and first.stop()
    )
    beginning = first.run()
    assert (beginning.steps, beginning.stopped) == (stop_at, True)
    second = Trainer(resumable, training_batches=batches)
    assert beginning.losses + second.run().losses == expected
    np.testing.assert_equal(weights(second), weights(whole))
    assert Trainer(resumable, training_batches=batches).run().losses == []


def test_a_run_that_dies_resumes_from_its_last_periodic_checkpoint(tmp_path):
    parameters = settings(
        steps=9, batch_size=10, checkpoint_period=3, checkpoint_path=tmp_path / "c", resume=True
    )
    with pytest.raises(ZeroDivisionError):
        Trainer(parameters, training_batches=DATA, on_step=lambda done: 1 / (done.step - 8)).run()
    with pytest.raises(ValidationError, match="batch_size: expected 10, got 5"):
        Trainer(attrs.evolve(parameters, batch_size=5), training_batches=DATA)
    with pytest.raises(FileExistsError, match="resume from it"):
        Trainer(attrs.evolve(parameters, resume=False), training_batches=DATA)
    expected = Trainer(settings(steps=9, batch_size=10), training_batches=DATA).run().losses
    assert Trainer(parameters, training_batches=DATA).run().losses == expected[6:]


def test_bad_testing_data_does_not_cost_the_epoch(tmp_path):
    parameters = settings(checkpoint_path=tmp_path / "c")
    with pytest.raises(ValidationError, match="x"):
        Trainer(parameters, training_batches=DATA, testing_batches=[DATA | {"x": DATA["x"][:, :2]}]).run()
    assert Checkpoint.load(tmp_path / "c").optimizer_steps == 2


def test_a_non_finite_loss_leaves_the_last_good_checkpoint(tmp_path):
    batches = [rows(0, 9), rows(9, 18), rows(18, 27), rows(0, 9) | {"x": np.full((9, 4), np.nan)}]
    parameters = settings(checkpoint_path=tmp_path / "c", checkpoint_period=2, export_path=tmp_path / "m")
    with pytest.raises(Diverged, match="loss of step 4 is nan; the checkpoint of step 2 is intact"):
        Trainer(parameters, training_batches=batches).run()
    good = Trainer(settings(), training_batches=batches[:2])
    good.run()
    assert_array_equal(Checkpoint.load(tmp_path / "c").parameters["w"], weights(good)["w"])
    assert not (tmp_path / "m").exists()


def test_weights_spoilt_by_a_finite_loss_are_not_saved(tmp_path):
    model = parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        root (float[n,1] x) => (float[n,1] y) { p = Mul(x, w) y = Sqrt(p) }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.float32), "w"))
    parameters = settings(model, loss="mse", checkpoint_path=tmp_path / "c")
    for _ in range(2):  # A checkpoint without any work in it does not stand in the way of another try.
        with pytest.raises(Diverged, match="'w' is not finite after step 1"):
            Trainer(parameters, training_batches={"x": [[1.0]], "target": [[1.0]]}).run()
    assert Checkpoint.load(tmp_path / "c").parameters["w"] == 0


def test_a_model_with_a_fixed_batch_size_gets_only_whole_batches():
    result = Trainer(settings(classifier(8)), training_batches=DATA, testing_batches=HELD_OUT).run()
    assert (result.steps, result.evaluations[0].samples) == (6, 16)
    with pytest.raises(ValidationError, match="expected 8, got 4; the model fixes it"):
        Trainer(settings(classifier(8), batch_size=4), training_batches=DATA)


def test_a_folder_of_artifacts_trains_as_its_model_does(tmp_path):
    generate_artifacts(classifier(), tmp_path, optimizer="sgd")
    expected = Trainer(settings(optimizer="sgd", epochs=2), training_batches=DATA).run().losses
    assert Trainer(settings(tmp_path, epochs=2), training_batches=DATA).run().losses == expected


def test_artifacts_of_onnxruntime_training_train_and_export(tmp_path):
    golden = np.load(ORT_TRAINING / "mlp_sgd" / "golden.npz")
    batch = {name: golden[f"input/0/{name}"] for name in ("input", "target")}
    parameters = settings(
        ORT_TRAINING / "mlp_sgd", steps=5, learning_rate=0.01, export_path=tmp_path / "m.onnx"
    )
    losses = Trainer(parameters, training_batches=[batch]).run().losses
    assert losses[-1] < losses[0] == pytest.approx(golden["loss"][0], 1e-5)
    assert list(Session(tmp_path / "m.onnx").signature.outputs) == ["prediction"]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (
            {"x": DATA["x"], "y": DATA["labels"]},
            r"(?s)'y': .*the model takes 'x', 'labels'.*'labels': expected int64",
        ),
        ({"x": DATA["x"], "labels": DATA["labels"][1:]}, "the same number of rows"),
        (rows(0, 0), "1 or more rows"),
        (DATA | {"labels": DATA["labels"] + 0.5}, "'labels'"),
        (iter([DATA]), "an iterator lasts for only one epoch"),
        (lambda: DATA, "yield each batch"),
        ([], "at least one batch"),
    ],
)
def test_unusable_data_is_explained(batches, message):
    with pytest.raises(ValidationError, match=message):
        Trainer(settings(), training_batches=batches).run()


@pytest.mark.parametrize(
    ("changes", "paths"),
    [
        ({"batch_size": 0, "epochs": 1.5, "accumulation": True}, {"batch_size", "epochs", "accumulation"}),
        ({"loss": "hinge", "optimizer": "lion", "schedule": "cyclic"}, {"loss", "optimizer", "schedule"}),
        ({"learning_rate": float("nan"), "seed": "7", "frozen": "w"}, {"learning_rate", "seed", "frozen"}),
        ({"accumulation": None, "shuffle": 1, "export_path": 3}, {"accumulation", "shuffle", "export_path"}),
        ({"steps": 1, "epochs": 1, "resume": True}, {"steps and epochs", "checkpoint_path"}),
        ({"model": "m.onnx", "export_path": "./m.onnx"}, {"export_path"}),
        ({"model": ORT_TRAINING / "cnn", "loss": "mse"}, {"loss"}),
    ],
)
def test_bad_parameters_are_listed_together(changes, paths):
    with pytest.raises(ValidationError) as caught:
        settings(**changes)
    assert {problem.path for problem in caught.value.problems} == paths


def test_the_digits_example_reaches_97_percent(tmp_path):
    # What the example's export_untrained writes, less its metadata; PyTorch takes 20 seconds to make it.
    shutil.copy(DATA_FOLDER / "digits-untrained.onnx", tmp_path / "untrained.onnx")
    assert train_digits.main(tmp_path) >= 0.97


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"testing_batches": HELD_OUT | {"x": HELD_OUT["x"][:, :2]}},
            r"testing data: 'x'.*got float\[23,2\]",
        ),
        ({"testing_batches": HELD_OUT | {"labels": np.eye(23, 3, dtype=int)}}, "testing data: 'labels'"),
        ({"on_evaluation": []}, "on_evaluation: expected a function"),
        ({"parameters": {"epochs": 2}}, "parameters: expected a TrainingParameters, got dict"),
    ],
)
def test_what_would_fail_after_an_epoch_is_refused_at_once(arguments, message):
    with pytest.raises(ValidationError, match=message):
        Trainer(**{"parameters": settings(), "training_batches": DATA} | arguments)


def test_a_folder_to_export_to_is_refused_before_the_first_step(tmp_path):
    trainer = Trainer(settings(export_path=tmp_path), training_batches=DATA)
    with pytest.raises(IsADirectoryError):
        trainer.run()
    assert trainer.step == 0


def test_a_total_that_is_no_number_is_named():
    trainer = Trainer(
        settings(),
        training_batches=DATA,
        testing_batches=HELD_OUT,
        on_error=lambda feeds, _: {"a": feeds["x"]},
    )
    with pytest.raises(ValidationError, match=r"on_error's 'a': expected a number to sum"):
        trainer.run()
