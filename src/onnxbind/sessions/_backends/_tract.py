"""tract, as a backend."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._backends._foreign import (
    ErrorDialect,
    Prepared,
    SerialEngine,
    present,
    require_tensors,
)
from onnxbind.sessions._engine import ResolvedBackend
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings, keywords_of, require_plain_cpu
from onnxbind.typeinfo import ElementType

_NAME = "tract"
_REFUSAL = re.compile(
    r"(?i)unimplemented|unsupported|not supported|not implemented|unknown DatumType"
    r"|has no type value"  # An optional input.
    r"|\bconst(ant)?\b|must be a known"  # It has many operators only for inputs that are constants.
)


def backend() -> ResolvedBackend:
    return ResolvedBackend(_NAME, _tract().version(), TractEngine)


def _tract() -> Any:
    try:
        import tract
    except ImportError as error:
        raise UnsupportedError(f"tract cannot be imported ({error}); install onnxbind[tract]") from error
    return tract


def _has(element_type: ElementType) -> bool:
    return element_type.is_native and element_type is not ElementType.STRING and not element_type.is_complex


class TractEngine(SerialEngine):
    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        require_plain_cpu(settings, _NAME)
        if keywords_of(settings, _NAME):
            raise UnsupportedError("tract takes no options")
        require_tensors(model.signature, _NAME, _has)
        super().__init__(model, settings, ErrorDialect(_NAME, _REFUSAL, _causes_first))

    def prepare(self) -> Prepared:
        with self.model.as_file() as path:
            runnable = _tract().onnx().load(path).into_model().into_runnable()

        def run(feeds: dict[str, Any]) -> list[NDArray[Any]]:
            inputs = [present(value, _NAME) for value in feeds.values()]
            if len(inputs) != runnable.input_count():  # Its binding would pass null pointers on.
                raise UnsupportedError(f"{_NAME}: it does not take the inputs that the model declares")
            return [_to_array(tensor) for tensor in runnable.run(inputs)]

        return run


def _to_array(tensor: Any) -> NDArray[Any]:
    tract = _tract()
    try:
        return np.asarray(tensor.to_numpy())
    except tract.TractError as error:
        if "TDim" not in str(error):
            raise
        # Sizes, which are int64 in ONNX, have a type of their own that numpy cannot take.
        return np.asarray(tensor.convert_to(tract.DatumType.I64).to_numpy())


def _causes_first(message: str) -> str:
    """One line, from the root cause out to the node, and no backtrace."""
    lines = (line.strip() for line in message.partition("Stack backtrace:")[0].splitlines())
    causes = [re.sub(r"^\d+: ", "", line).rstrip(".") for line in lines if line not in ("", "Caused by:")]
    if missing := re.search(r"Unimplemented\((\w+)\)", message):
        return f"the operator {missing[1]} is not implemented"
    return "; ".join(reversed(causes))
