"""The training graphs of onnxruntime-training 1.19, rewritten with standard operators."""

from onnxbind.autodiff._lowering.legacy._graph import lower_legacy_graph

__all__ = ["lower_legacy_graph"]
