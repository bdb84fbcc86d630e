"""Which calls onnxruntime carries faithfully as they are. It is told from onnxruntime's own metadata."""

from contextlib import suppress
from typing import Any

import numpy as np

from onnxbind.values import is_ort_value

NO_DTYPE = np.dtype([])  # None would do, but numpy takes it for float64.
_TEXT = object()
_CONSTRAINTS_KEY = "onnxbind.constraints"  # `typeinfo.METADATA_KEY`; a plain call imports no `typeinfo`.

_NUMBERS = ("bool", "float16", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES: dict[str, Any] = {name: np.dtype(name) for name in _NUMBERS}
_DTYPES |= {"float": np.dtype(np.float32), "double": np.dtype(np.float64), "string": _TEXT}


def plain_dtypes(session: Any) -> dict[str, Any]:
    """The dtype of each input that is a tensor of one of numpy's types.

    It is empty if no call is plain: the model states constraints, or returns a type that numpy lacks.
    """
    elements = [value.type.rpartition("(")[2].rstrip(")") for value in session.get_outputs()]
    if _CONSTRAINTS_KEY in properties_of(session) or not all(map(_DTYPES.__contains__, elements)):
        return {}
    by_type = {f"tensor({name})": dtype for name, dtype in _DTYPES.items()}
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    return {value.name: by_type.get(value.type, NO_DTYPE) for value in inputs}


def properties_of(session: Any) -> dict[str, str]:
    with suppress(UnicodeDecodeError):
        return dict(session.get_modelmeta().custom_metadata_map)
    return {}


def is_plain(value: object, dtype: Any) -> bool:
    """Whether `value` needs no conversion for an input with that entry of `plain_dtypes`."""
    if type(value) is np.ndarray:
        if dtype is _TEXT:
            return value.dtype == object and set(map(type, value.ravel().tolist())) <= {str}
        return dtype is not NO_DTYPE and value.dtype == dtype
    if type(value) is list:  # numpy's rounding of a list to floats loses nothing that ours would keep.
        return dtype is not _TEXT and dtype.kind == "f" and _holds_numbers(value)
    return value is None or is_ort_value(value)


def _holds_numbers(items: list[Any]) -> bool:
    """Whether it is lists all the way down, and so has no array whose mask would be lost."""
    if items and type(items[0]) is list:
        return all(type(row) is list and _holds_numbers(row) for row in items)
    return bool(items) and type(items[0]) in (float, int)
