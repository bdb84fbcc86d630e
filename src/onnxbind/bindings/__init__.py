"""Typed source code that calls a model, generated from its signature."""

from onnxbind.bindings._files import stale_files, write_binding
from onnxbind.bindings._languages import generate

__all__ = ["generate", "stale_files", "write_binding"]
