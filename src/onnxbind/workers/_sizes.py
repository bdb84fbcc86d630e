"""The sizes that a signature leaves free, and a made-up call for any choice of them."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind.typeinfo import (
    Dim,
    ElementType,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    is_anonymous,
    parse_expression,
    without_optional,
)
from onnxbind.values import dimension_names, sample, sampled_sequences, size_rule
from onnxbind.workers._drawing import KnownValues

Sizes: TypeAlias = Mapping[str, int]


def with_dims(info: TypeInfo | None, change: Callable[[int, Dim], Dim]) -> TypeInfo | None:
    """`info` with each dimension of its tensor replaced by `change(axis, dim)`."""
    if isinstance(info, OptionalInfo | SequenceInfo):
        return type(info)(with_dims(info.element, change) or info.element)
    if isinstance(info, TensorInfo) and info.shape:
        return TensorInfo(info.element_type, [change(axis, dim) for axis, dim in enumerate(info.shape)])
    return info


def dims_of(info: TypeInfo | None) -> Sequence[Dim]:
    """The declared dimensions of a tensor, or of the tensors in a sequence or an optional."""
    if isinstance(info, OptionalInfo | SequenceInfo):
        return dims_of(info.element)
    if isinstance(info, TensorInfo):
        return info.shape or ()
    return ()


def size_of(dim: Dim, sizes: Sizes) -> int | Fraction | None:
    """The size that a dimension has in a call with these `sizes`, if they tell it."""
    if not isinstance(dim, str):
        return dim
    expression = parse_expression(dim)
    return expression.evaluate(sizes) if expression else sizes.get(dim)


class Space:
    """Each dimension name is a variable. So is each axis that is anonymous, or has a name in `apart`.

    Such an axis goes by a name like `x[0]`, and is in `unnamed`; one that had a name is also in `split`.
    `inputs` has the types with those names, and `shapes` the shapes of those that are tensors. With `known`,
    a call has the categories, words and scales that the graph holds. `packed` are the tensors of a lowered
    sequence, which have no variables and are made up together.
    """

    def __init__(
        self, signature: Signature, apart: Collection[str] = (), *, known: KnownValues | None = None
    ) -> None:
        self.declared = signature
        self.unnamed: set[str] = set()
        self.split: set[str] = set()
        self.apart = apart
        self._known = known
        self.inputs = {
            name: with_dims(without_optional(info), partial(self._named, name))
            for name, info in signature.inputs.items()
        }
        packed = sampled_sequences(signature.metadata.properties, {}, 0)
        self.packed = packed.keys() & self.inputs.keys()
        self.inputs |= {name: TensorInfo(ElementType.from_dtype(packed[name].dtype)) for name in self.packed}
        self.shapes = {
            name: info.shape or () for name, info in self.inputs.items() if isinstance(info, TensorInfo)
        }
        self.variables = [
            name for name in dimension_names(self.inputs.values()) if not parse_expression(name)
        ]
        self._rules = {
            name: size_rule(name, signature.constraints, signature.inputs) for name in self.variables
        }
        self._signature = attrs.evolve(signature, inputs=self.inputs)

    def _named(self, name: str, axis: int, dim: Dim) -> Dim:
        if not is_anonymous(dim) and dim not in self.apart:
            return dim
        stem = re.sub(r"[-+*/%()]", "_", name)  # Else the name would be taken for arithmetic.
        variable = f"{stem}[{axis}]"
        self.unnamed.add(variable)
        if dim in self.apart:
            self.split.add(variable)
        return variable

    def bounds(self, variable: str) -> tuple[int, float]:
        low, high = self._rules[variable].limits
        return math.ceil(low or 0), math.inf if high is None else high

    def step(self, variable: str) -> int:
        """The number that the size is stated to be a multiple of."""
        return self._rules[variable].step

    def nearest(self, sizes: Sizes) -> dict[str, int]:
        """`sizes`, each moved to a stated multiple within its stated range."""
        return {name: self._rules[name].nearest(size) for name, size in sizes.items()}

    def allows(self, sizes: Sizes) -> bool:
        return all(size >= 0 and self._rules[name].allows(size) for name, size in sizes.items())

    def feeds(self, sizes: Sizes, seed: int = 0) -> dict[str, Any]:
        call = dict(sample(self._signature, seed=seed, dims=sizes))
        if self._known is not None:
            call = self._known.drawn(call, self.declared.constraints, np.random.default_rng(seed))
        packed = sampled_sequences(self.declared.metadata.properties, sizes, seed)
        return call | {name: packed[name] for name in self.packed}

    def axes_in(self, feeds: Mapping[str, Any]) -> Iterator[tuple[Dim, int]]:
        """Each declared dimension with its size in a call. A sequence goes by its first item."""
        for name, info in self.inputs.items():
            value = feeds.get(name)
            if isinstance(value, list) and value:
                value = value[0]
            yield from zip(dims_of(info), getattr(value, "shape", ()), strict=False)

    def sizes_in(self, feeds: Mapping[str, Any]) -> dict[str, int]:
        """The variables' sizes in a call."""
        sizes = dict(self.axes_in(feeds))
        return {name: sizes.get(name, 2) for name in self.variables}

    def inputs_with(self, variable: str) -> list[str]:
        return [name for name, info in self.inputs.items() if variable in dimension_names([info])]
