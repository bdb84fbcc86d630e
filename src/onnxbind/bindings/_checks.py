"""The stated constraints of an input, as checks that any language can spell.

Each has the words of `Session`'s own message. Bounds and categories are those that the element type holds, so
generated code only compares.
"""

import math
from typing import NamedTuple, TypeAlias

from onnxbind.errors import FormatError
from onnxbind.typeinfo import Choices, Constraints, ElementType, Range, TypeInfo
from onnxbind.values import (
    ANY_SIZE,
    as_doubles,
    categories_text,
    dimension_text,
    held_choices,
    held_range,
    innermost,
    size_rule,
    value_rule,
    values_text,
)

LARGEST_SIZE = 2**53 - 1  # No tensor is larger, and JavaScript holds it exactly.


class SizeCheck(NamedTuple):
    """The size of an axis lies from `low` to `high`, and is a multiple of `step`."""

    expected: str
    axis: int
    low: int
    high: int
    step: int


class RangeCheck(NamedTuple):
    """Each element lies from `low` to `high`. They are floats for a floating type, and may be infinite."""

    expected: str
    low: int | float
    high: int | float


class CategoryCheck(NamedTuple):
    """Each element is one of `categories`; or each in one `column`, where a float may be rounded or NaN."""

    expected: str
    categories: Choices
    column: int | None = None


Check: TypeAlias = SizeCheck | RangeCheck | CategoryCheck


def checks_of(name: str, types: dict[str, TypeInfo | None], stated: Constraints) -> list[Check]:
    """The checks of one of the inputs in `types`. In a container, they hold for each tensor."""
    tensor = innermost(types[name])
    if tensor is None:
        return []
    element = tensor.element_type
    checks: list[Check] = []
    for axis, dim in enumerate(tensor.shape or ()):
        sizes = size_rule(dim, stated, types)
        if sizes != ANY_SIZE:
            checks.append(SizeCheck(dimension_text(sizes, dim), axis, *_sizes(sizes.limits), sizes.step))
    values = value_rule(name, stated)
    if values.limits is not None and element is not ElementType.STRING and not element.is_complex:
        checks.append(RangeCheck(values_text(values.limits), *_ends(values.limits, element)))
    for column, entry in stated.column_categories.get(name, {}).items():
        if not entry["lenient"]:
            checks.append(_category_check(entry["categories"], element, column))
    if values.is_strict:
        checks.append(_category_check(values.categories, element, None))
    return checks


def _sizes(limits: Range) -> tuple[int, int]:
    low = 0 if limits[0] is None else math.ceil(limits[0])
    high = LARGEST_SIZE if limits[1] is None else math.floor(limits[1])
    return min(max(low, 0), LARGEST_SIZE), min(max(high, -1), LARGEST_SIZE)


def _ends(limits: Range, element: ElementType) -> tuple[int | float, int | float]:
    if element.is_floating:
        return as_doubles(limits, element)
    try:
        return held_range(limits, element)
    except FormatError:  # The type holds no such number.
        return 1, 0


def _category_check(categories: Choices, element: ElementType, column: int | None) -> CategoryCheck:
    return CategoryCheck(categories_text(categories, column), held_choices(categories, element), column)
