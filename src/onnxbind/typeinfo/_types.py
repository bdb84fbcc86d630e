"""The type hierarchy: frozen classes that print themselves, and their way to and from `TypeProto`."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import attrs

from onnxbind import limits
from onnxbind._util import Decoded, Source, decode, public, string_field
from onnxbind.errors import FormatError
from onnxbind.typeinfo._boundary import TYPE
from onnxbind.typeinfo._elements import BY_CODE, BY_NAME, MAP_KEY_TYPES, ElementType

if TYPE_CHECKING:
    from onnx import TypeProto

Dim: TypeAlias = int | str | None
Shape: TypeAlias = tuple[Dim, ...] | None

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*"
DOTTED_IDENTIFIER = rf"{IDENTIFIER}(?:\.{IDENTIFIER})*"


def _element_type(given: int | str) -> ElementType:
    if isinstance(given, str):
        if given.lower() not in BY_NAME:
            raise ValueError(f"{given!r} is not an ONNX element type")
        return BY_NAME[given.lower()]
    return ElementType(given)


def _key_type(given: int | str) -> ElementType:
    if (key_type := _element_type(given)) not in MAP_KEY_TYPES:
        raise ValueError(f"a map's keys are strings or integers of 8 to 64 bits, not {key_type}")
    return key_type


def _shape(given: Iterable[Dim] | None) -> Shape:
    if given is None:
        return None
    if isinstance(given, str):
        raise TypeError(f"a shape is a tuple of dimensions, not the string {given!r}")
    return tuple(dim if dim is None or isinstance(dim, str) else operator.index(dim) for dim in given)


def _quoted(name: str, bare: str = IDENTIFIER) -> str:
    if re.fullmatch(bare, name):
        return name
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def dim_text(dim: Dim) -> str:
    if isinstance(dim, str):
        return _quoted(dim)
    return "?" if dim is None else str(dim)


@public
@attrs.frozen(eq=False, repr=False)
class TypeInfo(ABC):
    """The base of all types. `str(info)` is ONNX's text syntax, which `parse` reads back.

    Types are frozen, hashable and picklable. `denotation` plays no part in equality or in the text.
    """

    denotation: str = attrs.field(default="", kw_only=True, eq=False, repr=False)

    def to_proto(self) -> "TypeProto":
        """This type as a new `TypeProto`; the inverse of `from_proto`."""
        from onnxbind._protos import TypeProto

        proto = TypeProto()
        self._write(proto)
        return proto

    def _write(self, proto: "TypeProto") -> None:
        if self.denotation:
            proto.denotation = self.denotation
        self._write_kind(proto)

    @abstractmethod
    def _write_kind(self, proto: "TypeProto") -> None: ...


@attrs.frozen(eq=False, repr=False)
class _ShapedInfo(TypeInfo):
    element_type: ElementType = attrs.field(converter=_element_type)
    shape: Shape = attrs.field(default=None, converter=_shape)
    dim_denotations: tuple[str, ...] = attrs.field(default=(), kw_only=True, eq=False, repr=False)

    def _write_shaped(self, proto: Any) -> None:
        proto.elem_type = self.element_type.code
        if self.shape is None:
            return
        proto.shape.SetInParent()
        for dim in self.shape:
            entry = proto.shape.dim.add()
            if isinstance(dim, str):
                entry.dim_param = dim
            elif dim is not None:
                entry.dim_value = dim
        for entry, denotation in zip(proto.shape.dim, self.dim_denotations, strict=False):
            if denotation:
                entry.denotation = denotation

    def _text(self) -> str:
        if self.shape == ():
            return str(self.element_type)
        dims = map(dim_text, self.shape or ())
        return f"{self.element_type}[{','.join(dims)}]"


@public
@attrs.frozen(cache_hash=True)
class TensorInfo(_ShapedInfo):
    """A dense tensor. `shape` is `None` for an unknown rank, else a tuple of sizes, names and `None`s."""

    def _write_kind(self, proto: "TypeProto") -> None:
        self._write_shaped(proto.tensor_type)

    def __str__(self) -> str:
        return self._text()


@public
@attrs.frozen(cache_hash=True)
class SparseTensorInfo(_ShapedInfo):
    """A sparse tensor; `shape` is that of its dense form."""

    def _write_kind(self, proto: "TypeProto") -> None:
        self._write_shaped(proto.sparse_tensor_type)

    def __str__(self) -> str:
        return f"sparse_tensor({self._text()})"


_IS_TYPE = attrs.validators.instance_of(TypeInfo)  # type: ignore[type-abstract]


@public
@attrs.frozen(cache_hash=True)
class SequenceInfo(TypeInfo):
    """A sequence whose items all have the type `element`."""

    element: TypeInfo = attrs.field(validator=_IS_TYPE)

    def _write_kind(self, proto: "TypeProto") -> None:
        self.element._write(proto.sequence_type.elem_type)

    def __str__(self) -> str:
        return f"seq({self.element})"


@public
@attrs.frozen(cache_hash=True)
class MapInfo(TypeInfo):
    """A map from strings or integers to values of the type `value`."""

    key_type: ElementType = attrs.field(converter=_key_type)
    value: TypeInfo = attrs.field(validator=_IS_TYPE)

    def _write_kind(self, proto: "TypeProto") -> None:
        proto.map_type.key_type = self.key_type.code
        self.value._write(proto.map_type.value_type)

    def __str__(self) -> str:
        return f"map({self.key_type}, {self.value})"


@public
@attrs.frozen(cache_hash=True)
class OptionalInfo(TypeInfo):
    """A value of the type `element`, or none."""

    element: TypeInfo = attrs.field(validator=_IS_TYPE)

    def _write_kind(self, proto: "TypeProto") -> None:
        self.element._write(proto.optional_type.elem_type)

    def __str__(self) -> str:
        return f"optional({self.element})"


@public
@attrs.frozen(cache_hash=True)
class OpaqueInfo(TypeInfo):
    """A type that only a runtime knows. It can be described, but has no Python value."""

    domain: str = ""
    name: str = ""

    def _write_kind(self, proto: "TypeProto") -> None:
        proto.opaque_type.SetInParent()
        if self.domain:
            proto.opaque_type.domain = self.domain
        if self.name:
            proto.opaque_type.name = self.name

    def __str__(self) -> str:
        if self.domain:
            return f"opaque({_quoted(self.domain, DOTTED_IDENTIFIER)},{_quoted(self.name)})"
        return f"opaque({_quoted(self.name) if self.name else ''})"


AnyInfo: TypeAlias = TensorInfo | SparseTensorInfo | SequenceInfo | MapInfo | OptionalInfo | OpaqueInfo
_ShapedT = TypeVar("_ShapedT", TensorInfo, SparseTensorInfo)


def concrete(info: TypeInfo) -> AnyInfo:
    """`info` as one of the six kinds, for an exhaustive `match`."""
    if not isinstance(info, AnyInfo):
        raise TypeError(f"expected a TypeInfo, such as typeinfo.parse('float[2]'), got {info!r}")
    return info


def levels(info: TypeInfo | None) -> list[TypeInfo]:
    """A type and the types inside it, from the outermost in."""
    found = []
    while info is not None:
        found.append(info)
        match info:
            case SequenceInfo(inner) | OptionalInfo(inner) | MapInfo(_, inner):
                info = inner
            case _:
                break
    return found


def without_optional(info: TypeInfo | None) -> TypeInfo | None:
    """The type of a value of `info` that is present."""
    while isinstance(info, OptionalInfo):
        info = info.element
    return info


class IncompleteType(FormatError):
    """The type, or a part of it, is left unsaid. Runtimes infer such types for outputs."""


def from_proto(type_proto: "TypeProto") -> TypeInfo:
    """The type that a `TypeProto` describes. Raises `FormatError` if it is incomplete or malformed."""
    from onnxbind._protos import TypeProto

    if not isinstance(type_proto, TypeProto):
        raise TypeError(f"expected a TypeProto, got {type(type_proto).__name__}")
    return _read(type_proto, 0)


def from_serialized(data: bytes) -> TypeInfo:
    """`from_proto`, for the bytes of a `TypeProto`."""
    return _read(decode(Source(data), TYPE), 0)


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


def _read(proto: "TypeProto | Decoded", depth: int) -> TypeInfo:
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
