"""Weights that stay on the disk while their graph is read, rewritten and written."""

from onnxbind.training._artifacts._weights._base import as_inputs, digest_of, share_base
from onnxbind.training._artifacts._weights._reading import read_model
from onnxbind.training._artifacts._weights._store import Weights, byte_size, is_stub, release
from onnxbind.training._artifacts._weights._writing import write_model

__all__ = [
    "Weights",
    "as_inputs",
    "byte_size",
    "digest_of",
    "is_stub",
    "read_model",
    "release",
    "share_base",
    "write_model",
]
