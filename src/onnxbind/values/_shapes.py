"""Canonical values against their declared shapes, with one table of dimension names per call."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from onnxbind.errors import Problem
from onnxbind.typeinfo import (
    Expression,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    fixed_size,
    is_anonymous,
    parse_expression,
)
from onnxbind.values._infer import shown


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
