"""Other valid encodings of a protobuf message, written without the product's own wire code."""

import re

from google.protobuf.descriptor import FieldDescriptor
from hypothesis import strategies as st

_FIXED_WIDTHS = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}
_UNKNOWN_FIELDS = [
    b"\xc0\x3e\x07",
    b"\xc2\x3e\x02hi",
    b"\xc5\x3e1234",
    b"\xc1\x3e12345678",
    b"\xc3\x3e\x08\x01\xc4\x3e",
]


def varint(number, padding=0):
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)] + [0] * padding
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def delimited(number, content, padding=0):
    return varint(number << 3 | 2, padding) + varint(len(content), padding) + content


def _take_varint(data):
    length = next(index for index, byte in enumerate(data) if byte < 0x80) + 1
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(data[:length])), data[length:]


def _split(data):
    while data:
        tag, rest = _take_varint(data)
        if tag & 7 == 2:
            length, rest = _take_varint(rest)
        else:
            length = {1: 8, 5: 4}.get(tag & 7) or len(rest) - len(_take_varint(rest)[1])
        yield tag >> 3, tag & 7, rest[:length]
        data = rest[length:]


def _items(content, field):
    width = _FIXED_WIDTHS.get(field.type)
    return re.findall(b"(?s).{%d}" % width if width else rb"[\x80-\xff]*[\x00-\x7f]", content)


def _is_repeated(field):
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def _spellings(random, field, wire_type, content):
    number, padding = field.number, random.choice([0, 0, 0, 1])
    if field.message_type is not None:
        inner = _reencoded_fields(random, field.message_type, content)
        mergeable = not _is_repeated(field) and field.containing_type.name != "OptionalProto"
        cut = random.randint(0, len(inner))
        parts = [inner[:cut], inner[cut:]] if mergeable and random.random() < 0.3 else [inner]
        return [delimited(number, b"".join(part), padding) for part in parts]
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        overwritten = [b"stale" * 60] if not _is_repeated(field) and random.random() < 0.3 else []
        return [delimited(number, text, padding) for text in [*overwritten, content]]
    if not _is_repeated(field):
        return [varint(number << 3 | wire_type, padding) + content]
    items = _items(content, field) if wire_type == 2 else [content]
    if random.random() < 0.3:
        item_type = {4: 5, 8: 1, None: 0}[_FIXED_WIDTHS.get(field.type)]
        return [varint(number << 3 | item_type) + item for item in items]
    cut = random.choice([0, random.randint(0, len(items))])
    return [delimited(number, b"".join(part), padding) for part in (items[:cut], items[cut:]) if part]


def _reencoded_fields(random, descriptor, data):
    queues = {0: random.sample(_UNKNOWN_FIELDS, random.choice([0, 0, 1]))}
    for number, wire_type, content in _split(data):
        queues.setdefault(number, []).extend(
            _spellings(random, descriptor.fields_by_number[number], wire_type, content)
        )
    order = [number for number, queue in queues.items() for _ in queue]
    if random.random() < 0.7:
        random.shuffle(order)
    return [queues[number].pop(0) for number in order]


def reencoded(random, message):
    """Fields shuffled, split, overwritten, packed or not, with padded numbers and unknown fields."""
    return b"".join(_reencoded_fields(random, message.DESCRIPTOR, message.SerializeToString()))


def encodings(message):
    return st.randoms(use_true_random=True).map(lambda random: reencoded(random, message))
