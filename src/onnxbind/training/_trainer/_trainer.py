"""The training loop: batches in, evaluations, checkpoints and a trained model out."""

import errno
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, Self

import attrs
import numpy as np

from onnxbind._util import StrPath, listed, printable, public
from onnxbind.errors import ExecutionError, Problem, ValidationError
from onnxbind.training._checkpoint import Checkpoint, SignalsHeld, state_of
from onnxbind.training._optim import Optimizer, Schedule
from onnxbind.training._session import TrainingSession, core_of, peak_bytes, session_beside
from onnxbind.training._trainer._batches import Batches, BatchSource, Feeds
from onnxbind.training._trainer._best import Best
from onnxbind.training._trainer._evaluation import Evaluation, OnError, evaluate
from onnxbind.training._trainer._older_runs import is_evaluated_alike
from onnxbind.training._trainer._origin import DataRecord
from onnxbind.training._trainer._parameters import (
    RECORDED,
    SET_BY_ARTIFACTS,
    TrainingParameters,
    artifact_folder,
    data_record,
    given_settings,
)
from onnxbind.training._trainer._record import KEY, RunRecord
from onnxbind.training._trainer._resuming import RULES, TODAYS_RULES, completed, earlier_run
from onnxbind.training._trainer._start import Place, model_marks, open_session, saved_checkpoint

__all__ = ["Diverged", "Evaluation", "Trainer", "TrainingResult", "TrainingStep"]


@public
class Diverged(ExecutionError):
    """A loss or a weight is no longer finite. The last checkpoint that was saved is left as it is."""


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
    `labels` is how many labels, or rows, this call trained on. `reason` is why it ended: "length",
    "patience" or "stop". `exported_step` is the step whose weights the export and the bundle have.
    """

    steps: int
    losses: list[float] = attrs.field(repr=False)
    evaluations: list[Evaluation]
    stopped: bool
    best_step: int | None = attrs.field(default=None, kw_only=True)
    labels: int = attrs.field(default=0, kw_only=True)
    reason: Literal["length", "patience", "stop"] = attrs.field(default="length", kw_only=True)
    exported_step: int = attrs.field(default=0, kw_only=True)


class BatchLoss(NamedTuple):
    """`weight` is what the `mean` divides by."""

    mean: float
    labels: int
    weight: float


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
        run = earlier_run(given_settings(parameters))
        self._settings = settings = completed(parameters, run)
        record = run.record if run and run.step else None
        self._on_error, self._on_evaluation, self._on_step = on_error, on_evaluation, on_step
        self._stop = threading.Event()
        self._labels = 0
        if testing_batches is None and (settings.patience or settings.best_path):
            raise ValidationError(
                Problem("testing_batches", "data", "None", "patience and best_path need it")
            )
        saved = saved_checkpoint(settings)
        self._session = session = open_session(settings, saved, run)
        self._core = core_of(session)
        self._frozen, self._graph = model_marks(session, settings.model, record)
        earlier_data = None if record is None else record.data
        self._data = data_record(settings) or earlier_data
        self._is_testing_new = _has_other_testing_data(self._data, earlier_data)
        self._is_best_checked = record is None
        self._training = BatchSource(
            "training data",
            training_batches,
            session.train_signature,
            size=settings.batch_size,
            shuffle=settings.shuffle,
            seed=settings.seed,
            paired=self._core.graphs.roles.paired,
            joins_last_row=bool(self._core.graphs.roles.statistics)
            and self._core.state.counters[RULES] == TODAYS_RULES,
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
        self._place = self._starting_place(saved, record)
        self._saved_step = None if saved is None else self._place.step
        self._saved_entries = self._own_entries()
        self._best = Best() if saved is None else Best.read(self._core.state.counters)
        self._diverged_step: int | None = None
        if record is not None:
            self._check_older_testing_data(record)
            self._protect_best_exports(record)
        self._core.schedule = self._own_schedule()
        self._core.is_rate_chosen = False
        if record is not None and record.chosen_rate is not None and not _has_new_rate(settings, record):
            self._core.choose_rate(record.chosen_rate)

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
        return self._place.step_after(settings.epochs or 1) if self._place.epoch_steps else None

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

        `epochs` or `steps` moves the end to so many past where the run stands. The schedule stays as it is,
        and `patience` starts anew if it had run out.
        """
        if epochs is not None or steps is not None:
            further = attrs.evolve(self._settings, epochs=epochs, steps=steps)
            self._settings = attrs.evolve(
                further,
                epochs=epochs and self._place.epoch + epochs,
                steps=steps and self._place.step + steps,
            )
            if self._is_out_of_patience():
                self._best.misses = 0
        self._labels = 0
        settings, place = self._settings, self._place
        losses: list[float] = []
        evaluations: list[Evaluation] = []
        self._check_paths()
        if self._saved_step is None:
            self._save()  # A path that cannot be written must fail before the work, not after it.
        if not self._is_best_checked:
            self._recover_best()
        for step in self._steps():
            losses.append(step.loss)
            if self._on_step is not None:
                self._on_step(step)
            try:
                if _is_due(settings.evaluation_period, place):
                    evaluations += self._evaluate(counts=True)
            finally:  # Bad testing data must not cost the training that is done.
                if _is_due(settings.checkpoint_period, place):
                    self._save()
        reason = self._reason()
        try:
            if reason != "stop" and not (evaluations and evaluations[-1].step == place.step):
                evaluations += self._evaluate(counts=False)  # An unbroken run would not have made it.
        finally:
            self._save(if_changed=True)
        self._stop.clear()
        self._export()
        return TrainingResult(
            place.step,
            losses,
            evaluations,
            reason == "stop",
            best_step=self._best.step,
            labels=self._labels,
            reason=reason,
            exported_step=self._exported_step(),
        )

    @contextmanager
    def exported_session(self) -> Iterator[TrainingSession]:
        """A session with the weights of the export: the best ones with `best_path`, and else the latest.

        Save an adapter from it, so that it matches the exported model.
        """
        if not self._is_best_checked:
            self._recover_best()
        if self._settings.best_path is None or self._best.step is None:
            yield self._session
            return
        with session_beside(self._session, Checkpoint.load(self._settings.best_path)) as best:
            yield best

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
        return self._is_out_of_patience() or self._has_its_length()

    def _is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._best.misses >= self._settings.patience

    def _reason(self) -> Literal["length", "patience", "stop"]:
        if self._has_its_length():
            return "length"
        return "patience" if self._is_out_of_patience() else "stop"

    def _has_its_length(self) -> bool:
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
                self._meet_short_epoch()
                continue
            # A step that an error cuts short is undone, so that the next `run` can take it again.
            with core.state.whole_step(core.graphs.roles.statistics):
                self._session.lazy_reset_grad()
                parts: list[BatchLoss] = []
                while waiting is not None and len(parts) < self._settings.accumulation:
                    parts.append(self._train_on(waiting))
                    waiting = next(batches, None)  # Reading one batch ahead shows where an epoch ends.
                done = self._finish_step(parts, ends_epoch=waiting is None)
            yield done

    def _meet_short_epoch(self) -> None:
        expected = f"over {self._place.batch} batches, as before"
        raise ValidationError(Problem("training data", expected, "fewer"))

    def _train_on(self, batch: Feeds) -> BatchLoss:
        outputs, labels, weight, _ = self._core.train(batch, by_labels=True)
        loss = float(outputs.at(0).item()) if weight else 0.0
        if not math.isfinite(loss):
            raise self._diverged(f"the loss of step {self._place.step + 1} is {loss}")
        return BatchLoss(loss, labels, weight)

    def _finish_step(self, parts: list[BatchLoss], ends_epoch: bool) -> TrainingStep:
        core, place = self._core, self._place
        weight = sum(part.weight for part in parts)
        loss = sum(part.mean * (part.weight / weight) for part in parts if part.weight)
        if core.schedule is not None and not core.is_rate_chosen:
            core.rate = core.schedule.rate(place.step)
        done = TrainingStep(place.step + 1, place.epoch, float(loss), core.rate)
        with core.turn(), SignalsHeld():
            if weight:
                core.average_gradients()
                self._update()
            self._labels += sum(part.labels for part in parts)
            place.step += 1
            place.batch += len(parts)
            if ends_epoch:
                place.epoch, place.batch = place.epoch + 1, 0
            place.write(core.state.counters)
            core.state.end_step()
        return done

    def _update(self) -> None:
        self._session.optimizer_step()

    def _own_schedule(self) -> Schedule:
        settings, optimizer = self._settings, self._session.optimizer
        assert optimizer is not None
        peak = optimizer.learning_rate if settings.learning_rate is None else settings.learning_rate
        return Schedule(settings.schedule, settings.warmup_steps, self.total_steps or 0, peak)

    def _starting_place(self, saved: Checkpoint | None, record: RunRecord | None) -> Place:
        settings = self._settings
        place = Place() if saved is None else Place.read(state_of(saved).counters)
        if place.batch:
            shuffled = record.settings.get("shuffle", settings.shuffle) if record else settings.shuffle
            _require_unchanged("batch_size", place.batch_size, self._training.size)
            _require_unchanged("shuffle", shuffled, settings.shuffle)
        place.batch_size = self._training.size
        is_needed = settings.steps is None and settings.schedule in Schedule.FALLING
        batches = self._training.count(by_reading=is_needed) or 0
        place.set_epoch_steps(math.ceil(batches / settings.accumulation), settings.accumulation)
        return place

    def _check_older_testing_data(self, record: RunRecord) -> None:
        data = data_record(self._settings)
        if record.evaluated is not None and data is not None and self._testing is not None:
            found = evaluate(self._session, self._testing.epoch(0), self._place.step, None)
            self._is_testing_new = not is_evaluated_alike(*record.evaluated, data, found)

    def _protect_best_exports(self, record: RunRecord) -> None:
        """If the best checkpoint is gone, they are all that is left of its weights."""
        settings = self._settings
        path = settings.best_path if record.is_inferred else record.settings.get("best_path")
        step = self._place.step
        if not isinstance(path, str | os.PathLike) or self._best.step in (None, step):
            return
        if any(self._best.kept_in(each, step) for each in (path, settings.best_path) if each):
            return
        exports = [str(each) for each in (settings.export_path, settings.bundle_path) if each]
        if exports := list(filter(os.path.exists, exports)):
            reason = (
                f"it no longer holds the run's best weights, those of step {self._best.step}, and resuming "
                f"would replace their exports; put it back, or move {listed(exports)} away"
            )
            raise FileNotFoundError(errno.ENOENT, reason, os.fspath(path))

    def _check_paths(self) -> None:
        """What cannot be written at the end must fail before the work."""
        settings = self._settings
        for path in filter(None, (settings.checkpoint_path, settings.best_path, settings.export_path)):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            if os.path.isdir(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
        if settings.bundle_path is not None:
            from onnxbind.training._exchange import protect_progress

            Path(settings.bundle_path).mkdir(parents=True, exist_ok=True)
            with self._core.turn():
                protect_progress(self._core.as_training("bundle_path"), Path(settings.bundle_path))

    def _evaluate(self, *, counts: bool) -> list[Evaluation]:
        if self._testing is None:
            return []
        evaluation = self.evaluate()
        if not math.isfinite(evaluation.loss) and self._was_finite():
            self._diverged_step = self._place.step
        self._keep_if_best(evaluation.loss, counts=counts)
        if self._on_evaluation is not None:
            self._on_evaluation(evaluation)
        if self._diverged_step == self._place.step:
            self._require_finite()
        return [evaluation]

    def _was_finite(self) -> bool:
        """Whether the saved weights have a finite evaluation loss. If not, the data may be at fault."""
        if self._settings.checkpoint_path is None:
            return False
        with session_beside(self._session, Checkpoint.load(self._settings.checkpoint_path)) as saved:
            return math.isfinite(self._loss_of(saved))

    def _keep_if_best(self, loss: float, *, counts: bool) -> None:
        settings = self._settings
        if settings.patience is None and settings.best_path is None:
            return
        is_best = self._best.take(loss, self._place.step, counts=counts)
        self._note_progress()
        if is_best and settings.best_path is not None:
            self._session.checkpoint.save(settings.best_path)

    def _recover_best(self) -> None:
        """Make a resumed run's best score that of weights which exist, on the testing data of now."""
        self._is_best_checked = True
        path = self._settings.best_path
        kept = None if path is None else self._best.kept_in(path, self._place.step)
        if path is not None and kept is not None:
            self._best = self._scored_again(path, kept) if self._is_testing_new else kept
            return
        if path is None and not self._is_testing_new:
            return
        if self._best.step is None and not _is_due(self._settings.evaluation_period, self._place):
            return  # An unbroken run has no best yet.
        misses = 0 if self._is_testing_new else self._best.misses
        self._best = Best()
        self._keep_if_best(self._loss_of(self._session), counts=False)
        self._best.misses = misses

    def _scored_again(self, path: StrPath, kept: Best) -> Best:
        with session_beside(self._session, Checkpoint.load(path)) as session:
            best = Best(self._loss_of(session), kept.step)
            best.write(state_of(session.checkpoint).counters)
            session.checkpoint.save(path)
        return best

    def _loss_of(self, session: TrainingSession) -> float:
        if self._testing is None:
            return math.inf
        return evaluate(session, self._testing.epoch(0), self._place.step, None).loss

    def _exported_step(self) -> int:
        if self._settings.best_path is None or self._best.step is None:
            return self._place.step
        return self._best.step

    def _export(self) -> None:
        settings = self._settings
        if settings.export_path is None and settings.bundle_path is None:
            return
        with self.exported_session() as session:
            if settings.export_path is not None:
                session.export_for_inference(settings.export_path, settings.export_outputs)
            if settings.bundle_path is not None:
                session.export_bundle(settings.bundle_path)

    def _require_finite(self) -> None:
        """A finite loss can have an infinite gradient, which shows only in the weights after the update."""
        checkpoint = self._session.checkpoint
        for name in checkpoint.trainable:
            if not np.isfinite(checkpoint.parameters[name]).all():
                raise self._diverged(f"{name!r} is not finite after step {self._place.step}")
        if self._diverged_step == self._place.step:
            raise self._diverged(f"the evaluation loss of step {self._place.step} is not finite")

    def _save(self, *, if_changed: bool = False) -> None:
        self._note_progress()
        if if_changed and self._saved_step is not None and self._own_entries() == self._saved_entries:
            return
        self._require_finite()
        if self._settings.checkpoint_path is not None:
            self._session.checkpoint.save(self._settings.checkpoint_path)
            self._saved_step = self._place.step
            self._saved_entries = self._own_entries()

    def _own_entries(self) -> dict[str, object]:
        return {**self._core.state.counters, **self._core.state.texts}

    def _note_progress(self) -> None:
        """Bring what a checkpoint holds of the run up to date."""
        settings, core = self._settings, self._core
        own = SET_BY_ARTIFACTS if artifact_folder(settings) else ()
        values = {name: getattr(settings, name) for name in RECORDED if name not in own}
        record = RunRecord(
            settings=values | {"optimizer": self._session.optimizer},
            data=self._data,
            chosen_rate=core.rate if core.is_rate_chosen else None,
            frozen=self._frozen,
            graph=self._graph,
        )
        path = settings.checkpoint_path or settings.best_path
        with core.turn():
            self._place.write(core.state.counters)
            self._best.write(core.state.counters)
            if path is not None:
                core.state.texts[KEY] = record.to_text(path)

    def _diverged(self, cause: str) -> Diverged:
        saved = "" if self._saved_step is None else f"; the checkpoint of step {self._saved_step} is intact"
        if self._saved_step and self._saved_step == self._place.step:
            saved = f", with the weights that the checkpoint of step {self._saved_step} has"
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


def _has_other_testing_data(now: DataRecord | None, before: DataRecord | None) -> bool:
    return now is not None and before is not None and before.testing not in (None, now.testing)


def _has_new_rate(settings: TrainingParameters, record: RunRecord) -> bool:
    """Whether the caller has asked for another rate than that of the call which made `record`."""
    if settings.learning_rate != record.settings.get("learning_rate"):
        return True
    optimizers = (settings.optimizer, record.settings.get("optimizer"))
    return len({each.learning_rate for each in optimizers if isinstance(each, Optimizer)}) > 1


def _require_unchanged(name: str, before: object, now: object) -> None:
    if before != now:
        note = "the checkpoint was saved in the middle of an epoch with that setting"
        raise ValidationError(Problem(name, str(before), str(now), note))


def _is_due(period: int | None, place: Place) -> bool:
    return place.batch == 0 if period is None else place.step % period == 0
