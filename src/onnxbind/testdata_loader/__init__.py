"""Test cases in ONNX's folder layout, in folders and archives, and the input file of a call."""

import lazy_loader

__all__ = ["Case", "DataSet", "discover", "load_case", "read_feeds", "save_case"]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
