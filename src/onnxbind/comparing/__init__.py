"""Whether two models or runtimes agree, and if not, at which node."""

from onnxbind.comparing._comparison import compare_models
from onnxbind.comparing._results import Cause, Comparison, Layer, OutputDifference

__all__ = ["Cause", "Comparison", "Layer", "OutputDifference", "compare_models"]
