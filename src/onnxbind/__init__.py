"""The typed boundary between Python and ONNX.

Names are loaded on first use, so importing the package loads neither numpy, onnx nor a runtime.
"""

from typing import TYPE_CHECKING

from onnxbind._lazy import lazy_exports

if TYPE_CHECKING:
    from onnxbind.errors import (
        Cancelled,
        ExecutionError,
        FormatError,
        OnnxBindError,
        SignatureWarning,
        UnsupportedError,
        ValidationError,
    )
    from onnxbind.sessions import Session
    from onnxbind.typeinfo import (
        ElementType,
        MapInfo,
        OpaqueInfo,
        OptionalInfo,
        SequenceInfo,
        Signature,
        SparseTensorInfo,
        TensorInfo,
        TypeInfo,
    )

__version__ = "0.1.0"

__all__ = [
    "Cancelled",
    "ElementType",
    "ExecutionError",
    "FormatError",
    "MapInfo",
    "OnnxBindError",
    "OpaqueInfo",
    "OptionalInfo",
    "SequenceInfo",
    "Session",
    "Signature",
    "SignatureWarning",
    "SparseTensorInfo",
    "TensorInfo",
    "TypeInfo",
    "UnsupportedError",
    "ValidationError",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        globals(),
        {
            "errors": [
                "Cancelled",
                "ExecutionError",
                "FormatError",
                "OnnxBindError",
                "SignatureWarning",
                "UnsupportedError",
                "ValidationError",
            ],
            "sessions": ["Session"],
            "typeinfo": ["ElementType", "Signature", *(name for name in __all__ if name.endswith("Info"))],
        },
        submodules=[
            "autodiff",
            "backend",
            "compat",
            "conformance",
            "errors",
            "limits",
            "sessions",
            "testdata_loader",
            "testing",
            "training",
            "typeinfo",
            "values",
        ],
    )
