"""Typed source code that calls a model, generated from its signature."""

from onnxbind.bindings._python import module_source

__all__ = ["module_source"]
