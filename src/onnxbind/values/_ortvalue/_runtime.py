"""The optional onnxruntime package."""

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
