"""The runtimes that a session can use, and finding one by name."""

from onnxbind.sessions._backends._registry import backend_identity, resolve

__all__ = ["backend_identity", "resolve"]
