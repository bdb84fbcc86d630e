"""Reports as one HTML page, with its style sheet and script."""

from onnxbind.conformance._reports._html._page import write_html

__all__ = ["write_html"]
