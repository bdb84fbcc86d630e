"""The typed boundary between Python and ONNX.

Names are loaded on first use, so importing the package loads neither numpy, onnx nor a runtime.
"""

import lazy_loader

__version__ = "0.2.0"

__all__ = [
    "Cancelled",
    "ElementType",
    "ExecutionError",
    "FormatError",
    "InferenceSession",
    "MapInfo",
    "OnnxBindError",
    "OpaqueInfo",
    "OptionalInfo",
    "SequenceInfo",
    "Session",
    "Signature",
    "SignatureWarning",
    "SparseTensorInfo",
    "TensorInfo",
    "TypeInfo",
    "UnsupportedError",
    "ValidationError",
]

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)
