"""Protobuf's wire format, as far as is needed to step over large fields without reading them."""

import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, TypeAlias, TypeVar

from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from google.protobuf.message import Message

Buffer: TypeAlias = bytes | bytearray | memoryview
_MessageT = TypeVar("_MessageT", bound="Message")

MESSAGE_LIMIT = 2**31 - 1
VARINT, FIXED64, DELIMITED, GROUP_START, GROUP_END, FIXED32 = range(6)

_FIXED_LENGTHS = {FIXED64: 8, FIXED32: 4}
_LONGEST_HEAD = 20  # A tag and a length, each padded to ten bytes.
_GROUP_DEPTH = 100  # As in protobuf.
_FIRST_WINDOW, _LARGEST_WINDOW = 512, 1 << 18
_FIRST_FIELD_TAG = 1 << 3 | DELIMITED
_GUESS_SPAN = 1024
_LFS_POINTER = b"version https://git-lfs"
_ORT_FORMAT = b"ORTM"
_MODEL_START = b"\x08"  # The tag of `ir_version`, which writers put first.
_HEAD_SIZE = 256
# How the files start that people take for an ONNX model.
_OTHER_FORMATS = {
    rb"\s*(#[^\n]*\n\s*)*(ir_version|producer_name|opset_import|graph)\s*[:{]": (
        "it is in protobuf's text format; convert it with"
        " onnx.save(onnx.load(FILE, format='textproto'), 'model.onnx')"
    ),
    rb"\s*<\s*(ir_version|opset_import|producer_name)\s*:": (
        "it is in ONNX's text syntax; convert it with"
        " onnx.save(onnx.load(FILE, format='onnxtxt'), 'model.onnx')"
    ),
    rb'\s*\{\s*"': (
        "it is JSON text; if it holds a model, convert it with"
        " onnx.save(onnx.load(FILE, format='json'), 'model.onnx')"
    ),
    rb"(?i)\s*<(!doctype|html|\?xml)": "it is HTML or XML text, such as a page saved in place of a download",
    rb"PK\x03\x04": "it is a zip archive, as PyTorch's and Keras's own files are; unpack it or export it",
    rb"\x1f\x8b\x08": "it is compressed with gzip; unpack it",
    rb"\x89HDF\r\n": "it is an HDF5 file, as Keras writes; export it to ONNX",
    rb"GGUF": "it is a GGUF file",
    rb"(?s).{4}TFL3": "it is a TensorFlow Lite model; convert it to ONNX",
    rb'(?s).{4}\x00{4}\{"': "it is a safetensors file, which holds weights and no graph",
    rb"(?s).{4}" + _ORT_FORMAT: (
        "it is in onnxruntime's .ort format, which can only be run whole, on onnxruntime;"
        " use the .onnx file that it was made from"
    ),
}


class Field(NamedTuple):
    """Where one field lies: its tag at `start`, its content from `payload` to `end`."""

    number: int
    wire_type: int
    start: int
    payload: int
    end: int


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field_head(number: int, length: int) -> bytes:
    """What stands before `length` bytes of a length-delimited field."""
    return varint(number << 3 | DELIMITED) + varint(length)


def parse_message(message_type: type[_MessageT], data: Buffer) -> _MessageT:
    from google.protobuf.message import DecodeError

    try:
        return message_type.FromString(data)  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(
            f"not a valid {message_type.__name__}: it is cut short, damaged or of another kind"
        ) from None


def string_field(field: str | bytes, what: str) -> str:
    """A string field's value; protobuf hands over `bytes` where one is not UTF-8."""
    if isinstance(field, bytes):
        raise FormatError(f"{what} {field[:60]!r} is not UTF-8")
    return field


class Source:
    """Serialized bytes, in memory or in an open file, read by position."""

    def __init__(self, content: Buffer | BinaryIO) -> None:
        self.file: BinaryIO | None = None
        self.buffer = memoryview(b"")
        if isinstance(content, bytes | bytearray | memoryview) or not hasattr(content, "readinto"):
            view = memoryview(content)  # type: ignore[arg-type]
            self.buffer = view.cast("B") if view.nbytes and view.c_contiguous else memoryview(bytes(view))
            self.size = len(self.buffer)
        else:
            self.file = content
            self.size = os.fstat(content.fileno()).st_size
        self._window = b""
        self._window_start = 0

    def refuse_lfs_pointer(self) -> None:
        if self.size < 1024 and self.read(0, min(self.size, len(_LFS_POINTER))) == _LFS_POINTER:
            raise FormatError("a Git LFS pointer stands in place of the data; run 'git lfs pull'")

    def is_ort_format(self) -> bool:
        """Whether this is a model in onnxruntime's own format, `.ort`."""
        return self.size >= 8 and self.read(4, 8) == _ORT_FORMAT

    def refuse_other_formats(self) -> None:
        """Name the format of a sound file that is not an ONNX model, which protobuf would call damaged."""
        self.refuse_lfs_pointer()
        head = bytes(self.read(0, min(self.size, _HEAD_SIZE))).removeprefix(b"\xef\xbb\xbf")
        if head.startswith(_MODEL_START):
            return
        for start, explanation in _OTHER_FORMATS.items():
            if re.match(start, head):
                raise FormatError(f"not a binary ONNX model: {explanation}")

    def read(self, start: int, end: int) -> Buffer:
        if self.file is None:
            return self.buffer[start:end]
        offset = start - self._window_start
        if offset >= 0 and end - self._window_start <= len(self._window):
            return self._window[offset : offset + end - start]
        data = bytearray(end - start)
        self.read_into(memoryview(data), start)
        return data

    def read_into(self, target: memoryview, start: int) -> None:
        if self.file is None:
            target[:] = self.buffer[start : start + len(target)]
            return
        self.file.seek(start)
        while target:
            count = self.file.readinto(target)  # type: ignore[attr-defined]
            if not count:
                raise FormatError("the file shrank while it was being read")
            target = target[count:]

    def fields(self, start: int, end: int, skip: frozenset[int] = frozenset()) -> Iterator[Field]:
        """The fields of the message at `start:end`, but for length-delimited ones numbered in `skip`."""
        short_tags = {number << 3 | DELIMITED for number in skip if number < 16}
        position = start
        while position < end:
            window, offset = self._look_at(position)
            if window[offset] in short_tags:
                stop = min(len(window), offset + end - position) - 2
                known = offset or _pass_first_fields(window, stop)
                passed = _pass_short_fields(window, known, stop, short_tags) - offset
                position += passed
                if position > end:
                    raise FormatError("cut short or damaged: a field runs past the end of its message")
                if passed:
                    continue
            field = self._field_at(position, end)
            if field.wire_type in (GROUP_START, GROUP_END):
                field = field._replace(end=self._end_of_group(field, end))
            if field.wire_type != DELIMITED or field.number not in skip:
                yield field
            position = field.end

    def _look_at(self, position: int) -> tuple[bytes, int]:
        """A window on the source that holds the whole head of the field at `position`, and its offset."""
        offset = position - self._window_start
        held = len(self._window)
        if 0 <= offset < held and (offset + _LONGEST_HEAD <= held or self._window_start + held == self.size):
            return self._window, offset
        # The window grows through a stretch of small fields, and is small again after a jump.
        length = min(held * 4, _LARGEST_WINDOW) if 0 <= offset < held * 2 else _FIRST_WINDOW
        length = min(length, self.size - position)
        if self.file is None:
            self._window = bytes(self.buffer[position : position + length])
        else:
            self.file.seek(position)
            self._window = self.file.read(length)
            if len(self._window) != length:
                raise FormatError("the file shrank while it was being read")
        self._window_start = position
        return self._window, 0

    def _field_at(self, position: int, end: int) -> Field:
        window, offset = self._look_at(position)
        tag, after = read_varint(window, offset)
        wire_type = tag & 7
        if wire_type == DELIMITED:
            length, after = read_varint(window, after)
        elif wire_type == VARINT:
            length = read_varint(window, after)[1] - after
        else:
            length = _FIXED_LENGTHS.get(wire_type, 0)
        if wire_type > FIXED32 or not 8 <= tag < 2**32:
            raise FormatError(f"damaged, or not a protobuf message: no field starts at byte {position}")
        payload = position + after - offset
        if payload + length > end:
            raise FormatError(
                f"cut short or damaged: the field at byte {position} needs {payload + length - position}"
                f" bytes, and {end - position} are left"
            )
        return Field(tag >> 3, wire_type, position, payload, payload + length)

    def _end_of_group(self, field: Field, end: int) -> int:
        """ONNX has no groups, but protobuf accepts one as an unknown field."""
        open_groups: list[int] = []
        while len(open_groups) <= _GROUP_DEPTH:
            if field.wire_type == GROUP_START:
                open_groups.append(field.number)
            elif field.wire_type == GROUP_END and (not open_groups or open_groups.pop() != field.number):
                break
            if not open_groups:
                return field.end
            if field.end == end:
                break
            field = self._field_at(field.end, end)
        raise FormatError(f"damaged, or not a protobuf message: unmatched group at byte {field.start}")


@contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[Source]:
    with open(path, "rb", buffering=0) as file:
        seekable = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        yield Source(file if seekable else file.readall())


def read_varint(window: bytes, offset: int) -> tuple[int, int]:
    number = shift = 0
    for byte in window[offset : offset + 10]:
        offset += 1
        if byte < 0x80:
            return number | byte << shift, offset
        number |= (byte & 0x7F) << shift
        shift += 7
    raise FormatError("cut short or damaged: a number does not end")


def _pass_first_fields(window: bytes, stop: int) -> int:
    """How far a run of fields numbered 1, such as a graph's nodes, is known to reach from the window's start.

    A Python loop takes longer over small nodes than protobuf's whole parse. So we guess where a field starts
    near `stop`, and protobuf proves it: the bytes before it parse, with that field alone, only if it does.
    """
    if stop < 4 * _GUESS_SPAN or window[0] != _FIRST_FIELD_TAG:
        return 0
    if "google.protobuf.descriptor_pool" not in sys.modules:  # Importing it takes longer than the loop.
        return 0
    from google.protobuf.unknown_fields import UnknownFieldSet
    from google.protobuf.wrappers_pb2 import BytesValue

    guess = stop - _GUESS_SPAN
    while (guess := window.find(_FIRST_FIELD_TAG, guess + 1, stop - _GUESS_SPAN // 2)) > 0:
        if stop <= _pass_short_fields(window, guess, stop, {_FIRST_FIELD_TAG}) < stop + _GUESS_SPAN // 2:
            try:
                return (
                    0
                    if len(UnknownFieldSet(parse_message(BytesValue, memoryview(window)[:guess])))
                    else guess
                )
            except FormatError:
                break
    return 0


def _pass_short_fields(window: bytes, offset: int, stop: int, tags: set[int]) -> int:
    """Step over fields of under 16 kB, in a loop that calls nothing."""
    while offset < stop and window[offset] in tags:
        length = window[offset + 1]
        if length < 0x80:
            offset += length + 2
        elif (high := window[offset + 2]) < 0x80:
            offset += length + high * 128 - 125
        else:
            break
    return offset
