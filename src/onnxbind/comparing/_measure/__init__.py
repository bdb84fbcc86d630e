"""How far two values are apart, and whether rounding explains it."""

from onnxbind.comparing._measure._judge import Judge
from onnxbind.comparing._measure._judgment import Judgment, Tolerance, judge_by, judge_coarsely
from onnxbind.comparing._measure._numbers import Pair, has_nan, has_non_finite, is_number, pair_up, widened
from onnxbind.comparing._measure._operators import jumps
from onnxbind.comparing._measure._precision import SINGLE, Outline, Precision, put_in_order, rounded_sources
from onnxbind.comparing._measure._spread import Run, opened
from onnxbind.comparing._measure._statistics import cosine, difference, relative_error

__all__ = [
    "SINGLE",
    "Judge",
    "Judgment",
    "Outline",
    "Pair",
    "Precision",
    "Run",
    "Tolerance",
    "cosine",
    "difference",
    "has_nan",
    "has_non_finite",
    "is_number",
    "judge_by",
    "judge_coarsely",
    "jumps",
    "opened",
    "pair_up",
    "put_in_order",
    "relative_error",
    "rounded_sources",
    "widened",
]
