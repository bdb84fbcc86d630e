"""`onnxbind inspect`."""

from onnxbind.cli._inspect._command import command

__all__ = ["command"]
