"""`onnxbind train`."""

from onnxbind.cli._train._command import command

__all__ = ["command"]
