"""The way of one call through a loaded onnxruntime session, chosen by the types of its values."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from onnxbind import values
from onnxbind.errors import ExecutionError, OnnxBindError, UnsupportedError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime import _routes as routes
from onnxbind.sessions._backends.onnxruntime._session import CPU
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Engine, InvalidModel, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import BY_CODE, Signature, TypeInfo
from onnxbind.values import onnxruntime

_NO_EXOTIC_SEQUENCES = "onnxruntime's Python package cannot return a sequence of a type that numpy lacks"
_NO_RAW_STRINGS = "onnxruntime's Python package cannot return a string that is not UTF-8"


class Router:
    """Gives the `Route` for some inputs and outputs of `session`.

    `inner` is the binding's own session, if it can be had. `origin` gives what the session was loaded from,
    and is called only when a call needs the C library.
    """

    def __init__(
        self,
        session: Any,
        inner: Any,
        signature: Signature,
        origin: Callable[[], tuple[StoredModel, EngineSettings]],
    ) -> None:
        self._session = session
        self._inner = inner
        self._input_types = signature.inputs | signature.overridable
        self._declared_outputs = signature.outputs
        self._origin = origin
        self._library_engine: Engine | None = None
        self._lock = threading.Lock()
        self._is_cpu_only = list(session.get_providers()) == [CPU]
        self.options = onnxruntime().RunOptions()  # Passing None costs more than a tiny model's kernel.
        self._idle_options: list[tuple[Any, Callable[[], None]]] = []

    def output_type(self, name: str) -> TypeInfo:
        declared = self._declared_outputs[name]
        if declared is not None:
            return declared
        return values.parse_runtime_type(self._inferred_types[name])

    @cached_property
    def _inferred_types(self) -> dict[str, str]:
        return {value.name: value.type for value in self._session.get_outputs()}

    def with_options(self, options: Any) -> "Router":
        """One whose calls have these `RunOptions`. The C library cannot be given them."""
        router = copy.copy(self)
        router.options = options
        router._library = self._library  # type: ignore[method-assign]
        return router

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        names = list(outputs)
        input_types = {name: self._input_types[name] for name in inputs}
        types = [self.output_type(name) for name in names]
        if any(map(routes.is_exotic_sequence, types)):
            return self._library(_NO_EXOTIC_SEQUENCES).route(inputs, outputs)
        every_type = [*input_types.values(), *types]
        if not routes.may_alias(input_types, dict(zip(names, types, strict=True))):
            is_exotic = any(map(routes.is_exotic_tensor, every_type))
            converters = [*map(routes.feeder, input_types.values()), *map(routes.reader, types)]
            if not is_exotic and not any(converters):
                return self._native_route(inputs, names)
            if self._inner is not None and self._is_cpu_only and all(map(routes.is_bytewise, every_type)):
                return self._pointer_route(input_types, names, types)
        return self._general_route(input_types, names, types)

    def _native_route(self, inputs: Sequence[str], names: list[str]) -> Route:
        """Arrays of numpy's own types in, and nothing to convert on the way out."""
        call, options, controlled = (self._inner or self._session).run, self.options, self.call

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            try:
                if stop is None:
                    return call(names, feeds, options)  # type: ignore[no-any-return]
                return controlled(stop, call, names, feeds)  # type: ignore[no-any-return]
            except Exception as error:
                if _is_about_raw_strings(error):
                    return self._library(_NO_RAW_STRINGS).route(inputs, names)(feeds, stop)
                if isinstance(error, OnnxBindError):
                    raise
                raise translated(error) from error

        return run

    def _pointer_route(self, input_types: Mapping[str, Any], names: list[str], types: list[Any]) -> Route:
        """Numeric tensors in and out, some of types that numpy lacks: all go by pointer."""
        codes = {name: info.element_type.code for name, info in input_types.items()}
        wrap = onnxruntime().capi._pybind_state.OrtValue.ortvalue_from_numpy_with_onnx_type
        view = values.view
        call, options, controlled = self._inner.run_with_ort_values, self.options, self.call

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            fed, held = {}, []
            for name, array in feeds.items():
                if not array.flags.c_contiguous:
                    held.append(array := array.copy())
                fed[name] = wrap(array, codes[name])
            try:
                fetched = call(fed, names, options) if stop is None else controlled(stop, call, fed, names)
            except Exception as error:
                raise translated(error) from error
            results = []
            for index in range(len(names)):  # Iterating over `fetched` would end in a slow C++ exception.
                value = fetched[index]
                dtype = BY_CODE[value.element_type()].dtype
                results.append(view(value.data_ptr(), value.shape(), dtype, value))
            return results

        return run

    def _general_route(self, input_types: Mapping[str, Any], names: list[str], types: list[Any]) -> Route:
        by_values = any(map(routes.is_exotic_tensor, types))
        feeders: dict[str, routes.Converter | None]
        readers: list[routes.Converter | None]
        if by_values:
            feeders = {name: partial(values.wrap_value, info=info) for name, info in input_types.items()}
            readers = [partial(values.unwrap_value, info=info) for info in types]
            call = self._session.run_with_ort_values
        else:
            feeders = {name: routes.feeder(info) for name, info in input_types.items()}
            readers = [routes.reader(info) for info in types]
            call = (self._inner or self._session).run
        may_alias = routes.may_alias(input_types, dict(zip(names, types, strict=True)))

        def through_library(need: object, feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            return self._library(need).route(list(input_types), names)(feeds, stop)

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            try:
                fed = {
                    name: feed(value) if (feed := feeders[name]) else value
                    for name, value in feeds.items()
                    if value is not None
                }
            except UnsupportedError as error:
                return through_library(error, feeds, stop)
            try:
                results = self.call(stop, call, names, fed)
                results = [
                    read(result) if read and result is not None else result
                    for read, result in zip(readers, results, strict=True)
                ]
            except Exception as error:
                if not _is_about_raw_strings(error):
                    raise
                return through_library(_NO_RAW_STRINGS, feeds, stop)
            if not may_alias:
                return results
            # The OrtValue of a strided array points into a copy, which ends with this call.
            copies = [getattr(value, "_numpy_obj", None) for value in fed.values()]
            return routes.detached(results, [*feeds.values(), *copies])

        return run

    def call(self, stop: Stop | None, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call with RunOptions as the last argument, through which another thread can end the call."""
        try:
            if stop is None:
                return call(*arguments, self.options)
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
                types = {name: self.output_type(name) for name in self._declared_outputs}
                try:
                    self._library_engine = LibraryEngine(*self._origin(), types)
                except (UnsupportedError, ExecutionError, InvalidModel) as error:
                    raise UnsupportedError(f"{need}, and its C library is no way out: {error}") from error
            return self._library_engine


def _is_about_raw_strings(error: Exception) -> bool:
    return isinstance(error, UnicodeDecodeError) or isinstance(error.__cause__, UnicodeDecodeError)
