"""One graph while it is rewritten: which of its values hold rows, and its new nodes."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import attrs
from onnx import NodeProto

from onnxbind._util import and_more
from onnxbind.editing._batch._moves import Batched, Mover
from onnxbind.editing._batch._trace import Trace
from onnxbind.graphs import node_phrase

BY_VALUES = "gives a shape that depends on the values of a row"


class CannotBatch(Exception):
    """A node that cannot be given more rows."""

    def __init__(self, node: NodeProto, cause: str) -> None:
        super().__init__(f"{node_phrase(node)} {cause}")


def described(nodes: Sequence[NodeProto]) -> str:
    return node_phrase(nodes[0]) + and_more(len(nodes) - 1)


@attrs.define
class Remarks:
    """The nodes that now run `by_row`, and those `sampled`, whose first traced row stands for all."""

    by_row: list[NodeProto] = attrs.Factory(list)
    sampled: list[NodeProto] = attrs.Factory(list)


class RowScope:
    """`batched` has the values that hold rows, also those of the graphs around this one.

    The model was traced with `traced` rows. While the scope is `building`, `build` adds to its `nodes`.
    """

    def __init__(self, trace: Trace, mover: Mover, batched: ChainMap[str, Batched], remarks: Remarks) -> None:
        self.trace = trace
        self.shapes = trace.shapes
        self.mover = mover
        self.build = mover.build
        self.traced = mover.rows.traced
        self.batched = batched
        self.remarks = remarks
        self.nodes: list[NodeProto] = []

    def inner(self, trace: Trace, *, is_static: bool) -> "RowScope":
        mover = Mover(self.build, self.mover.rows, is_static=is_static)
        return RowScope(trace, mover, self.batched.new_child(), self.remarks)

    @contextmanager
    def building(self) -> Iterator[None]:
        around = self.build.nodes
        self.build.nodes = self.nodes
        try:
            yield
        finally:
            self.nodes = self.build.nodes
            self.build.nodes = around

    def define(self, name: str, axis: int, outer: int = 1, *, is_astray: bool = False) -> Batched:
        """Say where a value has its rows."""
        shape = self.shapes.get(name, (self.traced,))  # A ZipMap's list has no shape.
        self.batched[name] = Batched(name, self.mover.row_of(shape, axis), axis, outer, is_astray)
        return self.batched[name]

    def define_like(self, name: str, other: Batched) -> None:
        self.define(name, *other.place, is_astray=other.is_astray)

    def placed(self, node: NodeProto, name: str, axis: int, outer: int = 1) -> Batched:
        """A value that `node` needs with its rows at this place, whether it has rows or is shared by them."""
        value = self.batched.get(name)
        if value is not None and value.place == (axis, outer):
            return value
        if self.trace.is_container(name):
            raise CannotBatch(node, "needs the rows of a sequence on another axis")
        if value is not None:
            self.require_one_row(node)
            return self.mover.moved(value, axis, outer)
        if self.traced > 1:
            self.remarks.sampled.append(node)
        return self.mover.repeated(name, self.shapes[name], axis, outer)

    def require_one_row(self, node: NodeProto) -> None:
        """Rows that were traced together cannot leave their axis, as the node has worked along it."""
        if self.traced > 1:
            raise CannotBatch(node, f"works across the {self.traced} rows that the model was traced with")
