"""The named suites, and the cache of those that are generated."""

from onnxbind.conformance._suites._listing import check_suite_name, list_suite, onnx_suite_names, suite_names

__all__ = ["check_suite_name", "list_suite", "onnx_suite_names", "suite_names"]
