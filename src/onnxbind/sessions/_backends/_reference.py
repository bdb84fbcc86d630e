"""ONNX's reference evaluator, as a backend."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import RuntimeImplementationError

from onnxbind.sessions._backends._foreign import ErrorDialect, canonical_outputs
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Engine, ResolvedBackend, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings, keywords_of, require_plain_cpu
from onnxbind.typeinfo import MapInfo, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo

_NAME = "reference"
# After it names an operator that it lacks, it lists all that it has.
_LACKS = re.compile(r"(No registered implementation for operator '.*?' and domain '.*?').*", re.DOTALL)
_DIALECT = ErrorDialect(_NAME, shorten=partial(_LACKS.sub, r"\1"))
# An operator such as ImageDecoder imports the package that it needs only when it runs.
_REFUSALS = (RuntimeImplementationError, ImportError)
_stop: ContextVar[Stop | None] = ContextVar("stop", default=None)


def backend() -> ResolvedBackend:
    return ResolvedBackend(_NAME, onnx.__version__, ReferenceEngine)


class _Evaluator(ReferenceEvaluator):
    """Can be stopped before any node. The evaluators of bodies and functions are made of this class too."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for node in self.rt_nodes_:
            node.run = _stoppable(node.run)


def _stoppable(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_unless_stopped(*arguments: Any, **keywords: Any) -> Any:
        if (stop := _stop.get()) is not None:
            stop.check()
        return run(*arguments, **keywords)

    return run_unless_stopped


class ReferenceEngine(Engine):
    computes_double = True

    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        require_plain_cpu(settings, "the reference evaluator")
        proto, keywords = model.parse(external_data=True), keywords_of(settings, "the reference evaluator")
        with _DIALECT.translating(*_REFUSALS):
            self._evaluator = _Evaluator(proto, **keywords)

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        names, types = list(outputs), self.signature.outputs
        declared = self.signature.inputs
        absent = dict.fromkeys(declared)

        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            typed = {name: _with_dtypes(value, declared.get(name)) for name, value in feeds.items()}
            token = _stop.set(stop)
            try:
                # Overflow and NaN are results in ONNX, not faults to warn about.
                with _DIALECT.translating(*_REFUSALS), np.errstate(all="ignore"):
                    answer = self._evaluator.run(names, absent | typed)
            except Exception:
                if stop is not None:
                    stop.check()  # The evaluator may have wrapped our exception in one of its own.
                raise
            finally:
                _stop.reset(token)
            answer = [_unboxed(value, types[name]) for name, value in zip(names, answer, strict=True)]
            return list(canonical_outputs(answer, names, types, _NAME).values())

        return run

    def overrides(self, initializer: str) -> bool:
        return initializer in self.signature.overridable


def _with_dtypes(value: Any, info: TypeInfo | None) -> Any:
    """The evaluator takes the type of a map from its values, so a Python float would count as a double."""
    if isinstance(info, MapInfo) and isinstance(info.value, TensorInfo) and info.value.element_type.bits:
        dtype = info.value.element_type.dtype
        return {key: np.asarray(item, dtype)[()] for key, item in value.items()}
    return value


def _unboxed(value: Any, info: TypeInfo | None) -> Any:
    """The evaluator's Optional operator holds its value, or None, in a list of one."""
    if not (isinstance(info, OptionalInfo) and isinstance(value, list) and len(value) == 1):
        return value
    if isinstance(info.element, TensorInfo):
        return value[0]
    holds_tensors = isinstance(info.element, SequenceInfo) and isinstance(info.element.element, TensorInfo)
    return value[0] if holds_tensors and isinstance(value[0], list | None) else value
