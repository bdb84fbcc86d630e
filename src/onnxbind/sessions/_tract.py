"""tract, as a backend."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._engine import Backend, Settings
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._serial import Prepared, SerialEngine, present, require_tensors
from onnxbind.typeinfo import ElementType

_NAME = "tract"
# It raises one exception class for everything.
_DECLINED = re.compile("Unimplemented|[Uu]nsupported|[Nn]ot supported|[Nn]ot implemented|Unknown DatumType")


def backend() -> Backend:
    return Backend(_NAME, _tract().version(), TractEngine)


def _tract() -> Any:
    try:
        import tract
    except ImportError as error:
        raise UnsupportedError(f"tract cannot be imported ({error}); install onnxbind[tract]") from error
    return tract


def _has(element_type: ElementType) -> bool:
    return element_type.is_native and element_type is not ElementType.STRING and not element_type.is_complex


class TractEngine(SerialEngine):
    def __init__(self, model: StoredModel, settings: Settings) -> None:
        settings.require_cpu(_NAME)
        if settings.keywords(_NAME):
            raise UnsupportedError("tract takes no options")
        require_tensors(model.signature, _NAME, _has)
        super().__init__(model, _NAME)

    def prepare(self) -> Prepared:
        with self.model.as_file() as path:
            runnable = _tract().onnx().load(path).into_model().into_runnable()

        def run(feeds: dict[str, Any]) -> list[NDArray[Any]]:
            inputs = [present(value, _NAME) for value in feeds.values()]
            if len(inputs) != runnable.input_count():  # Its binding would pass null pointers on.
                raise UnsupportedError(f"{_NAME}: it does not take the inputs that the model declares")
            return [_to_array(tensor) for tensor in runnable.run(inputs)]

        return run

    def is_refusal(self, error: Exception) -> bool:
        return _DECLINED.search(str(error)) is not None


def _to_array(tensor: Any) -> NDArray[Any]:
    return np.asarray(tensor.to_numpy())
