"""Values from protobuf messages. A decoder is built once per type, and the declared type decides."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias, assert_never

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from onnxbind import limits
from onnxbind._protos import MapProto, OptionalProto, SequenceProto, SparseTensorProto, TensorProto
from onnxbind._util import StrPath, as_text
from onnxbind.errors import FormatError, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    Payloads,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    checked_key_type,
    checked_shape,
    concrete,
    element_type_from_code,
    read_tensor,
)
from onnxbind.values._containers import SparseTensor

Decoder: TypeAlias = Callable[[Any, Payloads], Any]


class Kind(NamedTuple):
    """One kind of value, as `SequenceProto` and `OptionalProto` hold it."""

    name: str
    message_type: Any
    tag: int

    @property
    def field_number(self) -> int:
        return self.tag + 2


KINDS: dict[type[TypeInfo], Kind] = {
    TensorInfo: Kind("tensor", TensorProto, SequenceProto.TENSOR),
    SparseTensorInfo: Kind("sparse tensor", SparseTensorProto, SequenceProto.SPARSE_TENSOR),
    SequenceInfo: Kind("sequence", SequenceProto, SequenceProto.SEQUENCE),
    MapInfo: Kind("map", MapProto, SequenceProto.MAP),
    OptionalInfo: Kind("optional", OptionalProto, SequenceProto.OPTIONAL),
}
_KIND_BY_TAG = {kind.tag: kind for kind in KINDS.values()}
_KIND_BY_FIELD = {kind.field_number: kind for kind in KINDS.values()}
_LAST_ONNX_FIELD = max(TensorProto.DESCRIPTOR.fields_by_number)
_NO_PAYLOADS = Payloads()


def from_proto(message: Message, info: TypeInfo | None = None, *, base_dir: StrPath | None = None) -> Any:
    """The value in a `TensorProto`, `SparseTensorProto`, `SequenceProto`, `MapProto` or `OptionalProto`.

    Kind and element type must be those of `info`, if given; the shape is not checked. `base_dir` is the
    folder of any external data. The arrays are new and writable. Raises `FormatError`.
    """
    payloads = _NO_PAYLOADS if base_dir is None else Payloads(base_dir=base_dir)
    if type(message) is TensorProto:
        if type(info) is TensorInfo:
            return read_tensor(info.element_type, message, payloads)
        if info is None:
            return read_tensor(None, message, payloads)
    found = next((kind for kind in KINDS.values() if isinstance(message, kind.message_type)), None)
    if found is None:
        raise FormatError(f"a {type(message).__name__} is not one of ONNX's value messages")
    if info is not None and kind_of(info) is not found:
        raise FormatError(f"the declared type is {info}, but the message is a {type(message).__name__}")
    return decoder(info, found)(message, payloads)


def kind_of(info: TypeInfo) -> Kind:
    if isinstance(concrete(info), OpaqueInfo):
        raise UnsupportedError(f"ONNX has no message for a value of the type {info}")
    return KINDS[type(info)]


@lru_cache(maxsize=1024)
def decoder(info: TypeInfo | None, kind: Kind, depth: int = 0) -> Decoder:
    """The decoder for messages of `kind`; without `info`, they say themselves what they hold."""
    declared = None if info is None else concrete(info)
    match declared:
        case TensorInfo(element_type):
            return partial(read_tensor, element_type)
        case SparseTensorInfo(element_type):
            return partial(_read_sparse, element_type)
        case SequenceInfo(element):
            return partial(_read_sequence, element, depth + 1)
        case MapInfo(key_type, value):
            return partial(_read_map, key_type, value, depth + 1)
        case OptionalInfo(element):
            return partial(_read_optional, element, depth + 1)
        case None | OpaqueInfo():
            untyped: dict[Any, Decoder] = {
                TensorProto: partial(read_tensor, None),
                SparseTensorProto: partial(_read_sparse, None),
                SequenceProto: partial(_read_sequence, None, depth + 1),
                MapProto: partial(_read_map, None, None, depth + 1),
                OptionalProto: partial(_read_optional, None, depth + 1),
            }
            return untyped[kind.message_type]
        case _:
            assert_never(declared)


def _refuse_foreign_fields(message: Message, what: str) -> None:
    """Protobuf parses one kind of message as another, and sets the fields that do not fit aside."""
    unknown: Any = UnknownFieldSet(message)
    if any(field.field_number <= _LAST_ONNX_FIELD for field in unknown):
        raise FormatError(f"not {what}: it has the fields of another kind of message")


def _contents(message: Any, what: str, element: TypeInfo | None, depth: int) -> tuple[Kind, Any] | None:
    """The kind and content of the one filled field of a sequence or an optional."""
    limits.check("depth", depth, "the nesting depth of a value")
    _refuse_foreign_fields(message, what)
    filled = [
        (_KIND_BY_FIELD[field.number], content)
        for field, content in message.ListFields()
        if field.number in _KIND_BY_FIELD
    ]
    if not filled:
        return None
    if len(filled) > 1:
        raise FormatError(f"{what} mixes {' and '.join(kind.name for kind, _ in filled)} values")
    kind = filled[0][0]
    if element is not None and kind is not kind_of(element):
        raise FormatError(f"{what} of {element} is declared, but it holds {kind.name} values")
    if message.elem_type != kind.tag:
        raise FormatError(f"{what} is tagged {_tag_name(message.elem_type)}, but holds {kind.name} values")
    return filled[0]


def _tag_name(tag: int) -> str:
    if tag in _KIND_BY_TAG:
        return _KIND_BY_TAG[tag].name
    return "UNDEFINED" if tag == 0 else str(tag)


def _read_sequence(element: TypeInfo | None, depth: int, message: Any, payloads: Payloads) -> list[Any]:
    contents = _contents(message, "a sequence", element, depth)
    if contents is None:
        tags = _KIND_BY_TAG if element is None else [kind_of(element).tag]
        if message.elem_type and message.elem_type not in tags:
            declared = "" if element is None else f", but its items are declared {element}"
            raise FormatError(f"an empty sequence is tagged {_tag_name(message.elem_type)}{declared}")
        return []
    kind, messages = contents
    decode = decoder(element, kind, depth)
    items: list[Any] = []
    try:
        for item in messages:
            items.append(decode(item, payloads))
    except FormatError as error:
        raise type(error)(f"item {len(items)}: {error}") from None
    return items


def _read_optional(element: TypeInfo | None, depth: int, message: Any, payloads: Payloads) -> Any:
    contents = _contents(message, "an optional", element, depth)
    return None if contents is None else decoder(element, contents[0], depth)(contents[1], payloads)


def _read_map(
    key_type: ElementType | None, value: TypeInfo | None, depth: int, message: MapProto, payloads: Payloads
) -> dict[Any, Any]:
    _refuse_foreign_fields(message, "a map")
    stored = checked_key_type(element_type_from_code(message.key_type))
    if key_type is not None and stored is not key_type:
        raise FormatError(f"the declared key type is {key_type}, but the map has {stored} keys")
    keys = _read_keys(message, stored)
    items = _read_sequence(value, depth, message.values, payloads)
    if len(keys) != len(items):
        raise FormatError(f"the map has {len(keys)} keys and {len(items)} values")
    items = [item.item() if isinstance(item, np.ndarray) and not item.ndim else item for item in items]
    entries = dict(zip(keys, items, strict=True))
    if len(entries) < len(keys):
        repeated = next(key for key, kept in zip(keys, [*entries, None], strict=False) if key != kept)
        raise FormatError(f"the map repeats the key {repeated!r}")
    return entries


def _read_keys(message: MapProto, key_type: ElementType) -> Sequence[Any]:
    is_string = key_type is ElementType.STRING
    if message.keys if is_string else message.string_keys:
        raise FormatError(f"a map with {key_type} keys has {'integer' if is_string else 'string'} keys")
    if is_string:
        return [as_text(key) for key in message.string_keys]
    if key_type is ElementType.UINT64:  # The field is signed, so the upper half is stored wrapped.
        return [key % 2**64 for key in message.keys]
    keys, bounds = message.keys[:], np.iinfo(key_type.dtype)
    for extreme in (min(keys, default=0), max(keys, default=0)):
        if not bounds.min <= extreme <= bounds.max:
            raise FormatError(f"the map key {extreme} is out of range for {key_type}")
    return keys


def _read_sparse(
    declared: ElementType | None, message: SparseTensorProto, payloads: Payloads
) -> SparseTensor:
    _refuse_foreign_fields(message, "a sparse tensor")
    if not message.HasField("values"):
        raise FormatError("not a sparse tensor: it has no values")
    values = read_tensor(declared, message.values, payloads)
    if message.HasField("indices"):
        indices = read_tensor(ElementType.INT64, message.indices, payloads)
    else:
        indices = np.empty(0, np.int64)
    try:
        return SparseTensor(values, indices, checked_shape(message.dims))
    except ValidationError as error:
        raise FormatError(str(error)) from None
