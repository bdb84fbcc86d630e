"""Operators that work element by element, with broadcasting."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from onnxbind.conformance._suites.variants._core import (
    ANY,
    FINITE,
    ORDERED,
    SUMMED,
    Array,
    Draw,
    is_float,
    recipe,
    wide,
)

_erfc = np.vectorize(math.erfc, otypes=[float])
_APPROXIMATE = 32  # Steps of the type that a kernel's own series for a function may be off.


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


class _Function(NamedTuple):
    """`floor` is the size against which a result near 0 is judged, as fast kernels are accurate near 1."""

    compute: Callable[[Array], Any]
    steps: int = _APPROXIMATE
    floor: float = 0.0
    kinds: Sequence[str] = ANY
    low: float = -4
    high: float = 4


_SMALL = ("plain", "ties", "zeros", "tiny", "nan")
_NOT_ZERO = ("plain", "ties", "large", "inf", "nan")
_NO_INFINITY = (*FINITE, "nan")  # The formula would multiply or divide infinities.
_FUNCTIONS = {
    "Abs": _Function(np.abs, 0),
    "Neg": _Function(np.negative, 0),
    "Ceil": _Function(np.ceil, 0),
    "Floor": _Function(np.floor, 0),
    "Round": _Function(np.rint, 0),
    "Sign": _Function(np.sign, 0, kinds=ORDERED),
    "Relu": _Function(lambda x: np.maximum(x, 0), 0, kinds=ORDERED),
    "Not": _Function(np.logical_not, 0),
    "IsNaN": _Function(np.isnan, 0),
    "Reciprocal": _Function(np.reciprocal, 4),
    "Sqrt": _Function(np.sqrt, 4, low=-1),
    "Exp": _Function(np.exp, floor=1e-3, kinds=(*_SMALL, "inf"), high=8),
    "Expm1": _Function(np.expm1, kinds=(*_SMALL, "inf")),
    "Log": _Function(np.log, floor=0.1, low=0.01),
    "Log1p": _Function(np.log1p, kinds=_SMALL, low=-0.9),
    "Sin": _Function(np.sin, floor=1, kinds=(*_SMALL, "inf")),
    "Cos": _Function(np.cos, floor=1, kinds=(*_SMALL, "inf")),
    "Tan": _Function(np.tan, kinds=_SMALL, low=-1.4, high=1.4),
    "Asin": _Function(np.arcsin, kinds=_SMALL, low=-1, high=1),
    "Acos": _Function(np.arccos, floor=1, kinds=_SMALL, low=-1, high=1),
    "Atan": _Function(np.arctan),
    "Sinh": _Function(np.sinh, floor=0.1, kinds=(*_SMALL, "inf")),
    "Cosh": _Function(np.cosh, kinds=(*_SMALL, "inf")),
    "Tanh": _Function(np.tanh, floor=0.1),
    "Asinh": _Function(np.arcsinh, floor=0.1),
    "Acosh": _Function(np.arccosh, floor=1, kinds=_NOT_ZERO, low=1),
    "Atanh": _Function(np.arctanh, floor=0.1, kinds=_SMALL, low=-0.95, high=0.95),
    "Sigmoid": _Function(sigmoid, floor=0.25),
    "Softplus": _Function(lambda x: np.logaddexp(0, x), floor=0.25),
    "Softsign": _Function(lambda x: x / (1 + np.abs(x)), kinds=_NO_INFINITY),
    "Mish": _Function(lambda x: x * np.tanh(np.logaddexp(0, x)), floor=1, kinds=_NO_INFINITY),
    "HardSwish": _Function(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), floor=1, kinds=FINITE),
}


def _function(d: Draw) -> Any:
    function = _FUNCTIONS[d.op_type]
    d.give(x := d.data(d.shape(), function.low, function.high))
    d.allow(function.steps, function.floor)
    if d.op_type == "HardSwish":  # It is defined with a float32 attribute of 1/6.
        d.allow(function.steps, function.floor, dtype=np.float32)
    return function.compute(wide(x))


for _name, _each in _FUNCTIONS.items():
    recipe(_name, kinds=_each.kinds)(_function)


def _operand(d: Draw, steps: int = _APPROXIMATE, floor: float = 1) -> Array:
    d.give(x := d.data(d.shape()))
    d.allow(steps, floor)
    return wide(x)


@recipe("Erf", kinds=ANY)
def erf(d: Draw) -> Any:
    d.discard_if(not d.is_float)  # Nothing says how the result is rounded to an integer.
    return np.vectorize(math.erf, otypes=[float])(_operand(d, floor=0.25))


@recipe("IsInf", kinds=ANY, weight=2)
def is_inf(d: Draw) -> Any:
    x, positive, negative = _operand(d, 0), d.option("detect_positive", 0), d.option("detect_negative", 0)
    return (x == np.inf) & bool(positive) | (x == -np.inf) & bool(negative)


@recipe("BitwiseNot", kinds=ANY)
def bitwise_not(d: Draw) -> Any:
    d.give(x := d.data(d.shape()))
    return ~x


@recipe("Elu", "Selu", "Celu", "LeakyRelu", kinds=ANY, weight=2)
def leaky(d: Draw) -> Any:
    x, alpha = _operand(d), d.option("alpha", 0.25, 2.0)
    d.discard_if(d.op_type == "Celu" and d.kind == "nan")  # It is defined by a minimum and a maximum.
    if d.op_type == "LeakyRelu":
        d.atol = 0
        return np.where(x < 0, alpha * x, x)
    negative = alpha * np.expm1(x / alpha if d.op_type == "Celu" else x)
    return d.option("gamma", 0.5, 3.0, default=1) * np.where(x > 0, x, negative)


@recipe("HardSigmoid", kinds=ORDERED, weight=2)
def hard_sigmoid(d: Draw) -> Any:
    return np.clip(d.option("alpha", 0.5, -0.125) * _operand(d) + d.option("beta", 0.25, 0.0), 0, 1)


@recipe("ThresholdedRelu", kinds=ORDERED, weight=2)
def thresholded_relu(d: Draw) -> Any:
    x = _operand(d, 0)
    return np.where(x > d.option("alpha", 0.5, -1.5), x, 0)


@recipe("Shrink", kinds=ORDERED, weight=2)
def shrink(d: Draw) -> Any:
    x, bound, bias = _operand(d, 2), d.option("lambd", 1.0, 2.5), d.option("bias", 1.0)
    return np.where(x < -bound, x + int(bias), np.where(x > bound, x - int(bias), 0))


def _gelu(d: Draw, x: Array) -> Any:
    if d.option("approximate", "tanh") == "tanh":
        d.allow(8, 1, dtype=np.float32)  # ONNX's own definition has float32 constants.
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * _erfc(-x / math.sqrt(2)) / 2


@recipe("Gelu", "Swish", kinds=_NO_INFINITY, weight=2)
def smooth_relu(d: Draw) -> Any:
    x = _operand(d)
    return _gelu(d, x) if d.op_type == "Gelu" else x * sigmoid(d.option("alpha", 0.5, 2.0) * x)


@recipe("GeGLU", "SwiGLU", kinds=_SMALL)
def gated(d: Draw) -> Any:
    gate = _operand(d, floor=4)
    d.give(None, linear := d.plain(gate.shape))
    active = _gelu(d, gate) if d.op_type == "GeGLU" else gate * sigmoid(d.option("alpha", 0.5, 2.0) * gate)
    return active * wide(linear)


@recipe("Clip", kinds=ORDERED, weight=2)
def clip(d: Draw) -> Any:
    x = _operand(d, 0)
    bounds = np.sort(d.data([2]) if d.version >= 11 and d.kind != "inf" else d.plain([2], -8, 8) // 1 / 2)
    d.discard_if(d.kind == "inf" and d.version < 13)  # An absent bound is the largest finite number there.
    for name, bound, limit in zip(("min", "max"), bounds, (np.maximum, np.minimum), strict=True):
        if d.kind == "inf" or d.flag(name, 0.7):
            d.put(name, bound if d.version >= 11 else float(bound), d.dtype)
            x = np.asarray(limit(x, wide(bound)), x.dtype)
    return x


@recipe("Dropout", kinds=ANY)
def dropout(d: Draw) -> Any:
    x = _operand(d, 0)
    if d.flag("ratio"):
        is_training = d.has("training_mode") and d.flag("training")
        d.put("ratio", 0.0 if is_training else 0.75, np.float32)
        if d.has("training_mode"):
            d.put("training_mode", is_training, np.bool_)
    return (x, np.ones(x.shape, bool)) if d.version >= 12 and d.flag("mask") else x


def _pair(d: Draw, low: float = -4, *, either_way: bool = True) -> tuple[Array, Array]:
    shape = d.shape()
    first, second = d.data(shape, low), d.pick((d.data, d.plain))(d.broadcast(shape), low)
    if either_way and d.number(0, 1):
        first, second = second, first
    d.give(first, second)
    return wide(first), wide(second)


_EXACT: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
}
_COMPARISONS = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}


@recipe(*_EXACT, kinds=ANY, weight=3)
def arithmetic(d: Draw) -> Any:
    d.allow(1)
    first, second = _pair(d)
    if d.op_type == "Sub" and d.dtype.kind == "u" and d.kind != "extremes":
        d.give(first := d.inputs[0] + d.inputs[1].max(initial=0))
        return np.asarray(wide(first) - second, object)
    return np.asarray(_EXACT[d.op_type](first, second), object if d.is_integer else None)


@recipe(*_COMPARISONS, kinds=ANY, weight=3)
def comparison(d: Draw) -> Any:
    first, second = _pair(d)
    # Equals and neighbours are where comparisons go wrong.
    if first.shape == second.shape and first.size > 1:
        d.give(None, np.where(d.plain(first.shape, dtype=bool), d.inputs[0], np.roll(d.inputs[0], 1)))
        if d.kind.startswith("past"):
            d.give(None, d.inputs[0] ^ d.plain(first.shape, dtype=bool).astype(d.dtype))
    return _COMPARISONS[d.op_type](d.inputs[0], d.inputs[1])


def _truncated(first: int, second: int) -> int:
    return math.trunc(Fraction(first, second))


def _divisible(d: Draw) -> tuple[Array, Array]:
    first, _ = _pair(d)
    if d.is_integer:
        divisor = d.inputs[1]
        divisor[(divisor == 0) | ((wide(divisor) == -1) & (d.kind == "extremes"))] = 3
    return first, wide(d.inputs[1])


@recipe("Div", kinds=ANY, weight=3)
def divide(d: Draw) -> Any:
    first, second = _divisible(d)
    d.allow(4)
    if d.is_float:
        return first / second
    return np.asarray(np.frompyfunc(_truncated, 2, 1)(first, second), object)


@recipe("Mod", kinds=ANY, weight=3)
def modulo(d: Draw) -> Any:
    first, second = _divisible(d)
    if d.version < 28 and d.is_float:
        d.put("fmod", is_truncated := 1)
    else:
        # That version's text has it for floats only.
        is_truncated = d.option("fmod", 1) if d.version != 13 else 0
    if d.is_float:
        d.allow(0 if is_truncated else 1)
        return np.fmod(first, second) if is_truncated else np.mod(first, second)
    quotient = np.frompyfunc(_truncated, 2, 1)(first, second) if is_truncated else first // second
    return np.asarray(first - quotient * second, object)


@recipe("Pow", kinds=("plain", "ties", "nan", "past32"), weight=3)
def power(d: Draw) -> Any:
    shape = d.shape()
    dtype = d.other_type("T1") if d.version >= 12 and d.number(0, 1) else d.dtype
    is_whole = not (d.is_float and is_float(dtype)) or d.flag("whole")
    low = -1 if d.is_float else 0
    if is_whole:
        exponent = np.minimum(d.plain(d.broadcast(shape), low, 1, np.int8), 1 if d.kind == "past32" else 3)
        exponent = (np.abs(exponent) if dtype.kind == "u" else exponent).astype(dtype)
    else:
        exponent = d.plain(d.broadcast(shape), -2, 2, dtype)
    d.give(base := d.data(shape, -4 if is_whole else 0.1), exponent)
    d.allow(_APPROXIMATE)
    if d.is_float:
        return wide(base) ** exponent.astype(np.float64)
    return np.asarray(wide(base) ** wide(exponent.astype(np.int64)), object)


@recipe("BitShift", kinds=FINITE, weight=2)
def bit_shift(d: Draw) -> Any:
    shape = d.shape()
    amounts = d.random.randint(0, 8 * d.dtype.itemsize, d.broadcast(shape) or None)
    x, by = d.data(shape, 0), np.asarray(amounts, d.dtype)
    d.give(x, by)
    if d.option("direction", "LEFT", "RIGHT") == "RIGHT":
        return x >> by
    return x << by if d.dtype.kind == "u" else np.asarray(wide(x) << wide(by), object)


@recipe("PRelu", kinds=ANY, weight=2)
def prelu(d: Draw) -> Any:
    shape = d.shape()
    x, slope = d.data(shape), d.plain(d.broadcast(shape))
    d.give(x, slope)
    d.allow(1)
    return np.where(wide(x) < 0, np.asarray(wide(x) * wide(slope), wide(x).dtype), wide(x))


@recipe("Where", kinds=ANY, weight=2, varied="T")
def where(d: Draw) -> Any:
    shape = d.shape()
    shapes = [d.broadcast(shape) for _ in range(3)]
    d.give(d.plain(shapes[0], dtype=bool), d.data(shapes[1]), d.data(shapes[2]))
    return np.where(d.inputs[0], d.inputs[1], d.inputs[2])


def _several(d: Draw) -> list[Array]:
    shape, count = d.shape(), d.pick((1, 2, 2, 3, 4))
    d.tag(f"n{count}")
    d.give(*(d.data(d.broadcast(shape) if d.version >= 8 else shape) for _ in range(count)))
    return list(d.inputs.values())


@recipe("Max", "Min", kinds=ORDERED, weight=3)
def extreme(d: Draw) -> Any:
    return functools.reduce(np.maximum if d.op_type == "Max" else np.minimum, _several(d))


@recipe("Sum", "Mean", kinds=SUMMED, weight=2)
def total(d: Draw) -> Any:
    terms = list(map(wide, _several(d)))
    d.allow(4, 4 * len(terms))
    return sum(terms) / (len(terms) if d.op_type == "Mean" else 1)
