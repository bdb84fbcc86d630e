"""Turning whatever a caller has into the value of a declared type."""

from onnxbind.values._coerce._foreign import column_items, table_columns
from onnxbind.values._coerce._kinds import coerce, coercer, matrix_of, records_of
from onnxbind.values._coerce._numbers import (
    Array,
    Refusal,
    cast,
    cast_exact_numbers,
    integer_range,
    overflow_threshold,
)
from onnxbind.values._coerce._tensor import to_text

__all__ = [
    "Array",
    "Refusal",
    "cast",
    "cast_exact_numbers",
    "coerce",
    "coercer",
    "column_items",
    "integer_range",
    "matrix_of",
    "overflow_threshold",
    "records_of",
    "table_columns",
    "to_text",
]
