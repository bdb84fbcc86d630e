"""A node in a graph under construction, as gradient rules read it."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from onnx import AttributeProto, defs, helper

from onnxbind._text import printable
from onnxbind.autodiff._value import Value
from onnxbind.errors import FormatError
from onnxbind.graphs._inline import describe_node

if TYPE_CHECKING:
    from onnxbind.autodiff._builder import Scope

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@attrs.define(eq=False)
class Body:
    """A subgraph. `build(*inputs)` adds the same computation to the current scope once more."""

    build: Callable[..., Sequence[Value]]
    scope: "Scope"
    inputs: list[Value]
    outputs: list[Value]

    def captures(self) -> list[Value]:
        """The values of enclosing scopes that it reads."""
        used = [value for node in self.scope.nodes for value in node.dependencies()] + self.outputs
        return [value for value in dict.fromkeys(used) if value.scope is not self.scope]


@attrs.define(eq=False)
class Node:
    """`node[i]` is a required input and `node.get(i)` an optional one.

    A `virtual` node is not written: it tells the backward walk how an alias relates to other values.
    """

    op_type: str
    inputs: list[Value | None]
    attributes: dict[str, AttributeProto] = attrs.Factory(dict)
    bodies: dict[str, Body] = attrs.Factory(dict)
    domain: str = ""
    name: str = ""
    output_names: list[str] = attrs.Factory(list)  # Empty for an optional output that is left out.
    outputs: list[Value | None] = attrs.Factory(list)
    schema: defs.OpSchema | None = None
    virtual: bool = False
    wanted: Sequence[bool] = ()  # For a rule: which of `dependencies_by_position` need a gradient.
    original: "Node | None" = None  # For a rule: the node itself, where this is a view in a wider type.

    def __getitem__(self, index: int) -> Value:
        if (value := self.get(index)) is None:
            raise FormatError(f"{self.label} lacks input {index}")
        return value

    def get(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def wants(self, index: int) -> bool:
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
