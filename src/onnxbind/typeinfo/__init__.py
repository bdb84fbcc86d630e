"""ONNX's types: element types, the type hierarchy and model signatures."""

from onnxbind.typeinfo._diff import Change
from onnxbind.typeinfo._elements import ElementType
from onnxbind.typeinfo._proto import from_proto
from onnxbind.typeinfo._signature import ModelMetadata, Signature
from onnxbind.typeinfo._syntax import parse
from onnxbind.typeinfo._types import (
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
)

__all__ = [
    "Change",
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
]
