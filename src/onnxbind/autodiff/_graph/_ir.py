"""A graph under construction: values, nodes and subgraphs, which all refer to one another.

A value has the arithmetic and the reshaping that gradient formulas are written in.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from operator import mul
from typing import Any, Protocol, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, SparseTensorProto, TensorProto, TypeProto, defs, helper

from onnxbind._util import printable, public
from onnxbind.autodiff._graph._dims import Dim, Shape
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import describe_node

BOOL, INT64, FLOAT, DOUBLE = TensorProto.BOOL, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE
FLOATING = frozenset(
    code for name, code in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"
)
LEVELS = frozenset(code for name, code in TensorProto.DataType.items() if "INT" in name and "64" not in name)
"""The integer types that can hold quantised numbers."""
END = 2**63 - 1
"""The end of any axis, for `slice`."""

Size: TypeAlias = "int | Value"
"""A size for use in a graph: a number, or an int64[1] value. The same arithmetic works on both."""
Operand: TypeAlias = "Value | float"

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


class Operators(Protocol):
    """What a value knows of the builder that it belongs to: methods that add nodes."""

    def __getattr__(self, name: str) -> Callable[..., "Value"]: ...

    def call(self, op_type: str, *arguments: Any, outputs: int = 1, **attributes: Any) -> list["Value"]: ...


@attrs.frozen
class Type:
    """What is known of a value before running. `container` is the whole type of anything but a tensor."""

    dtype: int = 0
    shape: Shape | None = None
    container: TypeProto | None = None


@public
@attrs.define(eq=False, repr=False)
class Value:
    """A tensor of the graph that a gradient rule builds: an input or output of a node, or a gradient.

    `+`, `-`, `*`, `/`, `**`, `@` and the methods add nodes to the graph, and give new values. A Python
    number takes the element type of the value beside it.
    """

    op: Operators
    name: str  # A suggestion: names are made unique when the graph is written.
    type: Type
    scope: "Scope"
    producer: "Node | None" = None
    contents: NDArray[Any] | None = None  # Of a small constant; or of a shape, as objects: Dim or None.
    stored: TensorProto | SparseTensorProto | None = None
    same_as: "Value | None" = None  # Set on an alias, which the written graph does not have.
    active: bool = False  # Whether it may depend on something that a gradient is wanted for.

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @property
    def dtype(self) -> int:
        """The element type, as a code of `onnx.TensorProto`; 0 if it is unknown."""
        return self.type.dtype

    @property
    def shape(self) -> Shape | None:
        return self.type.shape

    @property
    def dims(self) -> Shape:
        """The shape, for formulas that cannot do without the rank."""
        if self.shape is None:
            raise UnsupportedError(printable(f"the rank of {self.name!r} is unknown; declare its shape"))
        return self.shape

    @property
    def rank(self) -> int:
        """The number of axes. It raises `UnsupportedError` if that is unknown."""
        return len(self.dims)

    @property
    def root(self) -> "Value":
        return self if self.same_as is None else self.same_as.root

    @property
    def may_be_floating(self) -> bool:
        """False for integers, bools and strings, which have no gradient."""
        return self.dtype in FLOATING or not self.dtype

    @property
    def constant(self) -> NDArray[Any] | None:
        """The elements as an array, if they are few and the same in every run; else None."""
        return None if self.contents is None or self.contents.dtype == object else self.contents

    @property
    def number(self) -> float | None:
        """The one element of a constant."""
        return None if self.constant is None or self.constant.size != 1 else self.constant.item()

    @property
    def integers(self) -> list[int] | None:
        """The elements of a constant such as a list of axes."""
        return None if self.constant is None else [int(item) for item in self.constant.flat]

    def made_by(self, *op_types: str) -> "Node | None":
        """The node that produces it, if that is one of these standard operators."""
        node = self.producer
        return node if node is not None and not node.domain and node.op_type in op_types else None

    def __add__(self, other: Operand) -> "Value":
        return self if _is_number(other, 0) else self.op.Add(self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self if _is_number(other, 0) else self.op.Sub(self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.op.Sub(other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self if _is_number(other, 1) else self.op.Mul(self, other)

    def __truediv__(self, other: Operand) -> "Value":
        return self if _is_number(other, 1) else self.op.Div(self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.op.Div(other, self)

    def __pow__(self, exponent: Operand) -> "Value":
        return self.op.Pow(self, exponent)

    def __neg__(self) -> "Value":
        return self.op.Neg(self)

    def __matmul__(self, other: "Value") -> "Value":
        # onnxruntime 1.22 fuses Transpose into MatMul for doubles too, and then has no kernel for it.
        hidden = [
            self.op.Neg(-value) if value.dtype == DOUBLE and value.root.made_by("Transpose") else value
            for value in (self, other)
        ]
        return self.op.MatMul(*hidden)

    __radd__, __rmul__ = __add__, __mul__
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__  # For sizes, which are never negative.

    def cast(self, dtype: int) -> "Value":
        return self.op.Cast(self, to=dtype)

    def cast_like(self, other: "Value") -> "Value":
        """This tensor in the element type of `other`."""
        return self.op.CastLike(self, other)

    def masked(self, condition: "Value") -> "Value":
        """Zero where `condition` is false. A product is faster than Where, but keeps a NaN."""
        return self * condition.cast_like(self)

    def size(self, axis: int) -> Size:
        """The length of an axis: a number if it is fixed, or else a value. The same arithmetic suits both."""
        dim = None if self.shape is None else self.shape[axis]
        if isinstance(dim, int):
            return dim
        if dim is not None:  # Ask the earliest tensor that has it, so that this one need not stay in memory.
            sources = [atom.source for atom in dim.atoms if atom.source and atom.source[0].scope.is_open]
            if len(sources) == len(dim.atoms):
                sources.sort(key=lambda source: (source[0].name, source[1]))
                return product([*(value._measure(at) for value, at in sources), dim.factor])
        return self._measure(axis)

    def _measure(self, axis: int) -> "Value":
        return self.op.Shape(self, start=axis, end=axis + 1 or None)

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def shape_tensor(self) -> "Value":
        return self.op.Shape(self) if self.shape is None else self.op.ints(self.sizes())

    def reshape(self, sizes: "Sequence[Size] | Value") -> "Value":
        """This tensor in another shape. A size of 0 is taken as it is, and one size may be -1."""
        inferred = not isinstance(sizes, Value) and any(_is_number(size, -1) for size in sizes)
        return self.op.Reshape(self, sizes, allowzero=None if inferred else 1)

    def reshape_like(self, other: "Value") -> "Value":
        """This tensor in the shape of `other`."""
        if other.shape is not None:
            fixed = [dim if isinstance(dim, int) else -1 for dim in other.shape]
            if fixed.count(-1) <= 1 and 0 not in fixed:
                return self.reshape(fixed)
        return self.reshape(other.shape_tensor())

    def expand_like(self, other: "Value") -> "Value":
        return self.op.Expand(self, other.shape_tensor())

    def full_like(self, number: float = 0) -> "Value":
        return self.op.full(self.shape_tensor(), number, self)

    def after(self, other: "Value", sizes: "Sequence[Size] | None" = None) -> "Value":
        """This tensor, reshaped to `sizes` if they are given, but available only once `other` is.

        It is not copied. Yet a runtime can neither compute what follows from it early, nor fold that into a
        constant, nor merge it with the same nodes elsewhere.
        """
        plain = self if sizes is None else self.reshape(sizes)
        held = self.op.Reshape(self, plain.shape_tensor() + other.zero_after(), allowzero=1)
        return self.op.alias(held, plain.type)

    def zero_after(self) -> "Value":
        """An int64 zero that is computed from this tensor, and that no optimiser knows to be zero."""
        first = self.op.ReduceSum(self.reshape([-1]).slice(0, 0, 1).cast(FLOAT), keepdims=0)
        return self.op.Less(first, first).cast(INT64)

    def as_rows(self) -> "Value":
        """A matrix of the vectors along the last axis."""
        return self if self.shape is not None and self.rank == 2 else self.op.Flatten(self, axis=-1)

    def transpose(self, *permutation: int) -> "Value":
        return self.op.Transpose(self, perm=permutation)

    def swap(self, first: int = -2, second: int = -1) -> "Value":
        """This tensor with two axes exchanged, by default the last two."""
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.transpose(*order)

    def move(self, source: int, destination: int) -> "Value":
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> "Value":
        return self.op.Unsqueeze(self, axes) if axes else self

    def squeeze(self, *axes: int) -> "Value":
        return self.op.Squeeze(self, axes) if axes else self

    def sum(self, axes: Iterable[int], *, keep: bool = False) -> "Value":
        """The sum over `axes`. With `keep`, they stay with a size of 1."""
        axes = list(axes)
        return self.op.ReduceSum(self, axes, keepdims=int(keep)) if axes else self

    def mean(self, axes: Iterable[int]) -> "Value":
        """The mean, with the reduced axes kept."""
        axes = list(axes)
        return self.op.ReduceMean(self, axes) if axes else self

    def slice(self, axis: Size, start: Size, end: Size = END, step: int = 1) -> "Value":
        return self.op.Slice(self, [start], [end], [axis], None if step == 1 else [step])

    def flip(self, axis: Size) -> "Value":
        return self.slice(axis, -1, -END, -1)

    def pad(self, axes: Iterable[int], before: Sequence[Size], after: Sequence[Size]) -> "Value":
        """Zeros added around `axes`; a negative amount cuts instead."""
        if all(_is_number(amount, 0) for amount in [*before, *after]):
            return self
        pads: list[Size] = [0] * (2 * self.rank)
        for axis, start, end in zip(axes, before, after, strict=True):
            pads[axis % self.rank], pads[axis % self.rank + self.rank] = start, end
        return self.op.Pad(self, pads)

    def along(self, axis: int, rank: int) -> "Value":
        """This vector, shaped to broadcast along `axis` of a tensor of `rank`."""
        return self.unsqueeze(*(other for other in range(rank) if other != axis % rank))


@attrs.define(eq=False)
class Scope:
    """The nodes of one graph, in order. Its values can be used while it is open."""

    nodes: list["Node"] = attrs.Factory(list)
    seen: dict[Hashable, "Node"] = attrs.Factory(dict)
    is_open: bool = True


@attrs.define(eq=False)
class Subgraph:
    """A subgraph. `build(*inputs)` adds the same computation to the current scope once more."""

    build: Callable[..., Sequence[Value]]
    scope: Scope
    inputs: list[Value]
    outputs: list[Value]

    def captures(self) -> list[Value]:
        """The values of enclosing scopes that it reads."""
        used = [value for node in self.scope.nodes for value in node.dependencies()] + self.outputs
        return [value for value in dict.fromkeys(used) if value.scope is not self.scope]


@public
@attrs.define(eq=False)
class Node:
    """The node that a gradient rule differentiates, as it is at opset 18 or later.

    `node[i]` is the `Value` of a required input. `op_type` names the operator. `inputs` and `outputs` are
    lists of values, with None for an optional one that is left out.
    """

    op_type: str
    inputs: list[Value | None]
    attributes: dict[str, AttributeProto] = attrs.Factory(dict)
    bodies: dict[str, Subgraph] = attrs.Factory(dict)
    domain: str = ""
    name: str = ""
    output_names: list[str] = attrs.Factory(list)  # Empty for an optional output that is left out.
    outputs: list[Value | None] = attrs.Factory(list)
    schema: defs.OpSchema | None = None
    virtual: bool = False  # Not written: it tells the backward walk how an alias relates to other values.
    wanted: Sequence[bool] = ()  # For a rule: which of `dependencies_by_position` need a gradient.
    original: "Node | None" = None  # For a rule: the node itself, where this is a view in a wider type.
    own_rule: Any = None  # A `GradientRule` for this node alone.
    summary: "Node | None" = None  # One operator for the stretch that this node ends; see `graphs.summarise`.

    @property
    def key(self) -> tuple[str, str]:
        return self.domain, self.op_type

    def __getitem__(self, index: int) -> Value:
        if (value := self.get(index)) is None:
            raise FormatError(f"{self.label} lacks input {index}")
        return value

    def get(self, index: int) -> Value | None:
        """An optional input, or None if it is left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def wants(self, index: int) -> bool:
        """Whether that input needs a gradient. A rule may give None for one that does not."""
        return index < len(self.wanted) and self.wanted[index]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def results(self) -> list[Value]:
        """The outputs that are present."""
        return [value for value in self.outputs if value is not None]

    @property
    def result(self) -> Value:
        """The first output."""
        return self.results[0]

    @property
    def label(self) -> str:
        return describe_node(self.op_type, self.domain, self.name, self.output_names)

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute's value; else the schema's default; else `default`. Strings come as `str`."""
        attribute = self.attributes.get(name)
        if attribute is None and self.schema is not None and name in (known := self.schema.attributes):
            attribute = known[name].default_value
        if attribute is None or not attribute.type:
            return default
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return [printable(item.decode(errors="replace")) for item in value]
        return printable(value.decode(errors="replace")) if isinstance(value, bytes) else value

    def captures(self) -> list[Value]:
        """What its subgraphs read from outside."""
        return list(dict.fromkeys(value for body in self.bodies.values() for value in body.captures()))

    def dependencies_by_position(self) -> list[Value | None]:
        """The inputs, then the captures: what a rule gives gradients for."""
        return [*self.inputs, *self.captures()] if self.bodies else self.inputs

    def dependencies(self) -> list[Value]:
        return [value for value in self.dependencies_by_position() if value is not None]

    def nested(self) -> Iterator["Node"]:
        """This node and all in its subgraphs."""
        yield self
        for body in self.bodies.values():
            for node in body.scope.nodes:
                yield from node.nested()

    @property
    def is_random(self) -> bool:
        """Whether running it twice may give two results."""
        if self.op_type == "Dropout":
            training = self.get(2)
            return training is not None and training.number != 0
        return self.op_type in _RANDOM


def _is_number(operand: Any, number: int) -> bool:
    return isinstance(operand, int | float | np.number) and operand == number


def product(sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    numbers: Size = int(np.prod([size for size in sizes if isinstance(size, int)], dtype=np.int64))
    return reduce(mul, [size for size in sizes if not isinstance(size, int)], numbers)


def items(value: Value) -> list[Dim | None] | None:
    """The elements of an integer vector as far as they are known, or None if even their number is not."""
    if value.contents is not None:
        return list(value.contents.reshape(-1).tolist())
    if value.shape is not None and len(value.shape) == 1 and isinstance(value.shape[0], int):
        return [None] * value.shape[0] if value.shape[0] <= 1024 else None
    return [None] if value.shape == () else None
