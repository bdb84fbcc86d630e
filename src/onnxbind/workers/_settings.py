"""What a command's settings mean for the sessions in its workers."""

import os
from collections.abc import Iterable

from onnxbind.errors import FormatError


def core_count() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def provider_choices(texts: Iterable[str]) -> list[str | tuple[str, dict[str, str]]]:
    """Providers that are written `NAME` or `NAME:key=value,key=value`, as `Session` takes them."""
    return [_provider_choice(text) for text in texts]


def _provider_choice(text: str) -> str | tuple[str, dict[str, str]]:
    name, _, options = text.partition(":")
    if not options:
        return name
    pairs = [option.partition("=") for option in options.split(",")]
    if not all(key and equals for key, equals, _ in pairs):
        raise FormatError(f"provider {text!r} is not NAME or NAME:key=value,key=value")
    return name, {key: value for key, _, value in pairs}
