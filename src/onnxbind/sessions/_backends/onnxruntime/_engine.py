"""The onnxruntime backend."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime._binding import BindingRoute, adopt, bind_arrays, device_of
from onnxbind.sessions._backends.onnxruntime._router import Router
from onnxbind.sessions._backends.onnxruntime._session import (
    CPU,
    DATA_FOLDER,
    config_entry,
    create_session,
    inner_session,
    is_callers_object,
    newest_opset,
)
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import (
    Arrays,
    BoundRoute,
    Engine,
    Resident,
    ResolvedBackend,
    Route,
)
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import SWITCHES, EngineSettings
from onnxbind.typeinfo import TypeInfo
from onnxbind.values import onnxruntime

if TYPE_CHECKING:
    from pathlib import Path


def backend() -> ResolvedBackend:
    return ResolvedBackend("onnxruntime", onnxruntime().__version__, OrtEngine)


def _scratch_folder() -> Any:
    import tempfile

    return tempfile.TemporaryDirectory(prefix="onnxbind-")


class OrtEngine(Engine):
    switches = SWITCHES
    computes_double = True

    @classmethod
    def newest_opset(cls) -> int:
        return newest_opset()

    @classmethod
    def supplied_data(cls, settings: EngineSettings) -> "Path | bool":
        folder = config_entry(settings, DATA_FOLDER)
        if not folder:
            return is_callers_object(settings)
        from pathlib import Path

        return Path(folder)

    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._model = model
        self._scratch = _scratch_folder() if settings.profile else None
        with model.named():
            self.session = self._load(model, settings)
        self.providers = tuple(self.session.get_providers())
        self._inner = inner_session(self.session)
        origin = self._model, settings
        self._router = Router(self.session, self._inner, self.signature, lambda: origin)
        self._input_types = self.signature.inputs | self.signature.overridable
        self._overridable = {value.name for value in self.session.get_overridable_initializers()}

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
        source = model.for_runtime()
        session = load(source)
        if isinstance(source, str) and not model.is_in_place():  # It may have read the file's successor.
            return load(model.for_runtime())
        return session

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        return self._router.route(inputs, outputs)

    def bound_route(
        self, inputs: Sequence[str], outputs: Sequence[str], on_device: Collection[str]
    ) -> BoundRoute:
        input_types = {name: self._input_types[name] for name in inputs}
        output_types = {name: self.output_type(name) for name in outputs}
        places = {name: self.device_of(name) for name in on_device}
        return BindingRoute(self.session, input_types, output_types, places, self._router.call)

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
        call, options, controlled = self._inner.run_with_iobinding, self._router.options, self._router.call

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
        import json

        with open(path, "rb") as file:
            events: list[dict[str, Any]] = json.load(file)
        return events

    def adopt(self, value: object) -> Resident | None:
        return adopt(value, self.session)

    def overrides(self, initializer: str) -> bool:
        return initializer in self._overridable

    def output_type(self, name: str) -> TypeInfo:
        return self._router.output_type(name)

    def device_of(self, name: str) -> str:
        return device_of(self.session, name)
