"""Adding nodes to a graph: `op.Mul(x, 2)`.

Each node is typed as it is added. One that repeats an earlier node, changes nothing, or can be evaluated
now is not added at all, and one that no output needs is dropped when the graph is written. So a formula
may compute whatever reads best.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import attrs
import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, SparseTensorProto, TensorProto, defs, helper, numpy_helper

from onnxbind._util import printable, public
from onnxbind.autodiff._graph import _dims
from onnxbind.autodiff._graph._folding import SMALL, fold
from onnxbind.autodiff._graph._inference import infer
from onnxbind.autodiff._graph._ir import (
    BOOL,
    DOUBLE,
    FLOAT,
    FLOATING,
    Node,
    Scope,
    Size,
    Subgraph,
    Type,
    Value,
)
from onnxbind.autodiff._graph._registry import carries_gradient
from onnxbind.errors import FormatError, OnnxBindError, UnsupportedError
from onnxbind.graphs import Moving, find_schema
from onnxbind.values import from_proto

OPSET = 18
"""The oldest opset that formulas are written for; older models are brought to it."""

_KEEP_CONTENTS = (*Moving.RESHAPES, *Moving.REPEATS)


@public
class Builder:
    """The `op` of a gradient rule, which adds nodes to the graph.

    Each standard operator is a method that gives its first output, as in `op.Softmax(x, axis=-1)`.
    An argument may be a `Value`; None; a Python number, which takes the element type of the values beside
    it; a list of sizes, which becomes an int64 vector; or a numpy array. An attribute of None is left out.
    """

    value_class = Value

    def __init__(self, versions: Mapping[str, int]) -> None:
        self.versions = dict(versions)
        self.main = self.scope = Scope()
        self._imports = [helper.make_opsetid(*entry) for entry in versions.items()]
        self._constants: dict[Hashable, Value] = {}
        self._schemas: dict[tuple[str, str], defs.OpSchema | None] = {}
        self._prefix = "derived"

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self._first_output, op_type)

    def _first_output(self, op_type: str, *arguments: Any, **attributes: Any) -> Value:
        return self.call(op_type, *arguments, **attributes)[0]

    def call(self, op_type: str, *arguments: Any, outputs: int = 1, **attributes: Any) -> list[Value]:
        """Add a standard operator with that many `outputs`, and give them all."""
        beside = [item for item in arguments if isinstance(item, Value) and item.dtype != BOOL]
        node = self.new_node(op_type, [self._operand(item, beside) for item in arguments], outputs)
        for name, value in attributes.items():
            if isinstance(value, Subgraph):
                node.bodies[name] = value
            elif isinstance(value, AttributeProto):
                node.attributes[name] = value
            elif value is not None:
                kind = AttributeProto.INTS if isinstance(value, list | tuple) and not value else None
                node.attributes[name] = helper.make_attribute(name, value, attr_type=kind)
        return [value for value in self.add(node) if value is not None]

    def new_node(self, op_type: str, inputs: Sequence[Value | None], outputs: int) -> Node:
        names = [f"{self._prefix}/{op_type}"] * outputs
        return Node(op_type, list(inputs), output_names=names, schema=self.schema(op_type))

    def schema(self, op_type: str, domain: str = "") -> defs.OpSchema | None:
        if (domain, op_type) not in self._schemas:
            self._schemas[domain, op_type] = find_schema(op_type, domain, self.versions.get(domain))
        return self._schemas[domain, op_type]

    def _operand(self, item: Any, beside: list[Value]) -> Value | None:
        if item is None or isinstance(item, Value):
            return item
        if isinstance(item, np.ndarray | np.generic):
            return self.constant(item)
        if isinstance(item, int | float):
            return self.scalar(item, beside[0])
        return self.ints(item)

    def add(self, node: Node, types: Sequence[Type] | None = None) -> list[Value | None]:
        """Add `node`, whose outputs have `types` or else the inferred ones, and give those outputs."""
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        if node.key == ("", "CastLike") and node[1].dtype:
            node.attributes["to"] = helper.make_attribute("to", node[1].dtype)
            node.op_type, node.inputs, node.schema = "Cast", node.inputs[:1], self.schema("Cast")
        key = _identity(node)
        if key is not None and (earlier := self.scope.seen.get(key)):
            return earlier.outputs[: len(node.output_names)]
        types = types or infer(node, self._imports)
        contents = None
        if not node.domain and len(types) == 1:
            if _changes_nothing(node, types[0]):
                return [node[0]]
            contents = fold(node, types[0])
            if contents is not None and contents.dtype != object:
                return [self.constant(contents)]
        node.outputs = [
            self._output(node, name, kind) if name else None
            for name, kind in zip(node.output_names, types, strict=True)
        ]
        if contents is not None:
            node.result.contents = contents
        self.scope.nodes.append(node)
        if key is not None:
            self.scope.seen[key] = node
        return list(node.outputs)

    def _output(self, node: Node, name: str, kind: Type) -> Value:
        value = self.input(name, kind)
        value.producer = node
        value.active = carries_gradient(node, value, lambda source: source.active)
        return value

    def output(self, node: Node, index: int) -> Value:
        """Output `index` of a node already added, which is made to produce it if it does not yet."""
        node = node.original or node
        missing = index + 1 - len(node.outputs)
        node.outputs += [None] * missing
        node.output_names += [""] * missing
        if (value := node.outputs[index]) is None:
            node.output_names[index] = name = f"{node.result.name}/output_{index}"
            value = node.outputs[index] = self._output(node, name, infer(node, self._imports)[index])
        return value

    def input(self, name: str, kind: Type) -> Value:
        """A value that no node produces yet. It becomes the source of sizes that have none."""
        value = self.value_class(self, name, kind, self.scope)
        self.retype(value, kind)
        return value

    def retype(self, value: Value, kind: Type) -> None:
        shape = kind.shape and tuple(
            _dims.named(dim.atom.key, (value, axis))
            if not isinstance(dim, int) and dim.atom and not dim.atom.source
            else dim
            for axis, dim in enumerate(kind.shape)
        )
        value.type = attrs.evolve(kind, shape=shape)

    def alias(self, value: Value, kind: Type | None = None, *, as_if: Node | None = None) -> Value:
        """Another handle on `value`, with a gradient of its own, and free in the written graph.

        It is known to have the type `kind`, and is differentiated as if it were the output of `as_if`.
        """
        node = as_if or self.new_node("Identity", [value], 1)
        result = self.value_class(
            self, value.name, kind or value.type, self.scope, node, value.contents, None, value, value.active
        )
        node.outputs, node.output_names, node.virtual = [result], [value.name], True
        self.scope.nodes.append(node)
        return result

    def as_operator(
        self, value: Value, op_type: str, *inputs: Value, domain: str = "", **attributes: Any
    ) -> Value:
        """An alias of `value` that is differentiated by the rule of one operator on `inputs`."""
        made = {name: helper.make_attribute(name, item) for name, item in attributes.items()}
        return self.alias(value, as_if=Node(op_type, list(inputs), made, domain=domain))

    def summarise(self, value: Value, op_type: str, *inputs: Value, **attributes: Any) -> None:
        """Have the written graph state that `value` is what one operator makes of `inputs`."""
        if value.producer is not None:
            made = {name: helper.make_attribute(name, item) for name, item in attributes.items()}
            value.producer.summary = Node(op_type, list(inputs), made)

    def variable(self, value: Value) -> Value:
        """An alias that a gradient can be taken by, even if `value` is a constant."""
        handle = self.alias(value)
        handle.active, handle.contents = value.may_be_floating or value.active, None
        return handle

    def stored(self, name: str, tensor: TensorProto | SparseTensorProto, *, fixed: bool = True) -> Value:
        """An initializer. The contents of one that is `fixed` may be built into the graph."""
        dtype = tensor.data_type if isinstance(tensor, TensorProto) else tensor.values.data_type
        value = self.value_class(self, name, Type(dtype, tuple(tensor.dims)), self.main, stored=tensor)
        if fixed and isinstance(tensor, TensorProto) and _is_small(tensor):
            value.contents = cast("NDArray[Any]", from_proto(tensor))
        return value

    def constant(self, data: Any, dtype: int | None = None) -> Value:
        """A tensor of fixed `data`. `dtype` is a code of `onnx.TensorProto`; by default numpy chooses."""
        array = np.asarray(data, None if dtype is None else helper.tensor_dtype_to_np_dtype(dtype))
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.stored("constant", numpy_helper.from_array(array))
        return self._constants[key]

    def scalar(self, number: float, like: Value) -> Value:
        """`number` in the element type of `like`."""
        if not like.dtype:
            return self.CastLike(self.constant(number, DOUBLE), like)
        return self.constant(number, like.dtype)

    def ints(self, sizes: Sequence[Size]) -> Value:
        """An int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return self.Concat(*(self.ints([size]) if isinstance(size, int) else size for size in sizes), axis=0)

    def count(self, size: Size, like: Value) -> Value:
        """A size as a scalar in the element type of `like`."""
        return self.ints([size]).squeeze(0).cast_like(like)

    def arange(self, size: Size) -> Value:
        return self.Range(np.int64(0), self.ints([size]).squeeze(0), np.int64(1))

    def full(self, sizes: "Sequence[Size] | Value", number: float, like: Value) -> Value:
        """A tensor of `number` in the element type of `like`."""
        if like.dtype not in (FLOAT, DOUBLE, TensorProto.INT64):
            return self.full(sizes, number, self.constant(0, FLOAT)).cast_like(like)
        return self.ConstantOfShape(sizes, value=helper.make_tensor("", like.dtype, [1], [number]))

    def widen(self, value: Value) -> Value:
        """`value` in the type that its gradient is computed in: narrow floats lack kernels and precision."""
        return value.cast(FLOAT) if value.dtype in FLOATING - {DOUBLE} else value

    def body(
        self, build: Callable[..., Sequence[Value]], types: Sequence[Type] = (), *, active: bool = False
    ) -> Subgraph:
        """A subgraph whose inputs have `types` and whose outputs are `build(*inputs)`."""
        outer, scope = self.scope, Scope()
        self.scope = scope
        try:
            inputs = [self.input(f"{self._prefix}/input", kind) for kind in types]
            for value in inputs:
                value.active = active and value.may_be_floating
            return Subgraph(build, scope, inputs, list(build(*inputs)))
        finally:
            self.scope, scope.is_open = outer, False

    @contextmanager
    def working_on(self, node: Node, purpose: str) -> Iterator[None]:
        """Name new values after `node`, and name it in a refusal."""
        before = self._prefix
        self._prefix = f"{next(filter(None, node.output_names), node.op_type)[-80:]}/{purpose}"
        try:
            yield
        except UnsupportedError as error:
            raise UnsupportedError(printable(f"cannot differentiate {node.label}: {error}")) from None
        except OnnxBindError:
            raise
        except (ArithmeticError, LookupError, ValueError) as error:
            raise contradiction_error(node, error) from error
        finally:
            self._prefix = before


def contradiction_error(node: Node, error: Exception) -> FormatError:
    """For a node whose attributes and inputs contradict one another, such as an axis past the rank."""
    ranks = ["of unknown rank" if value.shape is None else f"of rank {value.rank}" for value in node.operands]
    shapes = ", ".join(ranks)
    return FormatError(printable(f"{node.label} does not fit its inputs, which are {shapes}: {error}"))


def _is_small(tensor: TensorProto) -> bool:
    readable = not tensor.external_data and tensor.data_type != TensorProto.STRING
    return readable and math.prod(tensor.dims) <= SMALL


def _identity(node: Node) -> Hashable | None:
    """What makes two nodes interchangeable; None for one that must run as often as it is written."""
    if node.domain or node.bodies or node.is_random or node.schema is None:
        return None
    attributes = frozenset(attribute.SerializeToString() for attribute in node.attributes.values())
    return node.op_type, tuple(node.inputs), attributes, tuple(map(bool, node.output_names))


def _changes_nothing(node: Node, result: Type) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Cast":
            return result.dtype == node[0].dtype != 0
        case "Concat" | "Sum":
            return len(node.inputs) == 1
        case "Transpose":
            return (order := node.attr("perm")) is not None and order == sorted(order)
        case "Mul" | "Div":
            may_keep = node[1].number == 1
        case _:
            may_keep = node.op_type in _KEEP_CONTENTS
    return may_keep and result.shape is not None and result.shape == node[0].shape
