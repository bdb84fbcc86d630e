"""Making an `onnxruntime.InferenceSession` from our settings."""

import functools
import io
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from typing import Any

from onnx import TensorProto, defs, helper

from onnxbind.errors import ExecutionError, OnnxBindError, UnsupportedError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime._options import session_options
from onnxbind.sessions._settings import EngineSettings
from onnxbind.values import onnxruntime

CPU = "CPUExecutionProvider"
_NEED_CUDA = ("cuda", "tensorrt", "nvtensorrtrtx")


def create_session(
    model: str | bytes,
    settings: EngineSettings,
    *,
    defaults: Mapping[str, Any] | None = None,
    is_part: bool = False,
    constants: Mapping[str, Any] | None = None,
) -> Any:
    """Load a model, given by path or as bytes, on exactly the providers asked for.

    `defaults` are options that give way to the caller's. `is_part` says that the model was made from the
    caller's, and is not that one itself. `constants` are the arrays of its external initializers.
    """
    providers = _providers(settings)
    if any(_short(name) in _NEED_CUDA for name in providers):
        _preload_cuda()
    with session_options(settings, defaults or {}, is_part) as options:
        if constants:
            values = list(map(onnxruntime().OrtValue.ortvalue_from_numpy, constants.values()))
            options.add_external_initializers(list(constants), values)
        chosen_by_options = getattr(options, "has_providers", bool)()
        order = list(providers.items()) or (None if chosen_by_options else [(CPU, {})])
        try:
            session = onnxruntime().InferenceSession(model, options, order, enable_fallback=False)
        except Exception as error:  # Its exceptions share no narrower base.
            ours = translated(error, loading=True)
            if type(ours) is ExecutionError:
                _require_starting(providers)
            raise ours from error
    session.disable_fallback()
    # A provider whose libraries are missing is listed as available, and then dropped with only a log line.
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise UnsupportedError(f"onnxruntime could not start {dropped[0]}; check its drivers and libraries")
    return session


def _require_starting(providers: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise if a provider fails on a model that has nothing to fail on."""
    for name, options in providers.items():
        if name == CPU:
            continue
        try:
            with session_options(EngineSettings(threads=1), {}, is_part=True) as plain:
                onnxruntime().InferenceSession(
                    _empty_model(17), plain, [(name, options)], enable_fallback=False
                )
        except Exception as error:
            raise UnsupportedError(f"onnxruntime could not start {name}: {translated(error)}") from error


def _preload_cuda() -> None:
    """The CUDA libraries that pip installs lie where the system's loader does not look."""
    with suppress(AttributeError, OSError), redirect_stdout(io.StringIO()):  # It prints what it misses.
        onnxruntime().preload_dlls()


def _empty_model(opset: int) -> bytes:
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [])
    graph = helper.make_graph([], "probe", [value], [value])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return bytes(model.SerializeToString())


@functools.cache
def newest_opset() -> int:
    """The newest opset that both onnx and onnxruntime know; onnxruntime tells only by refusing."""
    for version in range(defs.onnx_opset_version(), 17, -1):
        with suppress(OnnxBindError):
            create_session(_empty_model(version), EngineSettings(threads=1))
            return version
    return 17


def is_cpu_only(settings: EngineSettings) -> bool:
    if getattr(settings.options, "has_providers", bool)():
        return False
    return all(_short(name) == "cpu" for name in settings.providers)


def _providers(settings: EngineSettings) -> dict[str, dict[str, Any]]:
    if not settings.providers:
        return {}
    available = onnxruntime().get_available_providers()
    by_short_name = {_short(name): name for name in available}
    providers = {}
    for name, options in settings.providers.items():
        if _short(name) not in by_short_name:
            raise UnsupportedError(
                f"the provider {name!r} is not available; this onnxruntime has {', '.join(available)}"
            )
        providers[by_short_name[_short(name)]] = dict(options)
    return providers


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
