"""Rewriting operators that are not standard ONNX into ones that are."""

from onnxbind.autodiff._lowering import _attention, _fused, _group_query  # noqa: F401  (registers them)
from onnxbind.autodiff._lowering._legacy import lower_legacy_graph
from onnxbind.autodiff._lowering._preview import DOMAIN, lower_training_operators

__all__ = ["DOMAIN", "lower_legacy_graph", "lower_training_operators"]
