"""The onnxruntime backend."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnxbind.errors import ExecutionError, UnsupportedError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime import _routes as routes
from onnxbind.sessions._backends.onnxruntime._binding import BindingRoute, adopt, bind_arrays, device_of
from onnxbind.sessions._backends.onnxruntime._session import (
    CPU,
    DATA_FOLDER,
    config_entry,
    create_session,
    is_callers_object,
    newest_opset,
)
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import (
    Arrays,
    BoundRoute,
    Engine,
    InvalidModel,
    Resident,
    ResolvedBackend,
    Route,
)
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import SWITCHES, EngineSettings
from onnxbind.typeinfo import ElementType, TypeInfo
from onnxbind.values import onnxruntime, parse_runtime_type, unwrap_value, view, wrap_value

_NO_EXOTIC_SEQUENCES = "onnxruntime's Python package cannot return a sequence of a type that numpy lacks"
_NO_RAW_STRINGS = "onnxruntime's Python package cannot return a string that is not UTF-8"


def backend() -> ResolvedBackend:
    return ResolvedBackend("onnxruntime", onnxruntime().__version__, OrtEngine)


def _inner_session(session: Any) -> Any:
    """The binding's own session, whose calls skip checks that a plan has made; None if it has moved."""
    inner = getattr(session, "_sess", None)
    return inner if hasattr(inner, "run") and hasattr(inner, "run_with_ort_values") else None


class OrtEngine(Engine):
    switches = SWITCHES
    computes_double = True

    @classmethod
    def newest_opset(cls) -> int:
        return newest_opset()

    @classmethod
    def supplied_data(cls, settings: EngineSettings) -> Path | bool:
        folder = config_entry(settings, DATA_FOLDER)
        return Path(folder) if folder else is_callers_object(settings)

    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._model, self._settings = model, settings
        self._scratch = tempfile.TemporaryDirectory(prefix="onnxbind-") if settings.profile else None
        with model.named():
            self.session = self._load(model, settings)
        self.providers = tuple(self.session.get_providers())
        self._inner = _inner_session(self.session)
        self._options = onnxruntime().RunOptions()  # Passing None costs more than a tiny model's kernel.
        self._idle_options: list[tuple[Any, Callable[[], None]]] = []
        self._input_types = self.signature.inputs | self.signature.overridable
        self._overridable = {value.name for value in self.session.get_overridable_initializers()}
        self._library_engine: Engine | None = None
        self._lock = threading.Lock()

    def _load(self, model: StoredModel, settings: EngineSettings) -> Any:
        defaults = (
            {"profile_file_prefix": os.path.join(self._scratch.name, "profile")} if self._scratch else {}
        )
        load = partial(create_session, settings=settings, defaults=defaults, is_part=model.origin is not None)
        if model.path is None and model.missing_data is not None and model.folder is None:
            with model.as_file() as path:  # Given bytes, it would take data files from the working folder.
                return load(str(path))
        if model.path is None and model.folder is not None and not config_entry(settings, DATA_FOLDER):
            if is_callers_object(settings) or model.has_linked_data():
                self._model = model = model.standalone()
            else:
                defaults[DATA_FOLDER] = os.fspath(model.folder or "")
        return load(model.for_runtime())

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        names = list(outputs)
        input_types = {name: self._input_types[name] for name in inputs}
        types = [self.output_type(name) for name in names]
        if any(map(routes.is_exotic_sequence, types)):
            return self._library(_NO_EXOTIC_SEQUENCES).route(inputs, outputs)
        every_type = [*input_types.values(), *types]
        if input_types.keys().isdisjoint(names) and all(map(routes.is_bytewise, every_type)):
            if not any(map(routes.is_exotic_tensor, every_type)):
                return self._native_route(names)
            if self._inner is not None and self.providers == (CPU,):
                return self._pointer_route(input_types, names, types)
        return self._general_route(input_types, names, types)

    def _native_route(self, names: list[str]) -> Route:
        """Arrays of numpy's own types in and out: nothing to convert."""
        call, options, controlled = (self._inner or self.session).run, self._options, self._call

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            if stop is not None:
                return controlled(stop, call, names, feeds)  # type: ignore[no-any-return]
            try:
                return call(names, feeds, options)  # type: ignore[no-any-return]
            except Exception as error:
                raise translated(error) from error

        return run

    def _pointer_route(self, input_types: Mapping[str, Any], names: list[str], types: list[Any]) -> Route:
        """Numeric tensors in and out, some of types that numpy lacks: all go by pointer."""
        codes = {name: info.element_type.code for name, info in input_types.items()}
        dtypes = {each.code: each.dtype for each in ElementType}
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
                    call(values, names, options) if stop is None else controlled(stop, call, values, names)
                )
            except Exception as error:
                raise translated(error) from error
            results = []
            for index in range(len(names)):  # Iterating over `fetched` would end in a slow C++ exception.
                value = fetched[index]
                results.append(view(value.data_ptr(), value.shape(), dtypes[value.element_type()], value))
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
        may_alias = routes.may_alias(input_types, dict(zip(names, types, strict=True)))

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
                results = self._call(stop, call, names, values)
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

    def _call(self, stop: Stop | None, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call with RunOptions as the last argument, through which another thread can end the call."""
        try:
            if stop is None:
                return call(*arguments, self._options)
            try:
                options, terminate = pair = self._idle_options.pop()
            except IndexError:
                options = onnxruntime().RunOptions()
                terminate = partial(setattr, options, "terminate", True)
                pair = options, terminate
            results = stop.interruptible(terminate, call, *arguments, options)
            if not options.terminate:
                self._idle_options.append(pair)
            return results
        except Exception as error:
            ours = translated(error)
            if ours is error:
                raise
            raise ours from error

    def _library(self, need: object) -> Engine:
        """The same model in onnxruntime's C library, for the values that its Python package cannot carry."""
        from onnxbind.sessions._backends.onnxruntime._library import LibraryEngine

        with self._lock:
            if self._library_engine is None:
                types = {name: self.output_type(name) for name in self.signature.outputs}
                try:
                    self._library_engine = LibraryEngine(self._model, self._settings, types)
                except (UnsupportedError, ExecutionError, InvalidModel) as error:
                    raise UnsupportedError(f"{need}, and its C library is no way out: {error}") from error
            return self._library_engine

    def bound_route(
        self, inputs: Sequence[str], outputs: Sequence[str], on_device: Collection[str]
    ) -> BoundRoute:
        input_types = {name: self._input_types[name] for name in inputs}
        output_types = {name: self.output_type(name) for name in outputs}
        places = {name: self.device_of(name) for name in on_device}
        return BindingRoute(self.session, input_types, output_types, places, self._call)

    def fixed_call(self, inputs: Arrays, outputs: Arrays) -> Callable[[Stop | None], object] | None:
        arrays = [*inputs.values(), *outputs.values()]
        is_plain = all(
            array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 and array.size for array in arrays
        )
        if self.providers != (CPU,) or self._inner is None or not is_plain or inputs.keys() & outputs.keys():
            return None
        binding = self.session.io_binding()
        bind_arrays(binding, inputs, outputs)
        binding.arrays = arrays
        call, options, controlled = self._inner.run_with_iobinding, self._options, self._call

        def run(stop: Stop | None) -> None:
            if stop is not None:
                controlled(stop, call, binding._iobinding)
                return
            try:
                call(binding._iobinding, options)
            except Exception as error:
                raise translated(error) from error

        return run

    def end_profiling(self) -> list[dict[str, Any]]:
        path = self.session.end_profiling()
        if not path:
            raise UnsupportedError("this session is not being profiled; open it with profile=True")
        events: list[dict[str, Any]] = json.loads(Path(path).read_bytes())
        return events

    def adopt(self, value: object) -> Resident | None:
        return adopt(value, self.session)

    def overrides(self, initializer: str) -> bool:
        return initializer in self._overridable

    def output_type(self, name: str) -> TypeInfo:
        declared = self.signature.outputs[name]
        if declared is not None:
            return declared
        return parse_runtime_type(self._inferred_types[name])

    @cached_property
    def _inferred_types(self) -> dict[str, str]:
        return {value.name: value.type for value in self.session.get_outputs()}

    def device_of(self, name: str) -> str:
        return device_of(self.session, name)
