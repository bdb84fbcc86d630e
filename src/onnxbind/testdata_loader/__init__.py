"""Test cases in ONNX's folder layout, read from folders and archives, and written."""

import lazy_loader

__all__ = ["Case", "DataSet", "discover", "load_case", "save_case"]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
