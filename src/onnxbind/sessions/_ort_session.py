"""Making an `onnxruntime.InferenceSession` from our settings."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.sessions._engine import Settings
from onnxbind.sessions._ort_errors import translated
from onnxbind.values._ort_import import onnxruntime

CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # A log severity. Failures are raised, so the log would only repeat them on stderr.

_borrowed_options = threading.Lock()


def create_session(
    model: str | bytes, settings: Settings, *, config: Mapping[str, str] | None = None, is_part: bool = False
) -> Any:
    """Load a model, given by path or as bytes, on exactly the providers asked for.

    The `config` entries apply only when the caller brought no options: an entry cannot be taken back.
    `is_part` says that the model was made from the caller's, and is not that one itself.
    """
    ort = onnxruntime()
    providers = _providers(settings)
    with _session_options(settings, config or {}, is_part) as options:
        chosen_by_options = getattr(options, "has_providers", bool)()
        order = list(providers.items()) or (None if chosen_by_options else [(CPU, {})])
        try:
            session = ort.InferenceSession(
                model,
                options,
                order,
                enable_fallback=False,
            )
        except Exception as error:  # Its exceptions share no narrower base.
            raise translated(error) from error
    session.disable_fallback()
    # A provider whose libraries are missing is listed as available, and then dropped with only a log line.
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise UnsupportedError(f"onnxruntime could not start {dropped[0]}; check its drivers and libraries")
    return session


def _providers(settings: Settings) -> dict[str, dict[str, Any]]:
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


@contextmanager
def _session_options(settings: Settings, config: Mapping[str, str], is_part: bool) -> Iterator[Any]:
    ort = onnxruntime()
    options = settings.options
    if options is None:
        options = ort.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = settings.threads or 0
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        yield options
        return
    if not isinstance(options, ort.SessionOptions):
        raise ValidationError(Problem("options", "an onnxruntime.SessionOptions", type(options).__name__))
    changes: dict[str, Any] = {"intra_op_num_threads": settings.threads} if settings.threads else {}
    if is_part:  # It would be saved over the whole model.
        changes["optimized_model_filepath"] = ""
    # SessionOptions cannot be copied, so they are changed only while onnxruntime reads them.
    with _borrowed_options:
        before = {name: getattr(options, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)
