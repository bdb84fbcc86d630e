"""For a node that has no lane: its operands as stacks of rows, along an axis that it does not know of."""

from collections.abc import Iterable, Mapping, Sequence

from onnx import NodeProto, ValueInfoProto, helper

from onnxbind.editing._batch._labels import BROADCASTING, ON_EACH_ELEMENT, Site
from onnxbind.editing._batch._moves import Batched
from onnxbind.editing._batch._scope import CannotBatch, RowScope
from onnxbind.graphs import attribute, is_op, rename_values, used_names

_FIRST_WITH_SCAN = 9
_INDEXED = {"Gather": (0,), "GatherND": (0,), "ScatterND": (0, 2)}  # The operands that hold the data.


def leader_of(values: Iterable[Batched]) -> Batched:
    """The operand whose axis a result follows."""
    return min(values, key=lambda value: value.is_astray)


def broadcast_over_rows(scope: RowScope, site: Site, batched: Mapping[int, Batched]) -> bool:
    """Put the rows before all axes, if the node broadcasts over such an axis."""
    node = site.node
    if is_op(node, "MatMul"):
        is_times_weights = batched.keys() == {0} and site.rank(1) == 2
        broadcasts = is_times_weights or min(site.rank(0), site.rank(1)) > 1
    else:
        broadcasts = is_op(node, *BROADCASTING) or (is_op(node, *ON_EACH_ELEMENT) and batched.keys() == {0})
    if not broadcasts:
        return False
    for position, value in batched.items():
        node.input[position] = scope.mover.stacked(value, site.output_rank()).name
    _add_unstacked(scope, node, leader_of(batched.values()), is_last=False)
    return True


def index_before_rows(scope: RowScope, node: NodeProto, batched: Mapping[int, Batched]) -> bool:
    """Put the rows after all axes, if the node has indices that count from the first."""
    if not batched.keys() <= set(_INDEXED.get(node.op_type, ())) or attribute(node, "axis", 0) != 0:
        return False
    for position in _INDEXED[node.op_type]:
        value = batched.get(position) or scope.placed(node, node.input[position], 0)
        node.input[position] = scope.mover.stacked_last(value).name
    _add_unstacked(scope, node, leader_of(batched.values()), is_last=True)
    return True


def run_by_row(scope: RowScope, nodes: Sequence[NodeProto], makes: Sequence[str]) -> None:
    """Put the nodes in a Scan over the rows, which is right if what it `makes` has one shape for all rows."""
    first = nodes[0]
    scope.require_one_row(first)
    build = scope.build
    inner = {name for node in nodes for name in node.output}
    read = dict.fromkeys(name for node in nodes for name in used_names(node))
    reads = [name for name in read if name in scope.batched and name not in inner]
    if any(map(scope.trace.is_container, (*reads, *makes))) or build.opset < _FIRST_WITH_SCAN:
        raise CannotBatch(first, "takes one row at a time, and no Scan can run it for each")
    scope.remarks.by_row += nodes
    body = helper.make_graph(nodes, "row", _declared(scope, reads), _declared(scope, makes))
    rename_values(body, {name: build.fresh(f"{name}_of_a_row") for name in (*reads, *makes)})
    stacks = [scope.mover.stacked(scope.batched[name]).name for name in reads]
    title = first.name and build.fresh(f"{first.name}_for_each_row")
    scan = helper.make_node("Scan", stacks, makes, title, body=body, num_scan_inputs=len(stacks))
    _add_unstacked(scope, scan, leader_of(scope.batched[name] for name in reads), is_last=False)


def _declared(scope: RowScope, names: Sequence[str]) -> list[ValueInfoProto]:
    """onnxruntime's Scan needs the rank of each result."""
    values = []
    for name in names:
        element_type = scope.trace.types[name].tensor_type.elem_type
        values.append(helper.make_tensor_value_info(name, element_type, [None] * len(scope.shapes[name])))
    return values


def _add_unstacked(scope: RowScope, node: NodeProto, leader: Batched, *, is_last: bool) -> None:
    """Each output of `node` is a stack of rows. They go back to the axis of `leader`, if that is free."""
    names = list(node.output)
    node.output[:] = [name and scope.build.fresh(f"{name}_stacked") for name in names]
    scope.build.nodes.append(node)
    for name, stacked in zip(filter(None, names), filter(None, node.output), strict=True):
        row = scope.shapes[name]
        stack = Batched(stacked, (*row, 1), len(row)) if is_last else Batched(stacked, (1, *row))
        is_back = len(row) == len(leader.row) and row[leader.axis : leader.axis + 1] == (1,)
        axis = leader.axis if is_back else 0
        scope.mover.unstacked(stack, axis)
        scope.build.nodes[-1].output[0] = name
        scope.define(name, axis, is_astray=leader.is_astray or (leader.has_own_axis and not is_back))
