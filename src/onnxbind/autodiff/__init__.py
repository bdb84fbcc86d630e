"""Reverse-mode differentiation of ONNX models, from a graph to a graph of standard operators."""

from onnxbind.autodiff import _rules  # noqa: F401  (registers them)
from onnxbind.autodiff._gradient import gradient
from onnxbind.autodiff._graph import Builder, Node, Value, rule
from onnxbind.autodiff._rules import unbroadcast

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.autodiff._gradient import append_gradients as append_gradients
from onnxbind.autodiff._gradient import infer_types as infer_types
from onnxbind.autodiff._gradient import infer_values as infer_values
from onnxbind.autodiff._lowering import DOMAIN as DOMAIN
from onnxbind.autodiff._lowering import lower_legacy_graph as lower_legacy_graph
from onnxbind.autodiff._lowering import lower_training_operators as lower_training_operators
from onnxbind.autodiff._tracing import traced_mean as traced_mean

__all__ = ["Builder", "Node", "Value", "gradient", "rule", "unbroadcast"]
