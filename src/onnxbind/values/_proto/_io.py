"""Values to and from messages, bytes and `.pb` files, which are replaced together with their data."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxbind._protos import MapProto, OptionalProto, SequenceProto, StringStringEntryProto, TensorProto
from onnxbind._util import (
    MESSAGE_LIMIT,
    Buffer,
    Source,
    StrPath,
    atomic_write,
    data_folder,
    naming,
    open_source,
    parse_message,
    read_whole,
)
from onnxbind.errors import FormatError, ValidationError
from onnxbind.typeinfo import (
    BY_CODE,
    PLAIN_DTYPES,
    MapInfo,
    OptionalInfo,
    Payloads,
    SequenceInfo,
    TensorInfo,
    TypeInfo,
    mapped,
)
from onnxbind.values._infer import infer
from onnxbind.values._proto._decode import KINDS, Kind, decoder, from_proto, kind_of
from onnxbind.values._proto._encode import SMALLEST_EXTERNAL, Chunks, Spill, encoder, size_of, tensor_head
from onnxbind.values._proto._outline import LARGE, parse_outline

_PLAIN_TYPES = {dtype: BY_CODE[code] for code, dtype in PLAIN_DTYPES.items()}

_PAGE = 4096  # Lets a reader map each tensor.
_SEARCHED_HEAD = 1 << 15
_DATA_LOCATION = re.compile(
    rb"\x0a\x08location\x12[\x80-\xff]?[\x00-\x7f](.{1,255}?\.[0-9a-f]{12}\.data)\x6a"
)


def to_proto(value: Any, info: TypeInfo | None = None, *, name: str = "") -> Any:
    """A canonical value as the ONNX message of its kind; the inverse of `from_proto`.

    Kind and element type must be those of `info`, or a `ValidationError` says where they are not; the shape
    is not checked. Without `info`, the type is inferred.
    """
    if type(info) is TensorInfo or (info is None and type(value) is np.ndarray):
        return TensorProto.FromString(dumps(value, info, name=name))
    info = infer(value) if info is None else info
    return parse_message(kind_of(info).message_type, dumps(value, info, name=name))


def dumps(value: Any, info: TypeInfo | None = None, *, name: str = "") -> bytes:
    """The bytes of `to_proto(value, info)`. Raises `FormatError` past protobuf's 2 GiB: use `save`."""
    if type(value) is np.ndarray and value.nbytes < LARGE:
        element_type = _PLAIN_TYPES.get(value.dtype)
        if element_type and (
            info is None or (type(info) is TensorInfo and info.element_type is element_type)
        ):
            return tensor_head(value.shape, element_type, name) + value.tobytes()
    chunks = encoder(infer(value) if info is None else info)(value, name, None)
    return b"".join(_within_limit(chunks, "; save() can write it, with external data"))


def save(
    path: StrPath, value: Any, info: TypeInfo | None = None, *, name: str = "", external_data: bool = False
) -> None:
    """Write a value to a `.pb` file, atomically and straight from its arrays.

    Past protobuf's 2 GiB limit, or with `external_data`, tensors of 1 kB or more go to a second file
    beside it, named `<file name>.<random>.data`.
    """
    encode = encoder(infer(value) if info is None else info)
    if not external_data and size_of(chunks := encode(value, name, None)) <= MESSAGE_LIMIT:
        write_message(path, chunks)
    else:
        remedy = ", and strings cannot be stored as external data"
        write_with_external_data(path, lambda spill: _within_limit(encode(value, name, spill), remedy))


def loads(
    data: Buffer, info: TypeInfo | None = None, *, copy: bool = True, base_dir: StrPath | None = None
) -> Any:
    """The value in a serialized message; the inverse of `dumps`. Raises `FormatError`.

    The arrays are new and writable. With `copy=False` they are read-only, and views of `data` where its
    bytes are the array's. Without `info`, bytes that fit more than one kind of message are refused.
    """
    if type(info) is TensorInfo and copy and type(data) is bytes and len(data) < LARGE:
        with suppress(FormatError):  # The long way explains it better.
            return from_proto(parse_message(TensorProto, data), info, base_dir=base_dir)
    source = Source(data)
    return _read(source, info, Payloads(source, base_dir, views=not copy))


def load(path: StrPath, info: TypeInfo | None = None, *, mmap: bool = False) -> Any:
    """The value in a `.pb` file, with any external data beside it. Raises a `FormatError` that names it.

    The arrays are new and writable. With `mmap`, they are read-only, and views of the file where its bytes
    are the array's: the file must not be changed in place while they are in use.
    """

    def read() -> Any:
        with naming(path), open_source(path) as opened:
            source = Source(mapped(opened.file)) if mmap and opened.file else opened
            return _read(source, info, Payloads(source, data_folder(path), views=mmap))

    return read_whole(path, read)


def stored_name(path: StrPath, info: TypeInfo | None = None) -> str:
    """The name that the value in a file carries; given `info`, large payloads are not read."""
    if info is None:
        return load_guessing(path)[0]
    with naming(path), open_source(path) as source:
        source.refuse_lfs_pointer()
        return _name_in(parse_outline(kind_of(info).message_type, source, Payloads(source), info))


def load_guessing(path: StrPath) -> tuple[str, Any, TypeInfo | None]:
    """The name, value and type in a file, as the first kind of message that it can be."""

    def read() -> tuple[Kind, Any, Any]:
        with naming(path), open_source(path) as source:
            return next(_readings(source, Payloads(source, data_folder(path))))

    _, message, value = read_whole(path, read)
    return _name_in(message), value, _stored_type(message, value)


def _stored_type(message: Any, value: Any) -> TypeInfo | None:
    try:
        return _with_stored_widths(infer(value), message)
    except ValidationError:
        return None


def _with_stored_widths(info: TypeInfo, message: Any) -> TypeInfo:
    """A map's keys and scalars are plain Python, so their element types are taken from the message."""
    match info:
        case OptionalInfo(element):
            return OptionalInfo(_with_stored_widths(element, message))
        case _ if isinstance(message, OptionalProto):
            return _with_stored_widths(info, _first_present(message))
        case MapInfo(_, value) if isinstance(message, MapProto):
            return MapInfo(message.key_type, _with_stored_widths(value, _first_present(message.values)))
        case SequenceInfo(element) if isinstance(message, SequenceProto):
            return SequenceInfo(_with_stored_widths(element, _first_present(message)))
        case TensorInfo(_, shape) if isinstance(message, TensorProto):
            return TensorInfo(message.data_type, shape)
        case _:
            return info


def _first_present(container: SequenceProto | OptionalProto) -> Any:
    """The first message in a sequence or an optional that is not an absent optional, or None."""
    for field, held in container.ListFields():
        if field.message_type:
            for item in [held] if isinstance(container, OptionalProto) else held:
                if not isinstance(item, OptionalProto) or _first_present(item) is not None:
                    return item
    return None


def _name_in(message: Any) -> str:
    name = message.name if hasattr(message, "name") else message.values.name
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _read(source: Source, info: TypeInfo | None, payloads: Payloads) -> Any:
    if info is not None:
        return _read_as(kind_of(info), info, source, payloads)[1]
    readings = _readings(source, payloads)
    kind, _, value = next(readings)
    if kind is not KINDS[TensorInfo] and (other := next(readings, None)):
        raise FormatError(f"ambiguous: it reads as {kind.name} and as {other[0].name}; declare its type")
    return value


def _read_as(kind: Kind, info: TypeInfo | None, source: Source, payloads: Payloads) -> tuple[Any, Any]:
    source.refuse_lfs_pointer()
    if source.size == 0 and not isinstance(info, OptionalInfo):
        raise FormatError("it is empty: there are no bytes")
    message = parse_outline(kind.message_type, source, payloads, info)
    return message, decoder(info, kind)(message, payloads)


def _readings(source: Source, payloads: Payloads) -> Iterator[tuple[Kind, Any, Any]]:
    """Each kind that the bytes are a valid message of, with that message and its value."""
    reasons: dict[str, str] = {}
    for kind in KINDS.values():
        try:
            message, value = _read_as(kind, None, source, payloads)
        except FormatError as error:
            reasons[kind.name] = str(error)
        else:
            yield kind, message, value
    if len(reasons) == len(KINDS):
        as_tensor, as_sequence = reasons["tensor"], reasons["sequence"]
        other = "" if as_sequence == as_tensor else f"; as a sequence: {as_sequence}"
        raise FormatError(f"not an ONNX value of any kind; as a tensor: {as_tensor}{other}")


def _within_limit(chunks: Chunks, remedy: str) -> Chunks:
    if (size := size_of(chunks)) > MESSAGE_LIMIT:
        raise FormatError(f"the value takes {size} bytes, past protobuf's 2 GiB limit{remedy}")
    return chunks


def write_message(path: StrPath, chunks: Iterable[bytes | memoryview], keep: Collection[Path] = ()) -> None:
    # A search of all of a large file would cost as much as writing it.
    stale = _own_data_file(Path(path), _SEARCHED_HEAD, keep)
    _write(path, chunks)
    _remove(stale)


def write_with_external_data(
    path: StrPath, encode: Callable[[Spill], Chunks], keep: Collection[Path] = ()
) -> None:
    """Write the message that `encode` gives, and beside it the payloads that it spills.

    The data file of the message that it replaces is removed, unless it is one to `keep`.
    """
    target = Path(path)
    stale = _own_data_file(target, None, keep)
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


def _own_data_file(target: Path, searched: int | None, keep: Collection[Path]) -> Path | None:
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
    if own is None or os.path.realpath(target.with_name(own)) in map(os.path.realpath, keep):
        return None
    return target.with_name(own)


def _remove(data_path: Path | None) -> None:
    if data_path is not None:
        with suppress(OSError):  # Windows keeps a file that is still mapped.
            data_path.unlink()
