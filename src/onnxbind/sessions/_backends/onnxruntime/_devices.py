"""Tensors that stay where they are: on a device, or in the caller's buffer."""

from typing import Any

from onnxbind.errors import UnsupportedError
from onnxbind.sessions._engine import Resident
from onnxbind.typeinfo import ElementType
from onnxbind.values import is_ort_value, onnxruntime

_DLPACK_HOST_DEVICES = (1, 3, 11)  # The CPU, and memory that CUDA or ROCm has pinned.
_PROVIDER_DEVICES = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "DmlExecutionProvider": "dml",
    "CANNExecutionProvider": "cann",
}


_DTYPES = {each.code: each.dtype for each in ElementType if each is not ElementType.STRING}


def adopt(value: Any) -> Resident | None:
    """`value` as it stands, if it is a tensor `OrtValue` or a DLPack tensor outside the CPU's memory."""
    if not is_ort_value(value):
        if not _is_on_a_device(value):
            return None
        try:
            value = _from_dlpack(value)
        except Exception as error:  # The producer and onnxruntime each have their own.
            raise UnsupportedError(f"onnxruntime cannot take this {type(value).__name__}: {error}") from error
    if not value.has_value() or not value.is_tensor():
        return None
    dtype = _DTYPES.get(value.element_type())
    return None if dtype is None else Resident(value, dtype, tuple(value.shape()))


def _is_on_a_device(value: Any) -> bool:
    try:
        return (
            hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
        )
    except (TypeError, ValueError, BufferError):  # Arrow has the method also on arrays that it cannot export.
        return False


def _from_dlpack(producer: Any) -> Any:
    ort = onnxruntime()
    return ort.OrtValue(ort.capi._pybind_state.OrtValue.from_dlpack(producer.__dlpack__()))


def device_of(session: Any, name: str) -> str:
    """Where `session` reads an input or writes an output: `cpu`, or for example `cuda:0`."""
    provider = next((name for name in session.get_providers() if name in _PROVIDER_DEVICES), None)
    if provider is None:
        return "cpu"
    if hasattr(session, "get_input_memory_infos"):  # Shapes and strings stay on the CPU beside any provider.
        values = [*session.get_inputs(), *session.get_outputs()]
        memories = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        if any(v.name == name and m.name.lower() == "cpu" for v, m in zip(values, memories, strict=False)):
            return "cpu"
    index = session.get_provider_options().get(provider, {}).get("device_id", 0)
    return f"{_PROVIDER_DEVICES[provider]}:{index}"
