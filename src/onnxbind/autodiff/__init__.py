"""Reverse-mode differentiation of ONNX models, from a graph to a graph of standard operators."""

from onnxbind.autodiff import _rules  # noqa: F401  (registers them)
from onnxbind.autodiff._gradient import gradient

__all__ = ["gradient"]
