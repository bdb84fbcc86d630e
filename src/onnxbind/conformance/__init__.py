"""Run ONNX's test suites, or any folder of cases, on a backend, and report what happened.

Names are loaded on first use: pytest imports this package for its plugin in every project.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxbind.conformance._export import export
    from onnxbind.conformance._report import CaseResult, Outcome, Report
    from onnxbind.conformance._runner import run
    from onnxbind.conformance._selection import Selection
    from onnxbind.conformance._settings import Settings
    from onnxbind.conformance._suites import suite_names

__all__ = ["CaseResult", "Outcome", "Report", "Selection", "Settings", "export", "run", "suite_names"]

_MODULES = {
    "CaseResult": "_report",
    "Outcome": "_report",
    "Report": "_report",
    "Selection": "_selection",
    "Settings": "_settings",
    "export": "_export",
    "run": "_runner",
    "suite_names": "_suites",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
