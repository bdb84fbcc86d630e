"""Replacing a file that holds one message, and the external data that goes with it, atomically."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from onnx import StringStringEntryProto, TensorProto

from onnxbind._util import StrPath, atomic_write
from onnxbind.values._proto._payloads import mapped

Chunks: TypeAlias = list[bytes | memoryview]
# Offered a tensor's bytes. If it keeps them, it returns the serialized `TensorProto` fields that say where.
Spill: TypeAlias = Callable[[bytes | memoryview], bytes | None]

_PAGE = 4096  # Lets a reader map each tensor.
SMALLEST_EXTERNAL = 1024  # Shape inference reads small tensors, and cannot follow them into a file.
_SEARCHED_HEAD = 1 << 15
_DATA_LOCATION = re.compile(
    rb"\x0a\x08location\x12[\x80-\xff]?[\x00-\x7f](.{1,255}?\.[0-9a-f]{12}\.data)\x6a"
)


def write_message(path: StrPath, chunks: Iterable[bytes | memoryview]) -> None:
    # A search of all of a large file would cost as much as writing it.
    stale = _own_data_file(Path(path), _SEARCHED_HEAD)
    _write(path, chunks)
    _remove(stale)


def write_with_external_data(path: StrPath, encode: Callable[[Spill], Chunks]) -> None:
    """Write the message that `encode` gives, and beside it the payloads that it spills."""
    target = Path(path)
    stale = _own_data_file(target, None)
    # A new name each time: until the message is replaced, the old one still finds its own data.
    data_path = target.with_name(f"{target.name}.{os.urandom(6).hex()}.data")
    try:
        with atomic_write(data_path) as file:
            chunks = encode(lambda payload: _spill(file, data_path.name, payload))
            is_used = file.tell() > 0
        _write(path, chunks)
    except Exception:
        _remove(data_path)
        raise
    _remove(stale)
    if not is_used:
        _remove(data_path)


def _write(path: StrPath, chunks: Iterable[bytes | memoryview]) -> None:
    with atomic_write(path) as file:
        file.writelines(chunks)


def _spill(file: BinaryIO, location: str, payload: bytes | memoryview) -> bytes | None:
    if len(payload) < SMALLEST_EXTERNAL:
        return None
    file.write(bytes(-file.tell() % _PAGE))
    settings = {"location": location, "offset": file.tell(), "length": len(payload)}
    file.write(payload)
    entries = [StringStringEntryProto(key=key, value=str(setting)) for key, setting in settings.items()]
    return TensorProto(external_data=entries, data_location=TensorProto.EXTERNAL).SerializeToString()


def _own_data_file(target: Path, searched: int | None) -> Path | None:
    """The data file that we wrote for the message now at `target`. One that it does not name is not ours."""
    try:
        if not target.is_file():
            return None
        with open(target, "rb") as file:
            content = mapped(file)[:searched]
    except OSError:
        return None
    named = (found[1] for found in _DATA_LOCATION.finditer(content))
    own = next((name for name in map(os.fsdecode, named) if name.rsplit(".", 2)[0] == target.name), None)
    return None if own is None else target.with_name(own)


def _remove(data_path: Path | None) -> None:
    if data_path is not None:
        with suppress(OSError):  # Windows keeps a file that is still mapped.
            data_path.unlink()
