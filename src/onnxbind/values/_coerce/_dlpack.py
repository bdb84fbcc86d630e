"""A view of any DLPack producer's memory, also in the element types that numpy's importer refuses."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from onnxbind.values._coerce._numbers import Array

_CPU = 1
_UNSIGNED = 1
# DLPack's type code and width.
_EXOTIC = {
    (4, 16): ml_dtypes.bfloat16,
    (10, 8): ml_dtypes.float8_e4m3fn,
    (11, 8): ml_dtypes.float8_e4m3fnuz,
    (12, 8): ml_dtypes.float8_e5m2,
    (13, 8): ml_dtypes.float8_e5m2fnuz,
    (14, 8): ml_dtypes.float8_e8m0fnu,
}


class _Header(ctypes.Structure):
    """The start of a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# A prototype of our own, because `ctypes.pythonapi`'s function objects are shared by the whole process.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """Offers numpy a capsule that was already taken from its producer."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


def from_dlpack(producer: Any) -> Array:
    """The producer's memory as an array that keeps it alive."""
    try:
        return np.from_dlpack(producer)
    except (RuntimeError, BufferError):
        if producer.__dlpack_device__()[0] != _CPU:
            raise
        capsule = producer.__dlpack__()
        header = _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
        if (dtype := _EXOTIC.get((header.code, header.bits))) is None:
            raise
        header.code = _UNSIGNED  # The header belongs to this one export, so it can be relabelled.
        return np.asarray(np.from_dlpack(_Exported(capsule)).view(dtype))
