"""Bindings in Python: one module of attrs classes or pydantic models."""

from onnxbind.bindings._python._source import module_source

__all__ = ["module_source"]
