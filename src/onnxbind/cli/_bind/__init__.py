"""`onnxbind bind`."""

from onnxbind.cli._bind._command import command

__all__ = ["command"]
