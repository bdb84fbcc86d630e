"""Finding onnxruntime, which is optional and slow to import."""

import sys
from typing import Any

from onnxbind.errors import UnsupportedError


def onnxruntime() -> Any:
    """The `onnxruntime` module, loaded on first use."""
    try:
        import onnxruntime as module
    except ImportError as error:
        raise UnsupportedError(
            f"onnxruntime cannot be imported ({error}); install onnxbind[cpu] or onnxbind[gpu]"
        ) from error
    return module


def runtime_session_class() -> Any:
    """`onnxruntime.InferenceSession`, or onnxruntime's own where a program has put ours in its place."""
    ort = onnxruntime()
    bases = getattr(ort.InferenceSession, "__mro__", ())
    if any(base.__module__ == "onnxbind.sessions" for base in bases):
        return ort.capi.onnxruntime_inference_collection.InferenceSession
    return ort.InferenceSession


def is_ort_value(value: object) -> bool:
    """Whether `value` is an `OrtValue`, without loading onnxruntime to find out."""
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), "OrtValue", ()))
