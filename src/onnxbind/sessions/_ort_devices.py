"""Tensors that stay where they are: on a device, or in the caller's buffer."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import ExecutionError, UnsupportedError
from onnxbind.sessions._engine import Resident
from onnxbind.sessions._ort_routes import content
from onnxbind.typeinfo import ElementType, TensorInfo, TypeInfo
from onnxbind.values import clone
from onnxbind.values._ort import unwrap_value, wrap_value
from onnxbind.values._ort_import import onnxruntime
from onnxbind.values._ort_tensors import wrap

_DLPACK_HOST_DEVICES = (1, 3, 11)  # The CPU, and memory that CUDA or ROCm has pinned.
_PROVIDER_DEVICES = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "DmlExecutionProvider": "dml",
    "CANNExecutionProvider": "cann",
}


def adopt(value: object) -> Resident | None:
    """`value` as it stands, if it is a tensor `OrtValue` or a DLPack tensor outside the CPU's memory."""
    ort_value = onnxruntime().OrtValue
    handle: Any = value
    if not isinstance(value, ort_value):
        if not _is_on_a_device(value):
            return None
        try:
            handle = _from_dlpack(handle)
        except Exception as error:  # The producer and onnxruntime each have their own.
            raise UnsupportedError(f"onnxruntime cannot take this {type(value).__name__}: {error}") from error
    if not handle.has_value() or not handle.is_tensor():
        return None
    dtype = ElementType(handle.element_type()).dtype
    if dtype == np.dtype(object):
        return None
    return Resident(handle, np.broadcast_to(np.zeros((), dtype), handle.shape()))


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


def run_bound(
    session: Any,
    values: Mapping[str, Any],
    types: Mapping[str, TypeInfo],
    buffers: Mapping[str, NDArray[Any]],
    places: Mapping[str, str],
    call: Callable[[Callable[[Any], Any]], Any],
) -> list[Any]:
    """Run on `OrtValue`s. Outputs go into their `buffers`, stay in their `places`, or are read."""
    targets = {name: wrap(array, ElementType.from_dtype(array.dtype)) for name, array in buffers.items()}
    try:
        fetched = call(partial(_bind_and_run, session, values, types, targets, places))
    except ExecutionError:
        if not buffers:
            raise
        # A buffer of the wrong shape fails like any kernel. Without buffers, either the real
        # failure comes again, or the results show which shape was needed.
        return run_bound(session, values, types, {}, places, call)
    fed = {value.data_ptr() for value in values.values() if value.is_tensor() and not _is_text(value)}
    results: list[Any] = []
    for index, (name, info) in enumerate(types.items()):
        value = onnxruntime().OrtValue(fetched[index])
        if not value.has_value():
            results.append(None)
        elif name in buffers and value.data_ptr() == targets[name].data_ptr():
            results.append(buffers[name])
        elif name in places:
            results.append(value if value.data_ptr() not in fed else _passed_through(value, info, values))
        else:
            result = unwrap_value(value, info)
            is_own = isinstance(content(info), TensorInfo) and (
                _is_text(value) or value.data_ptr() not in fed
            )
            results.append(result if is_own else clone(result))
    return results


def _passed_through(value: Any, info: TypeInfo, feeds: Mapping[str, Any]) -> Any:
    """An output that points into a feed: a copy on the CPU, and elsewhere a value that keeps it alive."""
    if value.device_name() == "cpu":
        return wrap_value(clone(unwrap_value(value, info)), info)
    value.feeds = feeds
    return value


def _is_text(tensor: Any) -> bool:
    return bool(tensor.element_type() == ElementType.STRING.code)


def _bind_and_run(
    session: Any,
    values: Mapping[str, Any],
    outputs: Mapping[str, TypeInfo],
    targets: Mapping[str, Any],
    places: Mapping[str, str],
    options: Any,
) -> Any:
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in outputs:
        if name in targets:
            binding.bind_ortvalue_output(name, targets[name])
        else:
            kind, _, index = places.get(name, "cpu").partition(":")
            binding.bind_output(name, kind, int(index or 0))
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()
    return binding.get_outputs_as_ortvaluevector()  # get_outputs() crashes on an absent optional.
