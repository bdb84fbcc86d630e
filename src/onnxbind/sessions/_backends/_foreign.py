"""Runtimes that we do not control: their calls, which take turns, and their values and errors as ours.

Only the representation is changed. A wrong dtype or shape stays as it came, for the caller to see.
"""

import re
import threading
import unittest
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import SparseTensorProto, TensorProto
from onnxbind._util import as_text, printable
from onnxbind.errors import Cancelled, ExecutionError, FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.sessions._cancellation import Stop, holding
from onnxbind.sessions._engine import Engine, InvalidModel, MalformedOutputs, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    without_optional,
)
from onnxbind.values import SparseTensor, clone, coerce, from_proto

T = TypeVar("T")

_REFUSALS = (unittest.SkipTest, NotImplementedError)

Prepared: TypeAlias = Callable[[dict[str, Any]], object]
"""Takes every input by name, in graph order, and gives the runtime's answer."""


@attrs.frozen
class ErrorDialect:
    """How a runtime reports failures.

    `refusal` matches the messages that say that it lacks an operator, a type or an attribute's value.
    `shorten` takes from a message what only the runtime's own developers need.
    """

    backend: str
    refusal: re.Pattern[str] | None = None
    shorten: Callable[[str], str] = str

    @contextmanager
    def translating(self, *refusals: type[Exception]) -> Iterator[None]:
        """Raise what the backend raises in the block as `UnsupportedError` or `ExecutionError`."""
        try:
            yield
        except (Cancelled, ExecutionError, InvalidModel, UnsupportedError):
            raise
        except Exception as error:
            if type(error).__module__.startswith("onnxruntime.capi."):
                raise translated(error) from error
            reason = printable(self.shorten(str(error)).strip(), keep_lines=True)
            if isinstance(error, _REFUSALS + refusals) or (self.refusal and self.refusal.search(reason)):
                raise UnsupportedError(f"{self.backend}: {reason or 'it declined the model'}") from error
            raise ExecutionError(f"{self.backend}: {type(error).__name__}: {reason}") from error


def _abandonable(work: Callable[[], T], stop: Stop | None) -> T:
    """Do `work`, which cannot be interrupted; if the call has to end first, leave it to a daemon thread."""
    if stop is None:
        return work()
    finished = threading.Event()
    results: list[T] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finished.set()

    threading.Thread(target=attempt, name="onnxbind-call", daemon=True).start()
    while not finished.wait(stop.patience()):
        stop.check()
    stop.check()
    if errors:
        raise errors[0]
    return results[0]


def canonical_outputs(
    answer: object, names: Sequence[str], types: Mapping[str, TypeInfo | None], backend: str
) -> dict[str, Any]:
    """Copies of the values in `answer`, which is a list in the order of `names` or a mapping of them."""
    if isinstance(answer, Mapping) and answer.keys() >= set(names):
        answer = [answer[name] for name in names]
    if not isinstance(answer, list | tuple) or len(answer) != len(names):
        found = f"{len(answer)}" if isinstance(answer, list | tuple) else _kind(answer)
        raise MalformedOutputs(f"{backend}: expected a list of {len(names)} outputs, got {found}")
    outputs = {}
    for name, value in zip(names, answer, strict=True):
        try:
            outputs[name] = _canonical(value, types[name])
        except (ValidationError, FormatError) as error:
            found = str(error.under(name)) if isinstance(error, ValidationError) else f"{name}: {error}"
            raise MalformedOutputs(f"{backend}: output {printable(found, keep_lines=True)}") from None
    return outputs


def _canonical(value: Any, info: TypeInfo | None) -> Any:
    if isinstance(value, TensorProto | SparseTensorProto):
        value = from_proto(value)
    match info:
        case OptionalInfo():
            return None if value is None else _canonical(value, info.element)
        case SequenceInfo() | None if isinstance(value, list | tuple):
            element = info.element if info else None
            return [_item(index, item, element) for index, item in enumerate(value)]
        case MapInfo() | None if isinstance(value, Mapping):
            element = info.value if info else None
            return {_key(key): _map_value(key, item, element) for key, item in value.items()}
        case SparseTensorInfo() | None if isinstance(value, SparseTensor):
            return clone(value)
        case SparseTensorInfo() if hasattr(value, "tocoo"):
            return clone(coerce(value, SparseTensorInfo(ElementType.from_dtype(value.dtype), None)))
        case TensorInfo() | None if hasattr(value, "__array__"):
            return _tensor(np.asarray(value))
        case TensorInfo() | SequenceInfo() | MapInfo() | SparseTensorInfo():
            raise ValidationError(Problem("", str(info), _kind(value)))
    return value


def _item(place: object, value: object, info: TypeInfo | None) -> Any:
    try:
        return _canonical(value, info)
    except ValidationError as error:
        raise error.under(f"[{place!r}]") from None


def _key(key: object) -> object:
    return as_text(key.item() if isinstance(key, np.generic) else key)


def _map_value(key: object, value: Any, info: TypeInfo | None) -> Any:
    if isinstance(info, TensorInfo | None) and type(value) in (bool, int, float, complex, str, bytes):
        return as_text(value)
    value = _item(key, value, info)
    # As a Python scalar, a value of the wrong dtype could no longer be told from a right one.
    is_scalar = isinstance(info, TensorInfo) and value.ndim == 0 and value.dtype == info.element_type.dtype
    return value.item() if is_scalar else value


def _tensor(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind not in "OUST":
        return np.array(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, order="C")
    strings = np.empty(array.size, object)
    for index, item in enumerate(array.ravel()):
        if not isinstance(item, str | bytes):
            raise ValidationError(Problem("", "a tensor", f"an array that holds {_kind(item)}"))
        strings[index] = as_text(item.item() if isinstance(item, np.generic) else item)
    return strings.reshape(array.shape)


def _kind(value: object) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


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
    """The engine for a runtime that can neither be interrupted nor be trusted with two calls at once.

    Calls take turns. A cancelled one keeps its prepared model, and the next call prepares another.
    """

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
        prepared = self._prepared = self._prepared or _abandonable(self.prepare, stop)
        try:
            return _abandonable(partial(prepared, feeds), stop)
        except (Cancelled, KeyboardInterrupt):
            self._prepared = None
            raise
