"""The settings of a training run."""

import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
from onnx import ModelProto

from onnxbind._files import StrPath
from onnxbind._text import shortened
from onnxbind.errors import Problem, ValidationError
from onnxbind.training._losses import LOSSES
from onnxbind.training._optimizers import Optimizer, not_negative, resolve_optimizer
from onnxbind.training._seeds import checked_seed

_LEAST_COUNTS = {
    "steps": 1,
    "epochs": 1,
    "warmup_steps": 0,
    "batch_size": 1,
    "eval_batch_size": 1,
    "accumulation": 1,
    "evaluation_period": 1,
    "checkpoint_period": 1,
    "threads": 1,
}
_SET_BY_ARTIFACTS = ("loss", "requires_grad", "frozen", "freeze_batch_norm")


def _keywords_after_model(_: type, fields: list[Any]) -> list[Any]:
    # In attrs 23.2 a class's kw_only cannot be turned off for one field.
    return [field.evolve(kw_only=field.name != "model") for field in fields]


@attrs.frozen(field_transformer=_keywords_after_model)
class TrainingParameters:
    """What a `Trainer` does. Bad settings raise one `ValidationError` that lists them all.

    A step is one update of the weights; the periods count steps.

    - `model`: a forward model (path, bytes or `ModelProto`), or a folder of artifacts.
    - `loss`, `requires_grad`, `frozen`, `freeze_batch_norm`: as for `generate_artifacts`.
    - `optimizer`: `"adamw"`, `"sgd"`, an `AdamW` or an `SGD`; by default the folder's own, or AdamW.
    - `learning_rate`: by default the optimizer's. It rises from 0 over `warmup_steps`, then stays
      `"constant"` or falls to 0 by a `"linear"` `schedule`.
    - `steps` or `epochs`: the length of the run; by default one epoch.
    - `batch_size`, `eval_batch_size`: by default the size that the model fixes, or 32.
    - `accumulation`: the batches whose gradients are averaged for each step.
    - `evaluation_period`, `checkpoint_period`: by default, the end of each epoch.
    - `shuffle`, `seed`: the order of the samples; the seed also sets dropout's masks.
    - `backend`, `providers`, `threads`: as for `Session`.
    - `checkpoint_path`: where to save. With `resume`, the run continues from that file if it exists;
      without it, an existing file is an error.
    - `export_path`: where to write the trained inference model; `export_outputs`: its outputs, by default
      the original model's.
    """

    model: StrPath | bytes | ModelProto = attrs.field(repr=False)
    loss: str | None = "cross_entropy"
    requires_grad: Sequence[str] | None = None
    frozen: Sequence[str] = ()
    freeze_batch_norm: bool = False
    optimizer: str | Optimizer | None = None
    learning_rate: float | None = None
    warmup_steps: int = 0
    schedule: str = "constant"
    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    eval_batch_size: int | None = None
    accumulation: int = 1
    evaluation_period: int | None = None
    checkpoint_period: int | None = None
    shuffle: bool = True
    seed: int = 0
    backend: str | None = None
    providers: Sequence[str] | None = None
    threads: int | None = None
    checkpoint_path: StrPath | None = None
    resume: bool = False
    export_path: StrPath | None = None
    export_outputs: Sequence[str] | None = None

    def __attrs_post_init__(self) -> None:
        if problems := [*self._type_problems(), *self._value_problems()] or [*self._conflicts()]:
            raise ValidationError(problems)

    @property
    def _artifacts(self) -> Path | None:
        is_folder = isinstance(self.model, str | os.PathLike) and os.path.isdir(self.model)
        return Path(self.model) if is_folder else None  # type: ignore[arg-type]

    def _given(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """The settings among `names` that are not at their default."""
        fields = attrs.fields_dict(TrainingParameters)
        for name in names:
            value, default = getattr(self, name), fields[name].default
            if type(value) is not type(default) or value != default:
                yield name, value

    def _type_problems(self) -> Iterator[Problem]:
        def is_names(value: Any) -> bool:
            return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)

        def is_a(kind: Any) -> Callable[[Any], bool]:
            return lambda value: isinstance(value, kind)

        rules: list[tuple[Sequence[str], str, Callable[[Any], bool]]] = [
            (["model"], "a path, bytes or a ModelProto", is_a(str | os.PathLike | bytes | ModelProto)),
            (["loss"], f"one of {', '.join(map(repr, LOSSES))} or None", [*LOSSES, None].__contains__),
            (["schedule"], "'constant' or 'linear'", ["linear"].__contains__),
            (["requires_grad", "frozen", "export_outputs"], "a list of names", is_names),
            (["providers"], "a list of providers", is_a(list | tuple)),
            (["freeze_batch_norm", "shuffle", "resume"], "True or False", is_a(bool)),
            (["checkpoint_path", "export_path"], "a path", is_a(str | os.PathLike)),
        ]
        for names, expected, accepts in rules:
            for name, value in self._given(names):
                if not accepts(value):
                    yield Problem(name, expected, shortened(repr(value)))

    def _value_problems(self) -> Iterator[Problem]:
        for name, value in self._given(_LEAST_COUNTS):
            least = _LEAST_COUNTS[name]
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
                yield Problem(name, f"a whole number, {least} or more", shortened(repr(value)))
        checks: dict[str, Callable[[Any], object]] = {
            "optimizer": resolve_optimizer,
            "learning_rate": lambda rate: not_negative("learning_rate", rate),
            "seed": checked_seed,
        }
        for name, value in self._given(checks):
            try:
                checks[name](value)
            except ValidationError as error:
                yield from error.problems

    def _conflicts(self) -> Iterator[Problem]:
        if self.steps is not None and self.epochs is not None:
            yield Problem("steps and epochs", "one of them", "both")
        if self.checkpoint_path is None:
            for name, _ in self._given(["resume", "checkpoint_period"]):
                yield Problem("checkpoint_path", "a path", "None", f"{name} needs it")
        if self._artifacts is not None:
            for name, value in self._given(_SET_BY_ARTIFACTS):
                if value != []:
                    yield Problem(name, "its default", repr(value), "a folder of artifacts has its own")
        taken: dict[str, str] = {}
        for name in ("model", "checkpoint_path", "export_path"):
            if isinstance(path := getattr(self, name), str | os.PathLike):
                other = taken.setdefault(os.path.realpath(path), name)
                if other != name:
                    yield Problem(name, "a file of its own", repr(os.fspath(path)), f"that is the {other}")
