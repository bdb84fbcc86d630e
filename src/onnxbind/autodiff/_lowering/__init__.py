"""Rewriting operators that are not standard ONNX into ones that are."""

from onnxbind.autodiff._lowering import fused  # noqa: F401  (registers them)
from onnxbind.autodiff._lowering._preview import DOMAIN, lower_training_operators

__all__ = ["DOMAIN", "lower_training_operators"]
