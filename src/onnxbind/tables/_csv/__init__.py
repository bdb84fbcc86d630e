"""CSV text as people save it."""

from onnxbind.tables._csv._cells import (
    EMPTY_NUMBER,
    EMPTY_TEXT,
    LOOKALIKE,
    CellReader,
    feeds_from_csv,
    has_lookalike,
    is_blank,
)
from onnxbind.tables._csv._rows import CsvDialect, after_lines, find_grid, read_rows

__all__ = [
    "EMPTY_NUMBER",
    "EMPTY_TEXT",
    "LOOKALIKE",
    "CellReader",
    "CsvDialect",
    "after_lines",
    "feeds_from_csv",
    "find_grid",
    "has_lookalike",
    "is_blank",
    "read_rows",
]
