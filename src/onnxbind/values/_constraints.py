"""A call's values and sizes against the constraints of a signature."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxbind._util import MOST_SUGGESTIONS, and_more, listed, suggestion
from onnxbind.errors import Problem
from onnxbind.typeinfo import Choices, ElementType, Range, Signature
from onnxbind.values._allowed import (
    ANY_SIZE,
    SizeRule,
    as_doubles,
    has_columns,
    innermost,
    names_with_checked_values,
    range_text,
    size_rule,
    value_rule,
)
from onnxbind.values._coerce import Array
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import shown
from onnxbind.values._shapes import key_path

_CHUNK = 1 << 16  # So many elements are Python objects at a time.
_MOST_COMPARED = 5000  # Looking for a typo among more takes too long, so only case and spaces count.


class ConstraintChecker:
    """The checks of one signature's constraints. It is false when there are none."""

    def __init__(self, signature: Signature) -> None:
        inputs = signature.inputs | signature.overridable
        constraints = signature.constraints
        checked = names_with_checked_values(constraints)
        self._sizes: list[tuple[str, int, object, SizeRule]] = []
        self._ranges: dict[str, Range] = {}
        self._categories: dict[str, tuple[Choices, frozenset[object]]] = {}
        self._columns: list[tuple[str, int, Choices, frozenset[object]]] = []
        self._constraints = constraints
        self._dtypes: dict[str, np.dtype[Any]] = {}
        if not checked and not constraints.multiples:
            return
        for name, info in inputs.items():
            tensor = innermost(info)
            if tensor is not None:
                self._dtypes[name] = tensor.element_type.dtype
                rules = [(dim, size_rule(dim, constraints, inputs)) for dim in tensor.shape or ()]
                self._sizes += [(name, axis, *pair) for axis, pair in enumerate(rules) if pair[1] != ANY_SIZE]
            rule = value_rule(name, constraints)
            if rule.limits is not None:
                self._ranges[name] = rule.limits
            if rule.is_strict:
                self._categories[name] = rule.categories, frozenset(rule.categories)
            for column, entry in constraints.column_categories.get(name, {}).items():
                if not entry["lenient"]:
                    self._columns.append((name, column, entry["categories"], frozenset(entry["categories"])))

    def __bool__(self) -> bool:
        return bool(self._sizes or self._ranges or self._categories or self._columns)

    def problems(self, values: Mapping[str, Any]) -> list[Problem]:
        """What the constraints refuse in canonical values. A value on a device shows only its shape."""
        problems = self._size_problems(values)
        for name, limits in self._ranges.items():
            for path, array in self._arrays(name, values):
                problems += outside_range(array, limits, path)
        refused = set()  # The list of the whole input would repeat what a column has told.
        for name, column, categories, known in self._columns:
            matrix: Any = values.get(name)
            if has_columns(matrix, name, self._constraints) and column < matrix.shape[-1]:
                cells = matrix[..., column]
                unknown = None if _all_known(cells, known) else _unknown_if_rounded(cells, known)
                if unknown is not None and unknown.any():
                    suggest = len(problems) < MOST_SUGGESTIONS
                    problems.append(_unknown_category(unknown, cells, categories, name, suggest, column))
                    refused.add(name)
        for name, (categories, known) in self._categories.items():
            for path, array in self._arrays(name, values):
                if name not in refused and not _all_known(array, known):
                    suggest = len(problems) < MOST_SUGGESTIONS
                    problems.append(
                        _unknown_category(_unknown(array, known), array, categories, path, suggest)
                    )
        return problems

    def _size_problems(self, values: Mapping[str, Any]) -> list[Problem]:
        found: dict[object, Problem] = {}
        for name, axis, dim, rule in self._sizes:
            for path, tensor in tensors_in(values.get(name), name):
                shape = getattr(tensor, "shape", ())
                if axis < len(shape) and not rule.allows(shape[axis]):
                    found.setdefault(
                        dim, Problem(path, dimension_text(rule, dim), f"{shape[axis]} on axis {axis}")
                    )
        return list(found.values())

    def _arrays(self, name: str, values: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
        for path, tensor in tensors_in(values.get(name), name):
            if isinstance(tensor, np.ndarray):
                yield path, tensor
            elif isinstance(tensor, SparseTensor):
                yield f"{path}.values", tensor.values
            elif isinstance(tensor, int | float | str | bytes):  # A map's scalar.
                yield path, np.array(tensor, self._dtypes.get(name))


def size_text(rule: SizeRule) -> str:
    return f"a size of {rule}" if rule.step == 1 else f"a size that is {rule}"


def dimension_text(rule: SizeRule, dim: object) -> str:
    return f"{size_text(rule)} for {dim}"


def values_text(limits: Range) -> str:
    return f"values of {range_text(limits)}"


def categories_text(categories: Choices, column: int | None = None) -> str:
    whose = "" if column is None else f" of column {column}"
    return f"one of the categories{whose} ({listed(categories)})"


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from tensors_in(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from tensors_in(item, path + key_path(key))
    else:
        yield path, value


def outside_range(array: Array, limits: Range, path: str) -> list[Problem]:
    """One problem for all the elements of `array` that lie outside a range, or none."""
    if not array.size or array.dtype.kind in "OUSc":
        return []
    low: float
    high: float
    if array.dtype.kind in "iu":  # Python compares an integer of any size with a bound exactly.
        low = -np.inf if limits[0] is None else limits[0]
        high = np.inf if limits[1] is None else limits[1]
    else:
        low, high = as_doubles(limits, ElementType.from_dtype(array.dtype))
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(np.float64)
    if low <= array.min().item() and array.max().item() <= high:
        return []
    wide = array.astype(np.float64) if array.dtype.kind == "f" else array.astype(object)
    outside = ~np.asarray((wide >= low) & (wide <= high), bool)  # NaN is in no range.
    return [_first_of(outside, array, path, values_text(limits))]


def _chunks(array: Array) -> Iterator[list[Any]]:
    for start in range(0, array.size, _CHUNK):
        yield array.flat[start : start + _CHUNK].tolist()


def _all_known(array: Array, known: frozenset[object]) -> bool:
    return all(map(known.issuperset, _chunks(array)))


def _unknown(array: Array, known: frozenset[object]) -> Array:
    marks = (item not in known for chunk in _chunks(array) for item in chunk)
    return np.fromiter(marks, bool, array.size)


def _unknown_if_rounded(array: Array, known: frozenset[object]) -> Array:
    """An encoder's column of floats is rounded on its way, up or down, and NaN may be imputed."""
    if not ElementType.from_dtype(array.dtype).is_floating:
        return _unknown(array, known)
    numbers = array.astype(np.float64).ravel()
    return np.asarray(
        _unknown(np.floor(numbers), known) & _unknown(np.ceil(numbers), known) & ~np.isnan(numbers)
    )


def _unknown_category(
    unknown: Array, array: Array, categories: Choices, path: str, suggest: bool, column: int | None = None
) -> Problem:
    first = array.flat[np.argmax(unknown)]
    note = _near_miss(first, categories) if suggest and isinstance(first, str) else ""
    return _first_of(unknown, array, path, categories_text(categories, column), note, column)


def _near_miss(text: str, categories: Choices) -> str:
    candidates = [each for each in categories if isinstance(each, str)]
    if len(candidates) > _MOST_COMPARED:
        spelling = text.strip().casefold()
        candidates = [each for each in candidates if each.casefold() == spelling]
    return suggestion(text, candidates)


def _first_of(
    refused: Array, array: Array, path: str, expected: str, note: str = "", column: int | None = None
) -> Problem:
    """With `column`, `array` is that column of the value at `path`."""
    first = np.unravel_index(np.argmax(refused), array.shape)
    index = first if column is None else (*first, column)
    where = f"[{', '.join(map(str, index))}]" if index else ""
    actual = shown(array[first]) + and_more(int(np.count_nonzero(refused)) - 1, " ({})")
    return Problem(path + where, expected, actual, note)
