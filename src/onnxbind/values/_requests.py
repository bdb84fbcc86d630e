"""What a service refuses beyond a session's checks: calls that no client means to make."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    Constraints,
    Signature,
    TensorInfo,
    fixed_size,
    is_anonymous,
    without_optional,
)
from onnxbind.values._tables import misspellings

_MOST_EMPTY_ROWS = 1 << 20


def request_problems(values: Mapping[str, Any], signature: Signature) -> list[Problem]:
    """The faults of canonical values that have passed the checks of `signature`."""
    return [
        *_claimed_sizes(values, signature),
        *_unequal_rows(values, signature),
        *_misspellings(values, signature.constraints),
    ]


def _claimed_sizes(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """The shape `[2**30, 0]` takes a few bytes to send, and a model may answer each of its rows."""
    for name, declared in (signature.inputs | signature.overridable).items():
        info = without_optional(declared)
        value = values.get(name)
        if not isinstance(info, TensorInfo) or value is None or value.size:
            continue
        dims = info.shape or (None,) * value.ndim
        open_sizes = [size for size, dim in zip(value.shape, dims, strict=True) if fixed_size(dim) is None]
        if math.prod(filter(None, open_sizes)) > _MOST_EMPTY_ROWS:
            yield Problem(name, f"at most {_MOST_EMPTY_ROWS} empty rows", f"the shape {list(value.shape)}")


def _unequal_rows(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """skl2onnx declares each column as `[?,1]`, with no name for the rows, and one row may broadcast."""
    if not all(map(_is_unnamed_column, signature.inputs.values())):
        return
    first = next(iter(signature.inputs), "")
    for name in signature.inputs:
        if len(values[name]) != len(values[first]):
            yield Problem(
                name, f"as many rows as {first!r} has ({len(values[first])})", str(len(values[name]))
            )


def _is_unnamed_column(info: object) -> bool:
    if not isinstance(info, TensorInfo) or info.shape is None:
        return False
    return info.shape[1:] == (1,) and is_anonymous(info.shape[0])


def _misspellings(values: Mapping[str, Any], constraints: Constraints) -> Iterator[Problem]:
    for name, value in values.items():
        titles = constraints.columns.get(name, [name])
        for item in value if isinstance(value, list) else [value]:
            yield from misspellings(name, item, titles, constraints)
