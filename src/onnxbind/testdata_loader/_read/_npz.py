"""numpy's `.npz` files, read without unpickling and without trusting the sizes in their headers."""

import math
import tokenize
import warnings
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxbind import limits
from onnxbind._util import StrPath, naming
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._archives import open_zip
from onnxbind.testdata_loader._layout import is_ignored

_CHUNK = 1 << 20


def read_npz(path: StrPath) -> dict[str, np.ndarray[Any, Any]]:
    """The arrays in an `.npz` file, by name."""
    arrays = {}
    with naming(path), open_zip(path) as archive:
        for member in archive.infolist():
            first, *_ = member.filename.split("/")
            is_debris = is_ignored(first) and (first.startswith("._") or "/" in member.filename)
            if member.filename.endswith(".npy") and not is_debris:
                name = member.filename.removesuffix(".npy")
                with naming(f"array {name!r}"), archive.open(member) as source:
                    arrays[name] = _read_array(source, member)
    return arrays


def _read_array(source: IO[bytes], member: zipfile.ZipInfo) -> np.ndarray[Any, Any]:
    shape, fortran_order, dtype = _read_header(source)
    if dtype.hasobject:
        raise FormatError("it holds pickled objects, which are never loaded; save plain arrays or .pb files")
    limits.check("rank", len(shape), "its rank")
    size = member.file_size - source.tell()
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size:
        raise FormatError(f"its header says {dtype}{list(shape)}, but {size} bytes follow")
    data = bytearray()  # Grown as the bytes come: the size in the zip file is only a claim too.
    while chunk := source.read(_CHUNK):
        data += chunk
    try:
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C")
    except (ValueError, OverflowError):
        raise FormatError(f"its header says {dtype}{list(shape)}, but {len(data)} bytes follow") from None


def _read_header(source: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        major, _ = npy.read_magic(source)
        with warnings.catch_warnings(action="ignore"):  # numpy warns of a header that Python 2 wrote.
            return (npy.read_array_header_1_0 if major == 1 else _read_long_header)(source)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise FormatError("it has no valid .npy header") from None


def _read_long_header(source: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    start = source.tell()
    if int.from_bytes(source.read(4), "little") > _CHUNK:  # numpy reads it all before it judges the length.
        raise ValueError
    source.seek(start)
    return npy.read_array_header_2_0(source)
