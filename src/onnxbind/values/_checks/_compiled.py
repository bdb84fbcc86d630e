"""The declared shapes of some tensors, compiled into checks that only say yes or no.

A no is not an error: the caller then takes the full checks, which explain.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxbind.typeinfo import (
    ElementType,
    Expression,
    TensorInfo,
    TypeInfo,
    fixed_size,
    is_anonymous,
    parse_expression,
    without_optional,
)

_ndarray = np.ndarray
NO_SIZES: Mapping[str, int] = {}


class _Rule(NamedTuple):
    """What one declared shape asks. Each entry starts with its axis."""

    rank: int | None
    fixed: list[tuple[int, int]]
    named: list[tuple[int, str]]
    arithmetic: list[tuple[int, str, Expression]]


def _rule(info: TensorInfo) -> _Rule:
    rule = _Rule(None if info.shape is None else len(info.shape), [], [], [])
    for axis, dim in enumerate(info.shape or ()):
        size = fixed_size(dim)
        if size is not None:
            rule.fixed.append((axis, size))
        elif isinstance(dim, str) and not is_anonymous(dim):
            expression = parse_expression(dim)
            if expression is None:
                rule.named.append((axis, dim))
            else:
                rule.arithmetic.append((axis, dim, expression))
    return rule


class CompiledShapes:
    """Checks of numeric tensors, each found under its key: a name in a dict, or a position in a list.

    Tensors that are declared alike must have one shape, so only the first of them meets the rule. A cache
    of many tensors thus costs a comparison for each. Threads may share it.
    """

    def __init__(self, types: Iterable[tuple[Any, TypeInfo | None]]) -> None:
        self.covers_all = True
        self._rules: list[_Rule] = []
        self._groups: list[tuple[Any, np.dtype[Any], list[Any]]] = []
        alike: dict[TensorInfo, list[Any]] = {}
        for key, declared in types:
            info = without_optional(declared)
            if not isinstance(info, TensorInfo) or info.element_type is ElementType.STRING:
                self.covers_all = False
            elif info in alike:
                alike[info].append(key)
            else:
                others: list[Any] = []
                self._groups.append((key, info.element_type.dtype, others))
                self._rules.append(_rule(info))
                if info.shape is not None and not any(map(is_anonymous, info.shape)):
                    alike[info] = others
        self._last: tuple[Any, Any, Any] = (None, None, None)

    def sizes(
        self, values: Any, known: Mapping[str, int] = NO_SIZES, also: Any = None
    ) -> Mapping[str, int] | None:
        """The size of each name if all tensors are canonical and fit, given the `known` sizes; else None.

        `also` is a class that stands for an array, with its `dtype` and `shape`.
        """
        shapes = []
        value: Any
        for first, dtype, others in self._groups:
            value = values[first]
            if (type(value) is not _ndarray and type(value) is not also) or value.dtype != dtype:
                return None
            shape = value.shape
            shapes.append(shape)
            for key in others:
                value = values[key]
                if type(value) is not _ndarray and type(value) is not also:
                    return None
                if value.shape != shape or value.dtype != dtype:
                    return None
        last = self._last
        if shapes == last[0] and known is last[1]:
            return last[2]  # type: ignore[no-any-return]
        sizes = self._bind(shapes, known)
        self._last = (shapes, known, sizes)
        return sizes

    def _bind(self, shapes: Sequence[tuple[int, ...]], known: Mapping[str, int]) -> dict[str, int] | None:
        sizes = dict(known)
        pending = []
        for shape, (rank, fixed, named, arithmetic) in zip(shapes, self._rules, strict=True):
            if rank is not None and len(shape) != rank:
                return None
            for axis, size in fixed:
                if shape[axis] != size:
                    return None
            for axis, name in named:
                if sizes.setdefault(name, shape[axis]) != shape[axis]:
                    return None
            for axis, text, expression in arithmetic:
                pending.append((shape[axis], text, expression))
        for found, text, expression in pending:
            result = expression.evaluate(sizes)
            if result is None:
                if sizes.setdefault(text, found) != found:
                    return None
            elif not math.floor(result) <= found <= math.ceil(result):
                return None
        return sizes
