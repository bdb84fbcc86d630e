"""Finding onnxruntime, which is optional and slow to import, and reading its names for types."""

import re
import sys
from typing import TYPE_CHECKING, Any

from onnxbind.errors import UnsupportedError

if TYPE_CHECKING:
    from onnxbind.typeinfo import TypeInfo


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


def parse_runtime_type(text: str) -> "TypeInfo":
    """The type that onnxruntime writes as, for example, `seq(map(string,tensor(float)))`."""
    from onnxbind.typeinfo import parse

    text = re.sub(r"sparse_tensor\((\w+)\)", r"sparse_tensor(\1[])", text)
    return parse(re.sub(r"\btensor\((\w+)\)", r"\1[]", text))
