"""Frames, Parquet files and results. Only this folder needs pyarrow."""

from onnxbind.errors import UnsupportedError

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise UnsupportedError(f"pyarrow cannot be imported ({error}); install onnxbind[tables]") from error

from onnxbind.tables._arrow._arrays import concatenated, filled_array, text_array
from onnxbind.tables._arrow._frames import frames_of
from onnxbind.tables._arrow._kept import kept_column
from onnxbind.tables._arrow._parquet import folder_frames, parquet_frames
from onnxbind.tables._arrow._results import as_reader, record_batch, result_columns
from onnxbind.tables._arrow._writing import write_table

__all__ = [
    "as_reader",
    "concatenated",
    "filled_array",
    "folder_frames",
    "frames_of",
    "kept_column",
    "parquet_frames",
    "record_batch",
    "result_columns",
    "text_array",
    "write_table",
]
