"""Values as serialized messages, in chunks that point into their arrays. One encoder is built per type."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import MapProto, SequenceProto, SparseTensorProto, TensorProto
from onnxbind._util import field_head
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    PLAIN_DTYPES,
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
    element_type_of,
    is_packed,
    pack,
    payload_size,
)
from onnxbind.values._coerce import coercer, integer_range
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import SCALAR_TYPES, describe, is_integer_key, unfit
from onnxbind.values._proto._decode import kind_of

Chunks: TypeAlias = list[bytes | memoryview]
# Offered a tensor's bytes. If it keeps them, it returns the serialized `TensorProto` fields that say where.
Spill: TypeAlias = Callable[[bytes | memoryview], bytes | None]
Encoder: TypeAlias = Callable[[Any, str, Spill | None], Chunks]

SMALLEST_EXTERNAL = 1024  # Shape inference reads small tensors, and cannot follow them into a file.
_COERCE = "use coerce to convert it"
_STRING_BATCH = 8192  # Small enough for the processor's cache.
_BLANK_STRING_HEAD = field_head(TensorProto.STRING_DATA_FIELD_NUMBER, 0).decode()


@lru_cache(maxsize=1024)
def encoder(info: TypeInfo) -> Encoder:
    declared = concrete(info)
    match declared:
        case TensorInfo():
            return partial(_write_tensor, declared)
        case SparseTensorInfo():
            return partial(_write_sparse, declared)
        case SequenceInfo(element):
            return partial(_write_sequence, declared, encoder(element))
        case MapInfo(_, value):
            return partial(_write_map, declared, encoder(value))
        case OptionalInfo(element):
            return partial(_write_optional, declared, encoder(element))
        case OpaqueInfo():
            raise UnsupportedError(f"ONNX has no message for a value of the type {info}")
        case _:
            assert_never(declared)


@lru_cache(maxsize=4096)
def tensor_head(shape: tuple[int, ...], element_type: ElementType, name: str) -> bytes:
    """All of a `TensorProto` that stands before the bytes of its `raw_data`."""
    size = payload_size(element_type, int(np.prod(shape)))
    return _tensor_fields(shape, element_type, name) + field_head(TensorProto.RAW_DATA_FIELD_NUMBER, size)


def size_of(chunks: Chunks) -> int:
    return sum(map(len, chunks))


def checked_array(info: TensorInfo | SparseTensorInfo, value: Any) -> NDArray[Any]:
    """`value` as a plain array of the declared element type, in any layout.

    Nothing that has a dtype is converted. A Python scalar has none, and is how a map holds a rank-0 tensor.
    """
    if type(value) in SCALAR_TYPES:
        value = coercer(info)(value)
    if (
        not isinstance(value, np.ndarray | np.generic)
        or element_type_of(value.dtype) is not info.element_type
    ):
        raise unfit(info, value, _COERCE)
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise unfit(info, value, "it has masked items")
    return np.asarray(value)


def encoded_strings(items: list[Any], first_index: int = 0) -> list[bytes]:
    try:
        return list(map(str.encode, items))
    except (TypeError, UnicodeEncodeError):
        return [_encoded_string(item, index) for index, item in enumerate(items, first_index)]


def checked_keys(info: MapInfo, value: Any) -> list[Any]:
    """The keys of a map: bytes for strings, else Python integers."""
    if not isinstance(value, dict):
        raise unfit(info, value, _COERCE)
    if info.key_type is ElementType.STRING:
        fits = [isinstance(key, str | bytes) for key in value]
    else:
        low, high = integer_range(info.key_type)
        fits = [is_integer_key(key) and low <= int(key) <= high for key in value]
    if not all(fits):
        raise ValidationError(Problem("", f"{info.key_type} keys", describe(list(value)[fits.index(False)])))
    if info.key_type is not ElementType.STRING:
        return list(map(int, value))
    keys = encoded_strings(list(value))
    if len(set(keys)) < len(keys):
        raise ValidationError(Problem("", "distinct keys", "the same key as str and as bytes"))
    return keys


def _encoded_string(item: Any, index: int) -> bytes:
    if isinstance(item, bytes):
        return bytes(item)
    try:
        return str.encode(item)
    except (TypeError, UnicodeEncodeError):
        raise ValidationError(
            Problem("", "Unicode text or bytes", describe(item), f"at item {index}")
        ) from None


def _tensor_fields(shape: tuple[int, ...], element_type: ElementType, name: str) -> bytes:
    return TensorProto(dims=shape, data_type=element_type.code, name=name or None).SerializeToString()


def _write_tensor(info: TensorInfo | SparseTensorInfo, value: Any, name: str, spill: Spill | None) -> Chunks:
    element_type = info.element_type
    is_plain = type(value) is np.ndarray and value.dtype is PLAIN_DTYPES.get(element_type)
    if is_plain and value.nbytes < SMALLEST_EXTERNAL:  # Never spilled, and copied sooner than viewed.
        return [tensor_head(value.shape, element_type, name) + value.tobytes()]
    array = checked_array(info, value)
    if element_type is ElementType.STRING:
        tail = TensorProto(name=name or None).SerializeToString()
        return [_tensor_fields(array.shape, element_type, ""), *_string_data(array.ravel()), tail]
    payload = raw_data(array, element_type).data
    if spill is not None and (whereabouts := spill(payload)) is not None:
        return [_tensor_fields(array.shape, element_type, name), whereabouts]
    return [tensor_head(array.shape, element_type, name), payload]


def _string_data(strings: NDArray[Any]) -> Iterator[bytes | memoryview]:
    for start in range(0, len(strings), _STRING_BATCH):
        items = strings[start : start + _STRING_BATCH].tolist()
        fields = _short_string_fields(items) if len(items) > 128 else None
        yield fields or TensorProto(string_data=encoded_strings(items, start)).SerializeToString()


def _short_string_fields(items: list[Any]) -> memoryview | None:
    """Text of under 128 bytes an item and without NUL, encoded in one call: each length starts as a NUL."""
    try:
        text = _BLANK_STRING_HEAD + _BLANK_STRING_HEAD.join(items)
        fields = np.frombuffer(bytearray(text, "utf-8"), np.uint8)
    except (TypeError, UnicodeEncodeError):
        return None
    blanks = np.flatnonzero(fields == 0)
    lengths = np.diff(blanks, append=len(fields) + 1) - len(_BLANK_STRING_HEAD)
    if len(blanks) != len(items) or lengths.max() >= 128:
        return None
    fields[blanks] = lengths
    return fields.data


def raw_data(array: NDArray[Any], element_type: ElementType) -> NDArray[np.uint8]:
    if is_packed(element_type):
        return pack(array, element_type)
    if array.dtype.isnative != np.little_endian:
        array = array.byteswap()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if element_type is ElementType.BOOL and data.max(initial=0) > 1:  # A view can make any byte a bool.
        return np.minimum(data, 1)
    return data


def _nested(number: int, chunks: Chunks) -> Chunks:
    return [field_head(number, size_of(chunks)), *chunks]


def _write_sparse(info: SparseTensorInfo, value: Any, name: str, spill: Spill | None) -> Chunks:
    if not isinstance(value, SparseTensor):
        raise unfit(info, value, _COERCE)
    indices = _write_tensor(TensorInfo(ElementType.INT64), value.indices, "", spill)
    return [
        *_nested(SparseTensorProto.VALUES_FIELD_NUMBER, _write_tensor(info, value.values, name, spill)),
        *_nested(SparseTensorProto.INDICES_FIELD_NUMBER, indices),
        SparseTensorProto(dims=value.shape).SerializeToString(),
    ]


def _write_items(
    element: TypeInfo, encode: Encoder, items: Iterable[tuple[Any, Any]], name: str, spill: Spill | None
) -> Chunks:
    """A `SequenceProto`, or an `OptionalProto`, which has the same fields. Each item comes with its label."""
    kind = kind_of(element)
    chunks: Chunks = [SequenceProto(name=name or None, elem_type=kind.tag).SerializeToString()]
    for label, item in items:
        try:
            chunks += _nested(kind.field_number, encode(item, "", spill))
        except ValidationError as error:
            raise error.under("" if label is None else f"[{label!r}]") from None
    return chunks


def _write_sequence(
    info: SequenceInfo, encode: Encoder, value: Any, name: str, spill: Spill | None
) -> Chunks:
    if not isinstance(value, list | tuple):
        raise unfit(info, value, _COERCE)
    return _write_items(info.element, encode, enumerate(value), name, spill)


def _write_optional(
    info: OptionalInfo, encode: Encoder, value: Any, name: str, spill: Spill | None
) -> Chunks:
    return _write_items(info.element, encode, [] if value is None else [(None, value)], name, spill)


def _write_scalars(info: TypeInfo, items: list[Any]) -> Chunks | None:
    """A `SequenceProto` of plain Python numbers, converted together: all their fields have one head."""
    if not (items and isinstance(info, TensorInfo) and info.element_type in PLAIN_DTYPES):
        return None
    if not set(map(type, items)) <= {int, float}:
        return None
    try:
        data = raw_data(coercer(info)(items), info.element_type).reshape(len(items), -1)
    except ValidationError:
        return None  # One at a time, the fault gets its key.
    tensor, kind = tensor_head((), info.element_type, ""), kind_of(info)
    head = np.frombuffer(field_head(kind.field_number, len(tensor) + data.shape[1]) + tensor, np.uint8)
    fields = np.empty((len(items), len(head) + data.shape[1]), np.uint8)
    fields[:, : len(head)], fields[:, len(head) :] = head, data
    return [SequenceProto(elem_type=kind.tag).SerializeToString(), fields.reshape(-1).data]


def _write_map(info: MapInfo, encode: Encoder, value: Any, name: str, spill: Spill | None) -> Chunks:
    keys = checked_keys(info, value)
    head = MapProto(name=name or None, key_type=info.key_type.code)
    if info.key_type is ElementType.STRING:
        head.string_keys.extend(keys)
    else:  # The field is signed, so the upper half of uint64 is stored wrapped.
        head.keys.extend(key - 2**64 if key >= 2**63 else key for key in keys)
    items = _write_scalars(info.value, list(value.values())) or _write_items(
        info.value, encode, value.items(), "", spill
    )
    return [head.SerializeToString(), *_nested(MapProto.VALUES_FIELD_NUMBER, items)]
