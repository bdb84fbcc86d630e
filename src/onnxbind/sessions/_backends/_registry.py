"""From a backend's name to the backend."""

import importlib
import importlib.util
import sys
from functools import cache, reduce
from types import ModuleType

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._engine import Engine, ResolvedBackend

ENTRY_POINT_GROUP = "onnxbind.backends"
_BUILT_IN = {
    "onnxruntime": "onnxruntime",
    "reference": "_reference",
    "openvino": "_openvino",
    "tract": "_tract",
}


def resolve(spec: object) -> ResolvedBackend:
    """The backend for a name, `module[:attribute]`, `exec:COMMAND`, an engine or a Backend API object."""
    if spec is None:
        has_onnxruntime = sys.modules.get("onnxruntime") or importlib.util.find_spec("onnxruntime")
        spec = "onnxruntime" if has_onnxruntime else "reference"
    portable = spec.__name__ if isinstance(spec, ModuleType) else spec  # A module cannot be pickled.
    return _backend_for(spec)._replace(spec=portable)


def is_built_in(name: str) -> bool:
    """Whether resolving `name` runs none but our own code."""
    return name in _BUILT_IN


def _backend_for(spec: object) -> ResolvedBackend:
    if not isinstance(spec, str):
        return _adapted(spec, getattr(spec, "__name__", type(spec).__name__))
    if spec in _BUILT_IN:
        return _built_in(spec)
    if spec.startswith("exec:"):
        from onnxbind.sessions._backends._exec import backend

        return backend(spec.removeprefix("exec:"))
    return _adapted(_imported(_registered().get(spec, spec), spec), spec)


@cache
def _built_in(name: str) -> ResolvedBackend:
    backend: ResolvedBackend = importlib.import_module(f"{__package__}.{_BUILT_IN[name]}").backend()
    return backend


@cache
def _registered() -> dict[str, str]:
    from importlib.metadata import entry_points

    points = entry_points(group=ENTRY_POINT_GROUP)
    return {point.name: f"{point.module}:{point.attr or ''}" for point in points}


def _imported(target: str, spec: str) -> object:
    module_name, _, attribute = target.partition(":")
    try:
        if not all(part.isidentifier() for part in module_name.split(".")):
            raise ModuleNotFoundError(name=module_name)
        return reduce(getattr, filter(None, attribute.split(".")), importlib.import_module(module_name))
    except Exception as error:  # Importing runs the backend's own code.
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        if not is_absent or target != spec:
            raise UnsupportedError(f"the backend {spec!r} cannot be loaded: {error!r}") from error
        known = ", ".join([*_BUILT_IN, *sorted(_registered())])
        raise UnsupportedError(
            f"there is no backend {spec!r}; give one of {known}, an importable module[:attribute] "
            "or exec:COMMAND"
        ) from None


def _adapted(implementation: object, name: str) -> ResolvedBackend:
    if isinstance(implementation, type) and issubclass(implementation, Engine):
        return ResolvedBackend(implementation.name or name, implementation.version, implementation)
    from onnxbind.sessions._backends._backend_api import backend

    return backend(implementation, name)
