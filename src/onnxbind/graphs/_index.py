"""The one index of a graph: which node produces each value, and which nodes use it.

It covers one graph and not those nested in it. A node whose subgraph captures a value counts as a reader of
that value. The readers are worked out when they are first asked for.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cached_property

from onnxbind._protos import NodeProto
from onnxbind.graphs._walk import used_names
from onnxbind.typeinfo import Moving as Moving
from onnxbind.typeinfo import Producers
from onnxbind.typeinfo import attribute as attribute
from onnxbind.typeinfo import is_op as is_op
from onnxbind.typeinfo import operand as operand


class GraphIndex(Producers):
    """An index of a graph as it is. Make a new one after a change."""

    @cached_property
    def reads(self) -> list[list[str]]:
        """The values that each of `nodes` depends on, each once."""
        return [list(dict.fromkeys(used_names(node))) for node in self.nodes]

    @cached_property
    def reader_places(self) -> dict[str, list[int]]:
        """The places in `nodes` of the readers of each value that has any."""
        found: dict[str, list[int]] = {}
        for place, names in enumerate(self.reads):
            for name in names:
                found.setdefault(name, []).append(place)
        return found

    @cached_property
    def uses(self) -> Counter[str]:
        """How many operands and outputs of the graph refer to each value."""
        counts = Counter(name for node in self.nodes for name in used_names(node))
        counts.update(value.name for value in self.graph.output)
        return counts

    def readers(self, name: str) -> list[NodeProto]:
        return [self.nodes[place] for place in self.reader_places.get(name, ())]

    def after(self, name: str, *op_types: str) -> list[str]:
        """`name`, and the values that only these operators make of it, nearest first.

        A value is followed where it is a node's first input, or any input of a Concat.
        """
        reached = [name]
        seen = {name}
        for value in reached:
            for node in self.readers(value):
                if is_op(node, *op_types) and (node.op_type == "Concat" or node.input[:1] == [value]):
                    reached += [output for output in node.output if output and output not in seen]
                    seen.update(node.output)
        return reached

    def dependencies(
        self, outputs: Iterable[str], given: Collection[str] = ()
    ) -> tuple[list[NodeProto], set[str]]:
        """The nodes that compute `outputs` from `given` values, in order, and every value on the way."""
        pending = list(outputs)
        needed: set[str] = set()
        kept: set[int] = set()
        while pending:
            name = pending.pop()
            needed.add(name)
            place = self.places.get(name)
            if place is not None and place not in kept and name not in given:
                kept.add(place)
                pending += used_names(self.nodes[place])
        return [self.nodes[place] for place in sorted(kept)], needed
