"""Values of other libraries as numpy arrays, with no missing item read as data.

No library is imported here: whoever holds one of its values has loaded it already.
"""

import ctypes
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxbind import limits
from onnxbind._util import and_more
from onnxbind.errors import OnnxBindError
from onnxbind.typeinfo import ElementType
from onnxbind.values._coerce._numbers import Array, Refusal
from onnxbind.values._containers import SparseTensor

_CPU = 1
_UNSIGNED = 1
# DLPack's type code and width.
_EXOTIC = {
    (4, 16): ElementType.BFLOAT16,
    (10, 8): ElementType.FLOAT8E4M3FN,
    (11, 8): ElementType.FLOAT8E4M3FNUZ,
    (12, 8): ElementType.FLOAT8E5M2,
    (13, 8): ElementType.FLOAT8E5M2FNUZ,
    (14, 8): ElementType.FLOAT8E8M0,
}


def is_from(obj: object, module: str, *classes: str) -> bool:
    """Whether `obj` is an instance of one of the `classes` of a `module` that may not be loaded."""
    library = sys.modules.get(module)
    return library is not None and isinstance(obj, tuple(getattr(library, name, ()) for name in classes))


def is_missing(item: Any) -> bool:
    """Whether `item` is some library's marker for "no value". NaN is a number, and is not one."""
    if item is None or item is np.ma.masked or type(item).__name__ in ("NAType", "NaTType"):
        return True
    return type(item).__name__.endswith("Scalar") and is_from(item, "pyarrow", "Scalar") and not item.is_valid


def table_columns(obj: Any) -> list[tuple[str, Any]] | None:
    """The name and the values of each column, if `obj` is a table."""
    if is_from(obj, "pandas", "DataFrame"):
        return [(str(name), column) for name, column in obj.items()]
    if is_from(obj, "pyarrow", "Table", "RecordBatch"):
        columns = zip(obj.column_names, obj.columns, strict=True)
        return [(name, column) for name, column in columns if not is_row_index(name)]
    if is_from(obj, "polars", "DataFrame"):
        return [(column.name, column) for column in obj.get_columns() if not is_row_index(column.name)]
    if isinstance(obj, np.ndarray) and obj.dtype.names and obj.ndim == 1:
        return [(name, obj[name]) for name in obj.dtype.names]
    return None


def is_row_index(title: str) -> bool:
    """Whether this is the title under which pandas or Dask stores an index that has no name."""
    return title.startswith("__index_level_") or title == "__null_dask_index__"


def column_items(obj: Any) -> list[Any] | None:
    """The items of a column of Python objects, missing ones included, if `obj` is such a column."""
    if is_from(obj, "pandas", "Series") and hasattr(obj.dtype, "pyarrow_dtype"):
        obj = sys.modules["pyarrow"].array(obj)
    if is_from(obj, "pyarrow", "Array", "ChunkedArray"):
        # As Python objects, its maps would be lists of pairs.
        return list(obj if sys.modules["pyarrow"].types.is_map(obj.type) else obj.to_pylist())
    if is_from(obj, "pandas", "Series") or is_from(obj, "polars", "Series"):
        return list(obj.to_list())
    if isinstance(obj, np.ndarray) and obj.dtype.kind == "O" and obj.ndim == 1:
        return list(obj)
    return None


def cells_of(column: Any) -> list[Any]:
    """The items of any column of a table."""
    return column_items(column) or list(column)


def map_entries(obj: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values of `obj`, if it is a map."""
    if type(obj) is not dict and is_from(obj, "pyarrow", "MapScalar"):  # Its own `items()` raises.
        if not obj.is_valid:
            return None
        keys, items = obj.values.flatten()
        return list(zip(keys.to_pylist(), column_items(items) or (), strict=True))
    return list(obj.items()) if isinstance(obj, Mapping) or is_from(obj, "pandas", "Series") else None


def to_numpy(obj: Any) -> Array:
    """The array that `obj` stands for, as a view where its library gives one."""
    try:
        return _to_numpy(obj)
    except OnnxBindError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:  # What the libraries raise.
        raise Refusal(f"it cannot be read as an array: {error}") from None


def _to_numpy(obj: Any) -> Array:
    if is_missing(obj):
        raise Refusal(f"{obj!r} is a missing value")
    if isinstance(obj, np.ndarray):
        if isinstance(obj, np.ma.MaskedArray) and not obj.dtype.names:
            _refuse_missing(np.ma.getmaskarray(obj))
        return np.asarray(obj)
    if (sparse := to_sparse(obj)) is not None:
        return sparse.to_dense()
    if is_from(obj, "torch", "Tensor"):
        return _from_torch(obj)
    if type(obj).__module__.startswith("pandas") and hasattr(obj, "to_numpy") and hasattr(obj, "dtype"):
        return _from_pandas(obj)
    if is_from(obj, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(obj)
    if is_from(obj, "pyarrow", "Scalar"):
        return _from_arrow(sys.modules["pyarrow"].repeat(obj, 1))[0, ...]
    if is_from(obj, "polars", "Series"):
        if obj.dtype.is_nested():
            return _objects(obj.to_list())
        _refuse_missing(obj.is_null().to_numpy())
        return np.asarray(obj.to_numpy())
    return _from_protocols(obj)


def _from_protocols(obj: Any) -> Array:
    if isinstance(obj, Mapping | type):
        raise Refusal
    has_array = hasattr(obj, "__array__") or hasattr(obj, "__array_interface__")
    if hasattr(obj, "__dlpack__"):
        try:
            return from_dlpack(obj)
        except (TypeError, ValueError, RuntimeError, BufferError):
            if not has_array:
                raise
    if has_array:
        array = np.asanyarray(obj)
        return array if type(array) is np.ndarray else _to_numpy(array)
    try:
        return np.asarray(memoryview(obj))
    except TypeError:
        raise Refusal from None


def _refuse_missing(missing: Array) -> None:
    if count := np.count_nonzero(missing):
        others = and_more(int(count) - 1, " ({})")
        note = f"a value is missing{others}; fill it in, with NaN if that is what the model expects"
        raise Refusal(note, int(np.argmax(missing))).located(missing.shape)


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if is_from(tensor, "torch.masked", "MaskedTensor"):
        _refuse_missing(~_from_torch(tensor.get_mask()))
        tensor = tensor.get_data()
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "bfloat16" or name.startswith("float8"):
        bits = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
        return np.asarray(bits.numpy().view(ElementType.from_dtype(name).dtype))
    return np.asarray(tensor.numpy())


def _from_pandas(column: Any) -> Array:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):  # In a column of plain floats, NaN is data.
        return np.asarray(column.to_numpy())
    if hasattr(dtype, "subtype") and hasattr(dtype, "fill_value"):  # A sparse column.
        return np.asarray(column)
    _refuse_missing(np.asarray(column.isna()))
    if hasattr(dtype, "categories"):
        codes = getattr(column, "array", column).codes
        return np.asarray(_from_pandas(dtype.categories)[codes])
    if hasattr(dtype, "pyarrow_dtype"):
        return _from_arrow(sys.modules["pyarrow"].array(column))
    return np.asarray(column.to_numpy(dtype=getattr(dtype, "numpy_dtype", object)))


def _from_arrow(column: Any) -> Array:
    arrow = sys.modules["pyarrow"]
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        _refuse_missing(column.is_null().to_numpy(zero_copy_only=False))
    if hasattr(column, "to_numpy_ndarray"):  # A column of tensors, whose own method does not see nulls.
        _from_arrow(column.storage)
        return np.asarray(column.to_numpy_ndarray())
    if hasattr(column, "value_lengths") and not arrow.types.is_map(column.type):
        lengths = np.unique(column.value_lengths().to_numpy())
        if len(lengths) == 1:
            items = _from_arrow(column.flatten())
            return items.reshape(len(column), lengths[0], *items.shape[1:])
    if arrow.types.is_nested(column.type) or isinstance(column, arrow.ExtensionArray):
        return _objects(column.to_pylist())
    if column.type.num_buffers < 2:  # The null type has no values to view.
        return _objects([])
    return np.asarray(column.to_numpy(zero_copy_only=False))


def to_sparse(obj: Any) -> SparseTensor | None:
    """`obj` as a `SparseTensor`, if it is one or is sparse in scipy or torch. Repeated entries add up."""
    if isinstance(obj, SparseTensor):
        return obj
    if is_from(obj, "scipy.sparse", "sparray", "spmatrix"):
        entries = obj.tocoo(copy=True)
        entries.sum_duplicates()
        return SparseTensor(entries.data, np.stack(entries.coords, axis=1), entries.shape)
    if is_from(obj, "torch", "Tensor") and "sparse" in str(obj.layout):
        entries = obj.detach().cpu().to_sparse_coo().coalesce()
        values, leading = _from_torch(entries.values()), entries.indices().numpy().T
        # A hybrid tensor stores a dense block at each index.
        block = math.prod(values.shape[1:])
        limits.check("dense_bytes", values.size * 8 * entries.ndim, "the size of a sparse tensor's indices")
        trailing = np.indices(values.shape[1:]).reshape(values.ndim - 1, block).T
        indices = np.hstack([leading.repeat(block, axis=0), np.tile(trailing, (len(leading), 1))])
        return SparseTensor(values.ravel(), indices, tuple(entries.shape))
    return None


class _Header(ctypes.Structure):
    """The start of a `DLManagedTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# A prototype of our own, because `ctypes.pythonapi`'s function objects are shared by the whole process.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Exported:
    """Offers numpy a capsule that was already taken from its producer."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0


def from_dlpack(producer: Any) -> Array:
    """The producer's memory as an array that keeps it alive."""
    try:
        return np.from_dlpack(producer)
    except (RuntimeError, BufferError):
        if producer.__dlpack_device__()[0] != _CPU:
            raise
        capsule = producer.__dlpack__()
        header = _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
        if (element_type := _EXOTIC.get((header.code, header.bits))) is None:
            raise
        header.code = _UNSIGNED  # The header belongs to this one export, so it can be relabelled.
        return np.asarray(np.from_dlpack(_Exported(capsule)).view(element_type.dtype))
