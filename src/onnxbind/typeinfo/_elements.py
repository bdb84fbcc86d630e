"""ONNX's element types."""

from enum import IntEnum
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from onnxbind._util import public


@public
class ElementType(IntEnum):
    """An element type, equal to its `TensorProto.DataType` code: `ElementType(1)` is `ElementType.FLOAT`.

    `code` is that number, `name` ONNX's name for it and `str()` its name in the text syntax.
    `dtype` is the numpy dtype, and `bits` the stored width of one element (`None` for strings).
    `is_integer`, `is_floating` and `is_complex` exclude one another; bool and string are none of them.
    `is_native` is false for the types that numpy has only through ml_dtypes.
    """

    code: int
    dtype: np.dtype[Any]
    bits: int | None
    is_integer: bool
    is_floating: bool
    is_complex: bool
    is_native: bool

    def __new__(cls, code: int, scalar: Any = None, bits: int | None = None) -> Self:
        member = int.__new__(cls, code)
        member._value_ = member.code = code
        member.dtype = np.dtype(scalar)
        member.bits = bits
        member.is_integer = "int" in member.dtype.name
        member.is_floating = "float" in member.dtype.name
        member.is_complex = "complex" in member.dtype.name
        member.is_native = scalar.__module__ == "numpy"
        return member

    FLOAT = 1, np.float32, 32
    UINT8 = 2, np.uint8, 8
    INT8 = 3, np.int8, 8
    UINT16 = 4, np.uint16, 16
    INT16 = 5, np.int16, 16
    INT32 = 6, np.int32, 32
    INT64 = 7, np.int64, 64
    STRING = 8, np.object_, None
    BOOL = 9, np.bool_, 8
    FLOAT16 = 10, np.float16, 16
    DOUBLE = 11, np.float64, 64
    UINT32 = 12, np.uint32, 32
    UINT64 = 13, np.uint64, 64
    COMPLEX64 = 14, np.complex64, 64
    COMPLEX128 = 15, np.complex128, 128
    BFLOAT16 = 16, ml_dtypes.bfloat16, 16
    FLOAT8E4M3FN = 17, ml_dtypes.float8_e4m3fn, 8
    FLOAT8E4M3FNUZ = 18, ml_dtypes.float8_e4m3fnuz, 8
    FLOAT8E5M2 = 19, ml_dtypes.float8_e5m2, 8
    FLOAT8E5M2FNUZ = 20, ml_dtypes.float8_e5m2fnuz, 8
    UINT4 = 21, ml_dtypes.uint4, 4
    INT4 = 22, ml_dtypes.int4, 4
    FLOAT4E2M1 = 23, ml_dtypes.float4_e2m1fn, 4
    FLOAT8E8M0 = 24, ml_dtypes.float8_e8m0fnu, 8
    UINT2 = 25, ml_dtypes.uint2, 2
    INT2 = 26, ml_dtypes.int2, 2
    FLOAT6E2M3 = 27, ml_dtypes.float6_e2m3fn, 6
    FLOAT6E3M2 = 28, ml_dtypes.float6_e3m2fn, 6

    @classmethod
    def from_dtype(cls, dtype: DTypeLike) -> "ElementType":
        """The element type of a dtype in either byte order; numpy's string dtypes all give `STRING`.

        Raises `ValueError` for a dtype that ONNX does not have.
        """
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
_BY_DTYPE = {member.dtype: member for member in ElementType}

MAP_KEY_TYPES = tuple(
    member for member in ElementType if (member.is_integer and member.is_native) or member.bits is None
)


def element_type_of(dtype: np.dtype[Any]) -> ElementType | None:
    if (found := _BY_DTYPE.get(dtype)) is not None:
        return found
    if dtype.kind in "UST":
        return ElementType.STRING
    return None if dtype.isnative else _BY_DTYPE.get(dtype.newbyteorder("="))
