"""ONNX's element types."""

import sys
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from onnxbind._util import public

_LAST_NATIVE_CODE = 15


@public
class ElementType(IntEnum):
    """An element type, equal to its `TensorProto.DataType` code: `ElementType(1)` is `ElementType.FLOAT`.

    `code` is that number, `name` ONNX's name for it and `str()` its name in the text syntax.
    `bits` is the stored width of one element (`None` for strings).
    `is_integer`, `is_floating` and `is_complex` exclude one another; bool and string are none of them.
    `is_native` is false for the types that numpy has only through ml_dtypes.
    """

    code: int
    bits: int | None
    is_integer: bool
    is_floating: bool
    is_complex: bool
    is_native: bool
    _scalar_name: str

    def __new__(cls, code: int, scalar_name: str = "", bits: int | None = None) -> Self:
        member = int.__new__(cls, code)
        member._value_ = member.code = code
        member._scalar_name = scalar_name
        member.bits = bits
        member.is_integer = "int" in scalar_name
        member.is_floating = "float" in scalar_name
        member.is_complex = "complex" in scalar_name
        member.is_native = code <= _LAST_NATIVE_CODE
        return member

    FLOAT = 1, "float32", 32
    UINT8 = 2, "uint8", 8
    INT8 = 3, "int8", 8
    UINT16 = 4, "uint16", 16
    INT16 = 5, "int16", 16
    INT32 = 6, "int32", 32
    INT64 = 7, "int64", 64
    STRING = 8, "object", None
    BOOL = 9, "bool", 8
    FLOAT16 = 10, "float16", 16
    DOUBLE = 11, "float64", 64
    UINT32 = 12, "uint32", 32
    UINT64 = 13, "uint64", 64
    COMPLEX64 = 14, "complex64", 64
    COMPLEX128 = 15, "complex128", 128
    BFLOAT16 = 16, "bfloat16", 16
    FLOAT8E4M3FN = 17, "float8_e4m3fn", 8
    FLOAT8E4M3FNUZ = 18, "float8_e4m3fnuz", 8
    FLOAT8E5M2 = 19, "float8_e5m2", 8
    FLOAT8E5M2FNUZ = 20, "float8_e5m2fnuz", 8
    UINT4 = 21, "uint4", 4
    INT4 = 22, "int4", 4
    FLOAT4E2M1 = 23, "float4_e2m1fn", 4
    FLOAT8E8M0 = 24, "float8_e8m0fnu", 8
    UINT2 = 25, "uint2", 2
    INT2 = 26, "int2", 2
    FLOAT6E2M3 = 27, "float6_e2m3fn", 6
    FLOAT6E3M2 = 28, "float6_e3m2fn", 6

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The numpy dtype."""
        if self.is_native:
            return np.dtype(self._scalar_name)
        import ml_dtypes  # It is slow to import, and most models have no such type.

        scalar: type[np.generic] = getattr(ml_dtypes, self._scalar_name)
        return np.dtype(scalar)

    @classmethod
    def from_dtype(cls, dtype: DTypeLike) -> "ElementType":
        """The element type of a dtype in either byte order; numpy's string dtypes all give `STRING`.

        Raises `ValueError` for a dtype that ONNX does not have.
        """
        if isinstance(dtype, str) and dtype in _BY_SCALAR_NAME:  # numpy may not know the name yet.
            return _BY_SCALAR_NAME[dtype]
        resolved = np.dtype(dtype)
        if (element_type := element_type_of(resolved)) is None:
            raise ValueError(f"ONNX has no element type for the dtype {resolved}")
        return element_type

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return f"ElementType.{self.name}"


BY_CODE: dict[int, ElementType] = {member.code: member for member in ElementType}
BY_NAME = {str(member): member for member in ElementType}
_BY_SCALAR_NAME = {member._scalar_name: member for member in ElementType}
_BY_DTYPE = {member.dtype: member for member in ElementType if member.is_native}

MAP_KEY_TYPES = tuple(
    member for member in ElementType if (member.is_integer and member.is_native) or member.bits is None
)


def element_type_of(dtype: np.dtype[Any]) -> ElementType | None:
    if (found := _BY_DTYPE.get(dtype)) is not None:
        return found
    if dtype.kind in "UST":
        return ElementType.STRING
    if not dtype.isnative:
        return element_type_of(dtype.newbyteorder("="))
    return _by_other_dtype().get(dtype) if "ml_dtypes" in sys.modules else None


@cache
def _by_other_dtype() -> dict[np.dtype[Any], ElementType]:
    return {member.dtype: member for member in ElementType if not member.is_native}


def float_facts(element_type: ElementType) -> np.finfo[Any]:
    """`numpy.finfo`, for any floating type."""
    if element_type.is_native:
        return np.finfo(element_type.dtype)
    import ml_dtypes

    return ml_dtypes.finfo(element_type.dtype)  # type: ignore[no-untyped-call]
