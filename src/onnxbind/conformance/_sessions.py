"""The session that a run's settings ask for."""

from onnxbind.conformance._settings import Settings, thread_count
from onnxbind.graphs import ModelSource
from onnxbind.sessions import EngineSettings, Session, checked_settings, open_for_judging
from onnxbind.workers import identify, provider_choices


def identify_backends(settings: Settings) -> list[tuple[str, str]]:
    """The name and version of the backend, then of the one that it is compared with.

    It raises for a missing provider or library, which makes the whole run unusable and not each case.
    """
    identities = [identify(settings.backend, _engine_settings(settings))]
    if settings.against:
        identities.append(identify(settings.against, EngineSettings()))
    return identities


def open_session(model: ModelSource, settings: Settings) -> Session:
    return open_for_judging(model, settings.backend, _engine_settings(settings))


def _engine_settings(settings: Settings) -> EngineSettings:
    return checked_settings(
        providers=provider_choices(settings.providers),
        threads=thread_count(settings),
        optimization=settings.optimization,
        parallel_executor=settings.parallel_executor,
        custom_ops=settings.custom_ops,
    )
