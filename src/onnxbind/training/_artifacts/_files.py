"""A model's artifacts, and the folder that holds them."""

import copy
from pathlib import Path

import attrs
from onnx import ModelProto

from onnxbind._util import StrPath, locked
from onnxbind.graphs import Weights, save_model, write_model
from onnxbind.training import _convention
from onnxbind.training._artifacts._base import share_base
from onnxbind.training._checkpoint import Checkpoint


@attrs.frozen
class Artifacts:
    """With a `base`, the large initializers of the two graphs are stubs whose data is there."""

    training_model: ModelProto
    eval_model: ModelProto
    optimizer_model: ModelProto | None
    checkpoint: Checkpoint
    base: Weights | None = None

    def save(self, directory: StrPath, prefix: str = "") -> None:
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            self._write(*(folder / f"{prefix}{name}" for name in _convention.FILES))

    def _write(self, training: Path, evaluating: Path, optimizing: Path, checkpoint: Path) -> None:
        # One file goes first and is written last: a folder that is left half old and half new does not open.
        last = training if self.base is None else checkpoint
        last.unlink(missing_ok=True)
        if self.optimizer_model is None:
            optimizing.unlink(missing_ok=True)
        else:
            save_model(self.optimizer_model, optimizing)
        if self.base is None:
            self.checkpoint.save(checkpoint)
            save_model(self.eval_model, evaluating)
            save_model(self.training_model, training)
            return
        # The training model holds the base, and the eval model's external data lies inside that file.
        evaluation = copy.deepcopy(self.eval_model)
        share_base(evaluation, write_model(self.training_model, self.base, training, aligned=True))
        write_model(evaluation, self.base, evaluating)
        self.checkpoint.save(checkpoint)
