"""The training loop: batches in, evaluations, checkpoints and a trained model out."""

import errno
import math
import os
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Self

import attrs
import numpy as np

from onnxbind._util import printable, public
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.training._checkpoint import Checkpoint, SignalsHeld, state_of
from onnxbind.training._optim import Schedule
from onnxbind.training._session import TrainingSession, core_of, peak_bytes
from onnxbind.training._trainer._batches import Batches, BatchSource, Feeds
from onnxbind.training._trainer._evaluation import Evaluation, OnError, evaluate
from onnxbind.training._trainer._parameters import TrainingParameters
from onnxbind.training._trainer._start import Best, Place, open_session, saved_checkpoint

__all__ = ["Diverged", "Evaluation", "Trainer", "TrainingResult", "TrainingStep"]


@public
class Diverged(ExecutionError):
    """The loss or a weight is no longer finite. The last checkpoint that was saved is left as it is."""


@public
@attrs.frozen
class TrainingStep:
    """One update: `step` counts from 1 and `epoch` from 0. `loss` is the mean over its labels."""

    step: int
    epoch: int
    loss: float
    learning_rate: float


@public
@attrs.frozen
class TrainingResult:
    """What one call of `run` did. `steps` includes those of the run that it resumed.

    `losses` has the loss of each step of this call. `stopped` tells that `stop` ended it early.
    `best_step` is the step with the lowest evaluation loss, if `patience` or `best_path` was set.
    `labels` is how many labels, or rows, this call trained on.
    """

    steps: int
    losses: list[float] = attrs.field(repr=False)
    evaluations: list[Evaluation]
    stopped: bool
    best_step: int | None = attrs.field(default=None, kw_only=True)
    labels: int = attrs.field(default=0, kw_only=True)


@public
class Trainer:
    """Trains a model as its `TrainingParameters` say. A context manager, which closes its `session`.

    `training_batches` and `testing_batches` are each one of: a mapping of input names to whole arrays,
    or `TokenRows`, which the trainer shuffles and cuts into batches; a collection of batches; or a function
    that takes a `BatchRequest`, or nothing, and gives one epoch's batches. A batch maps input names to
    values. `prepare_data` reads them from a file.

    `on_error(feeds, outputs)` gets each testing batch, and may return a mapping of numbers to be summed.
    `on_evaluation` gets each `Evaluation`, and `on_step` each `TrainingStep`.
    """

    def __init__(
        self,
        parameters: TrainingParameters,
        *,
        training_batches: Batches,
        testing_batches: Batches | None = None,
        on_error: OnError | None = None,
        on_evaluation: Callable[[Evaluation], object] | None = None,
        on_step: Callable[[TrainingStep], object] | None = None,
    ) -> None:
        _check_arguments(parameters, on_error=on_error, on_evaluation=on_evaluation, on_step=on_step)
        self._settings = settings = parameters
        self._on_error, self._on_evaluation, self._on_step = on_error, on_evaluation, on_step
        self._stop = threading.Event()
        self._labels = 0
        if testing_batches is None and (settings.patience or settings.best_path):
            raise ValidationError(
                Problem("testing_batches", "data", "None", "patience and best_path need it")
            )
        saved = saved_checkpoint(settings)
        self._session = session = open_session(settings, saved)
        self._core = core_of(session)
        self._core.is_rate_chosen = False
        self._training = BatchSource(
            "training data",
            training_batches,
            session.train_signature,
            size=settings.batch_size,
            shuffle=settings.shuffle,
            seed=settings.seed,
            paired=self._core.graphs.roles.paired,
        )
        self._testing = None
        if testing_batches is not None:
            self._testing = BatchSource(
                "testing data",
                testing_batches,
                session.eval_signature,
                size=settings.eval_batch_size or settings.batch_size,
                shuffle=False,
                seed=settings.seed,
                paired=self._core.graphs.roles.paired,
            )
        if settings.export_path is not None:  # Outputs that cannot be exported must fail before the work.
            self._core.graphs.check_export(settings.export_outputs)
        self._place = self._starting_place(saved)
        self._saved_step = None if saved is None else self._place.step
        self._best = Best() if saved is None else Best.read(self._core.state.counters)
        self._schedule = self._own_schedule()

    @property
    def session(self) -> TrainingSession:
        """The session that is trained. Its `train_signature` and `eval_signature` tell what to feed."""
        return self._session

    @property
    def step(self) -> int:
        """The steps that are finished, with those of a resumed run."""
        return self._place.step

    @property
    def total_steps(self) -> int | None:
        """The length of the run, or `None` when that hangs on how many batches a callback gives."""
        settings = self._settings
        if settings.steps is not None:
            return settings.steps
        batches = self._training.count(by_reading=settings.schedule in Schedule.FALLING)
        return None if batches is None else (settings.epochs or 1) * -(-batches // settings.accumulation)

    def describe(self) -> str:
        """What a batch must have and what it gives, as text. For arrays or a list, also the memory needed."""
        signature, checkpoint = self._session.train_signature, self._session.checkpoint
        lines = []
        for title, values in (("Inputs", signature.inputs), ("Outputs", signature.outputs)):
            lines += [f"{title}:", *(f"  {name}: {info}" for name, info in values.items())]
        size = sum(checkpoint.parameters[name].size for name in checkpoint.trainable)
        lines.append(f"Trainable: {size:,} values in {len(checkpoint.trainable)} parameters")
        if (batch := self._training.example()) is not None:
            megabytes = math.ceil(peak_bytes(self._core, batch) / 1e6)
            lines.append(f"Memory: about {megabytes:,} MB, beside the runtime's own")
        return "\n".join(map(printable, lines))

    def stop(self) -> None:
        """End the run after the step in progress. For callbacks, other threads and signal handlers.

        The run saves its checkpoint and exports its model, and can be resumed.
        """
        self._stop.set()

    def run(self, *, epochs: int | None = None, steps: int | None = None) -> TrainingResult:
        """Train until the end or until `stop`. A non-finite loss raises `Diverged`.

        `epochs` or `steps` moves the end to so many past where the run stands. The schedule stays as it is.
        """
        if epochs is not None or steps is not None:
            further = attrs.evolve(self._settings, epochs=epochs, steps=steps)
            self._settings = attrs.evolve(
                further,
                epochs=epochs and self._place.epoch + epochs,
                steps=steps and self._place.step + steps,
            )
        self._labels = 0
        settings, place = self._settings, self._place
        losses: list[float] = []
        evaluations: list[Evaluation] = []
        for path in filter(None, (settings.checkpoint_path, settings.best_path, settings.export_path)):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
        if self._saved_step is None:
            self._save()  # A path that cannot be written must fail before the work, not after it.
        for step in self._steps():
            losses.append(step.loss)
            if self._on_step is not None:
                self._on_step(step)
            try:
                if _is_due(settings.evaluation_period, place):
                    evaluations += self._evaluate()
            finally:  # Bad testing data must not cost the training that is done.
                if _is_due(settings.checkpoint_period, place):
                    self._save()
        stopped = not self._is_finished()
        if self._saved_step != place.step:
            self._save()
        if not stopped and not (evaluations and evaluations[-1].step == place.step):
            evaluations += self._evaluate()
        self._stop.clear()
        self._export()
        return TrainingResult(
            place.step, losses, evaluations, stopped, best_step=self._best.step, labels=self._labels
        )

    def evaluate(self) -> Evaluation:
        """One pass over the testing data, with the parameters as they are now."""
        if self._testing is None:
            raise ValidationError(Problem("testing_batches", "data", "None", "evaluate needs it"))
        return evaluate(self._session, self._testing.epoch(0), self._place.step, self._on_error)

    def close(self) -> None:
        """Close the session."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_finished(self) -> bool:
        if self._settings.patience is not None and self._best.misses >= self._settings.patience:
            return True
        if self._settings.steps is not None:
            return self._place.step >= self._settings.steps
        return self._place.epoch >= (self._settings.epochs or 1)

    def _steps(self) -> Iterator[TrainingStep]:
        core, place = self._core, self._place
        batches: Iterator[Feeds] = iter(())
        waiting = None
        while not (self._is_finished() or self._stop.is_set()):
            if waiting is None:
                batches = islice(self._training.epoch(place.epoch), place.batch, None)
                waiting = next(batches, None)
            if waiting is None:
                expected = f"over {place.batch} batches, as before"
                raise ValidationError(Problem("training data", expected, "fewer"))
            # A step that an error cuts short is undone, so that the next `run` can take it again.
            with core.state.whole_step(core.graphs.roles.statistics):
                self._session.lazy_reset_grad()
                parts: list[tuple[float, int]] = []
                while waiting is not None and len(parts) < self._settings.accumulation:
                    parts.append(self._train_on(waiting))
                    waiting = next(batches, None)  # Reading one batch ahead shows where an epoch ends.
                done = self._finish_step(parts, ends_epoch=waiting is None)
            yield done

    def _train_on(self, batch: Feeds) -> tuple[float, int]:
        """The batch's mean loss, and the number of labels that it is the mean of."""
        outputs, labels, _ = self._core.train(batch, by_labels=True)
        loss = float(outputs.at(0).item()) if labels else 0.0
        if not math.isfinite(loss):
            raise self._diverged(f"the loss of step {self._place.step + 1} is {loss}")
        return loss, labels

    def _finish_step(self, parts: list[tuple[float, int]], ends_epoch: bool) -> TrainingStep:
        core, place = self._core, self._place
        labels = sum(count for _, count in parts)
        loss = sum(mean * (count / labels) for mean, count in parts if count)
        if not core.is_rate_chosen:
            core.rate = (core.schedule or self._schedule).rate(place.step)
        done = TrainingStep(place.step + 1, place.epoch, float(loss), core.rate)
        with core.turn(), SignalsHeld():
            if labels:
                core.average_gradients()
                self._session.optimizer_step()
            self._labels += labels
            place.step += 1
            place.batch += len(parts)
            if ends_epoch:
                place.epoch, place.batch = place.epoch + 1, 0
            place.write(core.state.counters)
            core.state.end_step()
        return done

    def _own_schedule(self) -> Schedule:
        settings, optimizer = self._settings, self._session.optimizer
        assert optimizer is not None
        peak = optimizer.learning_rate if settings.learning_rate is None else settings.learning_rate
        return Schedule(settings.schedule, settings.warmup_steps, self.total_steps or 0, peak)

    def _starting_place(self, saved: Checkpoint | None) -> Place:
        place = Place() if saved is None else Place.read(state_of(saved).counters)
        if place.batch and place.batch_size != self._training.size:
            note = "the checkpoint was saved in the middle of an epoch with that size"
            raise ValidationError(
                Problem("batch_size", str(place.batch_size), str(self._training.size), note)
            )
        place.batch_size = self._training.size
        return place

    def _evaluate(self) -> list[Evaluation]:
        if self._testing is None:
            return []
        evaluation = self.evaluate()
        self._keep_if_best(evaluation)
        if self._on_evaluation is not None:
            self._on_evaluation(evaluation)
        return [evaluation]

    def _keep_if_best(self, evaluation: Evaluation) -> None:
        settings = self._settings
        if settings.patience is None and settings.best_path is None:
            return
        is_best = self._best.take(evaluation.loss, evaluation.step)
        self._best.write(self._core.state.counters)
        if is_best and settings.best_path is not None:
            self._session.checkpoint.save(settings.best_path)

    def _export(self) -> None:
        settings = self._settings
        if settings.export_path is None:
            return
        if settings.best_path is None or self._best.step is None:
            self._session.export_for_inference(settings.export_path, settings.export_outputs)
            return
        best = state_of(Checkpoint.load(settings.best_path)).arrays
        self._core.graphs.export(settings.export_outputs, best, settings.export_path)

    def _save(self) -> None:
        checkpoint, path = self._session.checkpoint, self._settings.checkpoint_path
        # A finite loss can have an infinite gradient, which shows only in the weights after the update.
        for name in checkpoint.trainable:
            if not np.isfinite(checkpoint.parameters[name]).all():
                raise self._diverged(f"{name!r} is not finite after step {self._place.step}")
        if path is not None:
            self._place.write(self._core.state.counters)
            checkpoint.save(path)
            self._saved_step = self._place.step

    def _diverged(self, cause: str) -> Diverged:
        saved = "" if self._saved_step is None else f"; the checkpoint of step {self._saved_step} is intact"
        return Diverged(f"{cause}{saved}; check the data, or lower the learning rate")


def _check_arguments(parameters: object, **callbacks: object) -> None:
    """A callback is first called when an epoch's work is done, which is late to find it unusable."""
    problems = [
        Problem(name, "a function or None", type(callback).__name__)
        for name, callback in callbacks.items()
        if callback is not None and not callable(callback)
    ]
    if not isinstance(parameters, TrainingParameters):
        problems.insert(0, Problem("parameters", "a TrainingParameters", type(parameters).__name__))
    if problems:
        raise ValidationError(problems)


def _is_due(period: int | None, place: Place) -> bool:
    return place.batch == 0 if period is None else place.step % period == 0
