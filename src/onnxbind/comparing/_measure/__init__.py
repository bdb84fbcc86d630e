"""How far two values are apart, and whether rounding explains it."""

from onnxbind.comparing._measure._numbers import Pair, has_non_finite, is_number, pair_up, widened
from onnxbind.comparing._measure._precision import Precision, nudged, precisions
from onnxbind.comparing._measure._statistics import cosine, difference, relative_error
from onnxbind.comparing._measure._tolerance import Judgment, Tolerance, judge

__all__ = [
    "Judgment",
    "Pair",
    "Precision",
    "Tolerance",
    "cosine",
    "difference",
    "has_non_finite",
    "is_number",
    "judge",
    "nudged",
    "pair_up",
    "precisions",
    "relative_error",
    "widened",
]
