"""The training session."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from onnxbind._util import StrPath, public
from onnxbind.errors import UnsupportedError
from onnxbind.graphs import ModelSource, Weights
from onnxbind.training import _convention
from onnxbind.training._artifacts import Artifacts, CheckpointSource, open_checkpoint, open_optimizer
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._flat import Array
from onnxbind.training._gradients import SummedGradients
from onnxbind.training._optim import Optimizer, Schedule, not_negative
from onnxbind.training._session import _buffers
from onnxbind.training._session._core import SessionCore
from onnxbind.training._session._graphs import open_graphs
from onnxbind.training._session._runtime import TrainingRuntime
from onnxbind.training._session._seeds import checked_seed
from onnxbind.typeinfo import Signature
from onnxbind.values import DimsMode, NamedValues


@public
class TrainingSession:
    """Trains a checkpoint's parameters in place, from our artifacts or those of onnxruntime-training 1.19.

    Threads that share a session, or its checkpoint, take turns.

    Args:
        checkpoint: A `Checkpoint`, or the path or bytes of its file.
        train_model: The training model, as a path, bytes or a `ModelProto`.
        eval_model: Likewise. `eval_step` and the exports need it.
        optimizer_model: Likewise, or an `Optimizer` such as `AdamW()`. `optimizer_step` needs it.
        backend, providers, threads, options, dims, strict: As for `Session`.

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
        runtime = TrainingRuntime(backend, providers, threads, options)
        checkpoint = open_checkpoint(checkpoint)
        graphs = open_graphs(train_model, eval_model, checkpoint, Weights())
        self._core = SessionCore(checkpoint, graphs, runtime, dims, strict)
        if optimizer_model is not None:
            self.set_optimizer(optimizer_model)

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
        return self._core.checkpoint

    @property
    def train_signature(self) -> Signature:
        """What `train_step` takes and gives."""
        return self._core.train_feeder.signature

    @property
    def eval_signature(self) -> Signature:
        """What `eval_step` takes and gives."""
        return self._core.need_eval_feeder("eval_signature").signature

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """All parameters, in the order in which they lie in a buffer."""
        return self._core.graphs.roles.parameters

    @property
    def gradients(self) -> SummedGradients:
        """The gradients by parameter name. Reading gives a read-only copy; assign to change one."""
        return SummedGradients(self._core.gradients)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer's settings, if the session has one."""
        updater = self._core.updater
        return None if updater is None else updater.optimizer

    @property
    def step_count(self) -> int:
        """How many optimizer steps are finished, those before a resume included."""
        return self.checkpoint.optimizer_steps or 0

    @property
    def learning_rate(self) -> float:
        """The rate of the next optimizer step. Assign to change it; a checkpoint does not keep it."""
        self._core.need_updater("learning_rate")
        return self._core.rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._core.need_updater("learning_rate")
        self._core.choose_rate(not_negative("learning_rate", rate))

    def train_step(self, feeds: Mapping[str, Any] | Sequence[Any]) -> NamedValues:
        """Run one batch forward and backward, and add its gradients to the sum. The loss comes first.

        A step that raises has changed nothing. Running statistics are kept if they and the loss are finite.
        """
        return self._core.train(feeds).outputs

    def eval_step(self, feeds: Mapping[str, Any] | Sequence[Any]) -> NamedValues:
        """Run one batch forward as in inference, changing nothing. The loss comes first."""
        return self._core.evaluate(feeds).outputs

    def lazy_reset_grad(self) -> None:
        """Make the next train step start a new sum of gradients. Until then they stay as they are."""
        with self._core.turn():
            self._core.need_open()
            self._core.gradients.overwrite = True

    def optimizer_step(self) -> None:
        """Update the trainable parameters from the gradients, at `learning_rate`.

        Ctrl-C waits for its end.
        """
        core = self._core
        with core.turn():
            core.need_open()
            core.need_values()
            core.need_updater("optimizer_step").step(core.rate)

    def set_optimizer(self, optimizer: ModelSource | Optimizer) -> None:
        """Use this optimizer and its learning rate from now on, continuing from the checkpoint's state."""
        self._core.set_optimizer(optimizer if isinstance(optimizer, Optimizer) else open_optimizer(optimizer))

    def reset_optimizer(self) -> None:
        """Set the optimizer's moments and `step_count` back to zero. The parameters and the rate stay."""
        with self._core.turn():
            self._core.need_updater("reset_optimizer").reset()

    def register_linear_scheduler(
        self, *, warmup_steps: int = 0, total_steps: int, initial_lr: float | None = None
    ) -> None:
        """Raise the rate from 0 to `initial_lr` over the warm-up, then lower it to 0 at `total_steps`.

        The schedule follows `step_count`, so it carries on after a resume. It sets the rate now and at each
        `scheduler_step`. Without `initial_lr`, it is the last schedule's, or else the optimizer's own rate.
        """
        core = self._core
        with core.turn():
            progress = core.need_updater("register_linear_scheduler").progress
            peak = progress.initial_learning_rate if initial_lr is None else initial_lr
            core.schedule = Schedule("linear", warmup_steps, total_steps, peak)
            progress.initial_learning_rate = float(peak)
            core.is_rate_chosen = False
            self.scheduler_step()

    def scheduler_step(self) -> None:
        """Set `learning_rate` to the schedule's rate after `step_count` optimizer steps."""
        core = self._core
        with core.turn():
            progress = core.need_updater("scheduler_step").progress
            if core.schedule is None:
                raise UnsupportedError(
                    "scheduler_step needs a schedule; call register_linear_scheduler first"
                )
            core.rate = core.schedule.rate(progress.step)

    def reseed(self, seed: int) -> None:
        """Derive this session's dropout masks from `seed`, carrying on from its count of steps."""
        seed = checked_seed(seed)
        with self._core.turn():
            if self._core.stream is not None:
                self._core.stream.reseed(seed)

    def to_buffer(self, *, trainable_only: bool = True) -> Array:
        """The parameters as one new flat array, in the order of `parameter_names`.

        It is float32, or float64 if a parameter does not fit that.
        """
        with self._core.turn():
            self._core.need_values()
            return _buffers.joined(self._core.buffered(trainable_only))

    def from_buffer(self, buffer: Any, *, trainable_only: bool = True) -> None:
        """Set the parameters from a flat array, laid out as `to_buffer` gives it."""
        core = self._core
        core.state.assign(_buffers.split(buffer, core.buffered(trainable_only), trainable_only))

    def export_for_inference(self, path: StrPath, outputs: Sequence[str] | None = None) -> None:
        """Write the eval model cut down to `outputs`, with the current parameters as its weights.

        An output may be any named value. By default they are the outputs of the original model.
        LoRA adapters are merged into float32 weights, and stay as small branches beside others.
        """
        core = self._core
        with core.turn():
            core.need_values()
            core.graphs.export(outputs, core.arrays, path)

    def save_adapter(self, directory: StrPath) -> None:
        """Write the LoRA adapters as peft does: `adapter_config.json` and `adapter_model.safetensors`.

        A new head, and other linear layers that are trained whole, go with them as `modules_to_save`. If peft
        would compute another model from the files, `UnsupportedError` says why, and nothing is written.
        """
        from onnxbind.training._exchange import save_adapter

        with self._core.turn():
            self._core.need_values()
            save_adapter(self._core.graphs.roles, self._core.arrays, Path(directory))

    def load_adapter(self, directory: StrPath) -> None:
        """Set the LoRA adapters from peft's files, which must have the same layers and rank.

        Their `modules_to_save` must be trained here too. A method that is not plain LoRA is refused, and
        so is an adapter that the model was exported with.
        """
        from onnxbind.training._exchange import read_adapter

        core = self._core
        contained = _convention.adapted_marks(core.graphs.training)
        core.state.assign(read_adapter(core.graphs.roles, core.arrays, Path(directory), contained))

    def export_bundle(self, directory: StrPath) -> None:
        """Write a whole step as one graph, with the present state, for training in any language."""
        from onnxbind.training._exchange import export_bundle

        with self._core.turn():
            self._core.need_values()
            export_bundle(self._core.as_training("export_bundle"), self._core.full_rate, Path(directory))

    def load_bundle(self, directory: StrPath) -> None:
        """Take the parameters, moments and counts from a bundle of the same artifacts."""
        from onnxbind.training._exchange import load_bundle

        with self._core.turn():
            load_bundle(self._core.as_training("load_bundle"), Path(directory))

    def close(self) -> None:
        """Release the runtime. The checkpoint stays usable, and so do the exports."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._core.is_closed else f"at step {self.step_count}"
        return f"<TrainingSession of {len(self.checkpoint.trainable)} trainable parameters, {state}>"


def core_of(session: TrainingSession) -> SessionCore:
    """What lies behind a session, for the other parts of onnxbind."""
    return session._core


def session_on(artifacts: Artifacts, checkpoint: Checkpoint, runtime: TrainingRuntime) -> TrainingSession:
    """A session on artifacts that were never saved, and whose base is still in the forward model's file."""
    weights = artifacts.base or Weights()
    graphs = open_graphs(artifacts.training_model, artifacts.eval_model, checkpoint, weights)
    session = TrainingSession.__new__(TrainingSession)
    session._core = SessionCore(checkpoint, graphs, runtime, "warn", strict=False)
    return session
