"""Running a model over a table of any length."""

from onnxbind.sessions._scoring._run import TableRun

__all__ = ["TableRun"]
