"""The sizes that a signature leaves free, and a call for any choice of them."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import attrs

from onnxbind.typeinfo import (
    Dim,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    is_anonymous,
    parse_expression,
    without_optional,
)
from onnxbind.values import dimension_names, sample

Sizes: TypeAlias = Mapping[str, int]


def with_dims(info: TypeInfo | None, change: Callable[[int, Dim], Dim]) -> TypeInfo | None:
    """`info` with each dimension of its tensor replaced by `change(axis, dim)`."""
    if isinstance(info, OptionalInfo | SequenceInfo):
        return type(info)(with_dims(info.element, change) or info.element)
    if isinstance(info, TensorInfo) and info.shape:
        return TensorInfo(info.element_type, [change(axis, dim) for axis, dim in enumerate(info.shape)])
    return info


def axis_name(name: str, axis: int) -> str:
    """A name for one axis of an input, which cannot be taken for arithmetic."""
    return f"{re.sub(r'[-+*/%()]', '_', name)}[{axis}]"


class Space:
    """Each dimension name is a variable. So is each axis that is anonymous, or has a name in `apart`."""

    def __init__(self, signature: Signature, apart: Collection[str] = ()) -> None:
        self.declared = signature
        self.unnamed: set[str] = set()

        def named(name: str, info: TypeInfo | None) -> TypeInfo | None:
            def variable(axis: int, dim: Dim) -> Dim:
                if not (is_anonymous(dim) or dim in apart):
                    return dim
                self.unnamed.add(axis_name(name, axis))
                return axis_name(name, axis)

            return with_dims(without_optional(info), variable)

        self.inputs = {name: named(name, info) for name, info in signature.inputs.items()}
        self._signature = attrs.evolve(signature, inputs=self.inputs)
        self.variables = [
            name for name in dimension_names(self.inputs.values()) if not parse_expression(name)
        ]

    def bounds(self, variable: str) -> tuple[int, float]:
        low, high = self.declared.constraints.ranges.get(variable, (None, None))
        return math.ceil(low or 0), math.inf if high is None else high

    def allows(self, sizes: Sizes) -> bool:
        return all(self.bounds(name)[0] <= size <= self.bounds(name)[1] for name, size in sizes.items())

    def nearest(self, sizes: Sizes) -> dict[str, int]:
        return {
            name: int(min(max(size, self.bounds(name)[0]), self.bounds(name)[1]))
            for name, size in sizes.items()
        }

    def feeds(self, sizes: Sizes, seed: int = 0) -> dict[str, Any]:
        return dict(sample(self._signature, seed=seed, dims=sizes))

    def sizes_in(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The variables' sizes in a call."""
        sizes: dict[Dim, int] = {}
        for name, info in self.inputs.items():
            dims = (info.shape or ()) if isinstance(info, TensorInfo) else ()
            sizes.update(zip(dims, getattr(feeds.get(name), "shape", ()), strict=False))
        return {name: sizes.get(name, 2) for name in self.variables}

    def inputs_with(self, variable: str) -> list[str]:
        return [name for name, info in self.inputs.items() if variable in dimension_names([info])]
