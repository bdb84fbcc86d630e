"""Whether a model's outputs follow its inputs. Where none does, agreement shows nothing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxbind.comparing._measure import is_number, pair_up
from onnxbind.workers import Values

_ROUNDING = 1e-4  # A constant may come out with other last bits at another batch size.


def responds(outputs: Sequence[Values]) -> bool:
    """Whether any output differs between these calls in more than the number of its rows."""
    first, *others = outputs
    return any(_differ(first[name], other[name]) for other in others for name in first)


def _differ(one: Any, other: Any) -> bool:
    pair = pair_up([one], [other])
    if not pair.problem:
        return bool(pair.unequal or pair.errors.any())
    if set(_texts(one)) != set(_texts(other)):
        return True
    numbers = [pair_up([value], [value]).expected for value in (one, other)]
    if not all(each.size for each in numbers):
        return False
    ends = [[each.min(), each.max()] for each in numbers]
    return not np.allclose(ends[0], ends[1], rtol=_ROUNDING, atol=0)


def _texts(value: Any) -> Iterator[str | bytes]:
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, np.ndarray) and not is_number(value):
        yield from value.flat
