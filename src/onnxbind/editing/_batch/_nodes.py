"""Rewriting the nodes of one graph, so that it does for each row what it did for the one that was traced.

A value that depends on a row is batched. Any other stays as it is, and so does all arithmetic on shapes,
because a Shape goes on giving the traced size. Only where a size meets a batched value is it made to grow.

A node takes the batch in one of its lanes. If it has none, it gets the rows stacked along an axis of their
own, and if it cannot take that either, a Scan runs it once for each row.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs
import numpy as np
from onnx import NodeProto, ValueInfoProto, helper

from onnxbind._util import and_more
from onnxbind.editing._batch._labels import BROADCASTING, ON_EACH_ELEMENT, Site
from onnxbind.editing._batch._lanes import Lane, Lanes, reshaped_place
from onnxbind.editing._batch._moves import Batched, Mover
from onnxbind.editing._batch._trace import Trace
from onnxbind.graphs import (
    Moving,
    attribute,
    is_op,
    node_title,
    operand,
    remove_named,
    rename_values,
    sized_by_values,
    sizing_operands,
    subgraphs,
    used_names,
)

_FIRST_WITH_SCAN = 9
_FIRST_WITH_AXES_AS_OPERAND = 13
_INDEXING = {"Gather": (0,), "GatherND": (0,), "ScatterND": (0, 2)}  # The operands that hold the data.
_DRAWING = ("RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")
_SIZES = {"Resize": 3, "AffineGrid": 1}  # The operand that holds the shape of the result.


class Obstacle(Exception):
    """A node that cannot be given more rows."""

    def __init__(self, node: NodeProto, cause: str) -> None:
        super().__init__(f"{described([node])} {cause}")


def described(nodes: Sequence[NodeProto]) -> str:
    return f"the {nodes[0].op_type} node {node_title(nodes[0])!r}{and_more(len(nodes) - 1)}"


@attrs.define
class Remarks:
    """The nodes that now run `by_row`, and those `sampled`, whose first traced row stands for all."""

    by_row: list[NodeProto] = attrs.Factory(list)
    sampled: list[NodeProto] = attrs.Factory(list)


class Scope:
    """One graph, whose new nodes gather in `nodes`. `batched` has its values with rows, and those around it.

    `with_body` rewrites a node that has subgraphs, and says whether it could.
    """

    def __init__(
        self,
        trace: Trace,
        mover: Mover,
        batched: ChainMap[str, Batched],
        remarks: Remarks,
        with_body: Callable[["Scope", int, NodeProto], bool],
    ) -> None:
        self.trace = trace
        self.mover = mover
        self.batched = batched
        self.remarks = remarks
        self.nodes: list[NodeProto] = []
        self._with_body = with_body
        self._build = mover.build
        self._traced = mover.rows.traced

    def inner(self, trace: Trace, *, is_static: bool) -> "Scope":
        mover = Mover(self._build, self.mover.rows, is_static=is_static)
        return Scope(trace, mover, self.batched.new_child(), self.remarks, self._with_body)

    @contextmanager
    def building(self) -> Iterator[None]:
        """New nodes go to this graph for the length of the block."""
        around = self._build.nodes
        self._build.nodes = self.nodes
        try:
            yield
        finally:
            self.nodes = self._build.nodes
            self._build.nodes = around

    def rewrite(self) -> None:
        with self.building():
            for place, original in enumerate(self.trace.graph.node):
                node = NodeProto()
                node.CopyFrom(original)
                self._rewrite(place, node)

    def placed(self, node: NodeProto, name: str, axis: int, outer: int = 1) -> Batched:
        """A value that `node` needs with its rows at this place, whether it has rows or is shared by them."""
        value = self.batched.get(name)
        if value is not None and value.place == (axis, outer):
            return value
        if self.trace.is_container(name):
            raise Obstacle(node, "needs the rows of a sequence on another axis")
        if value is None:
            if self._traced > 1:
                self.remarks.sampled.append(node)
            return self.mover.repeated(name, self.trace.shapes[name], axis, outer)
        self._require_one_row(node)
        return self.mover.moved(value, axis, outer)

    def define(self, name: str, axis: int, outer: int = 1, *, is_astray: bool = False) -> None:
        shape = self.trace.shapes.get(name, (self._traced,))  # A ZipMap's list has no shape.
        self.batched[name] = Batched(name, self.mover.row_of(shape, axis), axis, outer, is_astray)

    def _rewrite(self, place: int, node: NodeProto) -> None:
        if node.op_type.startswith("Random") or is_op(node, *_DRAWING):
            self._draw_for_each_row(node)
        reads = node.input[:1] if is_op(node, "CastLike") else used_names(node)
        if is_op(node, "SequenceLength") or not any(name in self.batched for name in reads):
            self._build.nodes.append(node)
        elif any(subgraphs(node)):
            if not self._with_body(self, place, node):
                self._run_by_row(node)
        elif any(name in self.batched for name in sizing_operands(node)):
            raise Obstacle(node, "gives a shape that depends on the values of a row")
        elif is_op(node, "Shape", "Size"):
            self._measure(node)
        elif not (self._reshape(node) or self._pass_through(node)):
            self._run_by_row(node)

    def _draw_for_each_row(self, node: NodeProto) -> None:
        """Noise that is drawn once would be the same in every row."""
        if not node.input:
            shape = attribute(node, "shape")
            remove_named(node.attribute, ["shape"])
            node.op_type += "Like"
            node.input.append(self._build.constant(np.zeros(shape), np.float32))
            self.trace.shapes[node.input[0]] = tuple(shape)
        name = node.input[0]
        if name not in self.batched and (self.trace.shapes[name] or (1,))[0] % self._traced == 0:
            value = self.mover.repeated(name, self.trace.shapes[name], 0)
            self.batched[value.name] = value
            self.trace.shapes[value.name] = self.trace.shapes[name]
            node.input[0] = value.name

    def _measure(self, node: NodeProto) -> None:
        build = self._build
        value = self.batched[node.input[0]]
        axes = range(len(value.row))[attribute(node, "start", 0) : attribute(node, "end")]
        sizes = self.mover.traced_sizes(value, axes)
        if is_op(node, "Size"):
            sizes = build("ReduceProd", sizes, keepdims=0)
        build("Identity", sizes, out=node.output[0])

    def _reshape(self, node: NodeProto) -> bool:
        """A Reshape or a Flatten, or any change of shape from or to a scalar."""
        if not is_op(node, *Moving.RESHAPES):
            return False
        value = self.batched[node.input[0]]
        shape = self.trace.shapes[node.output[0]]
        if not (value.row and shape):
            self._replace_by_reshape(node, value, (0, 1))
            return True
        if not is_op(node, "Reshape", "Flatten"):
            return False
        place = reshaped_place(value, shape, self._traced)
        if place is None:
            value = self.placed(node, node.input[0], 0)
            place = (0, 1)
        if self.mover.is_static:
            self._replace_by_reshape(node, value, place)
            return True
        node.input[0] = value.name
        if is_op(node, "Flatten"):
            place = _flattened_place(value, attribute(node, "axis", 1))
        elif not self._grow_target(node, value, place[0]):
            return False
        self._build.nodes.append(node)
        self.define(node.output[0], *place, is_astray=value.is_astray)
        return True

    def _replace_by_reshape(self, node: NodeProto, value: Batched, place: tuple[int, int]) -> None:
        (name,) = node.output
        self.define(name, *place, is_astray=value.is_astray)
        self.mover.reshaped(value.name, self.batched[name])
        self._build.nodes[-1].name = node.name

    def _grow_target(self, node: NodeProto, value: Batched, axis: int) -> bool:
        """-1 takes up the rows by itself. 0 copies a size, which is right if the rows keep their axis."""
        target = self.trace.values[node.input[1]].tolist()
        if axis != value.axis and 0 in (target[axis], *target[value.axis : value.axis + 1]):
            return False
        if target[axis] > 0:
            node.input[1] = self.mover.for_all_rows(node.input[1], axis, len(target))
        return True

    def _pass_through(self, node: NodeProto) -> bool:
        if is_op(node, "Squeeze"):
            self._name_squeezed_axes(node)
        names = node.input[:1] if is_op(node, "CastLike") else node.input
        batched = {
            position: self.batched[name] for position, name in enumerate(names) if name in self.batched
        }
        site = Site(node, self.trace.shapes, self.trace.values, self._build.opset)
        lanes = Lanes(site, batched, self._traced)
        leader = min(batched.values(), key=lambda value: value.is_astray)
        lane = lanes.where_it_lies()
        if lane is not None:
            self._take(node, lane, is_astray=leader.is_astray and not lanes.is_fixed)
            return True
        self._require_one_row(node)
        if _takes_a_stack(site, batched):
            self._run_stacked(node, batched, leader)
            return True
        lane = lanes.nearest()
        if lane is not None:
            is_astray = leader.is_astray or leader.has_own_axis
            self._take(node, lane, is_astray=is_astray and not lanes.is_fixed)
            return True
        if batched.keys() <= set(_INDEXING.get(node.op_type, ())) and attribute(node, "axis", 0) == 0:
            self._index_with_rows_last(node, leader)
            return True
        return False

    def _name_squeezed_axes(self, node: NodeProto) -> None:
        """Without axes, a Squeeze would also remove the batch when it has one row."""
        if operand(node, 1) or attribute(node, "axes"):
            return
        axes = [axis for axis, size in enumerate(self.trace.shapes[node.input[0]]) if size == 1]
        del node.input[1:], node.attribute[:]
        if not axes:
            node.op_type = "Identity"
        elif self._build.opset < _FIRST_WITH_AXES_AS_OPERAND:
            node.attribute.append(helper.make_attribute("axes", axes))
        else:
            node.input.append(self._build.constant(axes))
            self.trace.values[node.input[1]] = axes

    def _take(self, node: NodeProto, lane: Lane, *, is_astray: bool) -> None:
        for position, axis in lane.inputs.items():
            node.input[position] = self.placed(node, node.input[position], axis, lane.outer).name
        self._grow_sizes(node, lane.outputs[0])
        self._build.nodes.append(node)
        for name, axis in zip(node.output, lane.outputs, strict=False):
            if name:
                self.define(name, axis, lane.outer, is_astray=is_astray)

    def _grow_sizes(self, node: NodeProto, axis: int) -> None:
        """Let the operand that holds the shape of the result follow the rows."""
        rank = len(self.trace.shapes.get(node.output[0], ()))
        if is_op(node, "Expand"):
            target = self.trace.values[node.input[1]].tolist()
            place = axis - rank + len(target)
            if place >= 0 and target[place] != 1:
                node.input[1] = self.mover.for_all_rows(node.input[1], place, len(target))
        elif node.op_type in _SIZES:
            sizes = operand(node, _SIZES[node.op_type])
            axes = [each % rank for each in attribute(node, "axes", range(rank))]
            if self.trace.shapes.get(sizes, (0,)) != (0,) and axis in axes:
                node.input[_SIZES[node.op_type]] = self.mover.for_all_rows(sizes, axes.index(axis), len(axes))

    def _run_stacked(self, node: NodeProto, batched: dict[int, Batched], leader: Batched) -> None:
        rank = len(self.trace.shapes[node.output[0]])
        for position, value in batched.items():
            node.input[position] = self.mover.stacked(value, rank).name
        self._append_and_unstack(node, leader, is_last=False)

    def _index_with_rows_last(self, node: NodeProto, leader: Batched) -> None:
        """Indices count from the first axis, so they do not see one that is added at the end."""
        for position in _INDEXING[node.op_type]:
            name = node.input[position]
            value = self.batched.get(name) or self.placed(node, name, 0)
            node.input[position] = self.mover.stacked_last(value).name
        self._append_and_unstack(node, leader, is_last=True)

    def _run_by_row(self, node: NodeProto) -> None:
        self._require_one_row(node)
        build = self._build
        reads = [name for name in dict.fromkeys(used_names(node)) if name in self.batched]
        makes = [name for name in node.output if name]
        if any(map(self.trace.is_container, (*reads, *makes))) or build.opset < _FIRST_WITH_SCAN:
            raise Obstacle(node, "takes one row at a time, and no Scan can run it for each")
        if any(sized_by_values(body, reads) for body in subgraphs(node)):
            raise Obstacle(node, "has a body whose shapes depend on the values of a row")
        self.remarks.by_row.append(node)
        body = helper.make_graph([node], "row", self._declared(reads), self._declared(makes))
        rename_values(body, {name: build.fresh(f"{name}_of_a_row") for name in (*reads, *makes)})
        stacks = [self.mover.stacked(self.batched[name]).name for name in reads]
        name = node.name and build.fresh(f"{node.name}_for_each_row")
        scan = helper.make_node("Scan", stacks, makes, name, body=body, num_scan_inputs=len(stacks))
        leader = min((self.batched[name] for name in reads), key=lambda value: value.is_astray)
        self._append_and_unstack(scan, leader, is_last=False)

    def _declared(self, names: Sequence[str]) -> list[ValueInfoProto]:
        """onnxruntime's Scan needs the rank of each result."""
        trace = self.trace
        return [
            helper.make_tensor_value_info(
                name, trace.types[name].tensor_type.elem_type, [None] * len(trace.shapes[name])
            )
            for name in names
        ]

    def _append_and_unstack(self, node: NodeProto, leader: Batched, *, is_last: bool) -> None:
        """Each output of `node` is a stack of rows. They go back to the axis of `leader`, if that is free."""
        names = list(node.output)
        node.output[:] = [self._build.fresh(f"{name}_stacked") for name in names]
        self._build.nodes.append(node)
        for name, stacked in zip(names, node.output, strict=True):
            row = self.trace.shapes[name]
            stack = Batched(stacked, (*row, 1), len(row)) if is_last else Batched(stacked, (1, *row))
            is_back = len(row) == len(leader.row) and row[leader.axis : leader.axis + 1] == (1,)
            axis = leader.axis if is_back else 0
            is_astray = leader.is_astray or (leader.has_own_axis and not is_back)
            self._build("Identity", self.mover.unstacked(stack, axis).name, out=name)
            self.define(name, axis, is_astray=is_astray)

    def _require_one_row(self, node: NodeProto) -> None:
        if self._traced > 1:
            raise Obstacle(node, f"works across the {self._traced} rows that the model was traced with")


def _takes_a_stack(site: Site, batched: dict[int, Batched]) -> bool:
    """Whether the node broadcasts over an axis that is put before all others."""
    if is_op(site.node, "MatMul"):
        is_vector_times_weights = batched.keys() == {0} and site.rank(1) == 2
        return is_vector_times_weights or min(site.rank(0), site.rank(1)) > 1
    is_scalar_to_scalar = batched.keys() == {0} and not site.rank() and site.node.op_type in ON_EACH_ELEMENT
    return is_op(site.node, *BROADCASTING, "Expand") or is_scalar_to_scalar


def _flattened_place(value: Batched, split: int) -> tuple[int, int]:
    before = len(value.row[:split])
    if value.axis < before:
        return 0, value.offset
    return 1, int(np.prod(value.row[before : value.axis])) * value.outer
