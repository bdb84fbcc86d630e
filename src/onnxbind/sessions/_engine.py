"""What a session needs from a runtime. A third party's runtime joins by deriving from `Engine`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._util import public
from onnxbind.errors import ExecutionError, FormatError, UnsupportedError
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import TypeInfo

if TYPE_CHECKING:
    from pathlib import Path

Arrays: TypeAlias = Mapping[str, NDArray[Any]]
Route: TypeAlias = Callable[[dict[str, Any], Stop | None], list[Any]]
BoundRoute: TypeAlias = Callable[[dict[str, Any], Arrays, Stop | None], list[Any] | None]


@public
@attrs.define(eq=False, weakref_slot=False)
class Resident:
    """A tensor that the runtime takes where it is, through its own `handle`."""

    handle: Any
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@public
class Engine(ABC):
    """A model loaded in a runtime. Give the class as a session's `backend`.

    Only `route` is required. The session checks every feed first, and may call from several threads at once.

    Attributes:
        name, version: What reports call the runtime; by default, the class's name and "unknown".
        switches: Which of the settings `optimization`, `parallel_executor`, `custom_ops` and `profile` it
            obeys. A session refuses the others.
        computes_double: Whether it computes float64 in float64, so that it can judge a gradient.
        providers: The providers in use.
    """

    name: ClassVar[str] = ""
    version: ClassVar[str] = "unknown"
    switches: ClassVar[Collection[str]] = ()
    computes_double: ClassVar[bool] = False
    providers: tuple[str, ...] = ("CPU",)

    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        self.signature = model.signature

    @classmethod
    def newest_opset(cls) -> int | None:
        """The newest opset that the runtime loads, if it is known. Training graphs are lowered to it."""
        return None

    @classmethod
    def supplied_data(cls, settings: EngineSettings) -> "Path | bool":
        """The folder in which `settings` say that external data lies; or whether they may hold that data."""
        return False

    @abstractmethod
    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        """A function `run(feeds, stop)` that gives `outputs` as a list. It is asked for once for each plan.

        `feeds` has the canonical values of `inputs`, uncopied, and must not be written to. An absent optional
        is None. The results become the caller's, so nothing else may refer to them. `stop` is a `Stop` when
        the call has a timeout or can be cancelled, and otherwise None.
        """

    def bound_route(
        self, inputs: Sequence[str], outputs: Sequence[str], on_device: Collection[str]
    ) -> BoundRoute | None:
        """A function `run(feeds, buffers, stop)` for calls without copies; None if the runtime has none.

        A feed may be a `Resident`. Each output in `buffers` is written into its array, which is then the
        result, and each in `on_device` stays where it is. The function may give None to have a call copied.
        """
        if on_device:
            raise UnsupportedError("this backend cannot leave outputs on the device")
        return None

    def fixed_call(self, inputs: Arrays, outputs: Arrays) -> Callable[[Stop | None], object] | None:
        """A function that runs on whatever the arrays of `inputs` then hold, and writes those of
        `outputs`.
        """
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

    def end_profiling(self) -> list[dict[str, Any]]:
        """Stop recording, and give the events in Chrome's trace format."""
        raise UnsupportedError("this backend has no profiler")

    def let_calls_overlap(self) -> None:  # noqa: B027
        """Stop shielding a runtime from concurrent calls, so that a test can find its races."""

    def close(self) -> None:  # noqa: B027
        """Release what garbage collection would not."""


class ResolvedBackend(NamedTuple):
    """A runtime that can load models. `spec` is what the caller named it by.

    `loader` makes the engine, where its class needs more than the model and the settings.
    """

    name: str
    version: str
    engine: type[Engine]
    loader: Callable[[StoredModel, EngineSettings], Engine] | None = None
    spec: object = None

    def load(self, model: StoredModel, settings: EngineSettings) -> Engine:
        return (self.loader or self.engine)(model, settings)


class InvalidModel(FormatError):
    """The runtime found the model malformed."""


class MalformedOutputs(ExecutionError):
    """The backend answered, but with the wrong number or kind of outputs."""


class BackendDied(ExecutionError):
    """The program behind an `exec:` backend ended without an answer."""
