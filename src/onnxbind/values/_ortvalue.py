"""Values into onnxruntime's `OrtValue` and out of it.

A numeric tensor crosses by its address. For strings and containers onnxruntime's Python package has no
constructors or readers. So each is made as the output of a carrier, a model with one node, and read by
passing it through a model with none.
"""

import ctypes
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import AttributeProto, ModelProto, NodeProto, TensorProto
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    is_packed,
    pack,
    payload_size,
    unpack,
)
from onnxbind.values._coerce import coercer
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import describe, infer
from onnxbind.values._runtime import is_ort_value, onnxruntime, parse_runtime_type, runtime_session_class

# One buffer type for every size: ctypes takes longer to make a type than a tiny model takes to run.
_MEMORY = ctypes.c_char * (sys.maxsize // 2)

_RESULT = "result"


def to_ort(value: object, info: TypeInfo | None = None) -> Any:
    """An `onnxruntime.OrtValue` that holds `value`, which is coerced to `info` first.

    A contiguous numeric array is not copied: the `OrtValue` points into it and keeps it alive.
    Raises `UnsupportedError` for what no `OrtValue` can be made for: complex and 6-bit tensors, a map,
    a sequence of tensors whose element type numpy lacks, and a sequence of maps unless all have the
    same keys and float values.
    """
    onnxruntime()
    if info is None:
        info = infer(value)
    canonical = coercer(info)(value)
    present = info.element if isinstance(info, OptionalInfo) and canonical is not None else info
    if isinstance(present, TensorInfo) and present.element_type is not ElementType.STRING:
        return _wrap_shared(canonical, present.element_type)
    return wrap_value(canonical, info)


def from_ort(ort_value: Any, info: TypeInfo | None = None) -> Any:
    """The canonical value in an `onnxruntime.OrtValue`, which must be of the type `info`.

    A numeric tensor in the CPU's memory comes as a view that keeps the `OrtValue` alive; packed types,
    strings, containers and tensors on another device are copied.
    """
    if not is_ort_value(ort_value):
        raise ValidationError(Problem("", "an OrtValue", describe(ort_value)))
    if not ort_value.has_value():  # Any other question to an absent value kills the process.
        if info is not None and not isinstance(info, OptionalInfo):
            raise ValidationError(Problem("", str(info), "an absent optional"))
        return None
    actual = parse_runtime_type(ort_value.data_type())
    if info is not None and _outline(info) != actual:
        raise ValidationError(Problem("", str(info), str(actual)))
    value = unwrap_value(ort_value, actual)
    source = getattr(ort_value, "_numpy_obj", None)
    if isinstance(actual, TensorInfo) and source is not None and not source.flags.writeable:
        value.flags.writeable = False  # It may be a file mapped for reading.
    return value


def wrap_value(value: Any, info: TypeInfo | None) -> Any:
    """The `OrtValue` for a canonical value."""
    match info:
        case TensorInfo(element_type=ElementType.STRING):
            return _wrap_strings(value)
        case TensorInfo():
            return wrap(value, info.element_type)
        case SparseTensorInfo():
            return _wrap_sparse(value, info.element_type)
        case SequenceInfo(element=TensorInfo() as item):
            return _wrap_tensors(value, item.element_type)
        case SequenceInfo(element=MapInfo() as item):
            return _wrap_maps(value, item)
        case OptionalInfo():
            return _wrap_absent(info) if value is None else wrap_value(value, info.element)
    raise UnsupportedError(f"onnxruntime has no way to make an OrtValue of {info}")


def unwrap_value(value: Any, info: TypeInfo) -> Any:
    """The canonical value in an `OrtValue` that is known to be of the type `info`."""
    match info:
        case TensorInfo():
            # An untrue declaration must not decide how the bytes are read.
            return _unwrap(value, ElementType(value.element_type()))
        case SparseTensorInfo():
            return unwrap_sparse(value.as_sparse_tensor(), info.element_type)
        case SequenceInfo() | MapInfo():
            return _unwrap_container(value, info)
        case OptionalInfo():
            return unwrap_value(value, info.element) if value.has_value() else None
    raise UnsupportedError(f"onnxruntime has no way to read {info} from an OrtValue")


def _outline(info: TypeInfo) -> TypeInfo:
    """What an `OrtValue` tells of the type: no shapes, and not whether it is optional."""
    match info:
        case TensorInfo() | SparseTensorInfo():
            return type(info)(info.element_type, None)
        case SequenceInfo():
            return SequenceInfo(_outline(info.element))
        case MapInfo():
            return MapInfo(info.key_type, _outline(info.value))
        case OptionalInfo():
            return _outline(info.element)
    return info


def wrap(array: NDArray[Any], element_type: ElementType) -> Any:
    """An `OrtValue` over the memory of `array`; packed types and strided arrays are copied."""
    constructors = onnxruntime().OrtValue
    try:
        if not is_packed(element_type):
            # This constructor ignores strides.
            contiguous = np.asarray(array, order="C")
            return constructors.ortvalue_from_numpy_with_onnx_type(contiguous, element_type.code)
        value = constructors.ortvalue_from_shape_and_type(array.shape, element_type.code)
    except RuntimeError as error:
        raise UnsupportedError(f"onnxruntime has no {element_type} tensors") from error
    fill(value.data_ptr(), array, element_type)
    return value


def _wrap_shared(array: NDArray[Any], element_type: ElementType) -> Any:
    """As `wrap`, for a caller who may keep what `numpy()` gives and drop the `OrtValue`.

    There only the Python object holds the array. Through DLPack, the runtime's own tensor does.
    """
    plain = wrap(array, element_type)
    if not element_type.is_native or not array.size:
        return plain
    ort, source = onnxruntime(), plain._numpy_obj
    exportable = view(source.ctypes.data, source.shape, source.dtype, source)  # Even if it is read-only.
    try:
        return ort.OrtValue(ort.capi._pybind_state.OrtValue.from_dlpack(exportable.__dlpack__()), source)
    except (AttributeError, RuntimeError):  # A build without DLPack, or bool in 1.22.
        return plain


def fill(address: int, array: NDArray[Any], element_type: ElementType) -> None:
    """Write `array` at `address`, in ONNX's layout."""
    data = pack(array, element_type) if is_packed(element_type) else np.asarray(array, order="C")
    if data.size:
        ctypes.memmove(address, data.ctypes.data, data.nbytes)


def view(address: int, shape: Any, dtype: np.dtype[Any], owner: object) -> NDArray[Any]:
    """An array over the memory at `address`, which keeps `owner` alive."""
    if not address:  # An empty tensor has no buffer.
        return np.empty(shape, dtype)
    memory: Any = _MEMORY.from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


def read(address: int, shape: Any, element_type: ElementType, owner: object) -> NDArray[Any]:
    """The tensor at `address`: a view, or for a packed type a new array."""
    if not is_packed(element_type):
        return view(address, shape, element_type.dtype, owner)
    size = payload_size(element_type, math.prod(shape))
    return unpack(view(address, size, np.dtype(np.uint8), owner), element_type, tuple(shape))


def _unwrap(value: Any, element_type: ElementType) -> NDArray[Any]:
    """The array in a tensor `OrtValue`: a view where the memory is the CPU's and the layout numpy's."""
    if element_type is not ElementType.STRING and value.device_name().lower() == "cpu":
        return read(value.data_ptr(), value.shape(), element_type, value)
    if not element_type.is_native:
        raise UnsupportedError(f"onnxruntime cannot copy a {element_type} tensor from {value.device_name()}")
    try:
        array: NDArray[Any] = value.numpy()
    except UnicodeDecodeError as error:
        raise UnsupportedError("onnxruntime cannot read a string that is not UTF-8") from error
    return array


def _require_sparse_type(element_type: ElementType) -> None:
    is_plain_integer = element_type.is_native and element_type.is_integer
    if not (is_plain_integer or element_type in (ElementType.FLOAT, ElementType.DOUBLE)):
        raise UnsupportedError(f"onnxruntime has no way to carry a sparse {element_type} tensor")


def _wrap_sparse(tensor: SparseTensor, element_type: ElementType) -> Any:
    """A sparse `OrtValue` in the coordinate format."""
    _require_sparse_type(element_type)
    ort = onnxruntime()
    if len(tensor.shape) == 2:
        # Its matrix kernels take no other form, and other ranks lack this one.
        indices = tensor.coordinates()
    else:
        steps = [math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape))]
        indices = tensor.coordinates() @ np.array(steps, np.int64)
    sparse = ort.SparseTensor.sparse_coo_from_numpy(
        np.array(tensor.shape, np.int64),
        np.ascontiguousarray(tensor.values),
        np.ascontiguousarray(indices),
        ort.OrtDevice.make("cpu", 0),
    )
    value = ort.OrtValue.ort_value_from_sparse_tensor(sparse)
    value.sparse_owner = sparse  # The value points into the arrays that `sparse` holds.
    return value


def unwrap_sparse(sparse: Any, element_type: ElementType) -> SparseTensor:
    """A copy of onnxruntime's sparse tensor, given as its public class or as the one that `run` returns."""
    _require_sparse_type(element_type)
    if not hasattr(sparse, "as_coo_view"):
        sparse = onnxruntime().SparseTensor(sparse)
    if "COO" not in str(sparse.format()):
        raise UnsupportedError(f"ONNX has no sparse tensor in the format {sparse.format()}")
    values = np.array(sparse.values(), element_type.dtype)
    indices = np.array(sparse.as_coo_view().indices(), np.int64)
    shape = tuple(int(size) for size in sparse.dense_shape())
    layout = (values.size,) if indices.size == values.size else (values.size, len(shape))
    return SparseTensor(values, indices.reshape(layout), shape)


def _wrap_strings(array: NDArray[Any]) -> Any:
    """A string tensor."""
    constant = TensorProto(data_type=TensorProto.STRING, dims=array.shape)
    constant.string_data.extend(item.encode() if isinstance(item, str) else item for item in array.ravel())
    return _run(_carrier([_constant(constant, _RESULT)], {}, TensorInfo(ElementType.STRING, None)), {})


def _wrap_absent(info: OptionalInfo) -> Any:
    """An optional without a value."""
    node = NodeProto(op_type="Optional", output=[_RESULT])
    node.attribute.add(name="type", type=AttributeProto.TYPE_PROTO, tp=info.element.to_proto())
    return _run(_carrier([node], {}, info), {})


def _wrap_tensors(items: Sequence[NDArray[Any]], element_type: ElementType) -> Any:
    """A sequence of copies of `items`."""
    if not items:
        return _wrap_empty(SequenceInfo(TensorInfo(element_type, None)))
    carrier = _sequence_maker(element_type, len(items))
    wrapped = (
        _wrap_strings(item) if element_type is ElementType.STRING else wrap(item, element_type)
        for item in items
    )
    return _run(carrier, {str(index): item for index, item in enumerate(wrapped)})


def _wrap_maps(items: Sequence[dict[Any, Any]], info: MapInfo) -> Any:
    """A sequence of maps that ZipMap can make: the same keys in each, and a float for each key."""
    if not items:
        return _wrap_empty(SequenceInfo(info))
    keys = list(items[0])
    if not all(is_float_map(item, info) and item.keys() == items[0].keys() for item in items):
        raise UnsupportedError(
            f"an OrtValue can hold a sequence of {info} only if the maps have the same keys and float values"
        )
    node = _zip_map(keys, info)
    table = np.array([[item[key] for key in keys] for item in items], np.float32)
    carrier = _carrier([node], {"table": TensorInfo(ElementType.FLOAT, None)}, SequenceInfo(info))
    return _run(carrier, {"table": wrap(table, ElementType.FLOAT)})


def empty_sequence_model(info: SequenceInfo) -> tuple[bytes, str]:
    """A model without inputs that returns an empty sequence, and the name of its output."""
    match info.element:
        case TensorInfo(element_type=element_type):
            dtype = AttributeProto(name="dtype", type=AttributeProto.INT, i=element_type.code)
            nodes = [NodeProto(op_type="SequenceEmpty", output=[_RESULT], attribute=[dtype])]
        case MapInfo() as item:
            no_rows = TensorProto(data_type=TensorProto.FLOAT, dims=[0, 1])
            keys = [""] if item.key_type is ElementType.STRING else [0]
            nodes = [_constant(no_rows, "table"), _zip_map(keys, item)]
        case _:
            raise UnsupportedError(f"onnxruntime has no way to carry {info} in an OrtValue")
    return _model(nodes, {}, info), _RESULT


def is_float_map(value: dict[Any, Any], info: MapInfo) -> bool:
    """Whether `value` is of the only kind that onnxruntime's Python package converts faithfully."""
    return (
        isinstance(info.value, TensorInfo)
        and info.value.element_type is ElementType.FLOAT
        and info.key_type in (ElementType.STRING, ElementType.INT64)
        and set(map(type, value.values())) == {float}
        and bytes not in set(map(type, value))
    )


def _unwrap_container(value: Any, info: SequenceInfo | MapInfo) -> Any:
    """The list or dict in an `OrtValue`."""
    element = info.element if isinstance(info, SequenceInfo) else None
    if isinstance(element, TensorInfo) and not element.element_type.is_native:
        raise UnsupportedError(f"onnxruntime has no way to read {info} from an OrtValue")
    try:
        return _reader(info).run(None, {_RESULT: value})[0]
    except UnicodeDecodeError as error:
        raise UnsupportedError("onnxruntime cannot read a string that is not UTF-8") from error


def _zip_map(keys: Sequence[Any], info: MapInfo) -> NodeProto:
    node = NodeProto(op_type="ZipMap", domain="ai.onnx.ml", input=["table"], output=[_RESULT])
    if info.key_type is ElementType.STRING:
        texts = [key.encode() for key in keys]
        node.attribute.add(name="classlabels_strings", type=AttributeProto.STRINGS, strings=texts)
    else:
        node.attribute.add(name="classlabels_int64s", type=AttributeProto.INTS, ints=keys)
    return node


def _constant(tensor: TensorProto, name: str) -> NodeProto:
    value = AttributeProto(name="value", type=AttributeProto.TENSOR, t=tensor)
    return NodeProto(op_type="Constant", output=[name], attribute=[value])


def _wrap_empty(info: SequenceInfo) -> Any:
    return _run(_load(empty_sequence_model(info)[0], info), {})


@lru_cache(maxsize=32)
def _sequence_maker(element_type: ElementType, length: int) -> Any:
    item = TensorInfo(element_type, None)
    names = [str(index) for index in range(length)]
    node = NodeProto(op_type="SequenceConstruct", input=names, output=[_RESULT])
    return _carrier([node], dict.fromkeys(names, item), SequenceInfo(item))


@lru_cache(maxsize=32)
def _reader(info: TypeInfo) -> Any:
    return _carrier([], {_RESULT: info}, info)


def _carrier(nodes: list[NodeProto], inputs: dict[str, TypeInfo], result: TypeInfo) -> Any:
    return _load(_model(nodes, inputs, result), result)


def _model(nodes: list[NodeProto], inputs: dict[str, TypeInfo], result: TypeInfo) -> bytes:
    model = ModelProto(ir_version=10)
    model.opset_import.add(domain="", version=21)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.graph.name = "carrier"
    model.graph.node.extend(nodes)
    for name, info in inputs.items():
        model.graph.input.add(name=name, type=info.to_proto())
    model.graph.output.add(name=_RESULT, type=result.to_proto())
    return model.SerializeToString()


def _load(model: bytes, result: TypeInfo) -> Any:
    ort = onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # An arena would keep the largest value ever carried.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return runtime_session_class()(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its exceptions share no narrower base.
        raise UnsupportedError(f"onnxruntime has no way to carry {result} in an OrtValue") from error


def _run(carrier: Any, feeds: dict[str, Any]) -> Any:
    return carrier.run_with_ort_values(None, feeds)[0]
