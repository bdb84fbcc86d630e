"""Bindings in C++20: one header on onnxruntime's C++ API."""

from onnxbind.bindings._cpp._source import header_source

__all__ = ["header_source"]
