"""onnxruntime through its C library, for the values that its Python package cannot carry.

Those are empty maps, maps whose values are not floats, sequences of maps with different keys, sequences of
bfloat16 tensors, strings that are not UTF-8, and a map beside an output of a type that numpy lacks.
"""

import ctypes
import math
import os
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from itertools import pairwise
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._util import as_text
from onnxbind.errors import ExecutionError, UnsupportedError
from onnxbind.sessions._backends.onnxruntime._in_force import config_entries, with_supplied_weights
from onnxbind.sessions._backends.onnxruntime._library_api import Handle, api, array_of
from onnxbind.sessions._backends.onnxruntime._routes import of_scalars
from onnxbind.sessions._backends.onnxruntime._session import (
    FATAL_ONLY,
    is_cpu_only,
    session_options,
)
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Engine, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import ElementType, MapInfo, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo
from onnxbind.values import empty_sequence_model, fill, read

_SEQUENCE, _MAP = 2, 3
_LAST_SHARED_CODE = ElementType.FLOAT4E2M1.code  # The C API numbers later types in an order of its own.


class LibraryEngine(Engine):
    def __init__(
        self, model: StoredModel, settings: EngineSettings, output_types: Mapping[str, TypeInfo]
    ) -> None:
        super().__init__(model, settings)
        if not is_cpu_only(settings):
            raise UnsupportedError("it runs on the CPU only")
        self._types = {**self.signature.inputs, **self.signature.overridable, **output_types}
        self._model = with_supplied_weights(model, settings).standalone()
        self._session = _load(self._model.for_runtime(), settings)

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            values = {name: _make(v, self._types[name]) for name, v in feeds.items() if v is not None}
            results = _run(self._session, values, outputs, stop)
            return [_read(result, self._types[name]) for name, result in zip(outputs, results, strict=True)]

        return run


def _load(model: str | bytes, settings: EngineSettings) -> Handle:
    library = api()
    options = library.make("SessionOptions", "CreateSessionOptions")
    library.call("SetSessionLogSeverityLevel", options, FATAL_ONLY)
    with session_options(attrs.evolve(settings, profile=False, custom_ops=()), {}, is_part=True) as given:
        library.call("SetIntraOpNumThreads", options, given.intra_op_num_threads)
        library.call("SetSessionGraphOptimizationLevel", options, int(given.graph_optimization_level))
    for key, value in config_entries(settings).items():
        library.call("AddSessionConfigEntry", options, key.encode(), value.encode())
    for path in settings.custom_ops:
        library.call("RegisterCustomOpsLibrary_V2", options, _path(path))
    if isinstance(model, bytes):
        return library.make(
            "Session", "CreateSessionFromArray", library.environment, model, len(model), options
        )
    return library.make("Session", "CreateSession", library.environment, _path(model), options)


def _path(path: str) -> Any:
    return ctypes.c_wchar_p(path) if os.name == "nt" else c_char_p(os.fsencode(path))


def _run(
    session: Handle, feeds: Mapping[str, Handle], outputs: Sequence[str], stop: Stop | None
) -> list[Handle]:
    library = api()
    options = library.make("RunOptions", "CreateRunOptions")
    fetched = (c_void_p * len(outputs))()
    inputs = (_texts(list(feeds)), array_of(list(feeds.values())), len(feeds))
    call = partial(library.call, "Run", session, options, *inputs, _texts(outputs), len(outputs), fetched)
    if stop is None:
        call()
    else:
        stop.interruptible(partial(library.call, "RunOptionsSetTerminate", options), call)
    return [library.own("Value", address or 0) for address in fetched]


def _texts(names: Sequence[str]) -> Any:
    return (c_char_p * len(names))(*(name.encode() for name in names))


def _make(value: Any, info: TypeInfo | None) -> Handle:
    match info:
        case TensorInfo():
            return _make_tensor(value, info.element_type)
        case OptionalInfo():
            return _make(value, info.element)
        case SequenceInfo() if not value:  # The library makes a sequence only from its first item.
            carrier, output = empty_sequence_model(info)
            return _run(_load(carrier, EngineSettings(threads=1)), {}, [output], None)[0]
        case SequenceInfo():
            return _combine([_make(item, info.element) for item in value], _SEQUENCE, info)
        case MapInfo(value=TensorInfo(element_type=item_type)):
            value = of_scalars(value)
            keys = _make_tensor(np.array(list(value), info.key_type.dtype), info.key_type)
            items = _make_tensor(np.array(list(value.values()), item_type.dtype), item_type)
            return _combine([keys, items], _MAP, info)
    raise UnsupportedError(f"onnxruntime has no way to take {info} in this call")


def _combine(parts: list[Handle], kind: int, info: TypeInfo) -> Handle:
    try:
        return api().make("Value", "CreateValue", array_of(parts), len(parts), kind)
    except ExecutionError as error:
        raise UnsupportedError(f"onnxruntime has no way to take {info}") from error


def _make_tensor(array: NDArray[Any], element_type: ElementType) -> Handle:
    if element_type.code > _LAST_SHARED_CODE:
        raise UnsupportedError(f"onnxruntime has no way to take {element_type} tensors in this call")
    library = api()
    shape = (c_int64 * array.ndim)(*array.shape)
    tensor = library.make(
        "Value", "CreateTensorAsOrtValue", library.allocator, shape, array.ndim, element_type.code
    )
    if element_type is not ElementType.STRING:
        fill(library.get(c_void_p, "GetTensorMutableData", tensor), array, element_type)
        return tensor
    for index, item in enumerate(array.ravel()):
        data = item.encode() if isinstance(item, str) else item
        place = library.get(c_void_p, "GetResizedStringTensorElementBuffer", tensor, index, len(data))
        ctypes.memmove(place, data, len(data))
    return tensor


def _read(value: Handle, info: TypeInfo | None) -> Any:
    library = api()

    def part(index: int) -> Handle:
        return library.make("Value", "GetValue", value, index, library.allocator)

    match info:
        case TensorInfo():
            return _read_tensor(value, info.element_type)
        case OptionalInfo():
            return _read(value, info.element) if library.get(c_int, "HasValue", value) else None
        case SequenceInfo():
            count = library.get(c_size_t, "GetValueCount", value)
            try:
                return [_read(part(index), info.element) for index in range(count)]
            except ExecutionError as error:
                raise UnsupportedError(f"onnxruntime has no way to return {info}") from error
        case MapInfo(value=TensorInfo(element_type=item_type)):
            keys, items = _read_tensor(part(0), info.key_type), _read_tensor(part(1), item_type)
            return dict(zip(keys.tolist(), items.tolist(), strict=True))
    raise UnsupportedError(f"onnxruntime has no way to return {info} from this call")


def _read_tensor(tensor: Handle, element_type: ElementType) -> NDArray[Any]:
    library = api()
    outline = library.make("TensorTypeAndShapeInfo", "GetTensorTypeAndShape", tensor)
    dims = (c_int64 * library.get(c_size_t, "GetDimensionsCount", outline))()
    library.call("GetDimensions", outline, dims, len(dims))
    shape = tuple(dims)
    if not (count := math.prod(shape)):
        return np.empty(shape, element_type.dtype)
    if element_type is not ElementType.STRING:
        # A copy, because one tensor can be behind several outputs.
        return read(library.get(c_void_p, "GetTensorMutableData", tensor), shape, element_type, tensor).copy()
    size = library.get(c_size_t, "GetStringTensorDataLength", tensor)
    content, starts = ctypes.create_string_buffer(size + 1), (c_size_t * count)()
    library.call("GetStringTensorContent", tensor, content, size, starts, count)
    data = content.raw
    return np.array([as_text(data[a:b]) for a, b in pairwise([*starts, size])], object).reshape(shape)
