"""Running a model at several sizes, to see whether its signature is true."""

from onnxbind.auditing._audit import Audit, Untruth, audit, calls_that_work

__all__ = ["Audit", "Untruth", "audit", "calls_that_work"]
