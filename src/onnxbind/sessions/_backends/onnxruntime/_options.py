"""onnxruntime's `SessionOptions`, from our settings."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onnxbind._util import suggestion
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._settings import EngineSettings
from onnxbind.values import onnxruntime

FATAL_ONLY = 4  # A log severity. Failures are raised, so the log would only repeat them on stderr.
DATA_FOLDER = "session.model_external_initializers_file_folder_path"

_borrowed_options = threading.Lock()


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
        options = ort.SessionOptions()
        _apply(options, {"log_severity_level": FATAL_ONLY, **defaults, **(settings.options or {}), **changes})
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
