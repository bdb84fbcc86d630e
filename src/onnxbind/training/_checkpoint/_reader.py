"""Reading a checkpoint file. Every size is checked against the file before anything is allocated.

The tables are read here because the flatbuffers package checks no bounds, and needs the whole file in memory.
"""

import math
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind import limits
from onnxbind._util import Source, data_folder, find_data_file, naming, open_source, read_whole, shortened
from onnxbind.errors import FormatError
from onnxbind.training._checkpoint._format import (
    DATA_ID_PREFIX,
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
from onnxbind.typeinfo import ElementType, array_from_bytes, payload_size, string_array

_DATA_ID = re.compile(f"{DATA_ID_PREFIX}[0-9a-f]{{32}}")


class CheckedSource:
    """Checks every read against the size of the file.

    Many offsets may point at one large item, so the total that may be read is bounded too.
    """

    def __init__(self, source: Source) -> None:
        source.refuse_lfs_pointer()
        self._source = source
        self.size = source.size
        # Writers share vtables and names, so sound files are read more than once over.
        self._budget = 4 * self.size + (1 << 20)

    def require(self, position: int, length: int) -> None:
        if position < 0 or position + length > self.size:
            raise FormatError(
                f"the file is cut short or damaged: it has {self.size} bytes, "
                f"but refers to {length} at offset {position}"
            )

    def _spend(self, position: int, length: int) -> None:
        self.require(position, length)
        self._budget -= length
        if self._budget < 0:
            raise FormatError("the file is damaged: it refers to the same bytes again and again")

    def read(self, position: int, length: int) -> bytes:
        self._spend(position, length)
        return bytes(self._source.read(position, position + length))

    def array(self, position: int, length: int) -> NDArray[np.uint8]:
        """Like `read`, but straight into a new array."""
        self._spend(position, length)
        data = np.empty(length, np.uint8)
        self._source.read_into(data.data, position)
        return data

    def scalar(self, position: int, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(position, struct.calcsize(f"<{code}")))[0]

    def follow(self, position: int) -> int:
        """Where the offset that is stored at `position` points."""
        offset: int = self.scalar(position, "I")
        if offset == 0 or (position + offset) % 4:
            raise FormatError(f"the file is damaged: the offset at byte {position} points at no item")
        return position + offset

    def string(self, position: int) -> bytes:
        data = self.read(position + 4, self.scalar(position, "I") + 1)
        if data[-1]:
            raise FormatError(f"the file is damaged: the string at byte {position} has no end")
        return data[:-1]


class Table:
    """One table, whose fields are asked for by slot."""

    _MOST_SLOTS = 8  # More than any table of a checkpoint has.

    def __init__(self, source: CheckedSource, position: int) -> None:
        self.source = source
        self._position = position
        vtable = position - source.scalar(position, "i")
        vtable_size, self._size = struct.unpack("<HH", source.read(vtable, 4))
        if vtable % 2 or vtable_size % 2 or vtable_size < 4:
            raise FormatError(f"the file is damaged: the table at byte {position} has no layout")
        source.require(vtable, vtable_size)
        source.require(position, self._size)
        slots = min(vtable_size // 2 - 2, self._MOST_SLOTS)
        self._fields: tuple[int, ...] = struct.unpack(f"<{slots}H", source.read(vtable + 4, 2 * slots))

    def _field(self, slot: int, size: int) -> int | None:
        offset = self._fields[slot] if slot < len(self._fields) else 0
        if offset and not 4 <= offset <= self._size - size:
            raise FormatError(f"the file is damaged: a field lies outside the table at byte {self._position}")
        return self._position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._field(slot, 4)
        return None if position is None else self.source.follow(position)

    def scalar(self, slot: int, code: str, default: float = 0) -> Any:
        """The number in `slot`; `code` is its type, as `struct` spells it."""
        position = self._field(slot, struct.calcsize(f"<{code}"))
        return default if position is None else self.source.scalar(position, code)

    def text(self, slot: int) -> str | None:
        position = self._target(slot)
        try:
            return None if position is None else self.source.string(position).decode()
        except UnicodeDecodeError:
            raise FormatError(f"the file is damaged: the text at byte {position} is not UTF-8") from None

    def table(self, slot: int) -> "Table | None":
        position = self._target(slot)
        return None if position is None else Table(self.source, position)

    def vector(self, slot: int, item_size: int) -> tuple[int, int]:
        """Where the items of a vector start, and how many there are."""
        position = self._target(slot)
        if position is None:
            return 0, 0
        count = self.source.scalar(position, "I")
        self.source.require(position + 4, count * item_size)
        return position + 4, count

    def tables(self, slot: int) -> Iterator["Table"]:
        return (Table(self.source, position) for position in self._items(slot))

    def strings(self, slot: int) -> Iterator[bytes]:
        return map(self.source.string, self._items(slot))

    def _items(self, slot: int) -> Iterator[int]:
        start, count = self.vector(slot, 4)
        return (self.source.follow(start + 4 * index) for index in range(count))


def read_bytes(data: bytes | bytearray | memoryview) -> Contents:
    with _CheckpointReader(Source(data), None) as reader:
        return reader.contents()


def read_path(path: Path) -> Contents:
    with naming(path):
        if path.is_dir():
            raise FormatError(_describe_folder(path))
        return read_whole(path, lambda: _read_file(path))


def read_properties(path: Path) -> dict[str, Property]:
    """The properties alone, which is quick however large the arrays are."""
    with naming(path):
        if path.is_dir():
            raise FormatError(_describe_folder(path))
        with open_source(path) as source:
            return _properties(_root(CheckedSource(source)).table(RootSlot.PROPERTIES))


def _read_file(path: Path) -> Contents:
    with open_source(path) as source, _CheckpointReader(source, path) as reader:
        return reader.contents()


def _describe_folder(folder: Path) -> str:
    if any(folder.glob("*.pbseq")):
        return (
            "this folder of .pbseq files is the checkpoint format of early onnxruntime-training releases, "
            "which is not supported; export its model with that release and generate artifacts from it"
        )
    hint = "; the file 'checkpoint' in it may be one" if (folder / "checkpoint").is_file() else ""
    return f"a folder is not a checkpoint{hint}"


def _root(source: CheckedSource) -> Table:
    head = source.read(0, min(source.size, 8))
    if not head:
        raise FormatError("not a checkpoint: it is empty")
    if head[4:8] != IDENTIFIER:
        raise FormatError(f"not a checkpoint: it lacks the identifier {IDENTIFIER.decode()}")
    if source.size % 4:
        raise FormatError(f"the file is cut short or damaged: {source.size} bytes is not a multiple of 4")
    root = Table(source, source.follow(0))
    version = root.scalar(RootSlot.VERSION, "i")
    if version != VERSION:
        remedy = "; a newer onnxbind may read it" if version > VERSION else ""
        raise FormatError(f"checkpoint format version {version} is not supported, only {VERSION}{remedy}")
    return root


def _named(tables: Iterator[Table], kind: str, taken: set[str]) -> Iterator[tuple[str, Table]]:
    """Tables with their names, which every kind keeps in its first slot."""
    for table in tables:
        name = table.text(0)
        if name is None:
            raise FormatError(f"a {kind} has no name")
        if name in taken:
            raise FormatError(f"{kind} {shortened(name)!r} occurs twice")
        taken.add(name)
        yield name, table


def _properties(bag: Table | None) -> dict[str, Property]:
    properties: dict[str, Property] = {}
    if bag is not None:
        taken: set[str] = set()
        for name, table in _named(bag.tables(BagSlot.INTS), "property", taken):
            properties[name] = table.scalar(PropertySlot.VALUE, "q")
        for name, table in _named(bag.tables(BagSlot.FLOATS), "property", taken):
            properties[name] = table.scalar(PropertySlot.VALUE, "f", 0.0)
        for name, table in _named(bag.tables(BagSlot.STRINGS), "property", taken):
            properties[name] = table.text(PropertySlot.VALUE) or ""
    return properties


def _element_type(tensor: Table) -> ElementType:
    code = tensor.scalar(TensorSlot.TYPE, "i")
    try:
        return ElementType(code)
    except ValueError:
        raise FormatError(f"{code} is not an element type") from None


def _shape(tensor: Table) -> tuple[int, ...]:
    start, rank = tensor.vector(TensorSlot.DIMS, 8)
    limits.check("rank", rank, "its rank")
    shape = struct.unpack(f"<{rank}q", tensor.source.read(start, 8 * rank))
    # numpy refuses sizes whose product overflows even when another size is 0.
    if rank > 64 or any(size < 0 for size in shape) or math.prod(filter(None, shape)) > sys.maxsize >> 5:
        raise FormatError(f"{shortened(str(list(shape)))} is not a possible shape")
    return shape


def _string_tensor(tensor: Table, shape: tuple[int, ...]) -> Array:
    _, count = tensor.vector(TensorSlot.STRINGS, 4)
    if count != math.prod(shape):
        raise FormatError(f"shape {list(shape)} needs {math.prod(shape)} strings, but there are {count}")
    return string_array(list(tensor.strings(TensorSlot.STRINGS))).reshape(shape)


class _CheckpointReader(ExitStack):
    def __init__(self, source: Source, path: Path | None) -> None:
        super().__init__()
        self._source = CheckedSource(source)
        self._path = path
        self._data: CheckedSource | None = None

    def contents(self) -> Contents:
        root = _root(self._source)
        module = root.table(RootSlot.MODULE)
        if module is None:
            raise FormatError("the file is damaged: it has no table of parameters")
        nominal = bool(module.scalar(ModuleSlot.NOMINAL, "B"))
        taken: set[str] = set()
        trainable = self._tensors(_named(module.tables(ModuleSlot.TRAINABLE), "parameter", taken), nominal)
        frozen = self._tensors(_named(module.tables(ModuleSlot.FROZEN), "parameter", taken), nominal)
        return Contents(
            trainable=trainable,
            frozen=frozen,
            nominal=nominal,
            optimizer=self._optimizer(root, trainable, nominal),
            properties=_properties(root.table(RootSlot.PROPERTIES)),
        )

    def _optimizer(self, root: Table, trainable: dict[str, Array], nominal: bool) -> OptimizerState | None:
        _, groups = root.vector(RootSlot.GROUPS, 4)
        if groups > 1:
            raise FormatError(f"there are {groups} optimizer groups, but only one is supported")
        if not groups:
            return None
        [(_, group)] = _named(root.tables(RootSlot.GROUPS), "optimizer group", set())
        step = group.scalar(GroupSlot.STEP, "q")
        if step < 0:
            raise FormatError(f"the optimizer's step count is {step}")
        moments = {}
        for name, state in _named(group.tables(GroupSlot.STATES), "optimizer state", set()):
            with naming(f"optimizer state of {shortened(name)!r}"):
                if name not in trainable:
                    raise FormatError("there is no such trainable parameter")
                moments[name] = self._moments(state, None if nominal else trainable[name].shape)
        return OptimizerState(step, group.scalar(GroupSlot.INITIAL_RATE, "f", 0.0), moments)

    def _moments(self, state: Table, shape: tuple[int, ...] | None) -> list[Array]:
        found = self._tensors(_named(state.tables(StateSlot.MOMENTS), "moment", set()), nominal=False)
        names = [f"momentum{index}" for index in range(len(found))]
        if found.keys() != set(names):
            raise FormatError(f"its moments are named {shortened(str(list(found)))}")
        for name, moment in found.items():
            if shape is not None and moment.shape != shape:
                raise FormatError(f"{name} has shape {list(moment.shape)}, but the parameter {list(shape)}")
        return [found[name] for name in names]

    def _tensors(self, tables: Iterator[tuple[str, Table]], nominal: bool) -> dict[str, Array]:
        arrays = {}
        for name, table in tables:
            with naming(f"tensor {shortened(name)!r}"):
                arrays[name] = self._tensor(table, nominal)
        return arrays

    def _tensor(self, tensor: Table, nominal: bool) -> Array:
        element_type, shape, doc = _element_type(tensor), _shape(tensor), tensor.text(TensorSlot.DOC)
        source = self._source
        start, stored = tensor.vector(TensorSlot.RAW, 1)
        if nominal:
            return np.empty(0, element_type.dtype)
        if element_type.bits is None:
            return _string_tensor(tensor, shape)
        size = payload_size(element_type, math.prod(shape))
        if not stored and (offset := tensor.scalar(TensorSlot.OFFSET, "q", -1)) >= 0:
            source, start = self._external_data(doc or ""), offset
            if start + size > source.size:
                raise FormatError(f"its {size} bytes at {start} lie past the end of the external data file")
        elif stored != size:
            raise FormatError(f"{element_type}{list(shape)} needs {size} bytes, but there are {stored}")
        return array_from_bytes(source.array(start, size), element_type, shape)

    def _external_data(self, doc: str) -> CheckedSource:
        if self._data is None:
            if self._path is None:
                raise FormatError("its data is in a file beside the checkpoint, so load that by its path")
            self._data = self._open_data(self._path, doc if _DATA_ID.fullmatch(doc) else None)
        return self._data

    def _open_data(self, checkpoint: Path, data_id: str | None) -> CheckedSource:
        path = data_path(checkpoint)
        data = None
        if data_id is not None:
            data = self._open_if_present(pending_data_path(checkpoint, data_id))
        if data is None:
            data = self._open_if_present(path)
        if data is None:
            raise FormatError(f"its external data file {path.name!r} is missing")
        if data_id is not None:
            end = data_id.encode()
            if data.size < len(end) or data.read(data.size - len(end), len(end)) != end:
                raise FormatError(f"the external data file {path.name!r} is cut short, or from another save")
        return data

    def _open_if_present(self, path: Path) -> CheckedSource | None:
        if not path.is_file():
            return None
        try:
            return CheckedSource(
                self.enter_context(open_source(find_data_file(data_folder(self._path or path), path.name)))
            )
        except FileNotFoundError:  # A save has just renamed it.
            return None
