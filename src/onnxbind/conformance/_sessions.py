"""The session that a run's settings ask for."""

from onnx import parser

from onnxbind.conformance._settings import Settings, provider_choices, thread_count
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import ModelSource
from onnxbind.sessions import (
    EngineSettings,
    Session,
    backend_identity,
    checked_settings,
    open_for_judging,
    require_switches,
    resolve,
)

_SMALLEST_MODEL = '<ir_version: 8, opset_import: ["": 14]> g (float[1] x) => (float[1] y) { y = Relu(x) }'


def identify(settings: Settings) -> list[tuple[str, str]]:
    """The name and version of the backend, then of the one that it is compared with."""
    specs = [settings.backend, *([settings.against] if settings.against else [])]
    identities = [backend_identity(spec) for spec in specs]
    require_switches(resolve(settings.backend), _engine_settings(settings))
    # What is missing makes the call unusable, and not each case.
    if settings.providers or settings.custom_ops:
        _require_loading(settings)
    return identities


def _require_loading(settings: Settings) -> None:
    model = parser.parse_model(_SMALLEST_MODEL)
    try:
        open_session(model, settings).close()
    except OnnxBindError as refusal:
        try:
            open_for_judging(model, settings.backend, checked_settings()).close()
        except OnnxBindError:
            return  # It is this model that the backend lacks.
        raise refusal from None


def open_session(model: ModelSource, settings: Settings) -> Session:
    return open_for_judging(model, settings.backend, _engine_settings(settings))


def _engine_settings(settings: Settings) -> EngineSettings:
    return checked_settings(
        providers=provider_choices(settings),
        threads=thread_count(settings),
        optimization=settings.optimization,
        parallel_executor=settings.parallel_executor,
        custom_ops=settings.custom_ops,
    )
