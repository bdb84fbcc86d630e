"""Tables as the feeds of a call."""

from onnxbind.values._tables._feeds import (
    as_table,
    feeds_from_table,
    holds_lists,
    lone_input,
    matrix_by_name,
    record_type,
    split_table,
)
from onnxbind.values._tables._uses import TableRequest, Typed, column_uses

__all__ = [
    "TableRequest",
    "Typed",
    "as_table",
    "column_uses",
    "feeds_from_table",
    "holds_lists",
    "lone_input",
    "matrix_by_name",
    "record_type",
    "split_table",
]
