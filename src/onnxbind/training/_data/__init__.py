"""Training data from files: arrays, tables with a label column, and texts."""

from onnxbind.training._data._prepare import TrainingData, prepare_data

__all__ = ["TrainingData", "prepare_data"]
