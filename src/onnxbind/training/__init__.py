"""Training ONNX models on a stock runtime: artifacts, checkpoints, the training session and the trainer.

Names are loaded on first use, so a device that only trains loads nothing else.
"""

from typing import TYPE_CHECKING

from onnxbind._lazy import lazy_exports

if TYPE_CHECKING:
    from onnxbind.training._artifacts import generate_artifacts
    from onnxbind.training._checkpoint import Checkpoint
    from onnxbind.training._optimizers import SGD, AdamW
    from onnxbind.training._seeds import set_seed
    from onnxbind.training._session import TrainingSession
    from onnxbind.training._trainer import Diverged, Evaluation, Trainer, TrainingResult, TrainingStep
    from onnxbind.training._trainer_batches import BatchRequest
    from onnxbind.training._trainer_parameters import TrainingParameters

__all__ = [
    "SGD",
    "AdamW",
    "BatchRequest",
    "Checkpoint",
    "Diverged",
    "Evaluation",
    "Trainer",
    "TrainingParameters",
    "TrainingResult",
    "TrainingSession",
    "TrainingStep",
    "generate_artifacts",
    "set_seed",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "_artifacts": ["generate_artifacts"],
            "_checkpoint": ["Checkpoint"],
            "_optimizers": ["SGD", "AdamW"],
            "_seeds": ["set_seed"],
            "_session": ["TrainingSession"],
            "_trainer": ["Diverged", "Evaluation", "Trainer", "TrainingResult", "TrainingStep"],
            "_trainer_batches": ["BatchRequest"],
            "_trainer_parameters": ["TrainingParameters"],
        },
    )
