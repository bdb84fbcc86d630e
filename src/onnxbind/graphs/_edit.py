"""Changing a model in place: its nodes, its repeated fields and its metadata."""

import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxbind import values
from onnxbind._protos import GraphProto, ModelProto, NodeProto
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._walk import every_name, fresh_name, nested_graphs
from onnxbind.typeinfo import METADATA_KEY, Constraints, is_op, operand

_OLDEST_FULL_CAST = 9
_FIRST_WITH_ZERO_SIZES = 14


def graphs_of(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and those nested in it, innermost first, so that each may be rewritten as it comes."""
    return reversed(list(nested_graphs(graph)))


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    from onnx import helper

    remove_named(node.attribute, [name])
    node.attribute.append(helper.make_attribute(name, value))


def replace_all(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated field to `items`, which may be drawn from it."""
    kept = list(items)
    del field[:]
    field.extend(kept)


def remove_named(field: Any, names: Iterable[str]) -> None:
    """Remove the initializers, declarations or attributes of these names from a repeated field."""
    names = set(names)
    for place in reversed(range(len(field))):
        if field[place].name in names:
            del field[place]


def remove_unused_nodes(graph: GraphProto) -> set[str]:
    """Remove the nodes that no output depends on. Gives the values that are still needed."""
    nodes, needed = GraphIndex(graph).dependencies(value.name for value in graph.output)
    if len(nodes) < len(graph.node):
        replace_all(graph.node, nodes)
    return needed


def standard_opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def ensure_standard_opset(model: ModelProto) -> None:
    """For a model that has only classical operators, and now needs a standard one."""
    if not standard_opset(model):
        model.opset_import.add(domain="", version=_OLDEST_FULL_CAST)


class NodeBuilder:
    """Collects new nodes for `model` in `nodes`; the caller puts them where they belong."""

    def __init__(self, model: ModelProto, scope: str) -> None:
        self.opset = standard_opset(model)
        self.nodes: list[NodeProto] = []
        self._scope = scope
        self._count = 0
        self.taken = every_name(model.graph)

    def is_taken(self, name: str) -> bool:
        return name in self.taken

    def fresh(self, wanted: str) -> str:
        """Reserve `wanted`, or the nearest name to it that is free."""
        return fresh_name(wanted, self.taken)

    def __call__(self, op_type: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        """Add a node with one output, and give that output's name."""
        from onnx import helper

        self._count += 1
        out = out or self.fresh(f"{self._scope}/{op_type}_{self._count}")
        self.nodes.append(helper.make_node(op_type, inputs, [out], **attributes))
        return out

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        return self("Constant", value=values.to_proto(np.asarray(value, dtype)))

    def reshape(self, value: str, sizes: str, out: str | None = None) -> str:
        """A Reshape in which a size of 0 means 0, if the opset can say so."""
        options: dict[str, Any] = {"allowzero": 1} if self.opset >= _FIRST_WITH_ZERO_SIZES else {}
        return self("Reshape", value, sizes, out=out, **options)

    def take(self) -> list[NodeProto]:
        nodes = self.nodes
        self.nodes = []
        return nodes


def remove_metadata(model: ModelProto, key: str) -> None:
    replace_all(model.metadata_props, [entry for entry in model.metadata_props if entry.key != key])


def state_constraints(model: ModelProto, constraints: Constraints) -> None:
    """Make `constraints` the ones that `model` states."""
    remove_metadata(model, METADATA_KEY)
    if constraints:
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps(constraints.to_json()))


def pool_before_relu(graph: GraphProto, loose_indices: Collection[str] = ()) -> None:
    """Exchange each Relu with the MaxPool that alone reads it, so that Relu has fewer elements to go through.

    The indices of a window with no positive element may change. So a MaxPool that gives its indices is
    left alone, unless they are among `loose_indices`.
    """
    index = GraphIndex(graph)
    between = set()
    for pool in graph.node:
        rectified = operand(pool, 0)
        relu = index.made_by(rectified, "Relu")
        if relu is None or not is_op(pool, "MaxPool") or index.uses[rectified] != 1:
            continue
        indices = [name for name in pool.output[1:] if name]
        if not all(name in loose_indices for name in indices):
            continue
        between.add(rectified)
        relu.op_type, pool.op_type = pool.op_type, relu.op_type
        relu.name, pool.name = pool.name, relu.name
        relu.attribute.extend(pool.attribute)
        relu.output.extend(indices)
        del pool.attribute[:], pool.output[1:]
    remove_named(graph.value_info, between)
