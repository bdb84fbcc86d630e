"""Run ONNX's test suites, or any folder of cases, on a backend, and report what happened.

Names are loaded on first use: pytest imports this package for its plugin in every project.
"""

from typing import TYPE_CHECKING

from onnxbind._lazy import lazy_exports

if TYPE_CHECKING:
    from onnxbind.conformance._export import export
    from onnxbind.conformance._report import CaseResult, Outcome, Report
    from onnxbind.conformance._runner import run
    from onnxbind.conformance._selection import Selection
    from onnxbind.conformance._settings import Settings
    from onnxbind.conformance._suites import suite_names

__all__ = ["CaseResult", "Outcome", "Report", "Selection", "Settings", "export", "run", "suite_names"]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "_export": ["export"],
            "_report": ["CaseResult", "Outcome", "Report"],
            "_runner": ["run"],
            "_selection": ["Selection"],
            "_settings": ["Settings"],
            "_suites": ["suite_names"],
        },
    )
