"""Running a model on a backend, with its signature enforced."""

from onnxbind.sessions._plan import Plan
from onnxbind.sessions._session import Session

__all__ = ["Plan", "Session"]
