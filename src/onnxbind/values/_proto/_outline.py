"""A serialized value parsed without its large payloads, which stay where they are.

Each such payload is replaced by a ticket from `Payloads`. All else keeps its order and goes to protobuf,
so the message is what protobuf's own parse gives.
"""

from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from onnxbind import limits
from onnxbind._protos import OptionalProto, TensorProto
from onnxbind._util import DELIMITED, Buffer, Field, Source, field_head, parse_message
from onnxbind.errors import FormatError
from onnxbind.typeinfo import TICKET_SIZE, MapInfo, OptionalInfo, Payloads, SequenceInfo, TypeInfo, numbers_in

_MessageT = TypeVar("_MessageT", bound=Message)

LARGE = 1 << 15  # Below this, protobuf's copy costs less than our look at the fields.
_MANY_FIELDS = 256  # More mean a long list of strings or unpacked numbers, which protobuf reads faster.
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_TICKET_HEAD = field_head(_RAW_DATA, TICKET_SIZE)
_VARINT_BATCH = 1 << 17
_FULL_WIDTH_FIELDS = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: ("float_data", (TensorProto.FLOAT, TensorProto.COMPLEX64)),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: ("double_data", (TensorProto.DOUBLE, TensorProto.COMPLEX128)),
    TensorProto.INT64_DATA_FIELD_NUMBER: ("int64_data", (TensorProto.INT64,)),
}


def parse_outline(
    message_type: type[_MessageT], source: Source, payloads: Payloads, info: TypeInfo | None
) -> _MessageT:
    def parsed(counts_values: bool) -> _MessageT:
        reader = _OutlineReader(source, payloads, counts_values)
        return parse_message(
            message_type, reader.message(message_type.DESCRIPTOR, 0, source.size, 0, whole=True)
        )

    if not _may_hold_optionals(info):
        with suppress(FormatError):  # A look into every container explains it better.
            return parsed(counts_values=False)
    return parsed(counts_values=True)


def _may_hold_optionals(info: TypeInfo | None) -> bool:
    while isinstance(info, SequenceInfo | MapInfo):
        info = info.element if isinstance(info, SequenceInfo) else info.value
    return info is None or isinstance(info, OptionalInfo)


class _OutlineReader:
    def __init__(self, source: Source, payloads: Payloads, counts_values: bool) -> None:
        self._counts_values = counts_values  # Of optionals, for which even small containers are entered.
        self._source = source
        self._payloads = payloads
        self._large = 1 if payloads.views else LARGE

    def message(self, descriptor: Any, start: int, end: int, depth: int, *, whole: bool) -> Buffer:
        """The new bytes of the message at `start:end`. It is `whole` if no later field can merge into it."""
        if end - start < self._large and (descriptor is TensorProto.DESCRIPTOR or not self._counts_values):
            return self._source.read(start, end)
        if descriptor is TensorProto.DESCRIPTOR:
            return self._tensor(start, end, whole=whole)
        limits.check("depth", depth, "the nesting depth of a value")
        parts: list[Buffer] = []
        values = 0
        for field in self._source.fields(start, end):
            child = descriptor.fields_by_number.get(field.number) if field.wire_type == DELIMITED else None
            if child is None or child.message_type is None:
                parts.append(self._source.read(field.start, field.end))
                continue
            values += 1
            inner = self.message(
                child.message_type,
                field.payload,
                field.end,
                depth + (descriptor.name != "MapProto"),  # A map and its list of values are one level.
                whole=descriptor.name != "SparseTensorProto",
            )
            parts += (field_head(field.number, len(inner)), inner)
        if values > 1 and descriptor is OptionalProto.DESCRIPTOR:  # Protobuf would merge them into one.
            raise FormatError(f"an optional holds {values} values; this may be a sequence")
        return b"".join(parts)

    def _tensor(self, start: int, end: int, *, whole: bool) -> bytes:
        parts: list[Buffer] = []
        numbers: dict[int, Field] = {}  # The first large packed field, by its place in `parts`.
        for count, field in enumerate(self._source.fields(start, end)):
            if count > _MANY_FIELDS:
                parts.append(self._source.read(field.start, end))
                break
            large = field.wire_type == DELIMITED and field.end - field.payload >= self._large
            if large and field.number == _RAW_DATA:
                parts.append(self._ticket(range(field.payload, field.end)))
            elif large and whole and not numbers and field.number in _FULL_WIDTH_FIELDS:
                numbers[len(parts)] = field
                parts.append(b"")
            else:
                parts.append(self._source.read(field.start, field.end))
        for place, field in numbers.items():
            parts[place] = self._as_raw_data(field, parse_message(TensorProto, b"".join(parts)))
        return b"".join(parts)

    def _as_raw_data(self, field: Field, rest: TensorProto) -> Buffer:
        """A ticket for a typed field that is all of the tensor's payload; else the field as it is."""
        name, data_types = _FULL_WIDTH_FIELDS[field.number]
        if rest.data_type not in data_types or rest.HasField("raw_data") or getattr(rest, name):
            return self._source.read(field.start, field.end)
        if name != "int64_data":  # Packed floats are laid out as `raw_data` is.
            return self._ticket(range(field.payload, field.end))
        return self._ticket(_integers(memoryview(self._source.read(field.payload, field.end))).view(np.uint8))

    def _ticket(self, payload: range | NDArray[np.uint8]) -> bytes:
        return _TICKET_HEAD + self._payloads.ticket_for(payload)


def _integers(varints: memoryview) -> NDArray[np.int64]:
    """Packed varints, through protobuf in batches: it regrows its array, which is slow once large."""
    batches, start = [], 0
    while start < len(varints):
        end = min(start + _VARINT_BATCH, len(varints))
        last = min(end + 10, len(varints))
        while end < last and varints[end - 1] >= 0x80:
            end += 1
        head = field_head(TensorProto.INT64_DATA_FIELD_NUMBER, end - start)
        batches.append(
            numbers_in(parse_message(TensorProto, head + varints[start:end]).int64_data, "int64_data")
        )
        start = end
    return np.concatenate(batches)
