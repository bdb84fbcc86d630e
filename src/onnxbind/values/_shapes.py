"""Canonical values against their declared shapes, with one table of dimension names per call.

`CompiledShapes` is quick, and only says yes or no. A no is not an error: the caller then takes `Bindings`,
which explains.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    fixed_size,
    is_anonymous,
    parse_expression,
    without_optional,
)
from onnxbind.values._infer import shown

if TYPE_CHECKING:
    from onnxbind.typeinfo import Expression

_ndarray = np.ndarray
NO_SIZES: Mapping[str, int] = {}


def key_path(key: object) -> str:
    """The step of a path that leads to a map's entry."""
    return f"[{shown(key)}]"


def boxes_scalars(info: MapInfo) -> bool:
    """Whether a map's values are declared `[1]` or `[?,1]`, as skl2onnx writes a runtime's map of scalars."""
    shape = info.value.shape if isinstance(info.value, TensorInfo) else None
    return {fixed_size(dim) for dim in shape or ()} - {None} == {1}


@lru_cache(maxsize=1024)
def _named_axes(shape: tuple[int | str | None, ...]) -> tuple[tuple[int, str], ...]:
    return tuple(
        (axis, dim) for axis, dim in enumerate(shape) if isinstance(dim, str) and not is_anonymous(dim)
    )


class _Sighting(NamedTuple):
    """A tensor as it was found."""

    info: TensorInfo | SparseTensorInfo
    shape: tuple[int, ...]
    path: str

    def problem(self, note: str) -> Problem:
        actual = type(self.info)(self.info.element_type, self.shape)
        return Problem(self.path, str(self.info), str(actual), note)


class Bindings:
    """Collects what one call's shapes say.

    `problems` are faults of rank and fixed size. `findings` are the faults that an untrue signature can
    cause, in names and inside sequences; they are looked for only with `names`.
    """

    def __init__(self, *, names: bool = True, role: str = "input", sizes: Mapping[str, int] | None = None):
        self.sizes = dict(sizes or {})
        self.problems: list[Problem] = []
        self.findings: list[Problem] = []
        self._names, self._role = names, role
        self._sources: dict[str, str] = {}
        self._arithmetic: list[tuple[_Sighting, int, str, Expression]] = []

    def check(self, info: TypeInfo | None, value: Any, path: str = "", in_sequence: bool = False) -> None:
        """Check every tensor in `value`. What is of the wrong kind is passed over: it has no shape."""
        if value is None:
            return
        match info:
            case TensorInfo() | SparseTensorInfo() if info.shape is not None:
                shape = () if np.isscalar(value) else getattr(value, "shape", None)
                if shape is not None:
                    self._check_shape(_Sighting(info, tuple(shape), path), info.shape, in_sequence)
            case OptionalInfo():
                self.check(info.element, value, path, in_sequence)
            case SequenceInfo() if self._names and isinstance(value, list) and _declares_shape(info):
                for index, item in enumerate(value):
                    self.check(info.element, item, f"{path}[{index}]", in_sequence=True)
            case MapInfo() if isinstance(value, dict) and _declares_shape(info):
                takes_scalars = boxes_scalars(info)
                for key, item in value.items():
                    if not (takes_scalars and getattr(item, "shape", ()) == ()):
                        self.check(info.value, item, path + key_path(key), in_sequence)

    def _check_shape(self, found: _Sighting, declared: tuple[int | str | None, ...], soft: bool) -> None:
        faults = self.findings if soft else self.problems
        if len(found.shape) != len(declared):
            faults.append(found.problem(f"the rank must be {len(declared)}, not {len(found.shape)}"))
            return
        wrong = [
            f"axis {axis} must have size {dim}"
            for axis, dim in enumerate(declared)
            if fixed_size(dim) not in (None, found.shape[axis])
        ]
        if wrong:
            faults.append(found.problem(", ".join(wrong)))
        if not self._names:
            return
        conflicts = []
        for axis, name in _named_axes(declared):
            if expression := parse_expression(name):
                self._arithmetic.append((found, axis, name, expression))
            elif not self._bind(name, found, axis):
                conflicts.append(self._origin(name))
        if conflicts:
            self.findings.append(found.problem("; ".join(dict.fromkeys(conflicts))))

    def _bind(self, name: str, found: _Sighting, axis: int) -> bool:
        if name not in self.sizes:
            self.sizes[name] = found.shape[axis]
            self._sources[name] = f"{self._role} {found.path!r}"
        return self.sizes[name] == found.shape[axis]

    def _origin(self, name: str) -> str:
        return f"{name} is {self.sizes[name]}, set by {self._sources.get(name, 'the inputs')}"

    def check_arithmetic(self) -> None:
        """Check the arithmetic dimensions, once every value has had its chance to bind a name."""
        for found, axis, text, expression in self._arithmetic:
            size = expression.evaluate(self.sizes)
            if size is None:
                # It may be a name after all, such as "batch-size"; either way one text means one size.
                if not self._bind(text, found, axis):
                    self.findings.append(found.problem(self._origin(text)))
            elif not math.floor(size) <= found.shape[axis] <= math.ceil(size):
                reasons = [f"{text} is {size}", *map(self._origin, expression.names)]
                self.findings.append(found.problem("; ".join(reasons)))


def _declares_shape(info: TypeInfo | None) -> bool:
    """Whether a container's items are worth visiting."""
    while isinstance(info, SequenceInfo | OptionalInfo | MapInfo):
        info = info.value if isinstance(info, MapInfo) else info.element
    return isinstance(info, TensorInfo | SparseTensorInfo) and info.shape is not None


def is_worth_checking(info: TypeInfo | None) -> bool:
    """Whether an output can be found untrue. A map, or a sequence of them, can only by a declared shape."""
    present = without_optional(info)
    item = present.element if isinstance(present, SequenceInfo) else present
    return _declares_shape(item) if isinstance(item, MapInfo) else info is not None


class _Rule(NamedTuple):
    """What one declared shape asks. Each entry starts with its axis."""

    rank: int | None
    fixed: list[tuple[int, int]]
    named: list[tuple[int, str]]
    arithmetic: list[tuple[int, str, "Expression"]]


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

    def __init__(self, types: Iterable[tuple[Any, TypeInfo | None]], *, with_texts: bool = False) -> None:
        """`with_texts` takes string tensors too, whose items are then not looked at."""
        self.covers_all = True
        self._rules: list[_Rule] = []
        self._groups: list[tuple[Any, np.dtype[Any], list[Any]]] = []
        alike: dict[TensorInfo, list[Any]] = {}
        for key, declared in types:
            info = without_optional(declared)
            if not isinstance(info, TensorInfo) or (
                info.element_type is ElementType.STRING and not with_texts
            ):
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
