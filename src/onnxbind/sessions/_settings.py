"""How a model is to be loaded."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from onnxbind._util import StrPath, public
from onnxbind.errors import Problem, UnsupportedError, ValidationError

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

OPTIMIZATION_LEVELS = ("disable", "basic", "extended", "all")
SWITCHES = ("optimization", "parallel_executor", "custom_ops", "profile")


@public
@attrs.frozen
class EngineSettings:
    """What the caller of `Session` asked of the runtime.

    Attributes:
        providers: Each provider's name and options, in order of preference.
        threads: The most threads for one call, or None for the runtime's own choice.
        options: The caller's `options`, as they came.
        optimization, parallel_executor, custom_ops, profile: Set only for an engine that has them in
            `switches`.
    """

    providers: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    threads: int | None = None
    options: Any = None
    optimization: str | None = None
    parallel_executor: bool = False
    custom_ops: tuple[str, ...] = ()
    profile: bool = False


def checked_settings(
    *,
    providers: str | Sequence[Provider] | None = None,
    threads: int | None = None,
    options: Any = None,
    optimization: str | None = None,
    parallel_executor: bool = False,
    custom_ops: StrPath | Iterable[StrPath] = (),
    profile: bool = False,
) -> EngineSettings:
    """Settings from a caller's arguments."""
    if threads is not None and (type(threads) is bool or not isinstance(threads, int) or threads < 1):
        raise ValidationError(Problem("threads", "a positive whole number", repr(threads)))
    if optimization not in (None, *OPTIMIZATION_LEVELS):
        raise ValidationError(Problem("optimization", " or ".join(OPTIMIZATION_LEVELS), repr(optimization)))
    if isinstance(providers, str):
        providers = [providers]
    if isinstance(custom_ops, str | os.PathLike):
        custom_ops = [custom_ops]
    libraries = tuple(map(os.path.abspath, custom_ops))
    return EngineSettings(
        _by_name(providers or ()), threads, options, optimization, parallel_executor, libraries, bool(profile)
    )


def _by_name(providers: Iterable[Provider]) -> dict[str, Mapping[str, Any]]:
    named: dict[str, Mapping[str, Any]] = {}
    for provider in providers:
        match provider:
            case str():
                named.setdefault(provider, {})
            case (str(name), Mapping() as values):
                named.setdefault(name, dict(values))
            case _:
                raise ValidationError(Problem("providers", "a name or (name, options)", repr(provider)))
    return named


def device_of(settings: EngineSettings) -> str:
    """The one provider, as ONNX's Backend API names devices: `CPU`, `CUDA:1`."""
    if len(settings.providers) > 1:
        raise UnsupportedError(f"only onnxruntime can combine providers: {', '.join(settings.providers)}")
    name, options = next(iter(settings.providers.items()), ("CPU", {}))
    device = name.removesuffix("ExecutionProvider").upper()
    return f"{device}:{options['device_id']}" if "device_id" in options else device


def keywords_of(settings: EngineSettings, backend: str) -> dict[str, Any]:
    """The options of the session and of its provider, for a backend that takes them by name."""
    if settings.options is not None and not isinstance(settings.options, Mapping):
        raise ValidationError(Problem("options", f"a dict for {backend}", type(settings.options).__name__))
    of_provider = {key: value for options in settings.providers.values() for key, value in options.items()}
    of_provider.pop("device_id", None)
    return of_provider | dict(settings.options or {})


def require_plain_cpu(settings: EngineSettings, backend: str) -> None:
    """Refuse any provider but the CPU, and options for that."""
    if device_of(settings) != "CPU":
        raise UnsupportedError(f"{backend} runs on the CPU only, not on {device_of(settings)}")
    for options in settings.providers.values():
        if options:
            raise UnsupportedError(f"{backend} takes no provider options, such as {next(iter(options))!r}")
