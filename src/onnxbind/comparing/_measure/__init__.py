"""How far two values are apart, and whether rounding explains it."""

from onnxbind.comparing._measure._judge import Judge, Judgment, Tolerance, excess_of, judge
from onnxbind.comparing._measure._numbers import Pair, has_non_finite, is_number, pair_up, widened
from onnxbind.comparing._measure._precision import Precision, nudged, precisions, put_in_order
from onnxbind.comparing._measure._statistics import cosine, difference, relative_error

__all__ = [
    "Judge",
    "Judgment",
    "Pair",
    "Precision",
    "Tolerance",
    "cosine",
    "difference",
    "excess_of",
    "has_non_finite",
    "is_number",
    "judge",
    "nudged",
    "pair_up",
    "precisions",
    "put_in_order",
    "relative_error",
    "widened",
]
