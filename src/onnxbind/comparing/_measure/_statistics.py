"""The figures that describe a difference."""

import math
from typing import Any

import numpy as np

from onnxbind.comparing._measure._judgment import Judgment
from onnxbind.comparing._measure._numbers import Floats, Pair
from onnxbind.comparing._results import OutputDifference

_PERCENTILES = (50, 90, 99)
_DECADES_SHOWN = 6


def difference(name: str, judgment: Judgment) -> OutputDifference:
    pair = judgment.pair
    figures: dict[str, Any] = {}
    if pair.expected.size:
        figures = _figures(pair)
    tolerance = judgment.tolerance
    return OutputDifference(
        name=name,
        verdict=judgment.verdict,
        problem=pair.problem or _whole_number_problem(judgment) or judgment.doubt,
        elements=pair.expected.size,
        top_class=pair.same_top / pair.rows if pair.rows else None,
        rtol=tolerance.rtol,
        atol=tolerance.atol,
        **figures,
    )


def cosine(pair: Pair) -> float | None:
    """The cosine of the angle between the two sides, as vectors."""
    if not pair.expected.size:
        return None
    if not pair.errors.any():
        return 1.0
    actual_length = _length(pair.actual)
    expected_length = _length(pair.expected)
    if not (actual_length and expected_length):
        return 0.0
    return float(np.clip(np.dot(pair.actual / actual_length, pair.expected / expected_length), -1, 1))


def relative_error(pair: Pair) -> float | None:
    """The length of the difference over that of the expected value."""
    if pair.problem:
        return None
    error = _length(pair.errors)
    if not error:
        return 0.0
    return error / (_length(pair.expected) or _length(pair.actual))


def _length(vector: Floats) -> float:
    largest = float(np.abs(vector).max(initial=0.0))
    if largest == 0 or largest == math.inf:
        return largest
    return largest * float(np.linalg.norm(vector / largest))  # Squares of large doubles would overflow.


def _whole_number_problem(judgment: Judgment) -> str:
    pair = judgment.pair
    if pair.unequal and judgment.differs:
        return f"{pair.unequal} of {pair.expected.size} whole numbers differ"
    return ""


def _figures(pair: Pair) -> dict[str, Any]:
    errors = np.nan_to_num(pair.errors)
    sizes = np.abs(pair.expected)
    with np.errstate(over="ignore"):
        relative = errors[sizes > 0] / sizes[sizes > 0]
    ranks = np.percentile(errors, _PERCENTILES)
    passing = None
    if not pair.problem:
        passing = _rounded_up(float((errors / (1 + sizes)).max()))
    return {
        "max_abs": float(errors.max()),
        "max_rel": float(relative.max(initial=0.0)),
        "cosine": cosine(pair),
        "percentiles": {str(rank): float(error) for rank, error in zip(_PERCENTILES, ranks, strict=True)},
        "passing_tolerance": passing,
        "histogram": _histogram(errors),
    }


def _rounded_up(number: float) -> float:
    """To two digits, so that the figure still passes as it is printed."""
    nearest = f"{number:.1e}"
    if number == 0 or float(nearest) > number:
        return float(nearest)
    digits, _, exponent = nearest.partition("e")
    return float(f"{float(digits) + 0.1:.1f}e{exponent}")


def _histogram(errors: Floats) -> tuple[tuple[float, int], ...]:
    """The elements that are equal, and then the others by powers of ten."""
    positive = errors[errors > 0]
    bars = [(0.0, errors.size - positive.size)]
    if positive.size:
        decades = np.ceil(np.log10(positive)).astype(int)
        lowest = max(int(decades.min()), int(decades.max()) - _DECADES_SHOWN + 1)
        counts = np.bincount(np.maximum(decades - lowest, 0))
        bars += [(float(f"1e{lowest + place}"), int(count)) for place, count in enumerate(counts)]
    return tuple(bars)
