"""How cases are run, and the command-line flags that say the same."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs
from attrs.validators import ge, gt, in_, optional

from onnxbind._util import public
from onnxbind.errors import FormatError
from onnxbind.workers import core_count, provider_choices

_LEVELS = ("disable", "basic", "extended", "all")
_SESSIONS = ("inference", "training")
_WITHOUT_EFFECT = ("jobs", "show_output", "explain")
_DEFAULT_TIMEOUT: float | None = 300.0
# Each worker holds a runtime, and starting one takes about as long as a thousand small cases.
_MOST_DEFAULT_JOBS = 8


@public
@attrs.frozen(kw_only=True)
class Settings:
    """How to run cases. Each field is the flag of the same name of `onnxbind test`.

    A provider is `"NAME"` or `"NAME:key=value,key=value"`. `jobs` defaults to the number of cores, up to 8,
    and `threads` to the cores that this leaves for each. A `timeout` of `None` waits for ever.
    """

    backend: str | None = None
    session: Literal["inference", "training"] = attrs.field(default="inference", validator=in_(_SESSIONS))
    jobs: int | None = attrs.field(default=None, validator=optional(ge(1)))
    timeout: float | None = attrs.field(default=_DEFAULT_TIMEOUT, validator=optional(gt(0.0)))
    rtol: float | None = attrs.field(default=None, validator=optional(ge(0)))
    atol: float | None = attrs.field(default=None, validator=optional(ge(0)))
    repeat: int = attrs.field(default=1, validator=ge(1))
    concurrent: int = attrs.field(default=1, validator=ge(1))
    providers: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    threads: int | None = attrs.field(default=None, validator=optional(ge(1)))
    optimization: str | None = attrs.field(default=None, validator=optional(in_(_LEVELS)))
    parallel_executor: bool = False
    against: str | None = None
    samples: int = attrs.field(default=3, validator=ge(1))
    seed: int = attrs.field(default=0, validator=ge(0))
    dims: Mapping[str, int] = attrs.field(factory=dict)
    show_output: bool = False
    custom_ops: tuple[str, ...] = attrs.field(default=(), converter=tuple[str, ...])
    explain: bool = False

    def __attrs_post_init__(self) -> None:
        provider_choices(self.providers)
        if self.session == "training":
            plain = Settings()
            for name in (
                "against",
                "repeat",
                "concurrent",
                "optimization",
                "parallel_executor",
                "custom_ops",
            ):
                if getattr(self, name) != getattr(plain, name):
                    raise FormatError(f"{_flag(name)} does not apply to --session training")


def worker_count(settings: Settings) -> int:
    return settings.jobs or min(core_count(), _MOST_DEFAULT_JOBS)


def thread_count(settings: Settings) -> int:
    return settings.threads or max(1, core_count() // worker_count(settings))


def as_flags(settings: Settings) -> Iterator[str]:
    """The command-line words for every setting that can change an outcome and is not at its default."""
    plain = Settings()
    for name in attrs.fields_dict(Settings):
        value = getattr(settings, name)
        if name not in _WITHOUT_EFFECT and value != getattr(plain, name):
            yield from _words(name, value)


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """As JSON data, every setting that can change an outcome. A report has the backend and session apart."""
    left_out = (*_WITHOUT_EFFECT, "backend", "session")
    values = {name: getattr(settings, name) for name in attrs.fields_dict(Settings) if name not in left_out}
    return json.loads(json.dumps(values | {"dims": dict(settings.dims)}))  # type: ignore[no-any-return]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _words(name: str, value: Any) -> list[str]:
    match name:
        case "providers":
            return [word for provider in value for word in ("--provider", provider)]
        case "custom_ops":
            return [word for library in value for word in (_flag(name), library)]
        case "dims":
            return [word for dim, size in value.items() for word in ("--dim", f"{dim}={size}")]
        case "parallel_executor":
            return [_flag(name)]
        case _:
            return [_flag(name), "0" if value is None else str(value)]
