"""Tensors that stay where they are, on a device or in the caller's arrays, through an I/O binding."""

from collections.abc import Callable, Mapping
from typing import Any

from onnxbind import values
from onnxbind.errors import ExecutionError, UnsupportedError
from onnxbind.sessions._backends.onnxruntime._routes import is_bytewise, may_alias
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Arrays, Resident
from onnxbind.typeinfo import BY_CODE, ElementType, TensorInfo, TypeInfo, without_optional
from onnxbind.values import is_ort_value, onnxruntime

_DLPACK_HOST_DEVICES = (1, 3, 11)  # The CPU, and memory that CUDA or ROCm has pinned.
# DLPack's number for the default stream, on which onnxruntime copies: of CUDA, ROCm and managed memory.
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}
_PROVIDER_DEVICES = {
    "CUDAExecutionProvider": "cuda",
    "TensorrtExecutionProvider": "cuda",
    "NvTensorRTRTXExecutionProvider": "cuda",
    "DmlExecutionProvider": "dml",
    "CANNExecutionProvider": "cann",
}


class BindingRoute:
    """Each thread in a call has a binding of its own, which a later call takes over."""

    def __init__(
        self,
        session: Any,
        inputs: Mapping[str, TypeInfo | None],
        outputs: Mapping[str, TypeInfo],
        places: Mapping[str, str],
        call: Callable[..., Any],
    ) -> None:
        self._session, self._inputs, self._outputs, self._call = session, inputs, outputs, call
        self._places = places
        self._devices = {name: _device(places.get(name, "cpu")) for name in outputs}
        # An output that is an input is handed back as it came, whatever it is bound to.
        self._writable = {name for name, info in outputs.items() if is_bytewise(info) and name not in inputs}
        self._takes_plain_tensors = all(map(is_bytewise, inputs.values()))
        self._may_alias = may_alias(inputs, outputs)
        self._idle: list[Any] = []

    def __call__(self, feeds: dict[str, Any], buffers: Arrays, stop: Stop | None) -> list[Any] | None:
        buffers = {name: array for name, array in buffers.items() if name in self._writable}
        has_residents = Resident in map(type, feeds.values())
        if not (self._places or has_residents or (buffers and self._takes_plain_tensors)):
            return None
        handles = {
            name: value.handle if type(value) is Resident else values.wrap_value(value, self._inputs[name])
            for name, value in feeds.items()
            if value is not None
        }
        try:
            fetched = self._call(stop, self._run, handles, buffers, has_residents)
        except ExecutionError:
            if not buffers:
                raise
            # A buffer of the wrong shape fails like any kernel. Without buffers, either the real
            # failure comes again, or the results show which shape was needed.
            buffers = {}
            fetched = self._call(stop, self._run, handles, buffers, has_residents)
        return self._results(fetched, handles, buffers)

    def _run(
        self, handles: Mapping[str, Any], buffers: Arrays, has_residents: bool, options: Any
    ) -> list[Any]:
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = self._session.io_binding()
        if has_residents:
            binding.synchronize_inputs()  # Their producer may still be writing, and binding may copy them.
        for name, value in handles.items():
            binding.bind_ortvalue_input(name, value)
        for name, device in self._devices.items():
            if name in buffers:
                array = buffers[name]
                binding.bind_ortvalue_output(name, values.wrap(array, ElementType.from_dtype(array.dtype)))
            else:
                binding._iobinding.bind_output(name, device)
        self._session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        # `get_outputs` crashes on an absent optional, and its values point into the binding.
        fetched = _copy_of(binding.get_outputs_as_ortvaluevector(), len(self._devices))
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        self._idle.append(binding)
        return fetched

    def _results(self, fetched: list[Any], handles: Mapping[str, Any], buffers: Arrays) -> list[Any]:
        ort_value = onnxruntime().OrtValue
        fed = (
            {value.data_ptr() for value in handles.values() if _is_numeric(value)} if self._may_alias else ()
        )
        results: list[Any] = []
        for inner, (name, info) in zip(fetched, self._outputs.items(), strict=True):
            value = ort_value(inner)
            if name in self._places:
                results.append(
                    _passed_through(value, info, handles) if fed and value.data_ptr() in fed else value
                )
            elif not value.has_value():
                results.append(None)
            elif name in buffers and value.data_ptr() == buffers[name].ctypes.data:
                results.append(buffers[name])
            else:
                result = values.unwrap_value(value, info)
                is_tensor = isinstance(without_optional(info), TensorInfo)
                is_own = is_tensor and not (fed and _is_numeric(value) and value.data_ptr() in fed)
                results.append(result if is_own else values.clone(result))
        return results


def _device(place: str) -> Any:
    kind, _, index = place.partition(":")
    return onnxruntime().OrtDevice.make(kind, int(index or 0))._get_c_device()


def _copy_of(vector: Any, count: int) -> list[Any]:
    return [vector[index] for index in range(count)]  # Iterating would end in a slow C++ exception.


def _is_numeric(value: Any) -> bool:
    return bool(value.is_tensor() and value.element_type() != ElementType.STRING.code)


def _passed_through(value: Any, info: TypeInfo, feeds: Mapping[str, Any]) -> Any:
    """An output that points into a feed: a copy on the CPU, and elsewhere a value that keeps it alive."""
    if value.device_name() == "cpu":
        return values.to_ort(values.clone(values.unwrap_value(value, info)))
    value.feeds = feeds
    return value


def bind_arrays(binding: Any, inputs: Arrays, outputs: Arrays) -> None:
    """Bind the memory of these arrays, which the caller keeps alive."""
    for name, array in inputs.items():
        binding.bind_input(name, *place_of(array))
    for name, array in outputs.items():
        binding.bind_output(name, *place_of(array))


def place_of(array: Any) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data


def adopt(value: Any, session: Any) -> Resident | None:
    """`value` as it stands, if it is a tensor `OrtValue` or a DLPack tensor outside the CPU's memory."""
    if not is_ort_value(value):
        if not _is_on_a_device(value):
            return None
        try:
            value = _from_dlpack(value)
            # The producer orders only this thread's stream, and only before the default one.
            session.io_binding().synchronize_inputs()
        except Exception as error:  # The producer and onnxruntime each have their own.
            raise UnsupportedError(f"onnxruntime cannot take this {type(value).__name__}: {error}") from error
    if not value.has_value() or not value.is_tensor():
        return None
    element_type = BY_CODE.get(value.element_type())
    if element_type is None or element_type is ElementType.STRING:
        return None
    return Resident(value, element_type.dtype, tuple(value.shape()))


def _is_on_a_device(value: Any) -> bool:
    try:
        return (
            hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES
        )
    except (TypeError, ValueError, BufferError):  # Arrow has the method also on arrays that it cannot export.
        return False


def _from_dlpack(producer: Any) -> Any:
    ort = onnxruntime()
    return ort.OrtValue(ort.capi._pybind_state.OrtValue.from_dlpack(_capsule(producer)))


def _capsule(producer: Any) -> Any:
    """The producer's tensor, with its pending work put before the default stream's.

    torch does that only when it is given a stream. By the standard, a producer may refuse a stream, and must
    then assume the default one.
    """
    try:
        return producer.__dlpack__(stream=_DEFAULT_STREAMS.get(producer.__dlpack_device__()[0]))
    except (TypeError, ValueError, RuntimeError, BufferError):
        return producer.__dlpack__()


def device_of(session: Any, name: str) -> str:
    """Where `session` reads an input or writes an output: `cpu`, or for example `cuda:0`."""
    provider = next((name for name in session.get_providers() if name in _PROVIDER_DEVICES), None)
    if provider is None:
        return "cpu"
    if hasattr(session, "get_input_memory_infos"):  # Shapes and strings stay on the CPU beside any provider.
        declared = [*session.get_inputs(), *session.get_outputs()]
        memories = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        if any(v.name == name and m.name.lower() == "cpu" for v, m in zip(declared, memories, strict=False)):
            return "cpu"
    index = session.get_provider_options().get(provider, {}).get("device_id", 0)
    return f"{_PROVIDER_DEVICES[provider]}:{index}"
