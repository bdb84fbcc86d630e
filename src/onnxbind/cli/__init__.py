"""The command line: the only code that prints."""

from onnxbind.cli._app import main

__all__ = ["main"]
