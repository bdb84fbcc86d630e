"""The engine for a runtime that can neither be interrupted nor be trusted with two calls at once."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

from onnxbind.errors import Cancelled, UnsupportedError
from onnxbind.sessions._backends._foreign import ErrorDialect, abandonable, canonical_outputs
from onnxbind.sessions._cancellation import Stop, holding
from onnxbind.sessions._engine import Engine, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, without_optional

Prepared: TypeAlias = Callable[[dict[str, Any]], object]
"""Takes every input by name, in graph order, and gives the runtime's answer."""


def require_tensors(signature: Signature, backend: str, has: Callable[[ElementType], bool]) -> None:
    """Refuse a model with an input or output that is not a tensor of an element type that `backend` has."""
    for info in (*signature.inputs.values(), *signature.outputs.values()):
        tensor = without_optional(info)
        if isinstance(tensor, TensorInfo) and not has(tensor.element_type):
            raise UnsupportedError(f"{backend}: it has no {tensor.element_type} inputs or outputs")
        if not isinstance(tensor, TensorInfo | None):
            raise UnsupportedError(f"{backend}: its inputs and outputs are dense tensors only")


def present(value: Any, backend: str) -> Any:
    """`value`, for a backend that takes an optional input as a plain tensor."""
    if value is None:
        raise UnsupportedError(f"{backend}: it cannot take an absent optional")
    return value


class SerialEngine(Engine):
    """Calls take turns. A cancelled one keeps its prepared model, and the next call prepares another."""

    def __init__(self, model: StoredModel, settings: EngineSettings, dialect: ErrorDialect) -> None:
        super().__init__(model, settings)
        self.model, self.backend, self._dialect = model, dialect.backend, dialect
        self.answer_names = list(self.signature.outputs)
        self._turn: threading.Lock | None = threading.Lock()
        with dialect.translating():
            self._prepared: Prepared | None = self.prepare()

    @abstractmethod
    def prepare(self) -> Prepared:
        """Load the model in the runtime."""

    def let_calls_overlap(self) -> None:
        self._turn = None

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            ordered = {name: feeds.get(name) for name in self.signature.inputs}
            with holding(self._turn, stop) if self._turn else nullcontext():
                with self._dialect.translating():
                    answer = self._answer(ordered, stop)
                results = canonical_outputs(answer, self.answer_names, self.signature.outputs, self.backend)
            return [results[name] for name in outputs]

        return run

    def _answer(self, feeds: dict[str, Any], stop: Stop | None) -> object:
        prepared = self._prepared = self._prepared or abandonable(self.prepare, stop)
        try:
            return abandonable(partial(prepared, feeds), stop)
        except (Cancelled, KeyboardInterrupt):
            self._prepared = None
            raise
