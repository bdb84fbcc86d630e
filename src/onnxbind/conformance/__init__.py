"""Run ONNX's test suites, or any folder of cases, on a backend, and report what happened.

Names are loaded on first use: pytest imports this package for its plugin in every project.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxbind.conformance._report import CaseResult, Outcome, Report

__all__ = ["CaseResult", "Outcome", "Report"]

_MODULES = {"CaseResult": "_report", "Outcome": "_report", "Report": "_report"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
