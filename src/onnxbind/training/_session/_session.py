"""The training session."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import ModelProto

from onnxbind._files import StrPath
from onnxbind.errors import ExecutionError, Problem, UnsupportedError, ValidationError
from onnxbind.graphs._models import ModelSource, save_model
from onnxbind.training import _buffers, _convention, _opening, _state
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._checkpoint_format import Array
from onnxbind.training._export import inference_model
from onnxbind.training._feeds import Feeder
from onnxbind.training._gradients import Gradients, GradientStore
from onnxbind.training._opening import CheckpointSource
from onnxbind.training._optimizers import AdamW, LinearSchedule, Optimizer, not_negative
from onnxbind.training._runners import Runner, Runtime
from onnxbind.training._seeds import RandomStream, checked_seed
from onnxbind.training._sparse_rows import find_tables
from onnxbind.training._updates import Updater
from onnxbind.typeinfo import Signature
from onnxbind.values import NamedValues
from onnxbind.values._validate import DimsMode


class TrainingSession:
    """Trains a checkpoint's parameters in place, from our artifacts or those of onnxruntime-training 1.19.

    Each model is a path, bytes or a `ModelProto`; the optimizer may also be an `AdamW` or an `SGD`.
    The other arguments are those of `Session`. Threads that share a session take turns.

    >>> with TrainingSession.from_directory("artifacts") as session:
    ...     loss = session.train_step({"input": images, "labels": labels}).at(0)
    ...     session.optimizer_step()
    ...     session.lazy_reset_grad()
    """

    def __init__(
        self,
        checkpoint: CheckpointSource,
        train_model: ModelSource,
        eval_model: ModelSource | None = None,
        optimizer_model: ModelSource | Optimizer | None = None,
        *,
        backend: str | None = None,
        providers: Sequence[Any] | None = None,
        threads: int | None = None,
        options: Any = None,
        dims: DimsMode = "warn",
        strict: bool = False,
    ) -> None:
        self._lock = threading.RLock()
        self._runtime = Runtime(backend, providers, threads, options)
        self._checkpoint = _opening.open_checkpoint(checkpoint)
        model, self._layout, self._specs = _opening.open_training_model(train_model, self._checkpoint)
        layout = self._layout
        _state.check_parameters(self._checkpoint, self._specs, layout.gradients)
        self._train = Feeder(model, layout.inputs, layout.outputs, dims, strict)
        self._eval: tuple[ModelProto, Feeder] | None = None
        self._eval_runner: Runner | None = None
        if eval_model is not None:
            evaluating = _opening.open_eval_model(eval_model, self._specs)
            self._eval = evaluating, Feeder(evaluating, layout.parameters, (), dims, strict)

        self._weights = _state.bind_parameters(self._checkpoint, self._specs)
        self._arrays = {name: self._checkpoint.parameters._arrays[name] for name in layout.parameters}
        self._tables = find_tables(model, layout, self._specs)
        self._store = GradientStore(_state.trainable_specs(self._checkpoint, self._specs), self._tables)
        self._statistics = {name: np.empty_like(self._arrays[name]) for name in layout.statistics}
        self._key = np.zeros(2, np.int64)
        self._train_runner: Runner | None = self._open_train_runner(model)
        self._stream = RandomStream(self._checkpoint._counters) if layout.random_key else None
        self._updater: Updater | None = None
        self._schedule: LinearSchedule | None = None
        self._learning_rate = AdamW().learning_rate
        if optimizer_model is not None:
            self.set_optimizer(optimizer_model)

    def _open_train_runner(self, model: ModelProto) -> Runner:
        layout = self._layout
        statistics = {layout.statistics[name]: array for name, array in self._statistics.items()}
        return self._runtime.open(
            model,
            given=self._arrays | ({layout.random_key: self._key} if layout.random_key else {}),
            results=[*self._train.signature.outputs, *(n for pair in self._tables.values() for n in pair)],
            targets=[
                {layout.gradients[name]: view for name, view in self._store.targets(side).items()}
                | statistics
                for side in (0, 1)
            ],
        )

    @classmethod
    def from_directory(
        cls,
        directory: StrPath,
        *,
        checkpoint: CheckpointSource | None = None,
        backend: str | None = None,
        providers: Sequence[Any] | None = None,
        threads: int | None = None,
        options: Any = None,
        dims: DimsMode = "warn",
        strict: bool = False,
    ) -> Self:
        """Open the artifacts in `directory`; the eval and optimizer models may be absent.

        `checkpoint` takes the place of the directory's own, to resume from it.
        """
        folder = Path(directory)
        evaluating, optimizing = folder / _convention.EVAL_FILE, folder / _convention.OPTIMIZER_FILE
        return cls(
            folder / _convention.CHECKPOINT_FILE if checkpoint is None else checkpoint,
            folder / _convention.TRAINING_FILE,
            evaluating if evaluating.exists() else None,
            optimizing if optimizing.exists() else None,
            backend=backend,
            providers=providers,
            threads=threads,
            options=options,
            dims=dims,
            strict=strict,
        )

    @property
    def checkpoint(self) -> Checkpoint:
        """The live state: its parameters and optimizer state change with each step."""
        return self._checkpoint

    @property
    def train_signature(self) -> Signature:
        """What `train_step` takes and gives."""
        return self._train.signature

    @property
    def eval_signature(self) -> Signature:
        """What `eval_step` takes and gives."""
        return self._need_eval("eval_signature")[1].signature

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """All parameters, in the order in which they lie in a buffer."""
        return self._layout.parameters

    @property
    def gradients(self) -> Gradients:
        """The gradients by parameter name. Reading gives a read-only copy; assign to change one."""
        return Gradients(self._store)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer's settings, if the session has one."""
        return None if self._updater is None else self._updater.settings

    @property
    def step_count(self) -> int:
        """How many optimizer steps are finished, those before a resume included."""
        return self._checkpoint.optimizer_steps or 0

    @property
    def learning_rate(self) -> float:
        """The rate of the next optimizer step. Assign to change it; a checkpoint does not keep it."""
        self._need_updater("learning_rate")
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._need_updater("learning_rate")
        self._learning_rate = not_negative("learning_rate", rate)

    def train_step(self, feeds: Mapping[str, Any] | Sequence[Any]) -> NamedValues:
        """Run one batch forward and backward, and add its gradients to the sum. The loss comes first.

        A step that raises has changed nothing. Running statistics are kept if they and the loss are finite.
        """
        with self._lock:
            runner, store = self._need_open(), self._store
            self._need_values()
            if self._stream is not None:
                self._key[:] = self._stream.key()
            results = self._train.run(runner, feeds, 1 - store.side)
            outputs = NamedValues((name, results[name]) for name in self._train.signature.outputs)
            store.commit({name: (results[at], results[rows]) for name, (at, rows) in self._tables.items()})
            if self._statistics and all(
                np.isfinite(a).all() for a in (outputs.at(0), *self._statistics.values())
            ):
                for name, value in self._statistics.items():
                    np.copyto(self._arrays[name], value)
            if self._stream is not None:
                self._stream.advance()
            return outputs

    def eval_step(self, feeds: Mapping[str, Any] | Sequence[Any]) -> NamedValues:
        """Run one batch forward as in inference, changing nothing. The loss comes first."""
        with self._lock:
            self._need_open()
            self._need_values()
            model, feeder = self._need_eval("eval_step")
            if self._eval_runner is None:
                results = list(feeder.signature.outputs)
                self._eval_runner = self._runtime.open(
                    model, given=self._arrays, results=results, targets=[{}]
                )
            return NamedValues(feeder.run(self._eval_runner, feeds, 0))

    def lazy_reset_grad(self) -> None:
        """Make the next train step start a new sum of gradients. Until then they stay as they are."""
        with self._lock:
            self._need_open()
            self._store.overwrite = True

    def optimizer_step(self) -> None:
        """Update the trainable parameters from the gradients, at `learning_rate`."""
        with self._lock:
            self._need_open()
            self._need_values()
            self._need_updater("optimizer_step").step(self._learning_rate)

    def set_optimizer(self, optimizer: ModelSource | Optimizer) -> None:
        """Use this optimizer and its learning rate from now on, continuing from the checkpoint's state."""
        with self._lock:
            self._need_open()
            settings = _opening.open_optimizer(optimizer)
            state, moments = _state.bind_moments(self._checkpoint, self._specs, settings)
            if self._updater is not None:
                self._updater.close()
            self._updater = Updater(
                settings, state, self._weights, self._store, moments, self._runtime.threads
            )
            self._learning_rate, self._schedule = settings.learning_rate, None

    def register_linear_scheduler(
        self, *, warmup_steps: int = 0, total_steps: int, initial_lr: float | None = None
    ) -> None:
        """Raise the rate from 0 to `initial_lr` over the warm-up, then lower it to 0 at `total_steps`.

        The schedule follows `step_count`, so it carries on after a resume. It sets the rate now and at each
        `scheduler_step`. Without `initial_lr`, it is the last schedule's, or else the optimizer's own rate.
        """
        with self._lock:
            state = self._need_updater("register_linear_scheduler").state
            peak = state.initial_learning_rate if initial_lr is None else initial_lr
            self._schedule = LinearSchedule(warmup_steps, total_steps, peak)
            state.initial_learning_rate = float(peak)
            self.scheduler_step()

    def scheduler_step(self) -> None:
        """Set `learning_rate` to the schedule's rate after `step_count` optimizer steps."""
        with self._lock:
            state = self._need_updater("scheduler_step").state
            if self._schedule is None:
                raise UnsupportedError(
                    "scheduler_step needs a schedule; call register_linear_scheduler first"
                )
            self._learning_rate = self._schedule.rate(state.step)

    def reseed(self, seed: int) -> None:
        """Derive this session's dropout masks from `seed`, carrying on from its count of steps."""
        seed = checked_seed(seed)
        with self._lock:
            if self._stream is not None:
                self._stream.reseed(seed)

    def to_buffer(self, *, trainable_only: bool = True) -> Array:
        """The parameters as one new flat array, in the order of `parameter_names`.

        It is float32, or float64 if a parameter does not fit that.
        """
        with self._lock:
            self._need_values()
            return _buffers.joined(self._buffered(trainable_only))

    def from_buffer(self, buffer: Any, *, trainable_only: bool = True) -> None:
        """Set the parameters from a flat array, laid out as `to_buffer` gives it."""
        with self._lock:
            for name, part in _buffers.split(buffer, self._buffered(trainable_only), trainable_only).items():
                self._checkpoint.parameters[name] = part

    def _buffered(self, trainable_only: bool) -> dict[str, Array]:
        trainable = self._layout.gradients
        return {
            name: array for name, array in self._arrays.items() if name in trainable or not trainable_only
        }

    def export_for_inference(self, path: StrPath, outputs: Sequence[str] | None = None) -> None:
        """Write the eval model cut down to `outputs`, with the current parameters as its weights.

        An output may be any named value. By default they are the outputs of the original model.
        """
        with self._lock:
            model = self._need_eval("export_for_inference")[0]
            self._need_values()
            save_model(inference_model(model, outputs, self._arrays), path)

    def close(self) -> None:
        """Release the runtime. The checkpoint stays usable, and so does export."""
        with self._lock:
            for part in (self._train_runner, self._eval_runner, self._updater):
                if part is not None:
                    part.close()
            self._train_runner = self._eval_runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._train_runner is None else f"at step {self.step_count}"
        return f"<TrainingSession of {len(self._layout.gradients)} trainable parameters, {state}>"

    def _scale_gradients(self, factor: float) -> None:
        with self._lock, np.errstate(all="ignore"):
            self._store.scale(factor)

    def _need_open(self) -> Runner:
        if self._train_runner is None:
            raise ExecutionError("the training session is closed")
        return self._train_runner

    def _need_values(self) -> None:
        missing = self._checkpoint.parameters._missing
        if missing and (names := [name for name in self._arrays if name in missing]):
            actual = f"none for {len(names)} of them, such as {names[0]!r}"
            note = "the checkpoint is nominal; assign them, or call from_buffer with trainable_only=False"
            raise ValidationError(Problem("parameters", "a value for each", actual, note))

    def _need_eval(self, call: str) -> tuple[ModelProto, Feeder]:
        if self._eval is None:
            raise UnsupportedError(f"{call} needs an eval model, and this session was opened without one")
        return self._eval

    def _need_updater(self, call: str) -> Updater:
        if self._updater is None:
            raise UnsupportedError(
                f"{call} needs an optimizer model, and this session was opened without one"
            )
        return self._updater
