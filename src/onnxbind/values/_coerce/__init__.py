"""Turning whatever a caller has into the value of a declared type."""

from onnxbind.values._coerce._foreign import cells_of as cells_of
from onnxbind.values._coerce._foreign import is_from as is_from
from onnxbind.values._coerce._foreign import is_missing as is_missing
from onnxbind.values._coerce._foreign import is_row_index as is_row_index
from onnxbind.values._coerce._foreign import map_entries as map_entries
from onnxbind.values._coerce._foreign import table_columns as table_columns
from onnxbind.values._coerce._kinds import coerce as coerce
from onnxbind.values._coerce._kinds import coercer as coercer
from onnxbind.values._coerce._kinds import matrix_of as matrix_of
from onnxbind.values._coerce._kinds import records_of as records_of
from onnxbind.values._coerce._numbers import Array as Array
from onnxbind.values._coerce._numbers import Refusal as Refusal
from onnxbind.values._coerce._numbers import cast as cast
from onnxbind.values._coerce._numbers import cast_exact_numbers as cast_exact_numbers
from onnxbind.values._coerce._numbers import integer_range as integer_range
from onnxbind.values._coerce._numbers import overflow_threshold as overflow_threshold
from onnxbind.values._coerce._tensor import to_text as to_text
