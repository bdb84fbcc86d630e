"""Values as plain JSON data, without loss.

A tensor is nested lists. The items that JSON cannot spell get a spelling here: long integers, NaN and the
infinities are text, and complex numbers and bytes are objects.
"""

import base64
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

from onnxbind import limits
from onnxbind._util import RoundedNumber, as_text
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
)
from onnxbind.values._coerce import coercer
from onnxbind.values._containers import NamedValues, SparseTensor
from onnxbind.values._infer import SCALAR_TYPES, describe, infer, unfit
from onnxbind.values._proto import checked_array, checked_keys, encoded_strings
from onnxbind.values._shapes import key_path
from onnxbind.values._validate import CheckedFeeds, FeedChecker

Types: TypeAlias = Mapping[str, TypeInfo | None]

INTEGER_KEY = r"0|-?[1-9][0-9]{0,19}"

SAFE_INTEGER = 2**53 - 1  # Past this, readers that hold every number as a double would round.
_PAST_DOUBLES = 2**1024 - 2**970
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
LONG_INTEGER = r"-?[1-9][0-9]{15,19}"


def to_json(value: Any, info: TypeInfo | Signature | Types | None = None) -> Any:
    """A canonical value as data that `json.dumps(..., allow_nan=False)` takes; the inverse of `from_json`.

    Tensors are nested lists. With a mapping of names to types, such as `signature.outputs`, or a `Signature`
    (its inputs), `value` is a mapping of those names. Without `info`, the type is inferred.
    """
    if isinstance(info, Signature):
        info = info.inputs | info.overridable
    if isinstance(info, Mapping):
        if not isinstance(value, Mapping):
            raise ValidationError(Problem("", "a mapping of names to values", describe(value)))
        named = ((str(name), (name, item)) for name, item in value.items())
        return dict(
            zip(value, _each(named, lambda pair: to_json(pair[1], _type_of(pair[0], info))), strict=True)
        )
    if info is None and value is None:
        return None
    return _write(value, infer(value) if info is None else info)


def from_json(data: Any, info: TypeInfo | Signature | Types | None = None) -> Any:
    """The canonical value that JSON data stands for, by the rules of `coerce`. Raises `ValidationError`.

    With a type, the declared shape is not checked. With a `Signature` (its inputs) or a mapping of names to
    types, `data` is an object of those names, ranks and fixed sizes are checked, one error lists every
    problem, and the result is a `NamedValues`. Without `info`, only a tensor of plain items can be read.
    """
    if isinstance(info, Mapping):
        info = Signature(info, {})
    if isinstance(info, Signature):
        return NamedValues(check_json_feeds(data, info, FeedChecker(info, dims="ignore")).values)
    info = _plain_tensor_type(data) if info is None else info
    return coercer(info)(_read(data, info))


def check_json_feeds(data: Any, signature: Signature, checker: FeedChecker) -> CheckedFeeds:
    """What `checker` makes of a JSON object of feeds, with the faults of spelling among its problems."""
    if not isinstance(data, dict):
        raise ValidationError(Problem("", "a JSON object of names and values", describe(data)))
    return check_read_feeds(data, signature, checker, _read_any)


def check_read_feeds(
    data: dict[str, Any], signature: Signature, checker: FeedChecker, read: Callable[[Any, Any], Any]
) -> CheckedFeeds:
    """Check the feeds that `read(item, info)` gives; what it refuses is listed with the other problems."""
    types = signature.inputs | signature.overridable
    feeds, problems, unread = {}, [], set()
    for name, item in data.items():
        try:
            feeds[name] = read(item, types[name]) if name in types else item
        except ValidationError as error:
            problems += error.under(name).problems
            unread.add(name)
    try:
        checked = checker.check(feeds)
    except ValidationError as error:
        problems += [problem for problem in error.problems if problem.path not in unread]
    if problems:
        raise ValidationError(problems)
    return checked


def shaped(items: Any, shape: Any, info: TensorInfo) -> NDArray[Any]:
    """The tensor of `shape` whose elements, flat or nested, are `items`."""
    sizes = read_shape(shape)
    array: NDArray[Any] = coercer(TensorInfo(info.element_type))(from_items(items, info.element_type))
    if array.size != math.prod(sizes) or (array.size and array.ndim > 1 and array.shape != sizes):
        actual = f"data of shape {list(array.shape)}"
        raise ValidationError(Problem("", f"the {math.prod(sizes)} items of shape {list(sizes)}", actual))
    try:
        return array.reshape(sizes)
    except ValueError:
        raise ValidationError(Problem("", "a shape that numpy can hold", str(list(sizes)))) from None


def no_json_form(info: TypeInfo) -> UnsupportedError:
    return UnsupportedError(f"a value of the type {info} has no JSON form")


def _type_of(name: str, types: Types) -> TypeInfo | None:
    if name not in types:
        raise ValidationError(Problem("", f"one of the names {list(types)}", "an unknown name"))
    return types[name]


def _each(labelled: Iterable[tuple[str, Any]], convert: Callable[[Any], Any]) -> list[Any]:
    results, problems = [], []
    for label, item in labelled:
        try:
            results.append(convert(item))
        except ValidationError as error:
            problems += error.under(label).problems
    if problems:
        raise ValidationError(problems)
    return results


def _numbered(items: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    return ((f"[{index}]", item) for index, item in enumerate(items))


def _write(value: Any, info: TypeInfo) -> Any:
    match known := concrete(info):
        case TensorInfo(element_type, shape):
            array = checked_array(known, value)
            if not array.size and (array.ndim > 1 or (shape is not None and len(shape) != 1)):
                return {"shape": list(array.shape), "data": []}  # `[]` cannot spell the other sizes.
            return to_items(array, element_type)
        case SparseTensorInfo(element_type):
            if not isinstance(value, SparseTensor):
                raise unfit(info, value)
            return {
                "shape": list(value.shape),
                "indices": _write(value.indices, TensorInfo(ElementType.INT64)),
                "values": to_items(checked_array(known, value.values), element_type),
            }
        case SequenceInfo(element):
            if not isinstance(value, list | tuple):
                raise unfit(info, value)
            plain = _plain_maps(value, element) if isinstance(element, MapInfo) else None
            return plain or _each(_numbered(value), lambda item: _write(item, element))
        case MapInfo():
            plain = _plain_maps([value], known)
            return plain[0] if plain else _write_map(value, known)
        case OptionalInfo(element):
            return None if value is None else _write(value, element)
        case OpaqueInfo():
            raise no_json_form(info)
        case _:
            assert_never(known)


def _plain_maps(maps: Sequence[Any], info: MapInfo) -> list[dict[str, Any]] | None:
    """Maps of Python scalars, converted all at once; None if any needs a closer look."""
    if not isinstance(info.value, TensorInfo) or set(map(type, maps)) != {dict}:
        return None
    keys, items = list(chain.from_iterable(maps)), list(chain.from_iterable(map(dict.values, maps)))
    element_type = info.value.element_type
    scalar_type = float if element_type.is_floating else int
    key_type = str if info.key_type is ElementType.STRING else int
    if not (element_type.is_floating or element_type.is_integer) or set(map(type, items)) != {scalar_type}:
        return None
    if set(map(type, keys)) != {key_type}:
        return None
    try:
        checked_keys(info, dict.fromkeys(keys))
        written = iter(to_items(coercer(TensorInfo(element_type))(items), element_type))
    except ValidationError:
        return None
    return [
        dict(zip(entries if key_type is str else map(str, entries), written, strict=False))
        for entries in maps
    ]


def _write_map(value: Any, info: MapInfo) -> Any:
    keys = [_text_item(key) if isinstance(key, bytes) else str(key) for key in checked_keys(info, value)]
    items = _each(
        ((key_path(key), item) for key, item in value.items()),
        lambda item: _write(item, info.value),
    )
    if all(isinstance(key, str) for key in keys):
        return dict(zip(keys, items, strict=True))
    return [list(pair) for pair in zip(keys, items, strict=True)]  # An object's keys cannot be bytes.


def _read_any(data: Any, info: TypeInfo | None) -> Any:
    return from_json(data) if info is None else _read(data, info)


def _read(data: Any, info: TypeInfo) -> Any:
    """Python objects for `coerce`, which refuses whatever is passed through here unrecognised."""
    match known := concrete(info):
        case TensorInfo(element_type):
            if isinstance(data, dict) and data.keys() == {"shape", "data"}:
                return shaped(data["data"], data["shape"], known)
            return from_items(data, element_type)
        case SparseTensorInfo():
            return _read_sparse(data, known)
        case SequenceInfo(element):
            return (
                _each(_numbered(data), lambda item: _read(item, element)) if isinstance(data, list) else data
            )
        case MapInfo():
            return _read_map(data, known)
        case OptionalInfo(element):
            return None if data is None else _read(data, element)
        case OpaqueInfo():
            raise no_json_form(info)
        case _:
            assert_never(known)


def _read_sparse(data: Any, info: SparseTensorInfo) -> SparseTensor:
    if not (isinstance(data, dict) and data.keys() == {"shape", "indices", "values"}):
        raise unfit(info, data, "write it as an object with 'shape', 'indices' and 'values'")
    values = from_json(data["values"], TensorInfo(info.element_type))
    return SparseTensor(
        values, from_json(data["indices"], TensorInfo(ElementType.INT64)), read_shape(data["shape"])
    )


def _read_map(data: Any, info: MapInfo) -> Any:
    if isinstance(data, dict):
        pairs: list[Any] = list(data.items())
    elif isinstance(data, list) and data and all(isinstance(pair, list) and len(pair) == 2 for pair in data):
        pairs = data
    else:
        return data
    keys = [_read_key(key, info.key_type) for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValidationError(Problem("", "each key once", "a repeated key"))
    labelled = ((key_path(key), item) for key, (_, item) in zip(keys, pairs, strict=True))
    return dict(zip(keys, _each(labelled, lambda item: _read(item, info.value)), strict=True))


def _read_key(key: Any, key_type: ElementType) -> Any:
    if key_type is ElementType.STRING:
        key = from_items(key, key_type)
    elif isinstance(key, str) and re.fullmatch(INTEGER_KEY, key):
        key = int(key)
    if isinstance(key, list | dict):
        raise ValidationError(Problem("", f"a key of type {key_type}", describe(key)))
    return key


def read_shape(shape: Any) -> tuple[int, ...]:
    if not (isinstance(shape, list) and all(type(size) is int and 0 <= size < 2**63 for size in shape)):
        raise ValidationError(Problem("", "a shape that is a list of sizes, each 0 or more", describe(shape)))
    limits.check("rank", len(shape), "the rank of a tensor")
    return tuple(shape)


def _plain_tensor_type(data: Any) -> TensorInfo:
    items = [data]
    for _ in range(limits.current().rank):
        if not (items and all(isinstance(item, list) for item in items)):
            break
        items = [inner for item in items for inner in item]
    kinds = {float if isinstance(item, float) else type(item) for item in items}
    if kinds == {int, float}:
        return TensorInfo(ElementType.DOUBLE)
    if len(kinds) == 1 and kinds <= {bool, int, float, str}:
        return TensorInfo(SCALAR_TYPES[kinds.pop()])
    raise ValidationError(
        Problem(
            "", "a tensor of numbers, bools or text", describe(data), "it is ambiguous, so declare the type"
        )
    )


def to_items(array: NDArray[Any], element_type: ElementType, *, quote_long_integers: bool = True) -> Any:
    """Nested lists of JSON items, or one item for rank 0."""
    if element_type is ElementType.STRING:
        items = [_text_item(item) for item in encoded_strings(array.ravel().tolist())]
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


def _text_item(encoded: bytes) -> Any:
    text = as_text(encoded)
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
    if math.isnan(number):
        return "NaN"
    return "Infinity" if number > 0 else "-Infinity"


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
