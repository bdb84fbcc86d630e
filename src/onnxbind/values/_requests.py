"""What a service refuses beyond a session's checks: calls that no client means to make."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    Signature,
    TensorInfo,
    fixed_size,
    is_anonymous,
)
from onnxbind.values._allowed import innermost
from onnxbind.values._constraints import tensors_in
from onnxbind.values._tables import misspelt_feeds

_MOST_EMPTY_ROWS = 1 << 20


def request_problems(values: Mapping[str, Any], signature: Signature) -> list[Problem]:
    """The faults of canonical values that have passed the checks of `signature`."""
    return [
        *_claimed_sizes(values, signature),
        *_unequal_rows(values, signature),
        *misspelt_feeds(values, signature.constraints),
    ]


def _claimed_sizes(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """The shape `[2**30, 0]` takes a few bytes to send, and a model may answer each of its rows."""
    for name, declared in (signature.inputs | signature.overridable).items():
        info = innermost(declared)
        if not isinstance(info, TensorInfo):
            continue
        rows = 0
        for path, tensor in tensors_in(values.get(name), name):
            if not isinstance(tensor, np.ndarray) or tensor.size:
                continue
            dims = zip(tensor.shape, info.shape or (None,) * tensor.ndim, strict=False)
            rows += math.prod(size for size, dim in dims if size and fixed_size(dim) is None)
            if rows > _MOST_EMPTY_ROWS:
                yield Problem(
                    path, f"at most {_MOST_EMPTY_ROWS} empty rows", f"the shape {list(tensor.shape)}"
                )
                break


def _unequal_rows(values: Mapping[str, Any], signature: Signature) -> Iterator[Problem]:
    """skl2onnx gives the rows of its columns no name, and a column of one row would broadcast in silence.

    Vectors of other lengths are left to the model, which may take a signal and a kernel.
    """
    shapes = [info.shape if isinstance(info, TensorInfo) else None for info in signature.inputs.values()]
    for name, shape in zip(signature.inputs, shapes, strict=True):
        if not shape or not is_anonymous(shape[0]):
            return
        if shape[1:] not in ((), (1,)) and name not in signature.constraints.columns:
            return
    counts = {name: len(values[name]) for name in signature.inputs}
    if 1 not in counts.values() and any(len(shape or ()) == 1 for shape in shapes):
        return
    first = next(iter(counts), "")
    for name, count in counts.items():
        if count != counts[first]:
            yield Problem(name, f"as many rows as {first!r} has ({counts[first]})", str(count))
