"""The caller's arrays in `out=`: checked before a call, and filled after it."""

import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values import Bindings, describe

_MOST_COPIED_BYTES = 256 << 10  # For each array. Copying this much takes about as long as binding it.


def check_buffers(
    out: object, types: Mapping[str, TypeInfo | None], sizes: Mapping[str, int], *, trust_names: bool
) -> None:
    """Refuse every array that cannot take its output. `sizes` are those that the inputs gave to names."""
    if not isinstance(out, Mapping):
        raise ValidationError(Problem("out", "a mapping of output names to arrays", describe(out)))
    problems: list[Problem] = []
    bindings = Bindings(role="output", sizes=sizes)
    usable: dict[str, NDArray[Any]] = {}
    for name, array in out.items():
        if problem := _unusable(name, array, types):
            problems.append(problem)
            continue
        bindings.check(types[name], array, _path(name))
        usable[name] = array
    for name, other in _overlapping(usable):
        problems.append(Problem(_path(name), "memory of its own", f"memory shared with {_path(other)}"))
    bindings.check_arithmetic()
    if problems := problems + bindings.problems + (bindings.findings if trust_names else []):
        raise ValidationError(problems)


def _unusable(name: str, array: object, types: Mapping[str, TypeInfo | None]) -> Problem | None:
    if name not in types:
        return Problem(_path(name), f"one of the outputs asked for ({listed(types)})", "another name")
    info = types[name]
    if info is not None and not isinstance(info, TensorInfo):
        return Problem(_path(name), "a tensor output", str(info), "only a tensor can be written in place")
    if not isinstance(array, np.ndarray):
        return Problem(_path(name), "a numpy array", type(array).__name__)
    if info is not None and array.dtype != info.element_type.dtype:
        return Problem(_path(name), str(info), f"an array of {array.dtype}")
    if not array.flags.writeable:
        return Problem(_path(name), "a writable array", "a read-only one")
    if not (array.flags.c_contiguous and array.flags.aligned):
        return Problem(_path(name), "a C-contiguous, aligned array", "another layout")
    return None


def _overlapping(arrays: Mapping[str, NDArray[Any]]) -> Iterator[tuple[str, str]]:
    """Each array that shares memory with one that starts no later, and that one."""
    spans = [(*byte_bounds(array), name) for name, array in arrays.items() if array.size]
    reach, holder = 0, ""
    for start, end, name in sorted(spans, key=lambda span: span[0]):
        if start < reach:
            yield name, holder
        if end > reach:
            reach, holder = end, name


def apart_from(out: Mapping[str, NDArray[Any]], feeds: Iterable[Any]) -> dict[str, NDArray[Any]]:
    """The arrays that a kernel may write while it still reads the feeds."""
    read = sorted(byte_bounds(array) for array in arrays_in(feeds) if array.size)
    starts = [start for start, _ in read]
    reaches = [0, *accumulate((end for _, end in read), max)]
    apart = {}
    for name, array in out.items():
        start, end = byte_bounds(array)
        if reaches[bisect_left(starts, end)] <= start:
            apart[name] = array
    return apart


class KnownBuffers:
    """Small arrays that have passed `check_buffers`. To copy into them costs less than to bind them."""

    def __init__(self, out: Mapping[str, NDArray[Any]], outputs: Sequence[str]) -> None:
        positions = {name: position for position, name in enumerate(outputs)}
        # numpy does not move the memory of an array that has a weak reference.
        self._entries = [(name, positions[name], weakref.ref(array)) for name, array in out.items()]

    @staticmethod
    def suit(out: Mapping[str, NDArray[Any]]) -> bool:
        return sum(array.nbytes for array in out.values()) <= _MOST_COPIED_BYTES * len(out)

    def are(self, out: Any) -> bool:
        if type(out) is not dict or len(out) != len(self._entries):
            return False
        for name, _, reference in self._entries:
            array: Any = reference()
            if array is None or array is not out.get(name) or not out[name].flags.writeable:
                return False
        return True

    def fill(self, out: Mapping[str, NDArray[Any]], results: list[Any]) -> bool:
        """Copy the results into the arrays, and put the arrays in their place, if all of them fit."""
        for name, position, _ in self._entries:
            array, result = out[name], results[position]
            if type(result) is not np.ndarray or array.shape != result.shape or array.dtype != result.dtype:
                return False
        for name, position, _ in self._entries:
            array = out[name]
            array[...] = results[position]
            results[position] = array
        return True


def arrays_in(values: Iterable[Any]) -> Iterator[NDArray[Any]]:
    """The tensors among `values`, and in the sequences among them."""
    for value in values:
        if isinstance(value, np.ndarray):
            yield value
        elif isinstance(value, list):
            yield from arrays_in(value)


def fill_buffers(out: Mapping[str, NDArray[Any]], results: dict[str, Any]) -> None:
    """Copy the results that the runtime did not write in place, and put the arrays in their stead."""
    pending = {name: array for name, array in out.items() if results[name] is not array}
    if problems := [
        Problem(_path(name), describe(results[name]), describe(array), "the result does not fit the array")
        for name, array in pending.items()
        if not isinstance(result := results[name], np.ndarray)
        or (result.dtype, result.shape) != (array.dtype, array.shape)
    ]:
        raise ValidationError(problems)
    for name, array in pending.items():
        np.copyto(array, results[name])
        results[name] = array


def _path(name: object) -> str:
    return f"out[{name!r}]"
