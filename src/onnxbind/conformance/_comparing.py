"""The names of `comparing` whose public home is this package."""

from onnxbind.comparing import Cause, Comparison, Layer, OutputDifference, compare_models

__all__ = ["Cause", "Comparison", "Layer", "OutputDifference", "compare_models"]
