"""Writing a checkpoint file.

Only the tables pass through the flatbuffers builder. Offsets may point anywhere ahead, so the arrays follow
the tables in the file and are written straight from their own memory.
"""

import os
import struct
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import flatbuffers

from onnxbind._util import atomic_write, file_identity, flush_folder, locked
from onnxbind.errors import FormatError
from onnxbind.training._checkpoint._format import (
    DATA_ID_PREFIX,
    GROUP_NAME,
    IDENTIFIER,
    VERSION,
    BagSlot,
    Contents,
    GroupSlot,
    ModuleSlot,
    OptimizerState,
    Property,
    PropertySlot,
    RootSlot,
    StateSlot,
    TensorSlot,
    data_path,
    pending_data_path,
)
from onnxbind.training._flat import Array
from onnxbind.typeinfo import ElementType
from onnxbind.values import raw_data

# A flatbuffer ends at 2 GiB; the rest is room for the tables.
_MOST_INLINE_BYTES = 1800 << 20


def write_stream(file: BinaryIO, contents: Contents) -> None:
    if _is_too_large(contents):
        raise FormatError("a checkpoint of over 1800 MiB needs external data, which goes to a second file")
    _FileTables(contents, None).write(file)


def write_path(path: Path, contents: Contents, external_data: bool | None) -> None:
    if contents.nominal or not (_is_too_large(contents) if external_data is None else external_data):
        with atomic_write(path, durable=True) as file:
            write_stream(file, contents)
        return
    # Two saves at once could leave one's data to the other.
    with locked(path.parent, purpose=f"{path.name}-"):
        _write_with_data_file(path, contents)


def _write_with_data_file(path: Path, contents: Contents) -> None:
    data_id = DATA_ID_PREFIX + os.urandom(16).hex()
    tables, pending = _FileTables(contents, data_id), pending_data_path(path, data_id)
    old = file_identity(path)
    try:
        with atomic_write(path, durable=True) as file:
            with atomic_write(pending, durable=True) as data:
                tables.write_external(data)
                data.write(data_id.encode())
            tables.write(file)
    except BaseException as error:
        if file_identity(path) == old:  # Once the new checkpoint is in place, it needs this data.
            with suppress(OSError):
                pending.unlink()
        if isinstance(error, OSError) and error.filename == str(pending):
            error.filename = str(path)
        raise
    os.replace(pending, data_path(path))
    flush_folder(path.parent)


def _is_too_large(contents: Contents) -> bool:
    arrays = [*contents.trainable.values(), *contents.frozen.values()]
    if contents.optimizer is not None:
        arrays += [moment for moments in contents.optimizer.moments.values() for moment in moments]
    return not contents.nominal and sum(array.nbytes for array in arrays) > _MOST_INLINE_BYTES


def _write_padded(file: BinaryIO, payload: Array) -> None:
    file.write(payload.data)
    file.write(bytes(-payload.size % 4))


class _FileTables:
    """The tables of one checkpoint, and the payloads that they point to."""

    def __init__(self, contents: Contents, data_id: str | None) -> None:
        self._builder = flatbuffers.Builder(1024)
        self._data_id = data_id
        self._payloads: list[Array] = []
        self._payload_bytes = 0
        self._builder.Finish(self._root(contents), IDENTIFIER)

    def write(self, file: BinaryIO) -> None:
        file.write(self._builder.Output())
        if self._data_id is None:
            for payload in self._payloads:
                file.write(struct.pack("<I", payload.size))
                _write_padded(file, payload)

    def write_external(self, file: BinaryIO) -> None:
        for payload in self._payloads:
            _write_padded(file, payload)

    def _root(self, contents: Contents) -> int:
        trainable = self._tensors(contents.trainable.items(), contents.nominal)
        frozen = self._tensors(contents.frozen.items(), contents.nominal)
        self._start(len(ModuleSlot), {ModuleSlot.TRAINABLE: trainable, ModuleSlot.FROZEN: frozen})
        self._builder.PrependBoolSlot(ModuleSlot.NOMINAL, contents.nominal, False)
        self._builder.PrependBoolSlot(ModuleSlot.EXTERNAL, self._data_id is not None, False)
        fields: dict[int, int] = {RootSlot.MODULE: self._end()}
        if contents.optimizer is not None:
            fields[RootSlot.GROUPS] = self._vector([self._group(contents.optimizer)])
        if contents.properties:
            fields[RootSlot.PROPERTIES] = self._bag(contents.properties)
        self._start(len(RootSlot), fields)
        self._builder.PrependInt32Slot(RootSlot.VERSION, VERSION, 0)
        return self._end()

    def _group(self, optimizer: OptimizerState) -> int:
        states = []
        for name, moments in optimizer.moments.items():
            tensors = self._tensors((f"momentum{index}", moment) for index, moment in enumerate(moments))
            self._start(len(StateSlot), {StateSlot.NAME: self._text(name), StateSlot.MOMENTS: tensors})
            states.append(self._end())
        self._start(
            len(GroupSlot), {GroupSlot.NAME: self._text(GROUP_NAME), GroupSlot.STATES: self._vector(states)}
        )
        self._builder.PrependInt64Slot(GroupSlot.STEP, optimizer.step, 0)
        self._builder.PrependFloat32Slot(GroupSlot.INITIAL_RATE, optimizer.initial_learning_rate, 0.0)
        return self._end()

    def _bag(self, properties: Mapping[str, Property]) -> int:
        fields: dict[int, int] = {}
        for slot, kind in ((BagSlot.INTS, int), (BagSlot.FLOATS, float), (BagSlot.STRINGS, str)):
            chosen = [(name, value) for name, value in properties.items() if isinstance(value, kind)]
            fields[slot] = self._vector([self._property(name, value) for name, value in chosen])
        self._start(len(BagSlot), fields)
        return self._end()

    def _property(self, name: str, value: Property) -> int:
        fields: dict[int, int] = {PropertySlot.NAME: self._text(name)}
        if isinstance(value, str):
            fields[PropertySlot.VALUE] = self._text(value)
        self._start(len(PropertySlot), fields)
        if isinstance(value, int):
            self._builder.PrependInt64Slot(PropertySlot.VALUE, value, 0)
        elif isinstance(value, float):  # With no default, so that -0.0 is stored.
            self._builder.PrependFloat32Slot(PropertySlot.VALUE, value, None)
        return self._end()

    def _tensors(self, arrays: Iterable[tuple[str, Array]], nominal: bool = False) -> int:
        return self._vector([self._tensor(name, array, nominal) for name, array in arrays])

    def _tensor(self, name: str, array: Array, nominal: bool) -> int:
        builder, element_type = self._builder, ElementType.from_dtype(array.dtype)
        shape = () if nominal else array.shape
        builder.StartVector(8, len(shape), 8)
        for size in reversed(shape):
            builder.PrependInt64(size)
        fields: dict[int, int] = {TensorSlot.DIMS: builder.EndVector(), TensorSlot.NAME: self._text(name)}
        payload = None
        if element_type is ElementType.STRING:
            fields[TensorSlot.STRINGS] = self._vector([] if nominal else [*map(self._text, array.ravel())])
        elif nominal or not array.size:
            fields[TensorSlot.RAW] = builder.CreateByteVector(b"")
        else:
            payload = raw_data(array, element_type)
            if self._data_id is not None:
                fields[TensorSlot.DOC] = builder.CreateSharedString(self._data_id)
        self._start(len(TensorSlot), fields)
        builder.PrependInt32Slot(TensorSlot.TYPE, element_type.code, 0)
        if payload is not None:
            self._point_to(payload)
        return self._end()

    def _point_to(self, payload: Array) -> None:
        builder = self._builder
        if self._data_id is None:
            builder.Prep(4, 0)
            # The builder counts from the end of the tables, which is where the payloads begin.
            builder.PrependUint32(4 + builder.Offset() + self._payload_bytes)
            builder.Slot(TensorSlot.RAW)
            self._payload_bytes += 4
        else:
            builder.PrependInt64Slot(TensorSlot.OFFSET, self._payload_bytes, -1)
        self._payloads.append(payload)
        self._payload_bytes += payload.size + -payload.size % 4

    def _start(self, slots: int, offsets: Mapping[int, int]) -> None:
        self._builder.StartObject(slots)
        for slot, offset in offsets.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, offset, 0)

    def _end(self) -> int:
        return int(self._builder.EndObject())

    def _text(self, text: str | bytes) -> int:
        return int(self._builder.CreateString(text))

    def _vector(self, offsets: Sequence[int]) -> int:
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())
