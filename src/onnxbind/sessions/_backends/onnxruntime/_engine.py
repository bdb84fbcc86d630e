"""The onnxruntime backend."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import ExecutionError, UnsupportedError
from onnxbind.sessions import _ort_devices as devices
from onnxbind.sessions import _ort_routes as routes
from onnxbind.sessions._engine import Backend, Engine, Resident, Route, Settings
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._ort_errors import translated
from onnxbind.sessions._ort_session import CPU, create_session
from onnxbind.sessions._stop import Stop
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values._ort import parse_runtime_type, unwrap_value, wrap_value
from onnxbind.values._ort_import import onnxruntime
from onnxbind.values._ort_tensors import view
from onnxbind.values._packing import is_packed

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_NO_EXOTIC_SEQUENCES = "onnxruntime's Python package cannot return a sequence of a type that numpy lacks"
_NO_RAW_STRINGS = "onnxruntime's Python package cannot return a string that is not UTF-8"


def backend() -> Backend:
    return Backend("onnxruntime", onnxruntime().__version__, OrtEngine)


def _inner_session(session: Any) -> Any:
    """The binding's own session, whose calls skip checks that a plan has made; None if it has moved."""
    inner = getattr(session, "_sess", None)
    return inner if hasattr(inner, "run") and hasattr(inner, "run_with_ort_values") else None


class OrtEngine(Engine):
    def __init__(self, model: StoredModel, settings: Settings) -> None:
        super().__init__(model)
        is_part = model.origin is not None
        if settings.options is not None:
            model = model.standalone()
        config = {_DATA_FOLDER: str(model.folder)} if model.folder and not model.path else {}
        source = model.for_runtime()
        with model.named():
            self.session = create_session(source, settings, config=config, is_part=is_part)
        self.providers = tuple(self.session.get_providers())
        self._model = model
        self._settings = settings
        self._inner = _inner_session(self.session)
        self._options = onnxruntime().RunOptions()  # Passing None costs more than a tiny model's kernel.
        self._input_types = {**self.signature.inputs, **self.signature.overridable}
        self._library_engine: Engine | None = None
        self._lock = threading.Lock()

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        names = list(outputs)
        input_types = {name: self._input_types[name] for name in inputs}
        types = [self.output_type(name) for name in names]
        if any(map(routes.is_exotic_sequence, types)):
            return self._library(_NO_EXOTIC_SEQUENCES).route(inputs, outputs)
        if not any(name in inputs for name in names) and all(
            map(_is_bytewise, [*input_types.values(), *types])
        ):
            if not any(map(routes.is_exotic_tensor, [*input_types.values(), *types])):
                return self._native_route(names)
            if self._inner is not None and self.providers == (CPU,):
                return self._pointer_route(input_types, names, types)
        return self._general_route(input_types, names, types)

    def _native_route(self, names: list[str]) -> Route:
        """Arrays of numpy's own types in and out: nothing to convert."""
        call, options, controlled = (self._inner or self.session).run, self._options, self._call

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            if stop is not None:
                return controlled(partial(call, names, feeds), stop)  # type: ignore[no-any-return]
            try:
                return call(names, feeds, options)  # type: ignore[no-any-return]
            except Exception as error:
                raise translated(error) from error

        return run

    def _pointer_route(self, input_types: Mapping[str, Any], names: list[str], types: list[Any]) -> Route:
        """Numeric tensors in and out, some of types that numpy lacks: all go by pointer."""
        codes = {name: info.element_type.code for name, info in input_types.items()}
        dtypes = list(enumerate(info.element_type.dtype for info in types))
        wrap = onnxruntime().capi._pybind_state.OrtValue.ortvalue_from_numpy_with_onnx_type
        call, options, controlled = self._inner.run_with_ort_values, self._options, self._call

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            values, held = {}, []
            for name, array in feeds.items():
                if not array.flags.c_contiguous:
                    held.append(array := array.copy())
                values[name] = wrap(array, codes[name])
            try:
                fetched = (
                    call(values, names, options)
                    if stop is None
                    else controlled(partial(call, values, names), stop)
                )
            except Exception as error:
                raise translated(error) from error
            results = []
            for index, dtype in dtypes:  # Iterating over `fetched` would end in a slow C++ exception.
                value = fetched[index]
                results.append(view(value.data_ptr(), value.shape(), dtype, value))
            return results

        return run

    def _general_route(self, input_types: Mapping[str, Any], names: list[str], types: list[Any]) -> Route:
        by_values = any(map(routes.is_exotic_tensor, types))
        feeders: dict[str, routes.Converter | None]
        readers: list[routes.Converter | None]
        if by_values:
            feeders = {name: partial(wrap_value, info=info) for name, info in input_types.items()}
            readers = [partial(unwrap_value, info=info) for info in types]
            call = self.session.run_with_ort_values
        else:
            feeders = {name: routes.feeder(info) for name, info in input_types.items()}
            readers = [routes.reader(info) for info in types]
            call = (self._inner or self.session).run
        may_alias = any(name in input_types for name in names) or not all(
            isinstance(info, TensorInfo) for info in input_types.values()
        )
        may_alias |= any(routes.holds_tensors(info) for info in types)

        def through_library(need: object, feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            return self._library(need).route(list(input_types), names)(feeds, stop)

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            try:
                values = {
                    name: feed(value) if (feed := feeders[name]) else value
                    for name, value in feeds.items()
                    if value is not None
                }
            except UnsupportedError as error:
                return through_library(error, feeds, stop)
            try:
                results = self._call(partial(call, names, values), stop)
                results = [
                    read(result) if read and result is not None else result
                    for read, result in zip(readers, results, strict=True)
                ]
            except Exception as error:
                if not isinstance(error.__cause__, UnicodeDecodeError):
                    raise
                return through_library(_NO_RAW_STRINGS, feeds, stop)
            if not may_alias:
                return results
            # The OrtValue of a strided array points into a copy, which ends with this call.
            copies = [getattr(value, "_numpy_obj", None) for value in values.values()]
            return routes.detached(results, [*feeds.values(), *copies])

        return run

    def _call(self, call: Callable[[Any], Any], stop: Stop | None) -> Any:
        """Give `call` its RunOptions, through which another thread can end it."""
        try:
            if stop is None:
                return call(self._options)
            options = onnxruntime().RunOptions()
            with stop.interrupting(partial(setattr, options, "terminate", True)):
                return call(options)
        except Exception as error:
            if (ours := translated(error)) is error:
                raise
            raise ours from error

    def _library(self, need: object) -> Engine:
        """The same model in onnxruntime's C library, for the values that its Python package cannot carry."""
        from onnxbind.sessions._ort_library import LibraryEngine

        with self._lock:
            if self._library_engine is None:
                types = {name: self.output_type(name) for name in self.signature.outputs}
                try:
                    self._library_engine = LibraryEngine(self._model, self._settings, types)
                except (UnsupportedError, ExecutionError) as error:
                    raise UnsupportedError(f"{need}, and its C library is no way out: {error}") from error
            return self._library_engine

    def run_in_place(
        self,
        feeds: dict[str, Any],
        outputs: Sequence[str],
        buffers: Mapping[str, NDArray[Any]],
        on_device: Collection[str],
        stop: Stop | None,
    ) -> list[Any] | None:
        types = {name: self.output_type(name) for name in outputs}
        # An output that is an input is handed back as it came, whatever it is bound to.
        direct = {name: a for name, a in buffers.items() if _is_bytewise(types[name]) and name not in feeds}
        only_way = bool(on_device) or any(isinstance(value, Resident) for value in feeds.values())
        if not only_way and not (direct and all(_is_bytewise(self._input_types[name]) for name in feeds)):
            return None
        values = {
            name: value.handle if isinstance(value, Resident) else wrap_value(value, self._input_types[name])
            for name, value in feeds.items()
            if value is not None
        }
        places = {name: self.device_of(name) for name in on_device}
        return devices.run_bound(self.session, values, types, direct, places, partial(self._call, stop=stop))

    def adopt(self, value: object) -> Resident | None:
        return devices.adopt(value)

    def overrides(self, initializer: str) -> bool:
        return any(value.name == initializer for value in self.session.get_overridable_initializers())

    def output_type(self, name: str) -> TypeInfo:
        declared = self.signature.outputs[name]
        if declared is not None:
            return declared
        return parse_runtime_type(next(v.type for v in self.session.get_outputs() if v.name == name))

    def device_of(self, name: str) -> str:
        return devices.device_of(self.session, name)


def _is_bytewise(info: TypeInfo | None) -> bool:
    """Whether values of this type are tensors that numpy and onnxruntime lay out alike."""
    if not isinstance(info, TensorInfo):
        return False
    return info.element_type.dtype != np.dtype(object) and not is_packed(info.element_type)
