"""Making an `onnxruntime.InferenceSession` and its `SessionOptions` from our settings."""

import functools
import io
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from onnxbind._util import suggestion
from onnxbind.errors import ExecutionError, OnnxBindError, Problem, UnsupportedError, ValidationError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._backends.onnxruntime._capture import (
    capture_entries,
    refuse_capture,
    refuse_capture_by_variable,
)
from onnxbind.sessions._settings import EngineSettings
from onnxbind.values import onnxruntime, runtime_session_class

CPU = "CPUExecutionProvider"
_NEED_CUDA = ("cuda", "tensorrt", "nvtensorrtrtx")

FATAL_ONLY = 4  # A log severity. Failures are raised, so the log would only repeat them on stderr.
DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_borrowed_options = threading.Lock()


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
    _refuse_asked_capture(settings)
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
            session = runtime_session_class()(model, options, order, enable_fallback=False)
        except Exception as error:  # Its exceptions share no narrower base.
            ours = translated(error, loading=True)
            if type(ours) is ExecutionError:
                _require_starting(providers)
            raise ours from error
    session.disable_fallback()
    # A provider whose libraries are missing is listed as available, and then dropped with only a log line.
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise UnsupportedError(f"onnxruntime could not start {dropped[0]}; check its drivers and libraries")
    _refuse_capture_in_force(session, settings)
    return session


def _refuse_asked_capture(settings: EngineSettings) -> None:
    for options in settings.providers.values():
        refuse_capture(options)
    if isinstance(settings.options, Mapping):
        refuse_capture(settings.options)


def _refuse_capture_in_force(session: Any, settings: EngineSettings) -> None:
    """A `SessionOptions`, the environment or a provider's default may have turned it on as well."""
    for options in session.get_provider_options().values():
        refuse_capture(options)
    refuse_capture_by_variable(session.get_providers())
    if is_callers_object(settings):
        providers = [*session.get_providers(), *onnxruntime().get_all_providers()]
        refuse_capture({key: config_entry(settings, key) for key in capture_entries(providers)})


def _require_starting(providers: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise if a provider fails on a model that has nothing to fail on."""
    for name, options in providers.items():
        if name == CPU:
            continue
        try:
            with session_options(EngineSettings(threads=1), {}, is_part=True) as plain:
                runtime_session_class()(_empty_model(17), plain, [(name, options)], enable_fallback=False)
        except Exception as error:
            raise UnsupportedError(f"onnxruntime could not start {name}: {translated(error)}") from error


def _preload_cuda() -> None:
    """The CUDA libraries that pip installs lie where the system's loader does not look."""
    with suppress(AttributeError, OSError), redirect_stdout(io.StringIO()):  # It prints what it misses.
        onnxruntime().preload_dlls()


def _empty_model(opset: int) -> bytes:
    from onnx import TensorProto, helper

    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [])
    graph = helper.make_graph([], "probe", [value], [value])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    return bytes(model.SerializeToString())


@functools.cache
def newest_opset() -> int:
    """The newest opset that both onnx and onnxruntime know; onnxruntime tells only by refusing."""
    from onnx import defs

    for version in range(defs.onnx_opset_version(), 17, -1):
        with suppress(OnnxBindError):
            create_session(_empty_model(version), EngineSettings(threads=1))
            return version
    return 17


def inner_session(session: Any) -> Any:
    """The binding's own session, whose calls skip checks that a plan has made; None if it has moved."""
    inner = getattr(session, "_sess", None)
    return inner if hasattr(inner, "run") and hasattr(inner, "run_with_ort_values") else None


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


def is_callers_object(settings: EngineSettings) -> bool:
    """Whether the options are a `SessionOptions`, whose entries cannot be listed, copied or taken back."""
    return settings.options is not None and not isinstance(settings.options, Mapping)


def config_entry(settings: EngineSettings, key: str) -> str | None:
    if not is_callers_object(settings):
        value = (settings.options or {}).get(key)
        return None if value is None else _entry_text(value)
    try:
        return str(settings.options.get_session_config_entry(key))
    except (RuntimeError, AttributeError):
        return None


def _entry_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


@contextmanager
def session_options(settings: EngineSettings, defaults: Mapping[str, Any], is_part: bool) -> Iterator[Any]:
    """Options for the length of the block. `defaults` are left out when the caller brought an object."""
    ort = onnxruntime()
    changes = _changes(settings)
    if is_part:  # It would be saved over the whole model.
        changes["optimized_model_filepath"] = ""
    if not is_callers_object(settings):
        options = options_from(
            {"log_severity_level": FATAL_ONLY, **defaults, **(settings.options or {}), **changes}
        )
        _register(options, settings.custom_ops)
        yield options
        return
    options = settings.options
    if not isinstance(options, ort.SessionOptions):
        expected = "a dict or an onnxruntime.SessionOptions"
        raise ValidationError(Problem("options", expected, type(options).__name__))
    if settings.custom_ops:
        note = "call its register_custom_ops_library"
        raise ValidationError(Problem("custom_ops", "none beside a SessionOptions", "some", note))
    if settings.profile:
        changes["profile_file_prefix"] = defaults["profile_file_prefix"]
    # SessionOptions cannot be copied, so they are changed only while onnxruntime reads them.
    with _borrowed_options:
        before = {name: getattr(options, name) for name in changes}
        try:
            _apply(options, changes)
            yield options
        finally:
            _apply(options, before)


def _changes(settings: EngineSettings) -> dict[str, Any]:
    ort = onnxruntime()
    changes: dict[str, Any] = {}
    if settings.threads:
        changes["intra_op_num_threads"] = settings.threads
    if settings.optimization:
        level = (
            "DISABLE_ALL" if settings.optimization == "disable" else f"ENABLE_{settings.optimization.upper()}"
        )
        changes["graph_optimization_level"] = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    if settings.parallel_executor:
        changes["execution_mode"] = ort.ExecutionMode.ORT_PARALLEL
    if settings.profile:
        changes["enable_profiling"] = True
    return changes


def options_from(values: Mapping[str, Any]) -> Any:
    options = onnxruntime().SessionOptions()
    _apply(options, values)
    return options


def _apply(options: Any, values: Mapping[str, Any]) -> None:
    """A name with a dot is a configuration entry, and any other an attribute."""
    for name, value in values.items():
        if "." in str(name):
            options.add_session_config_entry(name, _entry_text(value))
            continue
        try:
            setattr(options, name, value)
        except (AttributeError, TypeError):
            expected = "an attribute of SessionOptions or a configuration entry, with a value that it takes"
            hint = "" if hasattr(options, str(name)) else suggestion(str(name), dir(options))
            raise ValidationError(Problem("options", expected, f"{name}={value!r}", hint)) from None


def _register(options: Any, libraries: tuple[str, ...]) -> None:
    for library in libraries:
        try:
            options.register_custom_ops_library(library)
        except Exception as error:  # Its exceptions share no narrower base.
            raise UnsupportedError(
                f"{library}: it cannot be loaded as custom operators: {translated(error)}"
            ) from error
