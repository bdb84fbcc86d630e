"""Bindings in TypeScript: one module for onnxruntime-web and onnxruntime-node."""

from onnxbind.bindings._typescript._source import module_source

__all__ = ["module_source"]
