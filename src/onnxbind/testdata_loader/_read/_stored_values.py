"""Values in a data set's files, not yet read: which type they are read as depends on where they belong.

A file holds one value, or is a bundle: onnxruntime's `inputs.pb` or `outputs.pb`, with messages of its own,
each behind its length.
"""

import io
from abc import ABC, abstractmethod
from functools import cache
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed

from onnxbind import values
from onnxbind._protos import TensorProto
from onnxbind._util import Source, as_text, data_folder, naming
from onnxbind.errors import FormatError, ValidationError
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values import coercer, stored_name

_Field = descriptor_pb2.FieldDescriptorProto
_TEXT, _INT64, _FLOAT, _DOUBLE = _Field.TYPE_BYTES, _Field.TYPE_INT64, _Field.TYPE_FLOAT, _Field.TYPE_DOUBLE

# The fields of its TraditionalMLData message, by number. All but the last two wrap a repeated field 1.
_MAPS = dict(
    enumerate([(key, item) for key in (_TEXT, _INT64) for item in (_TEXT, _INT64, _FLOAT, _DOUBLE)], 1)
)
_VECTORS = {9: _TEXT, 10: _FLOAT, 11: _INT64, 12: _DOUBLE}
_SEQUENCES_OF_MAPS = {13: 3, 14: 7}
_NAME, _TENSOR = 15, 16


@attrs.frozen(eq=False)
class StoredValue(ABC):
    """`label` is what a mapping calls it, `number` its position if it has one, and `path` its file."""

    label: str
    number: int | None
    path: Path

    @abstractmethod
    def name(self, info: TypeInfo | None) -> str:
        """The name that it bears, if it is taken for the kind of `info`."""

    @abstractmethod
    def read(self, info: TypeInfo | None) -> Any:
        """The canonical value, or a `FormatError` that names the file if it is no value of `info`."""


@attrs.frozen(eq=False)
class ValueFile(StoredValue):
    """A `.pb` file that holds one value."""

    def name(self, info: TypeInfo | None) -> str:
        try:
            return stored_name(self.path, info)
        except FormatError:  # Of another kind, or broken, which reading it will tell.
            return ""

    def read(self, info: TypeInfo | None) -> Any:
        return values.load(self.path, info)


@attrs.frozen(eq=False)
class Member(StoredValue):
    """One of several values in a file: a Python object, or a protobuf message."""

    stored_name: str
    content: Any

    def name(self, info: TypeInfo | None) -> str:
        return self.stored_name

    def read(self, info: TypeInfo | None) -> Any:
        with naming(f"{self.path}, {self.label}"):
            try:
                if hasattr(self.content, "DESCRIPTOR"):
                    return values.from_proto(self.content, info, base_dir=data_folder(self.path))
                return coercer(info or values.infer(self.content))(_retyped(self.content, info))
            except ValidationError as error:
                raise FormatError(str(error)) from None


def _retyped(content: Any, info: TypeInfo | None) -> Any:
    """numpy saves bfloat16 and its like as bare bytes, so the declared type must say what they are."""
    if isinstance(content, np.ndarray) and isinstance(info, TensorInfo) and not info.element_type.is_native:
        dtype = info.element_type.dtype
        if content.dtype == np.dtype((np.void, dtype.itemsize)):
            return content.view(dtype)
    return content


def read_bundle(path: Path) -> list[StoredValue]:
    """The values in the file, labelled `inputs.pb[0]` and so on."""
    data = path.read_bytes()
    stream = io.BytesIO(data)
    members: list[StoredValue] = []
    with naming(path):
        Source(data).refuse_lfs_pointer()
        while stream.tell() < len(data):
            index = len(members)
            try:
                name, content = _decode(parse_length_prefixed(_item_class(), stream))
            except FormatError:
                raise
            except (DecodeError, ValueError, OverflowError):
                raise FormatError(
                    f"item {index} is cut short, damaged or not in onnxruntime's all-in-one format"
                ) from None
            members.append(Member(f"{path.name}[{index}]", index, path, name, content))
    return members


def _decode(item: Any) -> tuple[str, Any]:
    fields = {field.number: content for field, content in item.ListFields()}
    name = fields.pop(_NAME, b"").decode(errors="replace")
    if len(fields) != 1:
        raise DecodeError
    ((number, content),) = fields.items()
    if number == _TENSOR:
        tensor = TensorProto.FromString(content)
        return name or (tensor.name if isinstance(tensor.name, str) else ""), tensor
    if number in _VECTORS:
        return name, [as_text(each) for each in content.items]
    return name, _dict(content) if number in _MAPS else [_dict(each) for each in content.items]


def _dict(message: Any) -> dict[Any, Any]:
    result = {as_text(entry.key): as_text(entry.value) for entry in message.items}
    if len(result) != len(message.items):
        raise FormatError("a map in it has a key twice")
    return result


@cache
def _item_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="bundle.proto", syntax="proto2")
    item = file.message_type.add(name="Item")

    def add(message: Any, name: str, number: int, kind: Any, label: int = _Field.LABEL_OPTIONAL) -> None:
        typed = (
            {"type": _Field.TYPE_MESSAGE, "type_name": f".{kind}"}
            if isinstance(kind, str)
            else {"type": kind}
        )
        message.field.add(name=name, number=number, label=label, **typed)

    def add_list(number: int, element: Any) -> None:
        add(file.message_type.add(name=f"List{number}"), "items", 1, element, _Field.LABEL_REPEATED)
        add(item, f"field{number}", number, f"List{number}")

    for number, (key, value) in _MAPS.items():
        entry = file.message_type.add(name=f"Entry{number}")
        add(entry, "key", 1, key)
        add(entry, "value", 2, value)
        add_list(number, entry.name)
    for number, element in _VECTORS.items():
        add_list(number, element)
    for number, map_number in _SEQUENCES_OF_MAPS.items():
        add_list(number, f"List{map_number}")
    add(item, "name", _NAME, _TEXT)
    add(item, "tensor", _TENSOR, _Field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Item"))
