"""Changes of element type, and quantisation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import ANY, Array, Draw, is_float, is_integer, recipe, wide
from onnxbind.typeinfo import ElementType
from onnxbind.values import integer_range

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_NUMBERS = ("bool", "float", "double", "float16", "bfloat16", *_INTEGERS)


def _cast(d: Draw, x: Array, target: np.dtype[Any]) -> Any:
    if target.kind == "b":
        return x != 0
    if is_float(x.dtype) and is_integer(target):
        d.discard_if(not np.isfinite(wide(x)).all() or (target.kind == "u" and (wide(x) < 0).any()))
        return np.trunc(wide(x))
    if is_float(target) and target.itemsize == 2 and (x.dtype.itemsize == 8 or is_integer(x.dtype)):
        d.allow(1, dtype=target)  # It may be rounded twice, through float32.
    return x.astype(target)  # Integers wrap around and floats become infinite, as the specification says.


@recipe("Cast", "CastLike", kinds=ANY, weight=3)
def cast(d: Draw) -> Any:
    target = d.other_type("T2", *_NUMBERS)
    if d.element_type is ElementType.STRING:
        numbers = d.plain(d.shape(), -99, 99, np.int8) / (8 if is_float(target) else 1)
        d.discard_if(target.kind in "bu")
        texts = [repr(number if is_float(target) else int(number)) for number in numbers.ravel().tolist()]
        x, result = np.array(texts, object).reshape(numbers.shape), numbers
    else:
        x = d.data(d.shape(), -4 * (target.kind != "u"), 9 if d.dtype.itemsize > 1 else 4)
        is_exotic = str(d.element_type) not in _NUMBERS
        result = _cast(d, x.astype(np.float32 if d.is_float else np.int8) if is_exotic else x, target)
    d.give(x)
    if d.op_type == "Cast":
        d.put("to", ElementType.from_dtype(target).code)
    else:
        d.give(None, d.plain(d.numbers(d.number(0, 1), 1, 2), dtype=target))
    return result


@recipe("BitCast", kinds=("plain", "extremes"))
def bit_cast(d: Draw) -> Any:
    target = d.other_type("T2", *(name for name in _INTEGERS if str(d.element_type.bits) in name))
    d.discard_if(d.dtype.itemsize != target.itemsize or d.element_type.bits != 8 * target.itemsize)
    d.give(x := d.data(d.shape()))
    d.put("to", ElementType.from_dtype(target).code)
    return x.view(target)


def _scaling(d: Draw, shape: Sequence[int], dtype: Any, zero_type: Any) -> tuple[Array, Array]:
    """Set the scale and the zero point. Gives both in the shape of the data."""
    forms = ["pertensor", *["peraxis"] * (d.version >= 13), *["blocked"] * (d.version >= 21)]
    form = d.choose(*forms) if shape else "pertensor"
    axis = 0 if form == "pertensor" else d.axis_option(len(shape))
    sizes = [] if form == "pertensor" else [shape[axis]]
    if form == "blocked":
        d.put("block_size", 2)
        sizes = [*shape[:axis], -(-shape[axis] // 2), *shape[axis + 1 :]]
    # One element reads as a scale for the whole tensor.
    d.discard_if(form != "pertensor" and math.prod(sizes) == 1)
    scale = np.asarray(2.0 ** d.random.randint(-4, 1, sizes or None), dtype)  # Dividing by these is exact.
    needs_zero = d.op_type == "QuantizeLinear" and zero_type != np.uint8
    has_zero = zero_type != np.int32 and (needs_zero or d.flag("zeropoint", 0.7))
    zero = d.plain(sizes, -2, 2, zero_type) if has_zero else np.zeros(sizes, zero_type)
    d.give(None, scale, zero if has_zero else None)

    def spread(array: Array) -> Array:
        if form == "blocked":
            return array.astype(float).repeat(2, axis).take(range(shape[axis]), axis)
        return array.astype(float).reshape([-1, *[1] * (len(shape) - axis - 1)] if sizes else [])

    return spread(scale), spread(zero)


@recipe("QuantizeLinear", kinds=("plain", "ties", "large", "inf"), weight=4)
def quantize(d: Draw) -> Any:
    d.discard_if(not d.is_float)
    parameter = d.schema.outputs[0].type_str
    target = d.other_type(parameter, "int8", "uint8", *("int16", "uint16", "int4", "uint4") * d.number(0, 1))
    x = d.data(d.shape(0, 4, empty=False), -12, 12)
    scale, zero = _scaling(d, x.shape, d.dtype, target)
    if d.kind == "ties":
        x = (wide(x) * scale).astype(d.dtype)
    d.give(np.asarray(x))
    return np.clip(np.rint(wide(x) / scale) + zero, *integer_range(ElementType.from_dtype(target)))


@recipe("DequantizeLinear", kinds=("plain", "extremes"), weight=4)
def dequantize(d: Draw) -> Any:
    d.discard_if(not d.is_integer)
    d.give(x := d.data(d.shape(0, 4, empty=False), -40, 40))
    scale, zero = _scaling(d, x.shape, np.float32, d.dtype)
    return (x.astype(float) - zero) * scale


@recipe("DynamicQuantizeLinear", weight=2)
def dynamic_quantize(d: Draw) -> Any:
    ranges = {"mixed": (-4, 4), "positive": (1, 4), "negative": (-4, -1)}
    low, high = ranges[d.choose(*ranges)]
    d.give(x := d.data(d.shape(1, 3, empty=False), low, high))
    least, most = min(0, float(x.min())), max(0, float(x.max()))
    scale = (most - least) / 255
    steps = np.append(wide(x), -least) / scale
    d.discard_if((np.abs(steps - np.floor(steps) - 0.5) < 1e-3).any())
    d.allow(4)
    zero = np.rint(steps[-1])
    return np.clip(np.rint(steps[:-1]) + zero, 0, 255).reshape(x.shape), scale, zero
