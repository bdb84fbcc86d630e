"""The C++ type of each ONNX type, and the helpers that carry it."""

from onnxbind.bindings._cpp._spelling import STYLE
from onnxbind.bindings._description import BoundField, Description
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._names import Identifiers
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    levels,
)
from onnxbind.values import innermost

_NUMBERS = {
    ElementType.FLOAT: "float",
    ElementType.DOUBLE: "double",
    **{each: f"std::{each}_t" for each in ElementType if each.is_integer and each.is_native},
}
# The API has no class for these. Each is a byte, which holds as many elements as its name says.
OWN_ELEMENTS = {
    ElementType.FLOAT8E8M0: "Float8E8M0",
    ElementType.FLOAT4E2M1: "Float4E2M1x2",
    ElementType.UINT4: "UInt4x2",
    ElementType.INT4: "Int4x2",
    ElementType.UINT2: "UInt2x4",
    ElementType.INT2: "Int2x4",
}
ELEMENTS = {
    **_NUMBERS,
    **OWN_ELEMENTS,
    ElementType.BOOL: "bool",
    ElementType.STRING: "std::string",
    ElementType.FLOAT16: "Ort::Float16_t",
    ElementType.BFLOAT16: "Ort::BFloat16_t",
    ElementType.FLOAT8E4M3FN: "Ort::Float8E4M3FN_t",
    ElementType.FLOAT8E4M3FNUZ: "Ort::Float8E4M3FNUZ_t",
    ElementType.FLOAT8E5M2: "Ort::Float8E5M2_t",
    ElementType.FLOAT8E5M2FNUZ: "Ort::Float8E5M2FNUZ_t",
}
_KINDS = {SparseTensorInfo: "sparse", MapInfo: "map", SequenceInfo: "sequence", OptionalInfo: "optional"}
_MAP_KEYS = (ElementType.INT64, ElementType.STRING)
_MAP_VALUES = (*_MAP_KEYS, ElementType.FLOAT, ElementType.DOUBLE)
_NOT_IN_SEQUENCES = (ElementType.FLOAT8E8M0, ElementType.FLOAT4E2M1, ElementType.UINT2, ElementType.INT2)


def obstacle(field: BoundField, description: Description) -> str | None:
    """Why onnxruntime's C++ API cannot take or give a field, if it cannot."""
    if "\0" in field.name:
        return "onnxruntime cuts a name at a NUL; change it with `edit --rename`"
    if field.info is None:
        return "C++ needs its type; declare it with `edit --type`"
    tensor = innermost(field.info)
    if tensor is None:
        return "onnxruntime's C++ API cannot carry an opaque value"
    if tensor.element_type not in ELEMENTS:
        return f"onnxruntime's C++ API cannot carry {tensor.element_type}"
    if description.has_map_of_tensors(field):
        return "onnxruntime's maps hold scalars only"
    if field.checks and tensor.element_type.bits in (2, 4, 8) and not tensor.element_type.is_native:
        return f"C++ cannot check its constraints, as the API does not read {tensor.element_type} as numbers"
    if not _is_carried(field.info):
        return "onnxruntime's C++ API cannot carry such a container"
    if field.checks and isinstance(field.info, SparseTensorInfo):
        return "C++ does not check the constraints of a sparse tensor"
    return None


def _is_carried(info: TypeInfo) -> bool:
    match info:
        case TensorInfo() | OptionalInfo(TensorInfo()):
            return True
        case SparseTensorInfo(element):
            return element in _NUMBERS
        case SequenceInfo(TensorInfo(element)) | OptionalInfo(SequenceInfo(TensorInfo(element))):
            return element not in _NOT_IN_SEQUENCES
        case MapInfo(key, TensorInfo(element)):
            return key in _MAP_KEYS and element in _MAP_VALUES
        case SequenceInfo(MapInfo(key, TensorInfo(ElementType.FLOAT))):
            return key in _MAP_KEYS
    return False


def held_type(field: BoundField) -> TypeInfo:
    """An input that has a default may be left out, as an optional may."""
    assert field.info is not None
    return (
        OptionalInfo(field.info)
        if field.has_default and not isinstance(field.info, OptionalInfo)
        else field.info
    )


def cpp_type(info: TypeInfo) -> str:
    match info:
        case OptionalInfo(element):
            return f"std::optional<{cpp_type(element)}>"
        case SequenceInfo(element):
            return f"std::vector<{cpp_type(element)}>"
        case MapInfo(key, TensorInfo(element_type)):
            return f"std::map<{ELEMENTS[key]}, {ELEMENTS[element_type]}>"
        case SparseTensorInfo(element_type):
            return f"SparseTensor<{ELEMENTS[element_type]}>"
    assert isinstance(info, TensorInfo)
    return f"Tensor<{ELEMENTS[info.element_type]}>"


def elements_of(field: BoundField) -> list[ElementType]:
    """The element types in a field, with those of a map's keys."""
    found = (
        getattr(level, name, None) for level in levels(field.info) for name in ("key_type", "element_type")
    )
    return [element for element in found if element is not None]


def use_helpers(field: BoundField, helpers: Helpers) -> None:
    for level in levels(held_type(field)):
        if type(level) in _KINDS:
            helpers.use(f"{_KINDS[type(level)]}_{field.side}")
    for element in elements_of(field):
        if element is ElementType.STRING:
            helpers.use(f"string_{field.side}")
        if element in OWN_ELEMENTS:
            helpers.use(OWN_ELEMENTS[element])


def struct(name: str, comment: str, fields: list[BoundField], members: Identifiers) -> str:
    lines = []
    for field in fields:
        lines.append(STYLE.comment(field.summary, 2))
        # With the braces, -Wextra lets a designated initializer leave a member out.
        lines.append(f"  {cpp_type(held_type(field))} {members[field]}{{}};\n")
    body = f"\n{''.join(lines)}" if lines else ""
    return f"{STYLE.comment(comment)}struct {name} {{{body}}};\n"
