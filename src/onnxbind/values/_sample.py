"""Made-up values that fit a type or a signature."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, assert_never

import numpy as np

from onnxbind import limits
from onnxbind._util import listed, naming, suggestion
from onnxbind.errors import FormatError, Problem, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    Constraints,
    Dim,
    ElementType,
    MapInfo,
    NameHint,
    OpaqueInfo,
    OptionalInfo,
    Range,
    SequenceInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
    fixed_size,
    is_anonymous,
    parse_expression,
)
from onnxbind.values._allowed import (
    SizeRule,
    ValueRule,
    as_elements,
    fill_columns,
    has_columns,
    held_choices,
    held_range,
    size_rule,
    value_rule,
)
from onnxbind.values._coerce import Array, integer_range
from onnxbind.values._constraints import outside_range, size_text
from onnxbind.values._containers import NamedValues, SparseTensor

_WORDS = ("alpha", "bravo", "charlie", "delta", "écho", "fox trot", "golf", "東京")
_MOST_KEYS = 256
_LARGEST_SIZE = 2**63 - 1
_BRANCHING_LEVELS = 3  # Deeper containers hold one item, or the value would grow exponentially.


def sample(info: TypeInfo | Signature, *, seed: int = 0, dims: Mapping[str, int] | None = None) -> Any:
    """A small canonical value of a type, or `NamedValues` for all inputs of a signature.

    The same `seed` gives the same value. `dims` sets the sizes of dimension names; the others are chosen,
    and arithmetic follows from them. All anonymous dimensions get one size, as they are mostly the batch.
    A signature's values and sizes stay inside its constraints, and have the categories and keys that it
    knows. Without a range, floats lie in [-1, 1] and integers are 0 or 1, unless the input's name says that
    it is a mask, a position, a length or a speed.

    >>> from onnxbind.typeinfo import parse
    >>> sample(parse("float[batch,3]"), dims={"batch": 2}).shape
    (2, 3)
    """
    rng = np.random.default_rng(seed)
    signature = info if isinstance(info, Signature) else Signature({"": info}, {})
    sizes = choose_sizes(signature, dims or {}, lambda least: least + int(rng.integers(2, 5)))
    sampler = _Sampler(rng, sizes, largest_integer=1 if isinstance(info, Signature) else 99)
    values = NamedValues()
    for name, each in signature.inputs.items():
        sampler.rule = value_rule(name, signature.constraints)
        values[name] = sampler.value(declared(each, name), 0)
    if not isinstance(info, Signature):
        return values[""]
    _make_plausible(values, signature.constraints)
    for name, value in values.items():
        if has_columns(value, name, signature.constraints):
            fill_columns(value, name, signature.constraints, rng.integers(2**31, size=value.shape))
    return values


def declared(info: TypeInfo | None, name: str) -> TypeInfo:
    """`info`, which a value can only be made for if the model declares it."""
    if info is None:
        raise UnsupportedError(f"input {name!r} has no declared type to make a value of")
    return info


def dimension_names(infos: Iterable[TypeInfo | None]) -> list[str]:
    """The texts of the named dimensions, and the names inside their arithmetic."""
    names = []
    for text in (dim for info in infos for dim in _named_dims(info)):
        expression = parse_expression(text)
        names += [*(expression.names if expression else ()), text]
    return list(dict.fromkeys(names))


def _check_dims(signature: Signature, dims: Mapping[str, int]) -> None:
    sections = signature.inputs, signature.overridable, signature.outputs
    known = dimension_names(info for section in sections for info in section.values())
    for name, size in dims.items():
        if not isinstance(size, int | np.integer) or size < 0:
            raise ValueError(f"the size of {name!r} must be a whole number from 0, not {size!r}")
        if name not in known:
            expected = f"one of the dimensions ({listed(known)})"
            raise ValidationError(Problem("dims", expected, repr(name), suggestion(name, known)))
        rule = size_rule(name, signature.constraints, signature.inputs | signature.overridable)
        if not rule.allows(int(size)):
            raise ValidationError(Problem(f"dims[{name!r}]", size_text(rule), str(size)))


def _chosen_size(name: str, rule: SizeRule, least: int, pick: Callable[[int], int]) -> int:
    with naming(f"the dimension {name!r}"):
        size = rule.nearest(pick(least // rule.step) * rule.step)
    if size > _LARGEST_SIZE:
        raise FormatError(f"the dimension {name!r}: no array has {size_text(rule)}")
    return size


def choose_sizes(signature: Signature, dims: Mapping[str, int], pick: Callable[[int], int]) -> dict[str, int]:
    """A size for every named or arithmetic dimension of the inputs. `pick(least)` chooses a free one."""
    _check_dims(signature, dims)
    infos = signature.inputs.values()
    texts = dict.fromkeys(dim for info in infos for dim in _named_dims(info) if dim not in dims)
    arithmetic = {text: expression for text in texts if (expression := parse_expression(text))}
    names = dict.fromkeys(
        name for text in texts for name in (arithmetic[text].names if text in arithmetic else [text])
    )
    inputs = signature.inputs | signature.overridable
    rules = {name: size_rule(name, signature.constraints, inputs) for name in (*names, *arithmetic)}
    # Sizes such as `height - 6` or `n/8` need larger or rounder names than small ones.
    for least in (0, 0, 0, 8, 8, 32, 32, 256, 2048):
        sizes = {name: _chosen_size(name, rules[name], least, pick) for name in names}
        sizes |= {name: int(size) for name, size in dims.items()}
        results = {text: expression.evaluate(sizes) for text, expression in arithmetic.items()}
        usable = {text: math.floor(size) for text, size in results.items() if size is not None and size >= 0}
        usable = {text: size for text, size in usable.items() if rules[text].allows(size)}
        if len(usable) == len(results):
            return sizes | usable
    unmet = next(text for text in results if text not in usable)
    raise FormatError(
        f"found no sizes for which the dimension {unmet!r} is an allowed size; give some in dims"
    )


def _named_dims(info: TypeInfo | None) -> Iterator[str]:
    match info:
        case TensorInfo(_, shape) | SparseTensorInfo(_, shape):
            yield from (dim for dim in shape or () if isinstance(dim, str) and not is_anonymous(dim))
        case SequenceInfo(element) | OptionalInfo(element) | MapInfo(_, element):
            yield from _named_dims(element)


def size_of(dim: Dim, sizes: Mapping[str, int]) -> int | None:
    """The size of a dimension, or None if it is anonymous."""
    return sizes[dim] if isinstance(dim, str) and not is_anonymous(dim) else fixed_size(dim)


def check_room(shape: tuple[int, ...], element_type: ElementType) -> None:
    """Refuse a shape from a file before memory is taken for it."""
    limits.check("rank", len(shape), "the rank of a made-up tensor")
    size = math.prod(size or 1 for size in shape) * element_type.dtype.itemsize
    limits.check("dense_bytes", size, f"the size of a made-up {TensorInfo(element_type, shape)}")


def no_value(info: OpaqueInfo) -> UnsupportedError:
    return UnsupportedError(f"{info} has no Python value")


class _Sampler:
    def __init__(self, rng: np.random.Generator, sizes: Mapping[str, int], largest_integer: int) -> None:
        self._rng, self._sizes, self._largest_integer = rng, sizes, largest_integer
        self._anonymous = int(rng.integers(2, 5))
        self.rule = ValueRule()  # Of the input that is being made.

    def value(self, info: TypeInfo, level: int, in_map: bool = False) -> Any:
        match known := concrete(info):
            case TensorInfo(element_type):
                array = self._items(self._shape(known, in_map), element_type)
                return array.item() if in_map and not array.ndim else array
            case SparseTensorInfo(element_type):
                shape = self._shape(known, in_map=False)
                total = min(math.prod(shape), 1 << 62)
                indices = np.sort(self._rng.choice(total, min((total + 1) // 2, 8), replace=False))
                return SparseTensor(self._items(indices.shape, element_type), indices, shape)
            case SequenceInfo(element):
                return [self.value(element, level + 1) for _ in range(self._length(level))]
            case MapInfo(key_type, value):
                keys = self._keys(key_type, level)
                return {key: self.value(value, level + 1, in_map=True) for key in keys}
            case OptionalInfo(element):
                return self.value(element, level, in_map) if self._rng.random() < 0.75 else None
            case OpaqueInfo():
                raise no_value(known)
            case _:
                assert_never(known)

    def _keys(self, key_type: ElementType, level: int) -> list[Any]:
        known = held_choices(self.rule.keys, key_type)
        if known:
            places = self._rng.choice(len(known), min(len(known), _MOST_KEYS), replace=False)
            return [known[place] for place in sorted(places)]
        picks = sorted(self._rng.choice(len(_WORDS), self._length(level), replace=False).tolist())
        return [_WORDS[pick] for pick in picks] if key_type is ElementType.STRING else picks

    def _length(self, level: int) -> int:
        return int(self._rng.integers(1, 4)) if level < _BRANCHING_LEVELS else 1

    def _shape(self, info: TensorInfo | SparseTensorInfo, in_map: bool) -> tuple[int, ...]:
        if info.shape is None:  # Exporters leave out the shape of a map's scalars.
            return () if in_map else (self._anonymous,)
        sizes = (size_of(dim, self._sizes) for dim in info.shape)
        return tuple(self._anonymous if size is None else size for size in sizes)

    def _items(self, shape: tuple[int, ...], element_type: ElementType) -> Array:
        check_room(shape, element_type)
        try:
            return self._drawn(shape, element_type)
        except MemoryError:
            raise FormatError(f"a made-up {TensorInfo(element_type, shape)} does not fit in memory") from None

    def _drawn(self, shape: tuple[int, ...], element_type: ElementType) -> Array:
        rng, count = self._rng, math.prod(shape)
        items: Array
        known = self.rule.known_values(element_type)
        if known:
            items = as_elements(known, element_type)[rng.integers(len(known), size=count)]
        elif element_type is ElementType.STRING:
            items = np.array(_WORDS, object)[rng.integers(len(_WORDS), size=count, dtype=np.uint8)]
        elif self.rule.limits is not None and not element_type.is_complex:
            items = self._within(count, element_type, *_drawn_range(self.rule.limits, element_type))
        elif element_type is ElementType.FLOAT8E8M0:  # It has neither zero nor a sign.
            items = np.exp2(rng.integers(-4, 1, count, np.int8))
        elif element_type.is_complex:
            items = (rng.random(2 * count, np.float32) * 2 - 1).view(np.complex64)
        elif element_type.is_floating:
            items = rng.random(count, np.float32) * 2 - 1
        else:
            items = rng.integers(
                0, min(integer_range(element_type)[1], self._largest_integer) + 1, count, np.int8
            )
        return items.astype(element_type.dtype, copy=False).reshape(shape)

    def _within(self, count: int, element_type: ElementType, low: Any, high: Any) -> Array:
        if not element_type.is_floating:
            return self._rng.integers(low, high, count, np.int64 if low < 0 else np.uint64, endpoint=True)
        share = self._rng.random(count)
        return np.asarray(np.clip(low * (1 - share) + high * share, low, high))


def _drawn_range(limits: Range, element_type: ElementType) -> tuple[Any, Any]:
    """As `held_range`, with an open end close to the other."""
    low, high = held_range(limits, element_type)
    if limits[1] is None:
        high = min(high, max(low, -1) + 2)
    if limits[0] is None:
        low = max(low, min(high, 1) - 2)
    return low, high


def _make_plausible(values: dict[str, Any], constraints: Constraints) -> None:
    """Replace the arrays whose names say that random numbers would make no sense."""
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    shortest = min((min(array.shape[:2]) for array in arrays.values() if array.ndim > 1), default=1)
    for name, array in arrays.items():
        if name in constraints.categories:
            continue
        limits = constraints.ranges.get(name)
        is_whole = array.dtype.kind in "biu"
        if is_whole and NameHint.MASK.fits(name):
            better = np.ones_like(array)
        elif is_whole and NameHint.POSITIONS.fits(name) and array.ndim:
            better = np.broadcast_to(np.arange(array.shape[-1]), array.shape)
        elif is_whole and NameHint.LENGTH.fits(name):
            better = np.full(array.shape, shortest)
        elif array.dtype.kind == "f" and NameHint.FACTOR.fits(name) and limits is None:
            better = np.asarray(1 + array / 4)
        else:
            continue
        if limits is None or not outside_range(better, limits, name):
            values[name] = better.astype(array.dtype, order="C")
