"""Parameters as one flat array, the form in which federated learning exchanges them."""

from collections.abc import Collection, Mapping

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint import Array
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import coerce


def _element_type(arrays: Collection[Array]) -> ElementType:
    narrow = all(np.can_cast(array.dtype, np.float32) for array in arrays)
    return ElementType.FLOAT if narrow else ElementType.DOUBLE


def _coerced(value: object, element_type: ElementType, path: str) -> Array:
    try:
        array: Array = coerce(value, TensorInfo(element_type, None))
    except ValidationError as error:
        raise error.under(path) from None
    return array


def joined(arrays: Mapping[str, Array]) -> Array:
    element_type = _element_type(arrays.values())
    parts = [_coerced(array, element_type, name).reshape(-1) for name, array in arrays.items()]
    return np.concatenate([np.empty(0, element_type.dtype), *parts])


def split(buffer: object, like: Mapping[str, Array], trainable_only: bool) -> dict[str, Array]:
    """The inverse of `joined(like)`. Every part is checked before the caller can set the first."""
    element_type = _element_type(like.values())
    values, size = _coerced(buffer, element_type, "buffer"), sum(array.size for array in like.values())
    if values.shape != (size,):
        expected, actual = (str(TensorInfo(element_type, shape)) for shape in ((size,), values.shape))
        which = "the trainable" if trainable_only else "all"
        raise ValidationError(
            Problem("buffer", expected, actual, f"{trainable_only=} sets {which} parameters")
        )
    parts, start = {}, 0
    for name, array in like.items():
        part = values[start : start + array.size].reshape(array.shape)
        parts[name] = _coerced(part, ElementType.from_dtype(array.dtype), f"the buffer's {name}")
        start += array.size
    return parts
