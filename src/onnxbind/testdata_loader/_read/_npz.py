"""numpy's `.npz` files, and the data sets that the model zoo first stored in them.

They are read without unpickling, and without trusting the sizes in their headers.
"""

import math
import tokenize
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from onnxbind import limits
from onnxbind._util import StrPath, naming
from onnxbind.errors import FormatError
from onnxbind.testdata_loader._archives import open_zip
from onnxbind.testdata_loader._layout import Direction, file_number, is_ignored, natural_order
from onnxbind.testdata_loader._read._matching import Slots, listed
from onnxbind.testdata_loader._read._stored_values import Member, StoredValue
from onnxbind.typeinfo import Signature, TensorInfo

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


def npz_values(path: Path, signature: Signature) -> tuple[dict[Direction, list[StoredValue]], list[str]]:
    """The values of each direction, and notes.

    They are in arrays that bear the model's names, or in `input_K` and `output_K`, or else stacked in
    `inputs` and `outputs`.
    """
    arrays = read_npz(path)
    stored: dict[Direction, list[StoredValue]] = {}
    notes: list[str] = []
    used: set[str] = set()
    sides: list[tuple[Direction, Slots, Slots]] = [
        ("input", signature.inputs, signature.overridable),
        ("output", signature.outputs, {}),
    ]
    for direction, slots, overridable in sides:
        stack = f"{direction}s"
        named = [key for key in arrays if key in slots or key in overridable]
        numbered = [
            key for key in arrays if key.startswith(direction) and file_number(f"{key}.pb") is not None
        ]
        if stack in arrays and (named == [stack] * len(slots) or not named):
            items = _unstacked(arrays[stack], slots, f"{path}: {stack!r}", notes)
            stored[direction] = [
                Member(f"{stack}[{at}]", at, path, "", item) for at, item in enumerate(items)
            ]
            used.add(stack)
        elif len(named) >= len(numbered):
            stored[direction] = [Member(key, None, path, key, arrays[key]) for key in named]
            used.update(named)
        else:
            numbered.sort(key=natural_order)
            stored[direction] = [
                Member(key, file_number(f"{key}.pb"), path, "", arrays[key]) for key in numbered
            ]
            used.update(numbered)
    if unused := [repr(key) for key in arrays if key not in used]:
        notes.append(f"ignored the arrays {listed(unused)}")
    return stored, notes


def _unstacked(array: np.ndarray[Any, Any], slots: Slots, what: str, notes: list[str]) -> list[Any]:
    """The values in `array`, which has an extra first axis unless a lone value's declared rank says not."""
    could_be_stack = array.shape[:1] == (len(slots),)
    if len(slots) == 1:
        (info,) = slots.values()
        rank = len(info.shape) if isinstance(info, TensorInfo) and info.shape is not None else None
        if array.ndim == rank or not could_be_stack:
            return [array]
        if rank is None:
            notes.append("the model declares no rank, so the first axis of an array is taken for the stack")
    elif not could_be_stack:
        raise FormatError(f"{what} has shape {list(array.shape)}, which is no stack of {len(slots)} values")
    return [array[index, ...] for index in range(len(slots))]
