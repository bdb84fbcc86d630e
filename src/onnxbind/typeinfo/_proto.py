"""Types from `TypeProto`."""

from typing import Any, TypeVar

from onnx import TypeProto

from onnxbind import limits
from onnxbind._util import string_field
from onnxbind.errors import FormatError
from onnxbind.typeinfo._elements import BY_CODE, MAP_KEY_TYPES, ElementType
from onnxbind.typeinfo._types import (
    Dim,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
)

_ShapedT = TypeVar("_ShapedT", TensorInfo, SparseTensorInfo)


class IncompleteType(FormatError):
    """The type, or a part of it, is left unsaid. Runtimes infer such types for outputs."""


def from_proto(type_proto: TypeProto) -> TypeInfo:
    """The type that a `TypeProto` describes. Raises `FormatError` if it is incomplete or malformed."""
    if not isinstance(type_proto, TypeProto):
        raise TypeError(f"expected a TypeProto, got {type(type_proto).__name__}")
    return _read(type_proto, 0)


def element_type_from_code(code: int) -> ElementType:
    if code == 0:
        raise IncompleteType("the element type is missing or UNDEFINED")
    if code not in BY_CODE:
        raise FormatError(f"{code} is not the code of an ONNX element type")
    return BY_CODE[code]


def checked_key_type(key_type: ElementType) -> ElementType:
    if key_type not in MAP_KEY_TYPES:
        raise FormatError(f"a map's key type must be string or an integer of 8 to 64 bits, not {key_type}")
    return key_type


def _read(proto: TypeProto, depth: int) -> TypeInfo:
    if depth:
        limits.check("depth", depth, "the nesting depth of a type")
    denotation = string_field(proto.denotation, "the denotation")
    match proto.WhichOneof("value"):
        case "tensor_type":
            return _read_shaped(TensorInfo, proto.tensor_type, denotation)
        case "sparse_tensor_type":
            return _read_shaped(SparseTensorInfo, proto.sparse_tensor_type, denotation)
        case "sequence_type":
            return SequenceInfo(_read(proto.sequence_type.elem_type, depth + 1), denotation=denotation)
        case "optional_type":
            return OptionalInfo(_read(proto.optional_type.elem_type, depth + 1), denotation=denotation)
        case "map_type":
            key_type = checked_key_type(element_type_from_code(proto.map_type.key_type))
            return MapInfo(key_type, _read(proto.map_type.value_type, depth + 1), denotation=denotation)
        case "opaque_type":
            domain, name = proto.opaque_type.domain, proto.opaque_type.name
            return OpaqueInfo(
                string_field(domain, "the domain"), string_field(name, "the name"), denotation=denotation
            )
        case _:
            raise IncompleteType("the TypeProto does not say what kind of type it is")


def _read_shaped(kind: type[_ShapedT], proto: Any, denotation: str) -> _ShapedT:
    element_type = element_type_from_code(proto.elem_type)
    if not proto.HasField("shape"):
        return kind(element_type, None, denotation=denotation)
    dims = proto.shape.dim
    limits.check("rank", len(dims), "the rank of a type")
    denotations = tuple(string_field(dim.denotation, "the denotation") for dim in dims)
    return kind(
        element_type,
        map(_read_dim, dims),
        denotation=denotation,
        dim_denotations=denotations if any(denotations) else (),
    )


def _read_dim(dim: Any) -> Dim:
    match dim.WhichOneof("value"):
        case "dim_value":
            return int(dim.dim_value)
        case "dim_param":
            return string_field(dim.dim_param, "the dimension name")
        case _:
            return None
