"""Values into onnxruntime's `OrtValue` and out of it."""

import re
import sys
from typing import Any

from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    parse,
)
from onnxbind.values._coerce import coercer
from onnxbind.values._infer import describe, infer
from onnxbind.values._ortvalue import _carriers as carriers
from onnxbind.values._ortvalue import _tensors as tensors
from onnxbind.values._ortvalue._runtime import onnxruntime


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
        return tensors.wrap_shared(canonical, present.element_type)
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


def is_ort_value(value: object) -> bool:
    """Whether `value` is an `OrtValue`, without loading onnxruntime to find out."""
    return isinstance(value, getattr(sys.modules.get("onnxruntime"), "OrtValue", ()))


def wrap_value(value: Any, info: TypeInfo | None) -> Any:
    """The `OrtValue` for a canonical value."""
    match info:
        case TensorInfo(element_type=ElementType.STRING):
            return carriers.wrap_strings(value)
        case TensorInfo():
            return tensors.wrap(value, info.element_type)
        case SparseTensorInfo():
            return tensors.wrap_sparse(value, info.element_type)
        case SequenceInfo(element=TensorInfo() as item):
            return carriers.wrap_tensors(value, item.element_type)
        case SequenceInfo(element=MapInfo() as item):
            return carriers.wrap_maps(value, item)
        case OptionalInfo():
            return carriers.wrap_absent(info) if value is None else wrap_value(value, info.element)
    raise UnsupportedError(f"onnxruntime has no way to make an OrtValue of {info}")


def unwrap_value(value: Any, info: TypeInfo) -> Any:
    """The canonical value in an `OrtValue` that is known to be of the type `info`."""
    match info:
        case TensorInfo():
            # An untrue declaration must not decide how the bytes are read.
            return tensors.unwrap(value, ElementType(value.element_type()))
        case SparseTensorInfo():
            return tensors.unwrap_sparse(value.as_sparse_tensor(), info.element_type)
        case SequenceInfo() | MapInfo():
            return carriers.unwrap_container(value, info)
        case OptionalInfo():
            return unwrap_value(value, info.element) if value.has_value() else None
    raise UnsupportedError(f"onnxruntime has no way to read {info} from an OrtValue")


def parse_runtime_type(text: str) -> TypeInfo:
    """The type that onnxruntime writes as, for example, `seq(map(string,tensor(float)))`."""
    text = re.sub(r"sparse_tensor\((\w+)\)", r"sparse_tensor(\1[])", text)
    return parse(re.sub(r"\btensor\((\w+)\)", r"\1[]", text))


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
