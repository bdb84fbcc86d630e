"""Run ONNX's test suites, or any folder of cases, on a backend, and report what happened.

Names are loaded on first use: pytest imports this package for its plugin in every project.
"""

import lazy_loader

__all__ = [
    "CaseResult",
    "Cause",
    "Comparison",
    "Layer",
    "Outcome",
    "OutputDifference",
    "Report",
    "ReportChanges",
    "Selection",
    "Settings",
    "compare_models",
    "compare_reports",
    "export",
    "merge_reports",
    "run",
    "suite_names",
    "write_html",
    "write_junit",
]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
