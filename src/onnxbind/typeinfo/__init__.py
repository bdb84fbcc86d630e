"""ONNX's types: element types, the type hierarchy and model signatures."""

import lazy_loader

__all__ = [
    "Change",
    "Constraints",
    "ElementType",
    "MapInfo",
    "ModelMetadata",
    "OpaqueInfo",
    "OptionalInfo",
    "SequenceInfo",
    "Signature",
    "SparseTensorInfo",
    "TensorInfo",
    "TypeInfo",
    "from_proto",
    "parse",
    "read_signature",
]

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__dir__ = __all__.copy
