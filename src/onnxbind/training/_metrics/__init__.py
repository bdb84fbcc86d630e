"""The record of a run's steps and evaluations, and the plot of its loss."""

from onnxbind.training._metrics._log import MetricsLog

__all__ = ["MetricsLog"]
