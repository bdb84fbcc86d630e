"""The caller's arrays in `out=`: checked before a call, and filled after it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values._infer import describe
from onnxbind.values._validate_names import listed
from onnxbind.values._validate_shapes import Bindings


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
        problems += [
            Problem(_path(name), "memory of its own", f"memory shared with {_path(other)}")
            for other, taken in usable.items()
            if np.may_share_memory(array, taken)
        ]
        usable[name] = array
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


def apart_from(out: Mapping[str, NDArray[Any]], feeds: Iterable[Any]) -> dict[str, NDArray[Any]]:
    """The arrays that a kernel may write while it still reads the feeds."""
    read = list(arrays_in(feeds))
    return {name: a for name, a in out.items() if not any(np.may_share_memory(a, fed) for fed in read)}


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
