"""Types from values."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from onnxbind import limits
from onnxbind._util import shortened
from onnxbind.errors import OnnxBindError, Problem, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Shape,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    element_type_of,
)
from onnxbind.values._containers import SparseTensor

SCALAR_TYPES: dict[type, ElementType] = {
    bool: ElementType.BOOL,
    int: ElementType.INT64,
    float: ElementType.DOUBLE,
    complex: ElementType.COMPLEX128,
    str: ElementType.STRING,
    bytes: ElementType.STRING,
}
_DECLARE = "declare the type"


def infer(obj: Any) -> TypeInfo:
    """The narrowest type that a value fits. Raises `ValidationError` where the value does not settle it.

    Every item of a container counts. Sizes on which items differ become unknown, and a `None` among them
    makes them optional. A Python `int` is int64 and a `float` is double. A lone `None`, `[]` or `{}` is
    ambiguous.
    """
    return _common_type([obj], "", 0)


def describe(obj: Any) -> str:
    """What `obj` is, in a few words, for an error message."""
    match obj:
        case None:
            return "None"
        case np.ndarray() | np.generic() | SparseTensor():
            element_type = element_type_of(obj.dtype)
            kind = SparseTensorInfo if isinstance(obj, SparseTensor) else TensorInfo
            return f"{obj.dtype} array" if element_type is None else str(kind(element_type, obj.shape))
        case int() if obj.bit_length() > 256:
            return f"an int of {obj.bit_length()} bits"
        case str() | bytes() | int() | float() | complex():
            return f"{type(obj).__name__} {shortened(repr(obj), 40)}"
        case list() | tuple() | dict():
            return f"{type(obj).__name__} of {len(obj)} item{'' if len(obj) == 1 else 's'}"
        case _:
            return type(obj).__name__


def unfit(info: TypeInfo, obj: object, note: str = "") -> ValidationError:
    """The error for an `obj` that is no value of the type `info`."""
    return ValidationError(Problem("", str(info), describe(obj), note))


def type_text(value: Any) -> str:
    """The inferred type of `value` where it has one, else its description."""
    try:
        return str(infer(value)) if isinstance(value, list | dict) else describe(value)
    except OnnxBindError:
        return describe(value)


def _refuse(path: str, expected: str, actual: str, note: str = "") -> NoReturn:
    raise ValidationError(Problem(path, expected, actual, note))


def _common_type(siblings: list[Any], path: str, depth: int) -> TypeInfo:
    """The one type of all `siblings`, so that an empty list takes its type from a full one beside it."""
    limits.check("depth", depth, "the nesting depth of a value")
    present = [item for item in siblings if item is not None]
    if not present:
        actual = "None" if siblings else "an empty container"
        _refuse(path, "a value that shows its type", actual, f"it is ambiguous, so {_DECLARE}")
    if len(present) < len(siblings):
        return OptionalInfo(_common_type(present, path, depth + 1))
    kinds = {_kind(item, path): item for item in present}
    if len(kinds) > 1:
        _refuse(path, "items of one type", " and ".join(map(describe, kinds.values())))
    kind, element_type = next(iter(kinds))
    if element_type is not None:
        shape = _common_shape({getattr(item, "shape", ()) for item in present})
        return SparseTensorInfo(element_type, shape) if kind == "sparse" else TensorInfo(element_type, shape)
    if kind == "sequence":
        return SequenceInfo(_common_type(_flattened(present), f"{path}[*]", depth + 1))
    value = _common_type(_flattened(item.values() for item in present), f"{path}[*]", depth + 1)
    return MapInfo(_key_type(_flattened(present), path), value)


def _flattened(containers: Iterable[Iterable[Any]]) -> list[Any]:
    # By identity, so that a container that holds itself twice does not double at each level.
    return list({id(item): item for container in containers for item in container}.values())


def _kind(item: Any, path: str) -> tuple[str, ElementType | None]:
    if isinstance(item, np.ndarray | np.generic):
        return "tensor", _element_type(item, path)
    if isinstance(item, SparseTensor):
        return "sparse", _element_type(item.values, path)
    if isinstance(item, list | tuple):
        return "sequence", None
    if isinstance(item, Mapping):
        return "map", None
    for scalar, element_type in SCALAR_TYPES.items():
        if isinstance(item, scalar):
            if isinstance(item, int) and not -(2**63) <= item < 2**63:
                _refuse(path, "an int64", describe(item), _DECLARE)
            return "tensor", element_type
    _refuse(path, "an array, scalar, list, dict or SparseTensor", describe(item), f"{_DECLARE} and coerce it")


def _element_type(array: Any, path: str) -> ElementType:
    if (element_type := element_type_of(array.dtype)) is None:
        _refuse(path, "a dtype that ONNX has", describe(array))
    if array.dtype == object:
        for item in array.ravel():
            if not isinstance(item, str | bytes):
                _refuse(path, "only str or bytes in an object array", describe(item))
    return element_type


def _common_shape(shapes: set[tuple[int, ...]]) -> Shape:
    if len({len(shape) for shape in shapes}) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


def is_integer_key(key: object) -> bool:
    return isinstance(key, int | np.integer) and not isinstance(key, bool)


def _key_type(keys: list[Any], path: str) -> ElementType:
    if all(isinstance(key, str | bytes) for key in keys):
        return ElementType.STRING
    if all(map(is_integer_key, keys)):
        if min(keys) >= -(2**63) and max(keys) < 2**63:
            return ElementType.INT64
        if min(keys) >= 0 and max(keys) < 2**64:
            return ElementType.UINT64
    examples = {type(key): key for key in keys}.values()
    _refuse(path, "keys that are all strings or all 64-bit integers", " and ".join(map(describe, examples)))


def shown(item: object) -> str:
    """A short spelling of one item, for a message."""
    if isinstance(item, int) and item.bit_length() > 256:  # Python refuses to print the very long ones.
        return f"an integer of {item.bit_length()} bits"
    if isinstance(item, str):
        return shortened(str.__repr__(item[:60]), 50)
    return shortened(str(item), 50)
