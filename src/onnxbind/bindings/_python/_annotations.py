"""The Python types that a value of an ONNX type may be given as, and comes back as."""

from typing import assert_never

from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
)
from onnxbind.values import boxes_scalars

_DEEPEST_LISTS = 4  # Of a tensor whose rank is not declared.


def _array(element_type: ElementType) -> str:
    if not element_type.is_native:
        return "NDArray[Any]"  # ml_dtypes' scalar types mean nothing to a type checker.
    if element_type is ElementType.STRING:
        return "NDArray[np.object_]"
    return f"NDArray[np.{element_type.dtype.name}]"


def _scalar(element_type: ElementType) -> str:
    if element_type.is_floating:
        return "float"
    if element_type.is_complex:
        return "complex"
    if element_type.is_integer:
        return "int"
    return "bool" if element_type is ElementType.BOOL else "str"


def input_annotation(info: TypeInfo | None, *, has_default: bool) -> str:
    if has_default or isinstance(info, OptionalInfo):
        return f"{_accepted(info).removesuffix(' | None')} | None = None"
    return _accepted(info)


def _accepted(info: TypeInfo | None) -> str:
    match known := None if info is None else concrete(info):
        case TensorInfo(element_type, shape):
            forms = [_array(element_type)]
            if element_type is ElementType.STRING:
                forms.append("NDArray[np.str_]")
            if not shape:
                forms.append(_scalar(element_type))
            if shape != ():
                forms += _lists(element_type, len(shape or ()))
            return " | ".join(forms)
        case SequenceInfo(element):
            return f"Sequence[{_accepted(element)}]"
        case MapInfo(key_type, TensorInfo(element_type) as value) if boxes_scalars(known):
            return f"Mapping[{_scalar(key_type)}, {_scalar(element_type)} | {_accepted(value)}]"
        case MapInfo(key_type, value):
            return f"Mapping[{_scalar(key_type)}, {_accepted(value)}]"
        case OptionalInfo(element):
            return f"{_accepted(element).removesuffix(' | None')} | None"
        case SparseTensorInfo() | OpaqueInfo() | None:
            return returned(info)
        case _:
            assert_never(known)


def returned(info: TypeInfo | None) -> str:
    match known := None if info is None else concrete(info):
        case TensorInfo(element_type):
            return _array(element_type)
        case SparseTensorInfo():
            return "SparseTensor"
        case SequenceInfo(element):
            return f"list[{returned(element)}]"
        case MapInfo(key_type, TensorInfo(element_type, None | ())):  # Runtimes' maps hold scalars.
            return f"dict[{_scalar(key_type)}, {_scalar(element_type)}]"
        case MapInfo(key_type, value):
            return f"dict[{_scalar(key_type)}, {returned(value)}]"
        case OptionalInfo(element):
            return f"{returned(element).removesuffix(' | None')} | None"
        case OpaqueInfo() | None:
            return "Any"
        case _:
            assert_never(known)


def _lists(element_type: ElementType, rank: int) -> list[str]:
    """Nested lists, at any level of which there may be arrays. Text is a sequence, but not of numbers."""
    if element_type is ElementType.STRING:
        return ["Sequence[Any]"]
    item = "SupportsFloat" if element_type.is_floating else "SupportsIndex | np.bool_"
    nested = "Sequence[complex | NDArray[Any]]" if element_type.is_complex else f"Sequence[{item}]"
    forms = [nested]
    for _ in range((rank or _DEEPEST_LISTS) - 1):
        forms.append(f"Sequence[{forms[-1]} | NDArray[Any]]")
    return forms[-1:] if rank else forms
