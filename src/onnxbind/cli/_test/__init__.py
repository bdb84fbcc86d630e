"""`onnxbind test`."""

from onnxbind.cli._test._command import command

__all__ = ["command"]
