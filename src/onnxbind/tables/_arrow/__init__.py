"""Tables of any length, read and written a part at a time. Only this folder needs pyarrow."""

from onnxbind.errors import UnsupportedError

try:
    import pyarrow  # noqa: F401
except ImportError as error:
    raise UnsupportedError(f"pyarrow cannot be imported ({error}); install onnxbind[tables]") from error

from onnxbind.tables._arrow._block import Block
from onnxbind.tables._arrow._results import as_reader, joined, record_batch, result_columns
from onnxbind.tables._arrow._sources import TableSource
from onnxbind.tables._arrow._writing import write_table

__all__ = ["Block", "TableSource", "as_reader", "joined", "record_batch", "result_columns", "write_table"]
