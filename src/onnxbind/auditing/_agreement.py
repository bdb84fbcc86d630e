"""Whether two results of one model are the same but for rounding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxbind.workers import Values


class Slack(NamedTuple):
    """A share of each element, and a share of the largest."""

    of_each: float
    of_largest: float


# Calls of one shape run the same kernels. Other shapes sum in another order, or take a kernel of fewer bits.
SAME_SHAPES = Slack(1e-4, 1e-6)
OTHER_SHAPES = Slack(0, 2e-2)
_ROUNDINGS = 8


def agree(one: Any, other: Any, tolerance: Slack) -> bool:
    if one.shape != other.shape:
        return False
    if not is_floating(one):
        return are_equal(one, other)
    epsilon = float(ml_dtypes.finfo(one.dtype).eps)  # type: ignore[no-untyped-call]
    numbers = one.astype(np.float64)
    largest = np.abs(numbers[np.isfinite(numbers)]).max(initial=0)
    slack = largest * max(tolerance.of_largest, _ROUNDINGS * epsilon)
    return bool(np.allclose(numbers, other.astype(np.float64), tolerance.of_each, slack, equal_nan=True))


def are_equal(one: Any, other: Any) -> bool:
    return bool(np.array_equal(one, other, equal_nan=is_floating(one)))


def is_floating(array: Any) -> bool:
    return "float" in array.dtype.name


def tensors_of(outputs: Values) -> dict[str, Any]:
    """The outputs as arrays. A ZipMap's rows become one, and each item of another sequence has its own."""
    return {path: array for name, value in outputs.items() for path, array in _tensors(name, value)}


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray):
        yield name, value
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield name, np.array([list(row.values()) for row in value], np.float32)
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _tensors(f"{name}[{place}]", item)
