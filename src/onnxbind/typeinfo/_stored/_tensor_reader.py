"""Arrays from `TensorProto`, in every storage form, with the payload checked against the dims."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind import limits
from onnxbind._protos import TensorProto
from onnxbind._util import as_text
from onnxbind.errors import FormatError
from onnxbind.typeinfo._elements import BY_CODE, ElementType
from onnxbind.typeinfo._stored._packing import is_packed, payload_size, unpack
from onnxbind.typeinfo._stored._payloads import TICKET_SIZE, Payloads
from onnxbind.typeinfo._types import element_type_from_code

_FIELDS = TensorProto.DESCRIPTOR.fields_by_name
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA = (_FIELDS[name] for name in ("dims", "data_type", "name", "raw_data"))
_FIELD_DTYPES: dict[str, np.dtype[Any]] = {
    "float_data": np.dtype("<f4"),
    "double_data": np.dtype("<f8"),
    "int32_data": np.dtype("<i4"),
    "int64_data": np.dtype("<i8"),
    "uint64_data": np.dtype("<u8"),
}
_PAYLOAD_FIELDS = frozenset({*_FIELD_DTYPES, "string_data", "raw_data"})
_TYPED_FIELD = dict.fromkeys(ElementType, "int32_data") | {
    ElementType.FLOAT: "float_data",
    ElementType.COMPLEX64: "float_data",
    ElementType.DOUBLE: "double_data",
    ElementType.COMPLEX128: "double_data",
    ElementType.INT64: "int64_data",
    ElementType.UINT32: "uint64_data",
    ElementType.UINT64: "uint64_data",
    ElementType.STRING: "string_data",
}
# numpy's own types for which any bytes of the right length are the array.
PLAIN_DTYPES: dict[int, np.dtype[Any]] = {
    member.code: member.dtype
    for member in ElementType
    if member.is_native and member.bits and member is not ElementType.BOOL and np.little_endian
}
_SMALL_PAYLOAD = 4096


def read_tensor(declared: ElementType | None, message: TensorProto, payloads: Payloads) -> NDArray[Any]:
    fields = message.ListFields()
    match fields:  # The commonest message, in as few steps as it takes; anything amiss is found below.
        case [(first, dims), (second, code), (last, raw)] | [(first, dims), (second, code), _, (last, raw)]:
            if (
                last is _RAW_DATA
                and first is _DIMS
                and second is _DATA_TYPE
                and (len(fields) == 3 or fields[2][0] is _NAME)
                and (code == declared or declared is None)
                and (dtype := PLAIN_DTYPES.get(code)) is not None
                and 0 < (size := len(raw)) < _SMALL_PAYLOAD
                and (size != TICKET_SIZE or not payloads.has_tickets)
                and not payloads.views
                and len(dims) <= limits.current().rank
            ):
                try:
                    array = np.ndarray(dims[:], dtype, bytearray(raw))
                except (TypeError, ValueError):
                    pass
                else:
                    if array.nbytes == size and dims[0] > 0:  # numpy reads [-1] as "whatever fits".
                        return array
        case [(first, code), (last, raw)] if (  # The scalars that fill maps.
            first is _DATA_TYPE
            and last is _RAW_DATA
            and (code == declared or declared is None)
            and (dtype := PLAIN_DTYPES.get(code)) is not None
            and len(raw) == dtype.itemsize
            and not payloads.views
        ):
            return np.ndarray((), dtype, bytearray(raw))
    array = _read_any(declared, message, {field.name: value for field, value in fields}, payloads)
    if payloads.views:
        array.flags.writeable = False
    return array


def stored_type(declared: ElementType | None, code: int) -> ElementType:
    """The element type to read a tensor stored as `code` in."""
    stored = element_type_from_code(code)
    if declared is ElementType.BFLOAT16 and stored is ElementType.UINT16:
        return declared  # onnx wrote its bfloat16 test data so until 1.17.
    if declared is not None and stored is not declared:
        raise FormatError(f"the declared element type is {declared}, but the tensor holds {stored}")
    return stored


def checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    limits.check("rank", len(dims), "the rank of a tensor")
    shape = tuple(dims)
    if shape and min(shape) < 0:
        raise FormatError(f"the dims {list(shape)} have a negative size")
    return shape


def _read_any(
    declared: ElementType | None, message: TensorProto, fields: dict[str, Any], payloads: Payloads
) -> NDArray[Any]:
    if "segment" in fields:
        raise FormatError("not a whole tensor: it is a sequence or an optional, or has a segment set")
    if not fields:
        raise FormatError("the TensorProto is empty")
    if message.data_type not in BY_CODE and declared is not None:
        raise FormatError(f"not a {declared} tensor: its data_type is {message.data_type}")
    element_type = stored_type(declared, message.data_type)
    shape = checked_shape(message.dims)
    count = math.prod(shape)
    typed_field = _TYPED_FIELD[element_type]
    filled = [name for name, value in fields.items() if name in _PAYLOAD_FIELDS and len(value)]
    if message.data_location == TensorProto.EXTERNAL:
        filled.append("external data")
    if len(filled) > 1:
        raise FormatError(f"the tensor has more than one payload: {' and '.join(filled)}")
    if count and not filled:
        raise FormatError(f"{element_type}{list(shape)} has no payload")
    field = filled[0] if filled else typed_field
    try:
        if field == typed_field:
            return _from_items(fields.get(field, ()), field, element_type, shape)
        if element_type is ElementType.STRING or field not in ("raw_data", "external data"):
            raise FormatError(f"{element_type} belongs in {typed_field}, but the payload is in {field}")
        size = payload_size(element_type, count)
        if field == "raw_data":
            return array_from_bytes(payloads.raw(fields[field], size), element_type, shape)
        return array_from_bytes(payloads.external(message.external_data, size), element_type, shape)
    except FormatError as error:
        raise type(error)(f"{element_type}{list(shape)}: {error}") from None
    except ValueError as error:  # Even an empty array has bounds on its rank and sizes.
        raise FormatError(f"numpy cannot hold the dims {list(shape)}: {error}") from None


def array_from_bytes(data: NDArray[Any], element_type: ElementType, shape: tuple[int, ...]) -> NDArray[Any]:
    if is_packed(element_type):
        return unpack(data, element_type, shape)
    if element_type is ElementType.BOOL and data.max(initial=0) > 1:
        raise FormatError(f"a bool is the byte 0 or 1, not {data.max()}")
    array = data.view(element_type.dtype).reshape(shape)
    return array if np.little_endian else array.byteswap()


def _from_items(items: Any, field: str, element_type: ElementType, shape: tuple[int, ...]) -> NDArray[Any]:
    count = math.prod(shape)
    several_per_item = element_type.bits in (2, 4)
    needed = payload_size(element_type, count) if several_per_item else count << element_type.is_complex
    if len(items) != needed:
        raise FormatError(f"the dims require {needed} items in {field}, but it has {len(items)}")
    if element_type is ElementType.STRING:
        return string_array(items).reshape(shape)
    numbers = numbers_in(items, field)
    if numbers.dtype.kind != "f" and numbers.itemsize != element_type.dtype.itemsize:
        low, high = _item_range(element_type)
        for extreme in (numbers.min(initial=0), numbers.max(initial=0)):
            if not low <= extreme <= high:
                raise FormatError(f"the item {extreme} in {field} is out of range ({low} to {high})")
        numbers = numbers.astype(f"<u{element_type.dtype.itemsize}")
    if element_type.bits == 6:  # Here each item is one element.
        return numbers.view(element_type.dtype).reshape(shape)
    return array_from_bytes(numbers.view(np.uint8), element_type, shape)


def numbers_in(items: Any, field: str) -> NDArray[Any]:
    """The items of one of the typed fields, as a new array."""
    dtype = _FIELD_DTYPES[field]
    if hasattr(items, "__array__"):  # Recent protobuf hands over the whole field at once.
        return np.require(np.asarray(items), dtype, ["WRITEABLE", "C"])
    return np.array(items[:], dtype)


def _item_range(element_type: ElementType) -> tuple[int, int]:
    if element_type is ElementType.BOOL:
        return 0, 1
    if element_type.bits in (2, 4):
        return -128, 255  # A packed byte, which old writers stored signed.
    if element_type.is_integer:
        bounds = np.iinfo(element_type.dtype)
        return bounds.min, bounds.max
    return 0, 2 ** (element_type.bits or 0) - 1  # Narrow floats are stored as their bits.


def string_array(items: Sequence[bytes]) -> NDArray[np.object_]:
    try:
        return np.fromiter(map(bytes.decode, items), object, len(items))
    except UnicodeDecodeError:
        return np.fromiter(map(as_text, items), object, len(items))
