"""A program in any language, as a backend."""

from onnxbind.sessions._backends.exec._engine import backend

__all__ = ["backend"]
