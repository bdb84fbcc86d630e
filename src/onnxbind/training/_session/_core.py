"""What a training session is made of, and how it takes a step. `TrainingSession` is its public face."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from onnxbind.errors import ExecutionError, Problem, UnsupportedError, ValidationError
from onnxbind.sessions import (
    RepeatedRun,
)
from onnxbind.training._checkpoint import Array, Checkpoint, SignalsHeld, state_of
from onnxbind.training._gradients import GradientStore
from onnxbind.training._optim import Optimizer, Schedule, Updater
from onnxbind.training._session._feeds import Batch, Feeder, row_count
from onnxbind.training._session._graphs import StepGraphs, check_parameters
from onnxbind.training._session._runtime import TrainingRuntime
from onnxbind.training._session._seeds import RandomStream
from onnxbind.values import DimsMode, NamedValues

if TYPE_CHECKING:
    from onnxbind.training._exchange import Training


class StepResult(NamedTuple):
    """A step's outputs. `accuracy` is (correct, of how many).

    `weight` is what the mean loss divides by. It is the number of `labels`, unless classes have weights.
    """

    outputs: NamedValues
    labels: int
    weight: float
    accuracy: tuple[int, int] | None = None


class SessionCore:
    """The graphs, runners, gradients and optimizer of one session, around a state that it may share."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        graphs: StepGraphs,
        runtime: TrainingRuntime,
        dims: DimsMode,
        strict: bool,
        *,
        is_lazy: bool = False,
    ) -> None:
        self.checkpoint, self.graphs, self._runtime = checkpoint, graphs, runtime
        self.state = state = state_of(checkpoint)
        self.turn = state.lock.turn
        roles = graphs.roles
        check_parameters(state, graphs.specs, roles.gradients)
        state.bind_base(roles.base)
        self.train_feeder = Feeder(graphs.training, roles, roles.outputs, dims, strict)
        self._eval_feeder = None
        if graphs.evaluation is not None:
            self._eval_feeder = Feeder(
                graphs.evaluation, roles, graphs.stated_eval_counts().values(), dims, strict
            )

        state.settle(graphs.specs)
        self.arrays = {name: state.arrays[name] for name in roles.parameters}
        self.gradients = GradientStore(state.trainable_specs(), graphs.tables)
        self.stream = RandomStream(state.counters) if roles.random_key else None
        self._key = np.zeros(2, np.int64)
        self._statistics = {name: np.empty_like(self.arrays[name]) for name in roles.statistics}
        self._train_counts = _scalars(roles.counts)
        self._eval_counts: dict[str, Array] = {}
        self.is_closed = False
        # Loading packs a copy of a quantised base, which a session that only exports its adapters can spare.
        self._train_runner = None if roles.lora or is_lazy else self._open_train_runner()
        self._eval_runner: RepeatedRun | None = None
        self._first_weight = self._summed_weight = 0.0

        self.updater: Updater | None = None
        self.schedule: Schedule | None = None
        self.rate = 0.0
        self.is_rate_chosen = False  # Whether the caller has set the rate; a trainer then leaves it alone.

    def with_checkpoint(self, checkpoint: Checkpoint) -> "SessionCore":
        return SessionCore(checkpoint, self.graphs, self._runtime, "warn", strict=False, is_lazy=True)

    def _open_train_runner(self) -> RepeatedRun:
        roles = self.graphs.roles
        given = dict(self.arrays)
        if roles.random_key:
            given[roles.random_key] = self._key
        written = {roles.statistics[name]: array for name, array in self._statistics.items()}
        written |= {roles.counts[kind]: array for kind, array in self._train_counts.items()}
        rows = [name for pair in self.graphs.tables.values() for name in pair]
        return self._runtime.open(
            self.graphs.training,
            self.graphs.weights,
            given=given,
            results=[*self.train_feeder.signature.outputs, *rows],
            targets=[
                {roles.gradients[name]: view for name, view in self.gradients.targets(side).items()} | written
                for side in (0, 1)
            ],
        )

    def train(self, feeds: object, *, by_labels: bool = False) -> StepResult:
        """Add a batch's gradients to the sum; with `by_labels`, weighted for `average_gradients`."""
        with self.turn():
            self.need_values()
            batch = self.train_feeder.check(feeds)
            self.need_open()
            if self._train_runner is None:
                self._train_runner = self._open_train_runner()
            if self.stream is not None:
                self._key[:] = self.stream.key()
            results = self.train_feeder.run(self._train_runner, batch, 1 - self.gradients.side)
            outputs = NamedValues((name, results[name]) for name in self.train_feeder.signature.outputs)
            labels = _label_count(self._train_counts, batch, self.train_feeder)
            weight = float(self._train_counts.get("weight", labels))
            with SignalsHeld():
                if not by_labels:
                    self.gradients.commit(self._rows(results))
                elif weight:
                    self._commit_weighted(results, weight)
                self._keep_statistics(outputs.at(0))
                if self.stream is not None:
                    self.stream.advance()
            return StepResult(outputs, labels, weight)

    def _rows(self, results: Mapping[str, Array]) -> dict[str, tuple[Array, Array]]:
        """Each table's indices, and the rows of its gradient."""
        return {
            name: (results[indices], results[rows]) for name, (indices, rows) in self.graphs.tables.items()
        }

    def _commit_weighted(self, results: Mapping[str, Array], weight: float) -> None:
        # Relative to the first batch, so that batches of one size cost no multiplication.
        if self.gradients.overwrite:
            self._first_weight = weight
            self._summed_weight = 0.0
        self.gradients.commit(self._rows(results), weight / self._first_weight)
        self._summed_weight += weight

    def average_gradients(self) -> None:
        """Make the sum of the batches that were added `by_labels` the mean over all their labels."""
        if self._summed_weight != self._first_weight:
            with self.turn(), np.errstate(all="ignore"):
                self.gradients.scale(self._first_weight / self._summed_weight)

    def _keep_statistics(self, loss: Array) -> None:
        if self._statistics and all(np.isfinite(array).all() for array in (loss, *self._statistics.values())):
            for name, value in self._statistics.items():
                np.copyto(self.arrays[name], value)

    def evaluate(self, feeds: object) -> StepResult:
        with self.turn():
            self.need_open()
            self.need_values()
            feeder = self.need_eval_feeder("eval_step")
            if self._eval_runner is None:
                model, counts = self.graphs.counting_evaluation("eval_step")
                self._eval_counts = _scalars(counts)
                written = {counts[kind]: array for kind, array in self._eval_counts.items()}
                self._eval_runner = self._runtime.open(
                    model,
                    self.graphs.weights,
                    given=self.arrays,
                    results=list(feeder.signature.outputs),
                    targets=[written],
                )
            batch = feeder.check(feeds)
            outputs = NamedValues(feeder.run(self._eval_runner, batch, 0))
            labels = _label_count(self._eval_counts, batch, feeder)
            weight = float(self._eval_counts.get("weight", labels))
            if "correct" not in self._eval_counts:
                return StepResult(outputs, labels, weight)
            classified = int(self._eval_counts.get("classified", labels))
            return StepResult(outputs, labels, weight, (int(self._eval_counts["correct"]), classified))

    def set_optimizer(self, optimizer: Optimizer) -> None:
        with self.turn():
            self.need_open()
            aliases = self.graphs.roles.aliases
            updater = Updater(optimizer, self.state, self.gradients, aliases, self._runtime.threads)
            if self.updater is not None:
                self.updater.close()
            self.updater, self.schedule = updater, None
            self.choose_rate(optimizer.learning_rate)

    def choose_rate(self, rate: float) -> None:
        self.rate, self.is_rate_chosen = rate, True

    @property
    def full_rate(self) -> float:
        """The rate before a schedule lowers it."""
        return self.rate if self.schedule is None or self.is_rate_chosen else self.schedule.initial_lr

    def as_training(self, call: str) -> "Training":
        from onnxbind.training._exchange import Training

        graphs, optimizer = self.graphs, self.need_updater(call).optimizer
        return Training(
            graphs.training,
            graphs.evaluation,
            graphs.weights,
            graphs.roles,
            graphs.specs,
            optimizer,
            self.state,
        )

    def buffered(self, trainable_only: bool) -> dict[str, Array]:
        """The parameters that a flat buffer holds."""
        trainable = self.graphs.roles.gradients
        return {name: array for name, array in self.arrays.items() if name in trainable or not trainable_only}

    def close(self) -> None:
        with self.turn():
            for part in (self._train_runner, self._eval_runner, self.updater):
                if part is not None:
                    part.close()
            self._train_runner = self._eval_runner = None
            self.is_closed = True

    def need_open(self) -> None:
        if self.is_closed:
            raise ExecutionError("the training session is closed")

    def need_values(self) -> None:
        self.state.require_whole()
        if not self.state.missing:
            return
        names = [name for name in self.arrays if name in self.state.missing]
        if names:
            actual = f"none for {len(names)} of them, such as {names[0]!r}"
            note = "the checkpoint is nominal; assign them, or call from_buffer with trainable_only=False"
            raise ValidationError(Problem("parameters", "a value for each", actual, note))

    def need_eval_feeder(self, call: str) -> Feeder:
        self.graphs.need_evaluation(call)
        assert self._eval_feeder is not None
        return self._eval_feeder

    def need_updater(self, call: str) -> Updater:
        if self.updater is None:
            raise UnsupportedError(
                f"{call} needs an optimizer model, and this session was opened without one"
            )
        return self.updater


def _scalars(counts: Mapping[str, str]) -> dict[str, Array]:
    return {kind: np.zeros((), np.float32 if kind == "weight" else np.int64) for kind in counts}


def _label_count(counts: Mapping[str, Array], batch: Batch, feeder: Feeder) -> int:
    """What the graph has counted. A loss of the model's own is taken for a mean over the rows."""
    if "labels" in counts:
        return int(counts["labels"])
    return row_count(batch.values[name] for name in feeder.signature.inputs)
