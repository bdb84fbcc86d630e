"""Federated training with Flower. The clients and `get_arrays` need the `federated` extra."""

from onnxbind.federated._app import client_app
from onnxbind.federated._client import FlowerClient, average_metrics
from onnxbind.federated._weights import get_arrays, get_parameters, set_arrays, set_parameters

__all__ = [
    "FlowerClient",
    "average_metrics",
    "client_app",
    "get_arrays",
    "get_parameters",
    "set_arrays",
    "set_parameters",
]
