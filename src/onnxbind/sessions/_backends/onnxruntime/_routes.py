"""Choosing, by type, how values cross onnxruntime's Python binding.

`run` converts native tensors, strings, their sequences and maps of floats, but cannot return the element
types that numpy lacks. `run_with_ort_values` returns anything, but takes only `OrtValue`s.
A converter raises `UnsupportedError` for a value that the binding would refuse or corrupt.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from onnxbind import values
from onnxbind.errors import UnsupportedError
from onnxbind.sessions._out_buffers import arrays_in
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    without_optional,
)

Converter: TypeAlias = Callable[[Any], Any]


def is_exotic_tensor(info: TypeInfo | None) -> bool:
    info = without_optional(info)
    return isinstance(info, TensorInfo) and not info.element_type.is_native


def is_exotic_sequence(info: TypeInfo | None) -> bool:
    info = without_optional(info)
    return isinstance(info, SequenceInfo) and is_exotic_tensor(info.element)


def is_bytewise(info: TypeInfo | None) -> bool:
    """Whether values of this type are tensors that numpy and onnxruntime lay out alike."""
    if not isinstance(info, TensorInfo):
        return False
    return (info.element_type.bits or 0) >= 8


def may_alias(inputs: Mapping[str, TypeInfo | None], outputs: Mapping[str, TypeInfo]) -> bool:
    """Whether a result may point into a feed."""
    has_container = not all(isinstance(info, TensorInfo) for info in inputs.values())
    return has_container or any(name in inputs or _holds_tensors(info) for name, info in outputs.items())


def _holds_tensors(info: TypeInfo | None) -> bool:
    """Whether this is a container into which onnxruntime may put an input without copying it."""
    return isinstance(info, OptionalInfo) or (
        isinstance(info, SequenceInfo) and isinstance(info.element, TensorInfo)
    )


def feeder(info: TypeInfo | None) -> Converter | None:
    """What makes a present value fit for `run`, or None if it is as it stands."""
    match info := without_optional(info):
        case TensorInfo(element_type=ElementType.STRING):
            return _text
        case SequenceInfo(element=TensorInfo(element_type=ElementType.STRING)):
            return lambda items: [_text(item) for item in items]
        case TensorInfo(element_type=element) | SequenceInfo(element=TensorInfo(element_type=element)):
            if element.is_native:
                return None
        case MapInfo():
            return partial(_float_map, info)
        case None:
            return None
    return partial(values.wrap_value, info=info)


def reader(info: TypeInfo | None) -> Converter | None:
    """What makes a present result of `run` canonical, or None if it is as it stands."""
    info = without_optional(info)
    if isinstance(info, SparseTensorInfo):
        return partial(values.unwrap_sparse, element_type=info.element_type)
    return None


def _text(array: Any) -> Any:
    try:
        "".join(array.ravel().tolist())  # The quickest way to find bytes, which would arrive as their repr.
    except TypeError:
        raise UnsupportedError(
            "onnxruntime's Python package cannot take a string that is not UTF-8"
        ) from None
    return array


def of_scalars(value: dict[Any, Any]) -> dict[Any, Any]:
    """A map as onnxruntime holds it, whatever shape is declared: with a scalar for each key."""
    if any(isinstance(item, np.ndarray) and item.size != 1 for item in value.values()):
        raise UnsupportedError("onnxruntime's maps hold scalars only")
    return {key: item.item() if isinstance(item, np.ndarray) else item for key, item in value.items()}


def _float_map(info: MapInfo, value: dict[Any, Any]) -> dict[Any, Any]:
    if not values.is_float_map(value, info) and not values.is_float_map(value := of_scalars(value), info):
        raise UnsupportedError(
            f"onnxruntime's Python package takes only non-empty maps of floats, not {info}"
        )
    return value


def detached(results: list[Any], feeds: Iterable[Any]) -> list[Any]:
    """`results`, with a copy for each tensor that onnxruntime passed through from `feeds`."""
    taken = {_address(array) for array in arrays_in(feeds)}

    def detach(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
            return [detach(item) for item in value]
        if isinstance(value, np.ndarray) and _address(value) in taken:
            return value.copy()
        return value

    return [detach(result) for result in results]


def _address(array: Any) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
