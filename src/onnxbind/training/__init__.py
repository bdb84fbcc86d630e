"""Training ONNX models on a stock runtime: artifacts, checkpoints, the training session and the trainer.

Names are loaded on first use, so a device that only trains loads nothing else.
"""

import lazy_loader

__all__ = [
    "SGD",
    "AdamW",
    "BatchRequest",
    "Checkpoint",
    "Diverged",
    "Evaluation",
    "LoRA",
    "Optimizer",
    "ParameterGroup",
    "ParameterInfo",
    "TensorState",
    "TokenRows",
    "Trainer",
    "TrainingData",
    "TrainingParameters",
    "TrainingResult",
    "TrainingSession",
    "TrainingStep",
    "describe_parameters",
    "generate_artifacts",
    "prepare_data",
    "set_seed",
]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
