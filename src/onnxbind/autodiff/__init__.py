"""Reverse-mode differentiation of ONNX models, from a graph to a graph of standard operators."""

from onnxbind.autodiff._gradient import gradient

__all__ = ["gradient"]
