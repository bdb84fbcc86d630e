"""The sizes that a signature leaves free, and a made-up call for any choice of them."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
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


class Space:
    """Each dimension name is a variable. So is each axis that is anonymous, or has a name in `apart`.

    Such an axis goes by a name like `x[0]`, and is in `unnamed`. `inputs` has the types with those names,
    and `shapes` the shapes of those that are tensors.
    """

    def __init__(self, signature: Signature, apart: Collection[str] = ()) -> None:
        self.declared = signature
        self.unnamed: set[str] = set()
        self._apart = apart
        self.inputs = {
            name: with_dims(without_optional(info), partial(self._named, name))
            for name, info in signature.inputs.items()
        }
        self.shapes = {
            name: info.shape or () for name, info in self.inputs.items() if isinstance(info, TensorInfo)
        }
        self.variables = [
            name for name in dimension_names(self.inputs.values()) if not parse_expression(name)
        ]
        self._signature = attrs.evolve(signature, inputs=self.inputs)

    def _named(self, name: str, axis: int, dim: Dim) -> Dim:
        if not is_anonymous(dim) and dim not in self._apart:
            return dim
        stem = re.sub(r"[-+*/%()]", "_", name)  # Else the name would be taken for arithmetic.
        self.unnamed.add(f"{stem}[{axis}]")
        return f"{stem}[{axis}]"

    def bounds(self, variable: str) -> tuple[int, float]:
        low, high = self.declared.constraints.ranges.get(variable, (None, None))
        return math.ceil(low or 0), math.inf if high is None else high

    def nearest(self, sizes: Sizes) -> dict[str, int]:
        """`sizes`, each moved into its stated range."""
        moved = {}
        for name, size in sizes.items():
            low, high = self.bounds(name)
            moved[name] = int(min(max(size, low), high))
        return moved

    def feeds(self, sizes: Sizes, seed: int = 0) -> dict[str, Any]:
        return dict(sample(self._signature, seed=seed, dims=sizes))

    def sizes_in(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The variables' sizes in a call."""
        sizes: dict[Dim, int] = {}
        for name, dims in self.shapes.items():
            sizes.update(zip(dims, getattr(feeds.get(name), "shape", ()), strict=False))
        return {name: sizes.get(name, 2) for name in self.variables}

    def inputs_with(self, variable: str) -> list[str]:
        return [name for name, info in self.inputs.items() if variable in dimension_names([info])]
