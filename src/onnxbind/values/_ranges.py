"""Values and sizes against the ranges that a signature gives them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxbind._util import and_more, capped
from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    Constraints,
    ElementType,
    Range,
    Signature,
    TensorInfo,
    TypeInfo,
    without_optional,
)
from onnxbind.values._coerce import Array
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import shown
from onnxbind.values._shapes import key_path

_MOST_SHOWN = 50


def range_text(limits: Range) -> str:
    low, high = limits
    if high is None:
        return "any value" if low is None else f"{low} or more"
    return f"at most {high}" if low is None else f"{low} to {high}"


def constraint_notes(name: str, info: TypeInfo | None, constraints: Constraints) -> list[str]:
    """What the constraints say of one input or output, in words."""
    ranges, tensor = constraints.ranges, without_optional(info)
    notes = [f"values of {range_text(ranges[name])}"] if name in ranges else []
    dims = dict.fromkeys(tensor.shape or ()) if isinstance(tensor, TensorInfo) else ()
    notes += [f"{dim} is {range_text(ranges[dim])}" for dim in dims if dim != name and dim in ranges]
    for kind, lists in (("columns", constraints.columns), ("labels", constraints.labels)):
        if name in lists:
            notes.append(f"{kind} {', '.join(capped(list(map(repr, lists[name])), _MOST_SHOWN))}")
    return notes


class Ranges:
    """The ranges of one signature's inputs and dimensions."""

    def __init__(self, signature: Signature) -> None:
        inputs = signature.inputs | signature.overridable
        self._of_inputs = {
            name: ends for name, ends in signature.constraints.ranges.items() if name in inputs
        }
        self._of_dims = [
            (name, axis, dim, signature.constraints.ranges[dim])
            for name, declared in inputs.items()
            if isinstance(info := without_optional(declared), TensorInfo)
            for axis, dim in enumerate(info.shape or ())
            if isinstance(dim, str) and dim in signature.constraints.ranges and dim not in inputs
        ]

    def __bool__(self) -> bool:
        return bool(self._of_inputs or self._of_dims)

    def problems(self, values: Mapping[str, Any]) -> list[Problem]:
        """What is out of range in canonical values. A value that stays on a device shows only its shape."""
        found: dict[str, Problem] = {}
        for name, axis, dim, (low, high) in self._of_dims:
            shape = getattr(values.get(name), "shape", ())
            if axis < len(shape) and not (low or 0) <= shape[axis] <= (math.inf if high is None else high):
                expected = f"a size of {range_text((low, high))} for {dim}"
                found.setdefault(dim, Problem(name, expected, f"{shape[axis]} on axis {axis}"))
        problems = list(found.values())
        for name, limits in self._of_inputs.items():
            problems += _outside(values.get(name), limits, name)
        return problems


def _outside(value: Any, limits: Range, path: str) -> Iterator[Problem]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _outside(item, limits, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _outside(item, limits, path + key_path(key))
    elif isinstance(value, SparseTensor):
        yield from _outside(value.values, limits, f"{path}.values")
    elif isinstance(value, np.ndarray | int | float):
        yield from _outside_in_array(np.asarray(value), limits, path)


def _outside_in_array(array: Array, limits: Range, path: str) -> Iterator[Problem]:
    if not array.size or array.dtype.kind in "Oc":
        return
    low = -math.inf if limits[0] is None else limits[0]
    high = math.inf if limits[1] is None else limits[1]
    if array.dtype.kind not in "iu" and ElementType.from_dtype(array.dtype).is_floating:
        with np.errstate(all="ignore"):  # A bound of 0.1 allows the float32 that is nearest to it.
            low = min(low, float(np.array(low, float).astype(array.dtype)))
            high = max(high, float(np.array(high, float).astype(array.dtype)))
    if not (array.dtype.kind in "iu" or array.dtype in (np.float32, np.float64)):
        array = array.astype(np.float64)
    if low <= array.min().item() and array.max().item() <= high:
        return
    wide = array.astype(np.float64) if array.dtype.kind == "f" else array.astype(object)
    outside = ~((wide >= low) & (wide <= high))  # NaN is in no range.
    first = np.unravel_index(np.argmax(outside), array.shape)
    where = f"[{', '.join(map(str, first))}]" if array.ndim else ""
    actual = shown(array[first]) + and_more(int(np.count_nonzero(outside)) - 1, " ({})")
    yield Problem(path + where, f"values of {range_text(limits)}", actual)
