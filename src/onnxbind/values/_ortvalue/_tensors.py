"""Dense and sparse numeric tensors into an `OrtValue` and out of one."""

import ctypes
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import UnsupportedError
from onnxbind.typeinfo import ElementType
from onnxbind.values._ortvalue._runtime import onnxruntime
from onnxbind.values._proto import is_packed, pack, payload_size, unpack
from onnxbind.values._sparse import SparseTensor

# One buffer type for every size: ctypes takes longer to make a type than a tiny model takes to run.
_MEMORY = ctypes.c_char * (sys.maxsize // 2)


def is_exotic(element_type: ElementType) -> bool:
    """Whether onnxruntime's `run` and `numpy()` refuse this type, or silently take it for another."""
    return not element_type.is_native and element_type is not ElementType.STRING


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


def wrap_shared(array: NDArray[Any], element_type: ElementType) -> Any:
    """As `wrap`, for a caller who may keep what `numpy()` gives and drop the `OrtValue`.

    There only the Python object holds the array. Through DLPack, the runtime's own tensor does.
    """
    plain = wrap(array, element_type)
    if is_exotic(element_type) or not array.size:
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


def unwrap(value: Any, element_type: ElementType) -> NDArray[Any]:
    """The array in a tensor `OrtValue`: a view where the memory is the CPU's and the layout numpy's."""
    if element_type is not ElementType.STRING and value.device_name().lower() == "cpu":
        return read(value.data_ptr(), value.shape(), element_type, value)
    if is_exotic(element_type):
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


def wrap_sparse(tensor: SparseTensor, element_type: ElementType) -> Any:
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
