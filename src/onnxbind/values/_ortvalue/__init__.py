"""Values into onnxruntime's `OrtValue` and out of it."""

from onnxbind.values._ortvalue._carriers import empty_sequence_model, is_float_map
from onnxbind.values._ortvalue._convert import (
    from_ort,
    is_ort_value,
    parse_runtime_type,
    to_ort,
    unwrap_value,
    wrap_value,
)
from onnxbind.values._ortvalue._runtime import onnxruntime
from onnxbind.values._ortvalue._tensors import fill, is_exotic, read, unwrap_sparse, view, wrap

__all__ = [
    "empty_sequence_model",
    "fill",
    "from_ort",
    "is_exotic",
    "is_float_map",
    "is_ort_value",
    "onnxruntime",
    "parse_runtime_type",
    "read",
    "to_ort",
    "unwrap_sparse",
    "unwrap_value",
    "view",
    "wrap",
    "wrap_value",
]
