"""The runtimes that a session can use, and finding one by name."""

from onnxbind.sessions._backends._registry import resolve

__all__ = ["resolve"]
