"""Some fields of a protobuf message, read without the protobuf library.

Importing that library takes longer than reading a model's signature. A `Decoded` offers the fields that its
schema names as protobuf's own message would, so the code that reads them takes either. As in protobuf, the
last value of a field counts, a message that comes twice is merged, and a field of another wire type is passed
over. `tools/fuzz.py` checks that the two agree.
"""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from onnxbind._util._text import as_text
from onnxbind._util._wire import DELIMITED, VARINT, Field, Source, read_varint
from onnxbind.errors import FormatError

_DEEPEST = 100  # As in protobuf.
_BITS = {"int32": 32, "int64": 64}
_DEFAULTS = {"int32": 0, "int64": 0, "text": "", "serialized": b""}

_Span: TypeAlias = tuple[int, int]


class FieldRule(NamedTuple):
    """How one field is read. A `serialized` one is a message that stays bytes.

    Of a message's fields that are a `choice`, only the one that came last is set.
    """

    name: str
    kind: "Literal['int32', 'int64', 'text', 'serialized'] | MessageSchema"
    occurs: Literal["single", "repeated", "choice"] = "single"


class MessageSchema:
    """The fields to read, by number. All others are stepped over unread."""

    def __init__(self) -> None:
        self.rules: dict[int, FieldRule] = {}
        self.by_name: dict[str, FieldRule] = {}
        self.skipped = frozenset(range(1, 16))

    def reading(self, rules: dict[int, FieldRule]) -> "MessageSchema":
        """This schema, with these fields too. They come second, because a message may hold its own kind."""
        self.rules |= rules
        self.by_name |= {rule.name: rule for rule in rules.values()}
        self.skipped -= rules.keys()
        return self


class Decoded:
    """A message. Its fields are its attributes, and one that is absent has its default."""

    def __init__(self, schema: MessageSchema) -> None:
        self._schema = schema
        self._choice: str | None = None

    def __getattr__(self, name: str) -> Any:
        rule = self._schema.by_name[name]
        if rule.occurs == "repeated":
            return ()
        return Decoded(rule.kind) if isinstance(rule.kind, MessageSchema) else _DEFAULTS[rule.kind]

    def HasField(self, name: str) -> bool:
        return name in vars(self)

    def WhichOneof(self, _group: str) -> str | None:
        return self._choice


def decode(source: Source, schema: MessageSchema) -> Decoded:
    """The message that is all of `source`. Raises `FormatError` for damage in what is read."""
    return _decode(source, [(0, source.size)], schema, 0)


def _decode(source: Source, spans: Iterable[_Span], schema: MessageSchema, depth: int) -> Decoded:
    if depth > _DEEPEST:
        raise FormatError(f"damaged: messages are nested more than {_DEEPEST} deep")
    message = Decoded(schema)
    found: dict[str, list[Field]] = {}
    for start, end in spans:
        for field in source.fields(start, end, schema.skipped):
            rule = schema.rules.get(field.number)
            if rule is None or field.wire_type != (VARINT if rule.kind in _BITS else DELIMITED):
                continue
            if rule.occurs == "choice" and message._choice != rule.name:
                found.pop(message._choice or "", None)
                message._choice = rule.name
            found.setdefault(rule.name, []).append(field)
    for name, fields in found.items():
        rule = schema.by_name[name]
        if rule.occurs == "repeated":
            setattr(message, name, [_value(source, [field], rule, depth) for field in fields])
        else:
            setattr(message, name, _value(source, fields, rule, depth))
    return message


def _value(source: Source, fields: list[Field], rule: FieldRule, depth: int) -> Any:
    if isinstance(rule.kind, MessageSchema):
        return _decode(source, [(field.payload, field.end) for field in fields], rule.kind, depth + 1)
    if rule.kind == "serialized":
        return b"".join([source.read(field.payload, field.end) for field in fields])
    data = bytes(source.read(fields[-1].payload, fields[-1].end))
    if rule.kind == "text":
        return as_text(data)
    sign = 1 << _BITS[rule.kind] - 1
    return (read_varint(data, 0)[0] + sign) % (2 * sign) - sign
