"""Training ONNX models on a stock runtime: artifacts, checkpoints, the training session and the trainer."""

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
