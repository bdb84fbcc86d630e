"""A tensor's elements as JSON items. What JSON has no spelling for gets one here."""

import base64
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind._util import RoundedNumber
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import ElementType
from onnxbind.values._infer import describe
from onnxbind.values._proto import encoded_strings, text_or_bytes

SAFE_INTEGER = 2**53 - 1  # Past this, readers that hold every number as a double would round.
_PAST_DOUBLES = 2**1024 - 2**970
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
LONG_INTEGER = r"-?[1-9][0-9]{15,19}"


def to_items(array: NDArray[Any], element_type: ElementType, *, quote_long_integers: bool = True) -> Any:
    """Nested lists of JSON items, or one item for rank 0."""
    if element_type is ElementType.STRING:
        items = [text_item(item) for item in encoded_strings(array.ravel().tolist())]
    elif element_type.is_complex:
        items = [{"re": _float_item(z.real), "im": _float_item(z.imag)} for z in array.ravel().tolist()]
    elif element_type.is_floating:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN would warn.
            wide = array.astype(np.float64)
        if np.isfinite(wide).all():
            return wide.tolist()
        items = list(map(_float_item, wide.ravel().tolist()))
    elif element_type.bits == 64 and quote_long_integers and _has_long_integers(array):
        items = [item if abs(item) <= SAFE_INTEGER else str(item) for item in array.ravel().tolist()]
    else:
        return array.tolist()
    return np.fromiter(items, object, len(items)).reshape(array.shape).tolist()


def text_item(encoded: bytes) -> Any:
    text = text_or_bytes(encoded)
    return text if isinstance(text, str) else {"base64": base64.b64encode(text).decode()}


def from_items(data: Any, element_type: ElementType) -> Any:
    """`data` with each special spelling as its Python value. All else is left for `coerce` to judge."""
    if element_type is ElementType.STRING:
        return _mapped(data, _bytes_value, 0, {str})
    if element_type.is_complex:
        return _mapped(data, _complex_value, 0, {float})
    if element_type.is_floating:
        return _mapped(data, _float_value, 0, {float})
    return _mapped(data, _integer_value if element_type.bits == 64 else _exact_value, 0, {int})


def _has_long_integers(array: NDArray[Any]) -> bool:
    return int(array.max(initial=0)) > SAFE_INTEGER or int(array.min(initial=0)) < -SAFE_INTEGER


def _float_item(number: float) -> Any:
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _mapped(data: Any, convert: Callable[[Any], Any], depth: int, plain: set[type]) -> Any:
    """`data` with its items converted. A list that holds only `plain` types needs no look at each."""
    if not isinstance(data, list):
        return convert(data)
    # numpy has at most 64 dimensions, and `coerce` refuses what is deeper.
    if depth > 64 or set(map(type, data)) <= plain:
        return data
    return [_mapped(item, convert, depth + 1, plain) for item in data]


def _float_value(item: Any) -> Any:
    """JSON has one number type, so a whole number is rounded like any other."""
    if type(item) is int and abs(item) < _PAST_DOUBLES:
        return float(item)
    if isinstance(item, RoundedNumber):
        return float(item)
    return NON_FINITE.get(item, item) if isinstance(item, str) else item


def _exact_value(item: Any) -> Any:
    return item.exact if isinstance(item, RoundedNumber) else item


def _integer_value(item: Any) -> Any:
    if isinstance(item, str) and re.fullmatch(LONG_INTEGER, item):
        return int(item)
    if type(item) is float and math.isfinite(item) and abs(item) > SAFE_INTEGER:
        note = "a double cannot tell it from its neighbours; write it with no fraction, or as text"
        raise ValidationError(Problem("", "an exact integer", repr(item), note))
    return _exact_value(item)


def _complex_value(item: Any) -> Any:
    if not isinstance(item, dict):
        return _float_value(item)
    parts = [_float_value(item.get(key)) for key in ("re", "im")]
    if len(item) == 2 and all(type(part) is float for part in parts):
        return complex(*parts)
    raise ValidationError(Problem("", 'a complex number as {"re": number, "im": number}', describe(item)))


def _bytes_value(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    try:
        if len(item) == 1 and isinstance(item.get("base64"), str):
            return base64.b64decode(item["base64"], validate=True)
    except ValueError:
        pass
    raise ValidationError(Problem("", 'text, or bytes as {"base64": text}', describe(item)))
