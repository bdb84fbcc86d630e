"""`onnxbind run`."""

from onnxbind.cli._run._command import command

__all__ = ["command"]
