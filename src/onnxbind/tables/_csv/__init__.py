"""CSV text as people save it. It is read in one way, whole or a block at a time, and needs no pyarrow."""

from onnxbind.tables._csv._blocks import csv_blocks

__all__ = ["csv_blocks"]
