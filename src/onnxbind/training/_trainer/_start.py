"""What a trainer starts from: a saved checkpoint, the place that its run had reached, and a session."""

import errno
import math
import os
import struct
from typing import Any

import attrs

from onnxbind.errors import FormatError
from onnxbind.training._artifacts import build_artifacts
from onnxbind.training._checkpoint import Checkpoint, state_of
from onnxbind.training._optim import resolve_optimizer
from onnxbind.training._session import TrainingRuntime, TrainingSession, session_on
from onnxbind.training._trainer._parameters import TrainingParameters, artifact_folder, artifact_settings
from onnxbind.typeinfo import Signature

_PREFIX = "trainer_"

_DEFAULTS = "defaults"  # A counter: the version of the rules that chose the parameters and the loss.


@attrs.define
class Place:
    """`batch` counts the batches of this epoch that have been used."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    batch_size: int = 0

    @classmethod
    def read(cls, counters: dict[str, int]) -> "Place":
        counts = {name: counters.get(_PREFIX + name, 0) for name in attrs.fields_dict(cls)}
        if min(counts.values()) < 0:
            raise FormatError(f"the checkpoint's place in its run is damaged: {counts}")
        return cls(**counts)

    def write(self, counters: dict[str, int]) -> None:
        counters["trainer_step"], counters["trainer_epoch"] = self.step, self.epoch
        counters["trainer_batch"], counters["trainer_batch_size"] = self.batch, self.batch_size


@attrs.define
class Best:
    """The lowest evaluation loss so far, its step, and how many evaluations have not beaten it."""

    loss: float = math.inf
    step: int | None = None
    misses: int = 0

    @classmethod
    def read(cls, counters: dict[str, int]) -> "Best":
        if "trainer_best_loss" not in counters:
            return cls(misses=counters.get("trainer_misses", 0))
        (loss,) = struct.unpack("d", struct.pack("q", counters["trainer_best_loss"]))
        return cls(loss, counters.get("trainer_best_step"), counters.get("trainer_misses", 0))

    def write(self, counters: dict[str, int]) -> None:
        counters["trainer_misses"] = self.misses
        if self.step is not None:
            # Its bits, since a checkpoint's floats have only 32.
            (counters["trainer_best_loss"],) = struct.unpack("q", struct.pack("d", self.loss))
            counters["trainer_best_step"] = self.step

    def take(self, loss: float, step: int) -> bool:
        """Count an evaluation, and say whether it is the best so far."""
        if loss < self.loss:
            self.loss, self.step, self.misses = loss, step, 0
            return True
        self.misses += 1
        return False


def saved_checkpoint(settings: TrainingParameters) -> Checkpoint | None:
    """The checkpoint to resume from, if there is one."""
    path = settings.checkpoint_path
    if path is None or not os.path.exists(path):
        return None
    saved = Checkpoint.load(path)
    if settings.resume:
        return saved
    # Left by a run that failed early; it holds no work.
    if state_of(saved).counters.get("trainer_step") == 0:
        return None
    reason = "a checkpoint is already there; resume from it, or choose another path"
    raise FileExistsError(errno.EEXIST, reason, os.fspath(path))


def open_session(settings: TrainingParameters, saved: Checkpoint | None) -> TrainingSession:
    backend, providers, threads = settings.backend, settings.providers, settings.threads
    folder = artifact_folder(settings)
    if folder is not None:
        session = TrainingSession.from_directory(
            folder, checkpoint=saved, backend=backend, providers=providers, threads=threads
        )
    else:
        session = _on_a_model(settings, saved)
    optimizer = session.optimizer if settings.optimizer is None else None
    optimizer = optimizer or resolve_optimizer(settings.optimizer or "adamw")
    if settings.max_grad_norm is not None:
        optimizer = attrs.evolve(optimizer, max_grad_norm=settings.max_grad_norm)
    if optimizer is not session.optimizer:
        session.set_optimizer(optimizer)
    session.reseed(settings.seed)
    return session


def _on_a_model(settings: TrainingParameters, saved: Checkpoint | None) -> TrainingSession:
    choices = artifact_settings(settings)
    is_older = saved is not None and _DEFAULTS not in state_of(saved).counters
    if saved is not None and is_older and settings.lora is None and settings.new_head is None:
        choices |= _first_defaults(settings, saved)
    made = build_artifacts(settings.model, optimizer=None, returns_outputs=True, **choices)
    if saved is None:
        state_of(made.checkpoint).counters[_DEFAULTS] = 2
    runtime = TrainingRuntime(settings.backend, settings.providers, settings.threads, None)
    return session_on(made, saved or made.checkpoint, runtime)


def _first_defaults(settings: TrainingParameters, saved: Checkpoint) -> dict[str, Any]:
    """A run that began under the first release's defaults keeps them: its parameters, and its loss."""
    choices: dict[str, Any] = {}
    if settings.requires_grad is None:
        choices["requires_grad"] = saved.trainable
    if settings.loss in ("cross_entropy", "bce_with_logits") and settings.loss_input is None:
        choices["loss_input"] = next(iter(Signature.from_model(settings.model).outputs), None)
    if settings.loss == "cross_entropy" and settings.class_axis is None:
        choices["class_axis"] = 1
    return choices
