"""`onnxbind compare`."""

from onnxbind.cli._compare._command import command

__all__ = ["command"]
