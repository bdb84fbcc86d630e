"""The packed form of the 2-, 4- and 6-bit types: a bit stream, lowest bits first.

numpy holds one element per byte. Each group of elements is viewed as one little-endian word and moved
with shifts, a chunk at a time so that the temporaries stay in the processor's cache.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import FormatError
from onnxbind.typeinfo._elements import ElementType

_Words: TypeAlias = NDArray[Any]
_CHUNK_WORDS = 1 << 16


def _squeeze_2(words: _Words) -> _Words:
    words = words & 0x03030303
    words |= words >> 6
    words |= words >> 12
    return words


def _spread_2(words: _Words) -> None:
    words |= words << 12
    words |= words << 6
    words &= 0x03030303


def _squeeze_4(words: _Words) -> _Words:
    words = words & 0x0F0F
    words |= words >> 4
    return words


def _spread_4(words: _Words) -> None:
    words |= words << 4
    words &= 0x0F0F


def _squeeze_6(words: _Words) -> _Words:
    words = (words & 0x003F003F) | ((words & 0x3F003F00) >> 2)
    return (words & 0x00000FFF) | ((words & 0x0FFF0000) >> 4)


def _spread_6(words: _Words) -> None:
    words[:] = (words & 0x00000FFF) | ((words << 4) & 0x0FFF0000)
    words[:] = (words & 0x003F003F) | ((words << 2) & 0x3F003F00)


class _Packing(NamedTuple):
    word: np.dtype[Any]  # One byte for each element of a group.
    packed_bytes: int  # The low bytes of the word that a group fills once it is squeezed.
    squeeze: Callable[[_Words], _Words]
    spread: Callable[[_Words], None]


_PACKINGS: dict[int | None, _Packing] = {
    2: _Packing(np.dtype("<u4"), 1, _squeeze_2, _spread_2),
    4: _Packing(np.dtype("<u2"), 1, _squeeze_4, _spread_4),
    6: _Packing(np.dtype("<u4"), 3, _squeeze_6, _spread_6),
}


def is_packed(element_type: ElementType) -> bool:
    return element_type.bits in _PACKINGS


def payload_size(element_type: ElementType, count: int) -> int:
    """The bytes that `count` elements of a type other than string take in `raw_data`."""
    return -(-count * (element_type.bits or 0) // 8)


def pack(array: NDArray[Any], element_type: ElementType) -> NDArray[np.uint8]:
    """A new flat array with the packed bytes of `array`."""
    word, step, squeeze, _ = _PACKINGS[element_type.bits]
    codes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    group = word.itemsize
    packed = np.empty((-(-codes.size // group), step), np.uint8)
    for start in range(0, len(packed), _CHUNK_WORDS):
        stop = start + _CHUNK_WORDS
        words = squeeze(_padded(codes[start * group : stop * group], group).view(word))
        packed[start:stop, 0] = words
        for index in range(1, step):
            packed[start:stop, index] = words >> 8 * index
    return packed.reshape(-1)[: payload_size(element_type, codes.size)]


def unpack(buffer: Any, element_type: ElementType, shape: tuple[int, ...]) -> NDArray[Any]:
    """A new array of `shape` from the packed bytes in `buffer`."""
    word, step, _, spread = _PACKINGS[element_type.bits]
    count = math.prod(shape)
    packed = np.frombuffer(buffer, np.uint8)
    if packed.size != (size := payload_size(element_type, count)):
        raise FormatError(f"{count} {element_type} elements take {size} bytes, not {packed.size}")
    unpacked = np.empty(-(-count // word.itemsize), word)
    for start in range(0, len(unpacked), _CHUNK_WORDS):
        stop = start + _CHUNK_WORDS
        chunk = _padded(packed[start * step : stop * step], step)
        words = unpacked[start:stop]
        words[:] = chunk[::step]
        for index in range(1, step):
            words |= chunk[index::step].astype(word) << 8 * index
        spread(words)
    return unpacked.view(element_type.dtype)[:count].reshape(shape)


def _padded(chunk: NDArray[np.uint8], multiple: int) -> NDArray[np.uint8]:
    missing = -len(chunk) % multiple
    return np.concatenate([chunk, np.zeros(missing, np.uint8)]) if missing else chunk
