"""The values and sizes that constraints allow, among those that a type can hold."""

import math
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnxbind._util import capped, is_unicode, listed, naming, shortened
from onnxbind.errors import FormatError
from onnxbind.typeinfo import (
    Choices,
    Constraints,
    ElementType,
    Range,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    column_lists,
    float_facts,
    levels,
)
from onnxbind.values._coerce import Array, integer_range, overflow_threshold

_MOST_SHOWN = 50
_LARGEST_DOUBLE = float(np.finfo(np.float64).max)


def range_text(limits: Range) -> str:
    low, high = limits
    if high is None:
        return "any value" if low is None else f"{low} or more"
    return f"at most {high}" if low is None else f"{low} to {high}"


def innermost(info: TypeInfo | None) -> TensorInfo | SparseTensorInfo | None:
    """The tensor inside all containers, whose elements and axes the constraints of an input are about."""
    return next((level for level in levels(info) if isinstance(level, TensorInfo | SparseTensorInfo)), None)


class SizeRule(NamedTuple):
    """What the constraints ask of the size of one dimension."""

    limits: Range
    step: int

    def allows(self, size: int) -> bool:
        low, high = self.limits
        return size % self.step == 0 and (low is None or low <= size) and (high is None or size <= high)

    def nearest(self, size: int) -> int:
        """The next allowed size from `size` up, or else the largest. A `FormatError` if there is none."""
        low, high = self.limits
        size = max(size, math.ceil(low or 0))
        size += -size % self.step
        if high is not None:
            size = min(size, math.floor(high) // self.step * self.step)
        if size < 0 or not self.allows(size):
            raise FormatError(f"no size is {self}")
        return size

    def __str__(self) -> str:
        if self.step == 1:
            return range_text(self.limits)
        if self.limits == (None, None):
            return f"a multiple of {self.step}"
        return f"{range_text(self.limits)} and a multiple of {self.step}"


ANY_SIZE = SizeRule((None, None), 1)


def size_rule(dim: object, constraints: Constraints, inputs: Container[str]) -> SizeRule:
    """A range under a name that one of `inputs` has too is that input's, and not the dimension's."""
    if not isinstance(dim, str):
        return ANY_SIZE
    limits = None if dim in inputs else constraints.ranges.get(dim)
    return SizeRule(limits or (None, None), constraints.multiples.get(dim, 1))


def constraint_notes(name: str, types: Mapping[str, TypeInfo | None], constraints: Constraints) -> list[str]:
    """What the constraints say of one of the inputs or outputs in `types`, in words."""
    notes = []
    if name in constraints.ranges:
        notes.append(f"values of {range_text(constraints.ranges[name])}")
    tensor = innermost(types[name])
    for dim in dict.fromkeys(tensor.shape or ()) if tensor else ():
        rule = size_rule(dim, constraints, types)
        if rule != ANY_SIZE:
            notes.append(f"{dim} is {rule}")
    columns = column_lists(name, constraints)
    is_lenient = name in constraints.lenient and not columns  # Each column tells for itself.
    for kind in ("columns", "labels", "categories", "keys"):
        items = getattr(constraints, kind).get(name)
        if items is not None:
            is_open = kind == "keys" or (kind == "categories" and is_lenient)
            notes.append(f"{kind} {choices_text(items, is_open)}")
    texts = [
        f"column {column} has the categories {choices_text(entry['categories'], entry['lenient'])}"
        for column, entry in columns.items()
    ]
    return [*notes, *capped(texts, _MOST_SHOWN)]


def choices_text(items: Choices, is_open: bool, most: int = _MOST_SHOWN) -> str:
    texts = capped([shortened(repr(item)) for item in items], most)
    return ", ".join(texts) + (" (any other is ignored)" if is_open else "")


@lru_cache(maxsize=256)
def as_doubles(limits: Range, element_type: ElementType) -> tuple[float, float]:
    """The ends of a range as doubles, to compare elements with.

    A bound of 0.1 allows the float32 that is nearest to it, but no finite bound allows infinity.
    """
    low = -math.inf if limits[0] is None else _double(limits[0], -_LARGEST_DOUBLE, math.inf)
    high = math.inf if limits[1] is None else _double(limits[1], -math.inf, _LARGEST_DOUBLE)
    if not element_type.is_floating:
        return low, high
    return min(low, _rounded(low, element_type)), max(high, _rounded(high, element_type))


def _double(bound: float, if_too_low: float, if_too_high: float) -> float:
    if bound < -_LARGEST_DOUBLE:
        return if_too_low
    return if_too_high if bound > _LARGEST_DOUBLE else float(bound)


def _rounded(number: float, element_type: ElementType) -> float:
    """The nearest value of a floating type, or `number` itself where the type has no finite one near."""
    if element_type is ElementType.DOUBLE or abs(number) >= overflow_threshold(element_type):
        return number
    with np.errstate(all="ignore"):
        rounded = float(np.array(number).astype(element_type.dtype))
    return rounded if math.isfinite(rounded) else number


def held_range(limits: Range, element_type: ElementType) -> tuple[Any, Any]:
    """The finite ends of a range, among the numbers that the type holds."""
    low: Any
    high: Any
    if element_type.is_floating:
        finfo = float_facts(element_type)
        low, high = as_doubles(limits, element_type)
        low = max(low, float(finfo.min))
        high = min(high, float(finfo.max))
    else:
        low, high = integer_range(element_type)
        if limits[0] is not None:
            low = max(low, math.ceil(limits[0]))
        if limits[1] is not None:
            high = min(high, math.floor(limits[1]))
    if low > high:
        raise FormatError(f"no {element_type} lies in the range {range_text(limits)}")
    return low, high


def held_choices(choices: Choices, element_type: ElementType, limits: Range | None = None) -> Choices:
    """Those categories or keys that the type holds exactly, and that lie within `limits`."""
    if element_type is ElementType.STRING:
        return tuple(item for item in choices if isinstance(item, str) and is_unicode(item))
    if element_type.is_complex:
        return ()
    try:
        low, high = held_range(limits or (None, None), element_type)
    except FormatError:
        return ()
    numbers = [item for item in choices if isinstance(item, int) and low <= item <= high]
    if not element_type.is_floating:
        return tuple(numbers)
    stored = as_elements(numbers, element_type).astype(np.float64).tolist()
    return tuple(item for item, kept in zip(numbers, stored, strict=True) if item == kept)


def as_elements(choices: Sequence[str | int], element_type: ElementType) -> Array:
    """Categories that lie within the range of a type, as an array of that type."""
    if element_type.is_floating:  # ml_dtypes takes no integer past 64 bits.
        return np.array(choices, np.float64).astype(element_type.dtype)
    return np.array(choices, element_type.dtype)


class ValueRule(NamedTuple):
    """What the constraints say of the elements and keys of one input."""

    limits: Range | None = None
    categories: Choices = ()
    is_strict: bool = False
    keys: Choices = ()

    def known_values(self, element_type: ElementType) -> Choices:
        """The categories that a call can have. Raises `FormatError` if it must have one, and none fits."""
        known = held_choices(self.categories, element_type, self.limits)
        if self.is_strict and not known:
            within = "" if self.limits is None else f" of {range_text(self.limits)}"
            raise FormatError(f"no {element_type}{within} is among the categories {listed(self.categories)}")
        return known


def value_rule(name: str, constraints: Constraints) -> ValueRule:
    return ValueRule(
        limits=constraints.ranges.get(name),
        categories=constraints.categories.get(name, ()),
        is_strict=name in constraints.categories and name not in constraints.lenient,
        keys=constraints.keys.get(name, ()),
    )


def fill_columns(array: Array, name: str, constraints: Constraints, picks: Array) -> None:
    """Write categories into those columns of an input's array that have their own.

    An integer of `picks` chooses for each element. In a lenient column, a negative one changes nothing.
    """
    element_type = ElementType.from_dtype(array.dtype)
    for column, entry in column_lists(name, constraints).items():
        rule = ValueRule(constraints.ranges.get(name), entry["categories"], is_strict=not entry["lenient"])
        with naming(f"input {name!r} column {column}"):
            known = as_elements(rule.known_values(element_type), element_type)
        if known.size:
            cells = np.s_[..., column : column + 1]  # A call may be too narrow to have the column.
            is_kept = (picks[cells] < 0) & entry["lenient"]
            array[cells] = np.where(is_kept, array[cells], known[picks[cells] % known.size])


def has_columns(value: object, name: str, constraints: Constraints) -> bool:
    """Whether an input's value is an array in which single columns have categories."""
    return name in constraints.column_categories and isinstance(value, np.ndarray) and value.ndim > 0


def names_with_checked_values(constraints: Constraints) -> set[str]:
    """The names under which a call's elements must be read, and not only its shapes."""
    strict = constraints.categories.keys() - constraints.lenient
    return constraints.ranges.keys() | strict | constraints.column_categories.keys()
