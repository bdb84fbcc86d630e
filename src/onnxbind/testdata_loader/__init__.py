"""Test cases in ONNX's folder layout, read from folders and archives, and written."""

from onnxbind.testdata_loader._case import Case, DataSet
from onnxbind.testdata_loader._discovery import discover, load_case
from onnxbind.testdata_loader._saving import save_case

__all__ = ["Case", "DataSet", "discover", "load_case", "save_case"]
