"""Two writers, an interrupt or a fork lose nothing."""

import multiprocessing
import os
import signal
import sys
import threading

import attrs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnxbind.training import (
    SGD,
    Checkpoint,
    Trainer,
    TrainingParameters,
    TrainingSession,
    generate_artifacts,
)
from tests.training.models import batch, linear, model_of, regularized, session_on, train

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


@pytest.fixture
def counting():
    """After k steps each weight is k. It is large enough for the update to use both threads."""
    zeros = np.zeros((1024, 1024), np.float32)
    model = model_of("(float[n,1024] x) => (float[n,1024] y) { y = MatMul(x, w) }", w=zeros)
    session = session_on(model, loss="mse", optimizer=SGD(learning_rate=1), threads=2)
    session.gradients["w"] = zeros - 1
    return session


def is_of_one_step(checkpoint):
    return np.unique(checkpoint.parameters["w"]).tolist() == [checkpoint.optimizer_steps or 0]


def beside(work, check, times):
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        return [check() for _ in range(times)]
    finally:
        stop.set()
        thread.join()


def test_a_checkpoint_beside_a_training_thread_is_of_one_step(counting):
    def saved():
        return is_of_one_step(Checkpoint.load(counting.checkpoint.to_bytes()))

    assert all(beside(counting.optimizer_step, saved, 10))


def test_a_load_beside_a_save_gets_a_whole_checkpoint(tmp_path):
    checkpoint, path = Checkpoint({"w": np.ones(100_000, np.float32)}), tmp_path / "checkpoint"
    checkpoint.save(path, external_data=True)
    sums = beside(
        lambda: checkpoint.save(path, external_data=True),
        lambda: Checkpoint.load(path).parameters["w"].sum(),
        200,
    )
    assert set(sums) == {100_000}


@posix_only
def test_ctrl_c_waits_for_the_end_of_an_update(counting):
    @attrs.frozen(kw_only=True)
    class Interrupted(SGD):
        def step(self, tensors, rate, count):
            os.kill(os.getpid(), signal.SIGINT)
            SGD.step(self, tensors, rate, count)

    counting.set_optimizer(Interrupted(learning_rate=1))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            counting.optimizer_step()
    finally:
        signal.signal(signal.SIGINT, before)
    assert (counting.step_count, is_of_one_step(counting.checkpoint)) == (1, True)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_update_ends_in_a_forked_process(counting):
    counting.optimizer_step()
    child = multiprocessing.get_context("fork").Process(target=counting.optimizer_step, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_second_run_after_an_error_ends_as_an_unbroken_one():
    def weights(faults):
        def batches(request):
            for index in range(6):
                if faults and (request.epoch, index) == (1, 3):
                    raise faults.pop()
                yield batch(index)

        trainer = Trainer(TrainingParameters(regularized(), epochs=2), training_batches=batches)
        if faults:
            with pytest.raises(TimeoutError):
                trainer.run()
        trainer.run()
        return trainer.session.to_buffer(trainable_only=False)

    assert_array_equal(weights([TimeoutError()]), weights([]))


def test_an_array_taken_before_the_session_opens_is_live(tmp_path):
    generate_artifacts(linear(), tmp_path)
    checkpoint = Checkpoint.load(tmp_path / "checkpoint")
    live = checkpoint.parameters["w"]
    before = live.copy()
    train(TrainingSession.from_directory(tmp_path, checkpoint=checkpoint), [0])
    assert_array_equal(live, checkpoint.parameters["w"])
    assert (live != before).all()
