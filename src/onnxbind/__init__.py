"""The typed boundary between Python and ONNX.

Names are loaded on first use, so importing the package loads neither numpy, onnx nor a runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING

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

# Lightest first: a name is taken from the first module that offers it.
_EXPORTERS = ("errors", "typeinfo", "sessions")
_SUBMODULES = (
    *_EXPORTERS,
    "autodiff",
    "backend",
    "compat",
    "conformance",
    "limits",
    "testdata_loader",
    "testing",
    "training",
    "values",
)

if not TYPE_CHECKING:  # A visible __getattr__ would make type checkers accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name in __all__:
            for exporter in _EXPORTERS:
                module = import_module(f"{__name__}.{exporter}")
                if name in module.__all__:
                    globals()[name] = getattr(module, name)
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])
