"""Names in a model that are not UTF-8. Runtimes take them, but protobuf cannot copy them in Python."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from onnx import ModelProto

_MessageT = TypeVar("_MessageT", bound=Message)


def has_bad_text(model: ModelProto) -> bool:
    """Whether any name or other text in `model` is not UTF-8."""
    return next(_bad_fields(model), None) is not None


def escape_bad_text(whole: _MessageT) -> _MessageT:
    r"""Spell each byte that is not UTF-8 as `\xNN`, in place. A name is spelt alike wherever it stands."""
    for message, name in list(_bad_fields(whole)):
        value = getattr(message, name)
        if isinstance(value, bytes):
            setattr(message, name, _escaped(value))
        else:
            value[:] = [_escaped(item) for item in value]
    return whole


def _escaped(text: str | bytes) -> str:
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text


def _bad_fields(whole: Message) -> Iterator[tuple[Message, str]]:
    # `ListFields` would copy every tensor's bytes.
    pending = [whole]
    while pending:
        message = pending.pop()
        texts, text_lists, children, child_lists = _fields(message.DESCRIPTOR)
        for name in texts:
            if type(getattr(message, name)) is bytes:
                yield message, name
        for name in text_lists:
            if bytes in map(type, getattr(message, name)[:]):
                yield message, name
        for name in children:
            if message.HasField(name):
                pending.append(getattr(message, name))
        for name in child_lists:
            pending += getattr(message, name)[:]


@cache
def _fields(descriptor: Any) -> tuple[list[str], ...]:
    """The names of a message's single and repeated strings, then of its single and repeated messages."""
    fields = descriptor.fields
    return tuple(
        [field.name for field in fields if field.type == kind and field.has_presence == is_single]
        for kind in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE)
        for is_single in (True, False)
    )
