"""OpenVINO, as a backend."""

import re
import sys
from functools import cache, partial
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
from onnxbind.sessions._settings import EngineSettings, device_of, keywords_of
from onnxbind.typeinfo import ElementType, is_packed, pack, unpack

_NAME = "openvino"
_TYPE_NAMES = {
    ElementType.BOOL: "boolean",
    ElementType.STRING: "string",
    ElementType.FLOAT: "f32",
    ElementType.DOUBLE: "f64",
    ElementType.FLOAT16: "f16",
    ElementType.BFLOAT16: "bf16",
    ElementType.FLOAT8E4M3FN: "f8e4m3",
    ElementType.FLOAT8E5M2: "f8e5m2",
    ElementType.FLOAT8E8M0: "f8e8m0",
    ElementType.FLOAT4E2M1: "f4e2m1",
    **{ElementType[f"INT{bits}"]: f"i{bits}" for bits in (4, 8, 16, 32, 64)},
    **{ElementType[f"UINT{bits}"]: f"u{bits}" for bits in (4, 8, 16, 32, 64)},
}
_ELEMENT_TYPES = {name: element_type for element_type, name in _TYPE_NAMES.items()}
_TRACE = re.compile(
    r"Exception from \S+\n|Check '.*?' failed at \S+\n|FrontEnd API failed with \w+:\n"
    r"|Model wasn't fully converted.*\n|Summary:\n|^-- ",
    re.MULTILINE,
)
_DIALECT = ErrorDialect(
    _NAME,
    re.compile("No conversion rule found|(?i:unsupported|not implemented)|doesn't support|not supported"),
    partial(_TRACE.sub, ""),
)


def backend() -> ResolvedBackend:
    return ResolvedBackend(_NAME, _openvino().__version__.partition("-")[0], OpenVinoEngine)


@cache
def _openvino() -> Any:
    # Importing openvino sends a usage event unless its telemetry package is out of reach.
    hidden = "openvino_telemetry" not in sys.modules
    if hidden:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise UnsupportedError(
            f"openvino cannot be imported ({error}); install onnxbind[openvino]"
        ) from error
    finally:
        if hidden:
            del sys.modules["openvino_telemetry"]
    return openvino


@cache
def _core() -> Any:
    return _openvino().Core()


class OpenVinoEngine(SerialEngine):
    def __init__(self, model: StoredModel, settings: EngineSettings) -> None:
        require_tensors(model.signature, _NAME, _TYPE_NAMES.__contains__)
        self._device = device_of(settings).replace(":", ".")
        if self._device != "CPU" and not any(d.startswith(self._device) for d in _core().available_devices):
            known = ", ".join(_core().available_devices)
            raise UnsupportedError(f"the provider {self._device!r} is not available; OpenVINO has {known}")
        self.providers = (self._device,)
        # By default it computes float32 in bfloat16 wherever the processor can.
        self._config: dict[str, Any] = {"EXECUTION_MODE_HINT": "ACCURACY"}
        if settings.threads and self._device == "CPU":
            self._config["INFERENCE_NUM_THREADS"] = settings.threads
        self._config |= keywords_of(settings, _NAME)
        super().__init__(model.standalone(), settings, _DIALECT)

    def prepare(self) -> Prepared:
        compiled = _core().compile_model(
            _core().read_model(self.model.for_runtime()), self._device, self._config
        )
        request = compiled.create_infer_request()
        inputs = _places(compiled.inputs, list(self.signature.inputs))
        outputs = _places(compiled.outputs, self.answer_names)

        def infer(feeds: dict[str, Any]) -> list[NDArray[Any]]:
            for name, place in inputs.items():
                request.set_input_tensor(place, _to_tensor(present(feeds[name], _NAME)))
            request.infer()
            return [_from_tensor(request.get_output_tensor(place)) for place in outputs.values()]

        return infer


def _places(ports: list[Any], names: list[str]) -> dict[str, int]:
    """The port for each name. Ports keep the graph's order, but lose unused inputs and may swap names."""
    if len(ports) == len(names):
        return {name: place for place, name in enumerate(names)}
    found = {name: place for place, port in enumerate(ports) for name in port.get_names()}
    return {name: found[name] for name in names if name in found}


def _to_tensor(array: NDArray[Any]) -> Any:
    ov = _openvino()
    element_type = ElementType.from_dtype(array.dtype)
    tensor = ov.Tensor(getattr(ov.Type, _TYPE_NAMES[element_type]), ov.Shape(list(array.shape)))
    if not array.size:
        return tensor
    if element_type is ElementType.STRING:
        strings = [item.encode() if isinstance(item, str) else item for item in array.ravel()]
        if any(b"\0" in item for item in strings):  # They pass through numpy's NUL-padded strings.
            raise UnsupportedError(f"{_NAME}: it cannot take a string that holds NUL")
        tensor.bytes_data = np.array(strings).reshape(array.shape)
    else:
        data = pack(array, element_type) if is_packed(element_type) else np.ascontiguousarray(array)
        _bytes(tensor.data)[:] = _bytes(data)
    return tensor


def _from_tensor(tensor: Any) -> NDArray[Any]:
    element_type = _ELEMENT_TYPES[tensor.element_type.get_type_name()]
    shape = tuple(tensor.shape)
    if not tensor.size:
        return np.empty(shape, element_type.dtype)
    if element_type is ElementType.STRING:
        return np.reshape(tensor.bytes_data, shape)
    if is_packed(element_type):
        return unpack(_bytes(tensor.data), element_type, shape)
    return _bytes(tensor.data).view(element_type.dtype).reshape(shape)


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)
