"""What a session needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
from numpy.typing import NDArray

from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._stop import Stop
from onnxbind.typeinfo import TypeInfo

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
Route: TypeAlias = Callable[[dict[str, Any], Stop | None], list[Any]]
"""Takes canonical values by name and gives canonical values that nothing else refers to."""


@attrs.frozen
class Settings:
    """How a model is to be loaded. `providers` maps each name to its options, in order of preference."""

    providers: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    threads: int | None = None
    options: Any = None

    @classmethod
    def checked(
        cls,
        *,
        providers: str | Sequence[Provider] | None = None,
        threads: int | None = None,
        options: Any = None,
    ) -> "Settings":
        """Settings from a caller's arguments."""
        if threads is not None and (type(threads) is bool or not isinstance(threads, int) or threads < 1):
            raise ValidationError(Problem("threads", "a positive whole number", repr(threads)))
        named: dict[str, Mapping[str, Any]] = {}
        for provider in [providers] if isinstance(providers, str) else providers or ():
            match provider:
                case str():
                    named.setdefault(provider, {})
                case (str(name), Mapping() as values):
                    named.setdefault(name, dict(values))
                case _:
                    raise ValidationError(Problem("providers", "a name or (name, options)", repr(provider)))
        return cls(named, threads, options)

    def device(self) -> str:
        """The one provider, as ONNX's Backend API names devices: `CPU`, `CUDA:1`."""
        if len(self.providers) > 1:
            raise UnsupportedError(f"only onnxruntime can combine providers: {', '.join(self.providers)}")
        name, options = next(iter(self.providers.items()), ("CPU", {}))
        device = name.removesuffix("ExecutionProvider").upper()
        return f"{device}:{options['device_id']}" if "device_id" in options else device

    def require_cpu(self, backend: str) -> None:
        """Refuse any provider but the CPU."""
        if self.device() != "CPU":
            raise UnsupportedError(f"{backend} runs on the CPU only, not on {self.device()}")

    def keywords(self, backend: str) -> dict[str, Any]:
        """The options, for a backend that takes them by name."""
        if self.options is not None and not isinstance(self.options, Mapping):
            raise ValidationError(Problem("options", f"a dict for {backend}", type(self.options).__name__))
        return dict(self.options or {})


@attrs.frozen
class Resident:
    """A tensor that the runtime takes where it is. `outline` has its dtype and shape, and no data."""

    handle: Any
    outline: NDArray[Any]


class Engine(ABC):
    """A model loaded in a backend. It may be called from several threads at once."""

    providers: tuple[str, ...] = ("CPU",)

    def __init__(self, model: StoredModel) -> None:
        self.signature = model.signature

    @abstractmethod
    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        """The way from `inputs` to `outputs`. An absent optional input is None, or left out."""

    def run_in_place(
        self,
        feeds: dict[str, Any],
        outputs: Sequence[str],
        buffers: Mapping[str, NDArray[Any]],
        on_device: Collection[str],
        stop: Stop | None,
    ) -> list[Any] | None:
        """Run with `Resident` feeds, and with outputs left on the device or written into `buffers`.

        A result is the buffer itself if it was written. None means: take the route and copy.
        """
        if on_device:
            raise UnsupportedError("only onnxruntime can leave outputs on the device")
        return None

    def adopt(self, value: object) -> Resident | None:
        """`value` as a tensor that needs no trip through numpy, if it is one."""
        return None

    def overrides(self, initializer: str) -> bool:
        """Whether a feed can take the place of `initializer`."""
        return False

    def output_type(self, name: str) -> TypeInfo | None:
        """An output's declared type, or else the one that the runtime inferred."""
        return self.signature.outputs[name]

    def device_of(self, name: str) -> str:
        """Where the runtime keeps an input or output."""
        return "cpu"

    def let_calls_overlap(self) -> None:  # noqa: B027
        """Stop shielding a runtime from concurrent calls, so that a test can find its races."""

    def close(self) -> None:  # noqa: B027
        """Release what garbage collection would not."""


@attrs.frozen
class Backend:
    """A runtime that can load models."""

    name: str
    version: str
    load: Callable[[StoredModel, Settings], Engine]
