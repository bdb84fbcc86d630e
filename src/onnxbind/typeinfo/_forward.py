"""Following a graph's inputs forwards, through the nodes that only move their elements.

Each operator has a rule, which takes a node and gives the flows of its outputs. A node that has no rule, or
that its rule cannot read, ends the strands that reach it. Subclasses add rules, and note what they meet.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import GraphProto, NodeProto, TensorProto, TypeProto
from onnxbind.typeinfo._elements import BY_CODE
from onnxbind.typeinfo._nodes import TO_THE_END, Producers, field, operand
from onnxbind.typeinfo._stored import Payloads, read_tensor
from onnxbind.typeinfo._strands import Flow, InputPlace, Sizes, Strand

Rule: TypeAlias = Callable[[NodeProto], list[Flow]]

_MOST_STRANDS = 3_000_000  # A few Concats can double a width without end.
_WIDEST = 16_384  # More columns than this, such as a vocabulary's logits, are not told apart.
_EXACT_INTEGERS: dict[int, float] = {
    TensorProto.FLOAT: 2.0**24,
    TensorProto.DOUBLE: 2.0**53,
    TensorProto.INT64: 2.0**63,
}


class Unreadable(ValueError):
    """A rule cannot tell what its node does."""


class ForwardTracer(Producers):
    """A graph, and after `trace` the `flows` of its values. Its large tensors may lack their data."""

    domains = (*Producers.domains, "ai.onnx.ml", "com.microsoft")
    largest_constant = 1 << 20

    def __init__(self, graph: GraphProto) -> None:
        super().__init__(graph)
        self.flows = {name: _flow_of_input(name, value.type) for name, value in self.inputs.items()}
        self.order = list(self._needed_nodes())
        self._constants: dict[str, NDArray[Any]] = {}
        self._copies: dict[str, str] = {}
        self._ended: set[tuple[str, str | None]] = set()
        self._allowance = _MOST_STRANDS

    def rules(self) -> dict[str, Rule]:
        return {
            "ArrayFeatureExtractor": self._extract,
            "Cast": self._cast,
            "CastLike": self._cast_like,
            "Concat": self._concat,
            "FeatureVectorizer": self._join_features,
            "Flatten": self._flatten,
            "Gather": self._gather,
            "Identity": self._identity,
            "Reshape": self._reshape,
            "Shape": lambda node: [],
            "Size": lambda node: [],
            "Slice": self._slice,
            "Split": self._split,
            "Squeeze": self._squeeze,
            "Transpose": self._transpose,
            "Unsqueeze": self._unsqueeze,
        }

    def ended(self, strand: Strand, node: NodeProto | None) -> None:
        """Note that `node` does something unknown with a strand. Without a node, it is an output."""
        raise NotImplementedError

    def trace(self) -> None:
        rules = self.rules()
        with np.errstate(all="ignore"):
            for node in self.order:
                self._follow(node, rules.get(node.op_type) if node.domain in self.domains else None)
            for value in self.graph.output:
                self.end(value.name, None)

    def _follow(self, node: NodeProto, rule: Rule | None) -> None:
        if rule is not None:
            try:
                self.flows.update(zip(node.output, rule(node), strict=False))
                return
            except (ValueError, TypeError, LookupError, ArithmeticError):  # The node is odd or damaged.
                pass
        for name in node.input:
            self.end(name, node)

    def _needed_nodes(self) -> Iterator[NodeProto]:
        """The nodes that the outputs need, each after those that it reads. A runtime may skip the others."""
        seen = set()
        pending = [(self.places.get(value.name), False) for value in self.graph.output]
        while pending:
            place, is_ready = pending.pop()
            if place is None:
                continue
            if is_ready:
                yield self.nodes[place]
            elif place not in seen:
                seen.add(place)
                pending.append((place, True))
                pending += [(self.places.get(name), False) for name in reversed(self.nodes[place].input)]

    def end(self, name: str, node: NodeProto | None) -> None:
        use = (name, None if node is None else node.op_type)
        strands = self.flows.get(name, Flow()).strands
        if use in self._ended or len(strands) > max(self._allowance, 1):
            return
        self._ended.add(use)
        self._allowance -= len(strands)
        for strand in strands:
            if strand is not None:
                self.ended(strand, node)

    def flow(self, node: NodeProto, index: int = 0) -> Flow:
        return self.flows.get(operand(node, index), Flow())

    def spend(self, strands: int) -> None:
        """Count work that the graph's own size does not bound."""
        if strands > self._allowance:
            raise Unreadable
        self._allowance -= max(strands, 0)

    def changed(self, flow: Flow, change: Callable[[Strand], Strand | None]) -> Flow:
        self.spend(len(flow.strands))
        strands = tuple(None if strand is None else change(strand) for strand in flow.strands)
        return flow._replace(strands=strands)

    def picked(self, flow: Flow, positions: range | list[int]) -> Flow:
        if _is_too_wide(flow, len(positions)):
            raise Unreadable
        self.spend(len(positions))
        return flow.with_columns([flow.at(position) for position in positions])

    def constant(self, name: str) -> NDArray[Any]:
        """The array that a value always is."""
        name = self._copies.get(name, name)
        if name not in self._constants:
            self._constants[name] = self._stored_array(name)
        return self._constants[name]

    def is_constant(self, name: str) -> bool:
        return name in self._copies or name in self.initializers or self.made_by(name, "Constant") is not None

    def _stored_array(self, name: str) -> NDArray[Any]:
        node = self.made_by(name, "Constant")
        if node is None:
            return self.array_of(self.initializers[name], self.largest_constant)
        value = node.attribute[0]
        if value.HasField("t"):
            return self.array_of(value.t, self.largest_constant)
        scalars = {"value_int": value.i, "value_float": value.f, "value_string": value.s.decode()}
        lists = {"value_ints": value.ints, "value_floats": value.floats}
        return np.array((scalars | lists)[value.name])

    @staticmethod
    def array_of(tensor: TensorProto, largest: float = math.inf) -> NDArray[Any]:
        if tensor.external_data or tensor.data_location or math.prod(tensor.dims) > largest:
            raise Unreadable
        array = read_tensor(None, tensor, Payloads())
        if array.dtype == object and bytes in map(type, array.flat):
            raise Unreadable
        return array

    def integers(self, node: NodeProto, index: int, attribute: str) -> list[int]:
        """A list that is an input of the node, or in older opsets an attribute."""
        if not operand(node, index):
            return list(field(node, attribute).ints)
        array = self.constant(operand(node, index))
        if array.dtype.kind != "i":
            raise Unreadable
        self.spend(array.size)
        return list(array.ravel().tolist())

    def _identity(self, node: NodeProto) -> list[Flow]:
        name = node.input[0]
        if self.is_constant(name):
            self._copies[node.output[0]] = self._copies.get(name, name)
        return [self.flow(node)]

    def _cast(self, node: NodeProto) -> list[Flow]:
        code = field(node, "to").i
        target = BY_CODE[code]
        if self.is_constant(node.input[0]):
            array = self.constant(node.input[0])
            self.spend(array.size)
            self._constants[node.output[0]] = array.astype(target.dtype)
            self._copies[node.output[0]] = node.output[0]

        def cast(strand: Strand) -> Strand:
            if strand.table is not None:
                self.spend(len(strand.table))
                values = np.array([*strand.table.values(), strand.default])
                if values.dtype.kind not in "biuf" or code == TensorProto.STRING:
                    raise Unreadable
                *results, default = values.astype(target.dtype).tolist()
                return strand._replace(table=dict(zip(strand.table, results, strict=True)), default=default)
            if code == TensorProto.BOOL or (code == TensorProto.STRING) != self.is_text(strand.place):
                raise Unreadable
            exact = math.inf if code == TensorProto.STRING else _EXACT_INTEGERS.get(code, 0)
            if code == TensorProto.INT32 and self.element_type(strand.place) == code:
                exact = math.inf
            return strand._replace(exact=min(exact, strand.exact))

        return [self.changed(self.flow(node), cast)]

    def _cast_like(self, node: NodeProto) -> list[Flow]:
        """Exporters give a constant the type of the value that it meets."""
        if not self.is_constant(node.input[0]) or self.constant(node.input[0]).dtype.kind not in "if":
            raise Unreadable
        return self._identity(node)

    def element_type(self, place: InputPlace) -> int:
        declared = self.inputs[place.name].type
        if declared.HasField("map_type"):
            declared = declared.map_type.value_type
        return declared.tensor_type.elem_type

    def is_text(self, place: InputPlace) -> bool:
        return self.element_type(place) == TensorProto.STRING

    def _reshaped(self, flow: Flow, shape: Sizes | None) -> list[Flow]:
        """The same elements in the same order. They keep their columns if the last axis keeps its size."""
        if flow.width is not None and Flow(shape=shape).width == flow.width:
            return [flow._replace(shape=shape)]
        if len(flow.strands) > 1:
            raise Unreadable
        return [Flow(flow.strands, shape)]

    def _reshape(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        if not self.is_constant(operand(node, 1)):
            return self._reshaped(flow, None)
        before = dict(enumerate(flow.shape or ()))
        sizes = self.integers(node, 1, "shape")
        shape = [before.get(axis) if size == 0 else size for axis, size in enumerate(sizes)]
        if sizes == [0, -1] and flow.shape:
            shape[1] = _product(flow.shape[1:])
        return self._reshaped(flow, tuple(None if size is None or size < 0 else size for size in shape))

    def _flatten(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        if flow.shape is None:
            return self._reshaped(flow, (None, None))
        axis = field(node, "axis").i if field(node, "axis").name else 1
        return self._reshaped(flow, (_product(flow.shape[:axis]), _product(flow.shape[axis:])))

    def _squeeze(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        axes = self.integers(node, 1, "axes")
        if flow.shape is None or not axes:
            return self._reshaped(flow, None)
        dropped = {axis % len(flow.shape) for axis in axes}
        return self._reshaped(flow, tuple(size for at, size in enumerate(flow.shape) if at not in dropped))

    def _unsqueeze(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        axes = self.integers(node, 1, "axes")
        if flow.shape is None:
            return self._reshaped(flow, None)
        rank = len(flow.shape) + len(axes)
        self.spend(rank)
        shape = list(flow.shape)
        for axis in sorted(axis % rank for axis in axes):
            shape.insert(axis, 1)
        return self._reshaped(flow, tuple(shape))

    def _transpose(self, node: NodeProto) -> list[Flow]:
        moved = self.changed(self.flow(node), lambda strand: strand._replace(exact=0))  # Out of their order.
        return self._reshaped(moved, None)

    def _part(self, flow: Flow, *, keeps_columns: bool) -> Flow:
        """Some elements of a value, such as some of its rows."""
        if not keeps_columns and len(flow.strands) > 1:
            raise Unreadable
        part = self.changed(flow, lambda strand: strand._replace(complete=False))
        if keeps_columns and flow.shape:
            return part._replace(shape=(*[None] * (len(flow.shape) - 1), flow.width))
        return Flow(part.strands)

    def _chosen(self, flow: Flow, positions: range | list[int]) -> Flow:
        """Some positions of the last axis."""
        if len(flow.strands) == 1 and not flow.spans and flow.width != 1:
            flow = self.changed(flow, lambda strand: strand._replace(complete=False))
        return self.picked(flow, positions)

    def _extract(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        if flow.shape is not None and len(flow.shape) == 1:
            flow = flow._replace(shape=(1, *flow.shape))
        return [self._chosen(flow, self.integers(node, 1, ""))]

    def _gather(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        rank = self.constant(node.input[1]).ndim
        if not flow.is_last(field(node, "axis").i):
            return [self._part(flow, keeps_columns=rank == 1 and flow.shape is not None)]
        chosen = self._chosen(flow, self.integers(node, 1, ""))
        if rank == 1:
            return [chosen]
        return self._reshaped(chosen, None if rank or chosen.shape is None else chosen.shape[:-1])

    def _slice(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        starts = self.integers(node, 1, "starts")
        ends = self.integers(node, 2, "ends")
        axes = self.integers(node, 3, "axes") or range(len(starts))
        steps = self.integers(node, 4, "") or [1] * len(starts)
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            if start == 0 and end >= TO_THE_END and step == 1:
                continue
            if flow.is_last(axis) and flow.width is not None and step > 0:
                flow = self._chosen(flow, range(flow.width)[start:end:step])
            else:
                flow = self._part(flow, keeps_columns=flow.shape is not None and not flow.is_last(axis))
        return [flow]

    def _split(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        is_last = flow.is_last(field(node, "axis").i)
        if not is_last or flow.width is None:
            return [self._part(flow, keeps_columns=flow.shape is not None and not is_last)] * len(node.output)
        sizes = self.integers(node, 1, "split") or [-(-flow.width // len(node.output))] * len(node.output)
        rest = range(flow.width)
        parts = []
        for size in sizes:
            parts.append(self._chosen(flow, rest[:size]))
            rest = rest[size:]
        return parts

    def _concat(self, node: NodeProto) -> list[Flow]:
        flows = [self.flow(node, index) for index in range(len(node.input))]
        shaped = next((flow for flow in flows if flow.shape), Flow())
        if not shaped.is_last(field(node, "axis").i):
            raise Unreadable
        strands: list[Strand | None] = []
        for index, flow in enumerate(flows):
            if flow.width is None:  # The columns from here on have no known positions.
                for name in node.input[index:]:
                    self.end(name, node)
                return [Flow((*strands, None), shaped.shape and (*shaped.shape[:-1], None))]
            if _is_too_wide(flow, flow.width):
                self.spend(flow.width)
                self.end(node.input[index], node)
                strands += [None] * flow.width
            elif flow.width:
                strands += self.picked(flow, range(flow.width)).strands
        return [shaped.with_columns(strands)]

    def _join_features(self, node: NodeProto) -> list[Flow]:
        strands: list[Strand | None] = []
        for index, width in enumerate(field(node, "inputdimensions").ints):
            flow = self.flow(node, index)
            if flow.shape is not None and len(flow.shape) > 2:
                raise Unreadable
            strands += self._chosen(flow, range(width)).strands
        return [Flow(shape=(None, None)).with_columns(strands)]


def _is_too_wide(flow: Flow, columns: int) -> bool:
    return len(flow.strands) == 1 and columns > _WIDEST


def _product(sizes: Sizes) -> int | None:
    known = [size for size in sizes if size is not None]
    return math.prod(known) if len(known) == len(sizes) else None


def _flow_of_input(name: str, declared: TypeProto) -> Flow:
    tensor = declared.tensor_type
    element_type = BY_CODE.get(tensor.elem_type)
    if element_type is None:
        return Flow()
    shape = None
    if tensor.HasField("shape"):
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    exact = _EXACT_INTEGERS[TensorProto.DOUBLE] if element_type.is_floating else math.inf
    flow = Flow((Strand(InputPlace(name), exact=exact),), shape)
    return flow._replace(spans=flow.width != 1)
