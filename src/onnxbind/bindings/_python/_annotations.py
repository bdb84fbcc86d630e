"""The Python types that a value of an ONNX type may be given as, and comes back as."""

from typing import assert_never

from onnxbind.bindings._description import BoundField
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


class Accepted:
    """The annotations of inputs. Nested lists get short names, and `aliases` has what each stands for."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}

    def __call__(self, field: BoundField) -> str:
        given = self._of(field.info)
        return f"{given.removesuffix(' | None')} | None" if field.may_be_absent else given

    def _of(self, info: TypeInfo | None) -> str:
        match known := None if info is None else concrete(info):
            case TensorInfo(element_type, shape):
                forms = [_array(element_type)]
                if element_type is ElementType.STRING:
                    forms.append("NDArray[np.str_]")
                if not shape:
                    forms.append(_scalar(element_type))
                if shape != ():
                    forms.append(self._lists(element_type, len(shape or ())))
                return " | ".join(forms)
            case SequenceInfo(element):
                return f"Sequence[{self._of(element)}]"
            case MapInfo(key_type, TensorInfo(element_type) as value) if boxes_scalars(known):
                return f"Mapping[{_scalar(key_type)}, {_scalar(element_type)} | {self._of(value)}]"
            case MapInfo(key_type, value):
                return f"Mapping[{_scalar(key_type)}, {self._of(value)}]"
            case OptionalInfo(element):
                return f"{self._of(element).removesuffix(' | None')} | None"
            case SparseTensorInfo() | OpaqueInfo() | None:
                return returned(info)
            case _:
                assert_never(known)

    def _lists(self, element_type: ElementType, rank: int) -> str:
        """Nested lists, at any level of which there may be arrays. A rank of 0 stands for an unknown one."""
        if element_type is ElementType.STRING:  # Text is a sequence, but not of numbers.
            return "Sequence[Any]"
        stem, item = "_Ints", "SupportsIndex | np.bool_"
        if element_type.is_floating:
            stem, item = "_Floats", "SupportsFloat"
        if element_type.is_complex:
            stem, item = "_Complexes", "complex | NDArray[Any]"
        names = [f"{stem}{depth + 1}" for depth in range(rank or _DEEPEST_LISTS)]
        for name in names:
            self.aliases[name] = f"Sequence[{item}]"
            item = f"{name} | NDArray[Any]"
        if rank:
            return names[-1]
        self.aliases[stem] = " | ".join(names)
        return stem
