"""The training loop: batches in, evaluations, checkpoints and a trained model out."""

import errno
import math
import os
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np

from onnxbind._text import printable
from onnxbind.errors import ExecutionError, FormatError, Problem, ValidationError
from onnxbind.graphs._models import load_model
from onnxbind.training._artifacts import build_artifacts
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._export import inference_model
from onnxbind.training._optimizers import LinearSchedule, resolve_optimizer
from onnxbind.training._session import TrainingSession
from onnxbind.training._trainer_batches import Batches, BatchSource
from onnxbind.training._trainer_evaluation import Evaluation, OnError, evaluate
from onnxbind.training._trainer_parameters import TrainingParameters

__all__ = ["Diverged", "Evaluation", "Trainer", "TrainingResult", "TrainingStep"]


class Diverged(ExecutionError):
    """The loss or a weight is no longer finite. The last checkpoint that was saved is left as it is."""


@attrs.frozen
class TrainingStep:
    """One update: `step` counts from 1 and `epoch` from 0. `loss` is the mean over its batches."""

    step: int
    epoch: int
    loss: float
    learning_rate: float


@attrs.frozen
class TrainingResult:
    """What one call of `run` did. `steps` includes those of the run that it resumed.

    `losses` has the loss of each step of this call. `stopped` tells that `stop` ended it early.
    """

    steps: int
    losses: list[float] = attrs.field(repr=False)
    evaluations: list[Evaluation]
    stopped: bool


@attrs.define
class _Place:
    """How far a run has come. A checkpoint holds it as counters."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # The batches of this epoch that have been used.
    batch_size: int = 0

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "_Place":
        counts = {name: checkpoint._counters.get(f"trainer_{name}", 0) for name in attrs.fields_dict(cls)}
        if min(counts.values()) < 0:
            raise FormatError(f"the checkpoint's place in its run is damaged: {counts}")
        return cls(**counts)

    def write(self, checkpoint: Checkpoint) -> None:
        checkpoint._counters.update({f"trainer_{name}": count for name, count in attrs.asdict(self).items()})


class Trainer:
    """Trains a model as its `TrainingParameters` say. A context manager, which closes its `session`.

    `training_batches` and `testing_batches` are each one of: a mapping of input names to whole arrays,
    which the trainer shuffles and cuts into batches; a collection of batches; or a function that takes a
    `BatchRequest`, or nothing, and gives one epoch's batches. A batch maps input names to values.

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
        saved = _saved_checkpoint(settings)
        self._session = session = _open_session(settings, saved)
        self._training = BatchSource(
            "training data",
            training_batches,
            session.train_signature,
            size=settings.batch_size,
            shuffle=settings.shuffle,
            seed=settings.seed,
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
            )
        if settings.export_path is not None:  # Outputs that cannot be exported must fail before the work.
            inference_model(session._need_eval("export_path")[0], settings.export_outputs, {})
        self._place = self._starting_place(saved)
        self._saved_step = None if saved is None else self._place.step
        self._rate = self._schedule()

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
        batches = self._training.count(by_reading=settings.schedule == "linear")
        return None if batches is None else (settings.epochs or 1) * -(-batches // settings.accumulation)

    def describe(self) -> str:
        """The inputs that a batch must have and the outputs that it gives, as text."""
        signature, checkpoint = self._session.train_signature, self._session.checkpoint
        lines = []
        for title, values in (("Inputs", signature.inputs), ("Outputs", signature.outputs)):
            lines += [f"{title}:", *(f"  {name}: {info}" for name, info in values.items())]
        size = sum(checkpoint.parameters[name].size for name in checkpoint.trainable)
        lines.append(f"Trainable: {size:,} values in {len(checkpoint.trainable)} parameters")
        return "\n".join(map(printable, lines))

    def stop(self) -> None:
        """End the run after the step in progress. For callbacks, other threads and signal handlers.

        The run saves its checkpoint and exports its model, and can be resumed.
        """
        self._stop.set()

    def run(self) -> TrainingResult:
        """Train until the end or until `stop`. A non-finite loss raises `Diverged`."""
        settings, place = self._settings, self._place
        losses: list[float] = []
        evaluations: list[Evaluation] = []
        for path in filter(None, (settings.checkpoint_path, settings.export_path)):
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
        if settings.export_path is not None:
            self._session.export_for_inference(settings.export_path, settings.export_outputs)
        return TrainingResult(place.step, losses, evaluations, stopped)

    def close(self) -> None:
        """Close the session."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _is_finished(self) -> bool:
        if self._settings.steps is not None:
            return self._place.step >= self._settings.steps
        return self._place.epoch >= (self._settings.epochs or 1)

    def _steps(self) -> Iterator[TrainingStep]:
        session, place = self._session, self._place
        batches, waiting = None, None
        while not (self._is_finished() or self._stop.is_set()):
            if batches is None or waiting is None:
                batches = islice(self._training.epoch(place.epoch), place.batch, None)
                if (waiting := next(batches, None)) is None:
                    raise ValidationError(
                        Problem("training data", f"over {place.batch} batches, as before", "fewer")
                    )
            session.lazy_reset_grad()
            losses: list[float] = []
            # Reading one batch ahead shows where an epoch ends.
            while waiting is not None and len(losses) < self._settings.accumulation:
                losses.append(float(session.train_step(waiting).at(0).item()))
                if not math.isfinite(losses[-1]):
                    raise self._diverged(f"the loss of step {place.step + 1} is {losses[-1]}")
                waiting = next(batches, None)
            if len(losses) > 1:
                session._scale_gradients(1 / len(losses))
            session.learning_rate = rate = self._rate(place.step)
            session.optimizer_step()
            place.step += 1
            done = TrainingStep(place.step, place.epoch, sum(losses) / len(losses), rate)
            place.batch += len(losses)
            if waiting is None:
                place.epoch, place.batch = place.epoch + 1, 0
            yield done

    def _schedule(self) -> Callable[[int], float]:
        """The rate of the step that follows a number of finished ones."""
        settings, optimizer = self._settings, self._session.optimizer
        assert optimizer is not None
        peak = optimizer.learning_rate if settings.learning_rate is None else settings.learning_rate
        if settings.schedule == "linear":
            return LinearSchedule(settings.warmup_steps, self.total_steps or 0, peak).rate
        return lambda done: peak * done / settings.warmup_steps if done < settings.warmup_steps else peak

    def _starting_place(self, saved: Checkpoint | None) -> _Place:
        place = _Place() if saved is None else _Place.read(saved)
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
        evaluation = evaluate(self._session, self._testing.epoch(0), self._place.step, self._on_error)
        if self._on_evaluation is not None:
            self._on_evaluation(evaluation)
        return [evaluation]

    def _save(self) -> None:
        checkpoint, path = self._session.checkpoint, self._settings.checkpoint_path
        # A finite loss can have an infinite gradient, which shows only in the weights after the update.
        for name in checkpoint.trainable:
            if not np.isfinite(checkpoint.parameters[name]).all():
                raise self._diverged(f"{name!r} is not finite after step {self._place.step}")
        if path is not None:
            self._place.write(checkpoint)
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


def _is_due(period: int | None, place: _Place) -> bool:
    return place.batch == 0 if period is None else place.step % period == 0


def _saved_checkpoint(settings: TrainingParameters) -> Checkpoint | None:
    """The checkpoint to resume from, if there is one."""
    path = settings.checkpoint_path
    if path is None or not os.path.exists(path):
        return None
    saved = Checkpoint.load(path)
    if settings.resume:
        return saved
    if saved._counters.get("trainer_step") == 0:  # Left by a run that failed early; it holds no work.
        return None
    reason = "a checkpoint is already there; resume from it, or choose another path"
    raise FileExistsError(errno.EEXIST, reason, os.fspath(path))


def _open_session(settings: TrainingParameters, saved: Checkpoint | None) -> TrainingSession:
    runtime: dict[str, Any] = {
        "backend": settings.backend,
        "providers": settings.providers,
        "threads": settings.threads,
    }
    if settings._artifacts is not None:
        session = TrainingSession.from_directory(settings._artifacts, checkpoint=saved, **runtime)
    else:
        model = load_model(settings.model, external_data=True)
        outputs = [value.name for value in model.graph.output]
        made = build_artifacts(
            model,
            requires_grad=settings.requires_grad,
            frozen=settings.frozen,
            loss=settings.loss,
            optimizer=None,
            outputs=outputs[1:] if settings.loss is None else outputs,
            freeze_batch_norm=settings.freeze_batch_norm,
        )
        session = TrainingSession(
            saved or made.checkpoint, made.training_model, made.eval_model, None, **runtime
        )
    if settings.optimizer is not None or session.optimizer is None:
        session.set_optimizer(resolve_optimizer(settings.optimizer or "adamw"))
    session.reseed(settings.seed)
    return session
