"""The few functions of onnxruntime's C API that we call, through the library in its Python wheel."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._backends._onnxruntime_errors import from_status
from onnxbind.sessions._backends.onnxruntime._session import FATAL_ONLY
from onnxbind.values import onnxruntime

_API_VERSION = 15
_LIBRARY_NAMES = ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll")
_NOT_IMPLEMENTED = 9
_P, _N = c_void_p, c_size_t

# The place of each function in the OrtApi table, which no release may change, and its parameters.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "GetErrorCode": (1, _P),
    "GetErrorMessage": (2, _P),
    "CreateEnv": (3, c_int, c_char_p, _P),
    "DisableTelemetryEvents": (6, _P),
    "CreateSession": (7, _P, _P, _P, _P),
    "CreateSessionFromArray": (8, _P, c_char_p, _N, _P, _P),
    "Run": (9, _P, _P, _P, _P, _N, _P, _N, _P),
    "CreateSessionOptions": (10, _P),
    "AddSessionConfigEntry": (130, _P, c_char_p, c_char_p),
    "RegisterCustomOpsLibrary_V2": (228, _P, _P),
    "SetSessionLogSeverityLevel": (22, _P, c_int),
    "SetSessionGraphOptimizationLevel": (23, _P, c_int),
    "SetIntraOpNumThreads": (24, _P, c_int),
    "CreateRunOptions": (39, _P),
    "RunOptionsSetTerminate": (46, _P),
    "CreateTensorAsOrtValue": (48, _P, _P, _N, c_int, _P),
    "GetTensorMutableData": (51, _P, _P),
    "GetStringTensorDataLength": (53, _P, _P),
    "GetStringTensorContent": (54, _P, _P, _N, _P, _N),
    "GetDimensionsCount": (61, _P, _P),
    "GetDimensions": (62, _P, _P, _N),
    "GetTensorTypeAndShape": (65, _P, _P),
    "GetAllocatorWithDefaultOptions": (78, _P),
    "GetValue": (80, _P, c_int, _P, _P),
    "GetValueCount": (81, _P, _P),
    "CreateValue": (82, _P, _N, c_int, _P),
    "ReleaseStatus": (93, _P),
    "ReleaseSession": (95, _P),
    "ReleaseValue": (96, _P),
    "ReleaseRunOptions": (97, _P),
    "ReleaseTensorTypeAndShapeInfo": (99, _P),
    "ReleaseSessionOptions": (100, _P),
    "HasValue": (192, _P, _P),
    "GetResizedStringTensorElementBuffer": (252, _P, _N, _N, _P),
}
_RESULTS = {"GetErrorCode": c_int, "GetErrorMessage": c_char_p}


class Handle:
    """An object of the library, released when the last reference to it goes."""

    def __init__(self, address: int, release: Callable[[int], object]) -> None:
        self._as_parameter_ = c_void_p(address)
        weakref.finalize(self, release, address).atexit = False


class Api:
    def __init__(self, library: ctypes.CDLL) -> None:
        library.OrtGetApiBase.restype = POINTER(c_void_p)
        table = ctypes.CFUNCTYPE(POINTER(c_void_p), c_uint32)(library.OrtGetApiBase()[0])(_API_VERSION)
        self._functions = {
            name: ctypes.CFUNCTYPE(_result_type(name), *parameters)(table[index])
            for name, (index, *parameters) in _FUNCTIONS.items()
        }
        self.environment = self.get(c_void_p, "CreateEnv", FATAL_ONLY, b"onnxbind")
        self.call("DisableTelemetryEvents", self.environment)
        self.allocator = self.get(c_void_p, "GetAllocatorWithDefaultOptions")

    def call(self, name: str, *arguments: Any) -> None:
        """Call a function that returns a status, and raise our error for a failure."""
        if status := self._functions[name](*arguments):
            code, message = (self._functions[f](status) for f in ("GetErrorCode", "GetErrorMessage"))
            self._functions["ReleaseStatus"](status)
            kind = "NotImplemented" if code == _NOT_IMPLEMENTED else "Fail"
            raise from_status(kind, message.decode(errors="replace"))

    def get(self, result_type: Any, name: str, *arguments: Any) -> int:
        """Call a function whose last parameter receives a number or an address."""
        result = result_type()
        self.call(name, *arguments, byref(result))
        return result.value or 0

    def make(self, kind: str, name: str, *arguments: Any) -> Handle:
        """Call a function whose last parameter receives a new object of the class `Ort<kind>`."""
        return self.own(kind, self.get(c_void_p, name, *arguments))

    def own(self, kind: str, address: int) -> Handle:
        return Handle(address, self._functions[f"Release{kind}"])


def _result_type(name: str) -> Any:
    return None if name.startswith("Release") else _RESULTS.get(name, c_void_p)


def array_of(handles: list[Handle]) -> Any:
    """The handles as a C array, which does not keep them alive."""
    return (c_void_p * len(handles))(*(handle._as_parameter_ for handle in handles))


@cache
def api() -> Api:
    folder = Path(onnxruntime().__file__).parent / "capi"
    for path in (path for pattern in _LIBRARY_NAMES for path in sorted(folder.glob(pattern))):
        try:
            return Api(ctypes.CDLL(str(path)))
        except OSError as error:
            raise UnsupportedError(f"it cannot be loaded: {error}") from error
    raise UnsupportedError("this build comes without it")
