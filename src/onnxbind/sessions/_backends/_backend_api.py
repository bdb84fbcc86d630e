"""Any object that follows ONNX's Backend API, as a backend."""

import sys
from functools import partial
from typing import Any

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._backends._foreign import ErrorDialect, Prepared, SerialEngine
from onnxbind.sessions._engine import ResolvedBackend
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings, device_of, keywords_of


def backend(implementation: Any, name: str) -> ResolvedBackend:
    if not any(callable(getattr(implementation, method, None)) for method in ("prepare", "run_model")):
        raise UnsupportedError(f"{name!r} does not follow ONNX's Backend API: it has no prepare()")
    return ResolvedBackend(
        name, _version(implementation), BackendApiEngine, partial(BackendApiEngine, implementation, name)
    )


def _version(implementation: object) -> str:
    module = getattr(implementation, "__module__", None) or getattr(implementation, "__name__", "")
    for holder in (implementation, sys.modules.get(module), sys.modules.get(module.partition(".")[0])):
        if isinstance(version := getattr(holder, "__version__", None), str):
            return version
    return "unknown"


class BackendApiEngine(SerialEngine):
    def __init__(self, implementation: Any, name: str, model: StoredModel, settings: EngineSettings) -> None:
        self._implementation = implementation
        self._keywords = keywords_of(settings, name)
        self._device = device_of(settings)
        self.providers = (self._device,)
        super().__init__(model, settings, ErrorDialect(name))

    def prepare(self) -> Prepared:
        api, device = self._implementation, self._device
        model = self.model.parse(external_data=True)
        self.answer_names = [value.name for value in model.graph.output]  # One may be listed twice.
        if hasattr(api, "supports_device") and not api.supports_device(device):
            raise UnsupportedError(f"{self.backend} does not support the device {device}")
        if hasattr(api, "is_compatible") and not api.is_compatible(model):
            raise UnsupportedError(f"{self.backend} says that it is not compatible with the model")
        if not hasattr(api, "prepare"):
            return lambda feeds: api.run_model(model, list(feeds.values()), device, **self._keywords)
        representation = api.prepare(model, device, **self._keywords)
        return lambda feeds: representation.run(list(feeds.values()))
