"""Rewriting the nodes of a graph, so that it does for each row what it did for the one that was traced.

A value that depends on a row is batched. Any other stays as it is, and so does all arithmetic on shapes,
because a Shape goes on giving the traced size. Only where a size meets a batched value is it made to grow.

A node takes the batch in one of its lanes. If it has none, it gets the rows stacked along an axis of their
own, and if it cannot take that either, a Scan runs it once for each row. A Scan also runs a whole region in
which each row has shapes of its own.
"""

import copy

import numpy as np
from onnx import NodeProto

from onnxbind.editing._batch._bodies import BodyRewriter
from onnxbind.editing._batch._labels import Site
from onnxbind.editing._batch._lanes import Lane, Lanes
from onnxbind.editing._batch._regions import Region, region_from
from onnxbind.editing._batch._reshapes import grow_sizes, measure, name_squeezed_axes, reshape
from onnxbind.editing._batch._scope import BY_VALUES, CannotBatch, RowScope
from onnxbind.editing._batch._stacking import broadcast_over_rows, index_before_rows, leader_of, run_by_row
from onnxbind.graphs import (
    attribute,
    is_op,
    remove_named,
    sized_by_values,
    sizing_operands,
    subgraphs,
    used_names,
)

_DRAWING_ANEW = ("RandomNormal", "RandomUniform")
_DRAWING = (*_DRAWING_ANEW, "RandomNormalLike", "RandomUniformLike", "Bernoulli", "Multinomial")


def rewrite_nodes(scope: RowScope) -> None:
    nodes = scope.trace.graph.node
    regions: dict[int, Region] = {}  # For the place of each node that is in one.
    with scope.building():
        for place, node in enumerate(nodes):
            if place not in regions:
                regions |= _rewrite_or_defer(scope, place, copy.deepcopy(node))
            region = regions.get(place)
            if region is not None and place == region.places[-1] and region.makes:
                run_by_row(scope, [nodes[each] for each in region.places], region.makes)


def _rewrite_or_defer(scope: RowScope, place: int, node: NodeProto) -> dict[int, Region]:
    """A region waits for its last node, as only then is all that it reads there."""
    try:
        _rewrite(scope, place, node)
    except CannotBatch:
        region = region_from(scope.trace, place, scope.batched) if scope.traced == 1 else None
        if region is None:
            raise
        return dict.fromkeys(region.places, region)
    return {}


def _rewrite(scope: RowScope, place: int, node: NodeProto) -> None:
    if is_op(node, *_DRAWING):
        _draw_for_each_row(scope, node)
    if not any(name in scope.batched for name in _data_of(node)):
        scope.build.nodes.append(node)
    elif any(subgraphs(node)):
        if not BodyRewriter(scope, place, node, rewrite_nodes).run():
            _require_steady_bodies(scope, node)
            run_by_row(scope, [node], list(filter(None, node.output)))
    elif any(name in scope.batched for name in sizing_operands(node)):
        raise CannotBatch(node, BY_VALUES)
    elif is_op(node, "Shape", "Size"):
        measure(scope, node)
    elif not (reshape(scope, node) or _pass_through(scope, node)):
        run_by_row(scope, [node], list(filter(None, node.output)))


def _require_steady_bodies(scope: RowScope, node: NodeProto) -> None:
    for body in subgraphs(node):
        sized = sized_by_values(body, [*scope.batched, *(value.name for value in body.input)])
        if not sized.isdisjoint(value.name for value in body.output):
            raise CannotBatch(node, BY_VALUES)


def _data_of(node: NodeProto) -> list[str]:
    """What a node reads, but for a value of which it takes only the element type or the number of items."""
    if is_op(node, "SequenceLength"):
        return []
    return node.input[:1] if is_op(node, "CastLike") else used_names(node)


def _draw_for_each_row(scope: RowScope, node: NodeProto) -> None:
    """Noise that is drawn once would be the same in every row."""
    if is_op(node, *_DRAWING_ANEW):
        shape = tuple(attribute(node, "shape"))
        remove_named(node.attribute, ["shape"])
        node.op_type += "Like"
        node.input.append(scope.build.constant(np.zeros(shape), np.float32))
        scope.shapes[node.input[0]] = shape
    shape = scope.shapes[node.input[0]]
    if node.input[0] not in scope.batched and (shape or (1,))[0] % scope.traced == 0:
        node.input[0] = scope.mover.repeated(node.input[0], shape, 0).name
        scope.shapes[node.input[0]] = shape
        scope.define(node.input[0], 0)


def _pass_through(scope: RowScope, node: NodeProto) -> bool:
    name_squeezed_axes(scope, node)
    data = {name for name in _data_of(node) if name in scope.batched}
    batched = {position: scope.batched[name] for position, name in enumerate(node.input) if name in data}
    site = Site(node, scope.shapes, scope.trace.values, scope.build.opset)
    lanes = Lanes(site, batched, scope.traced)
    leader = leader_of(batched.values())
    lane = lanes.where_it_lies()
    is_astray = leader.is_astray
    if lane is None:
        scope.require_one_row(node)
        if broadcast_over_rows(scope, site, batched):
            return True
        lane = lanes.nearest()
        is_astray = is_astray or leader.has_own_axis
    if lane is None:
        return index_before_rows(scope, node, batched)
    _take(scope, node, lane, is_astray=is_astray and not lanes.define_the_batch)
    return True


def _take(scope: RowScope, node: NodeProto, lane: Lane, *, is_astray: bool) -> None:
    for position, axis in lane.inputs.items():
        node.input[position] = scope.placed(node, node.input[position], axis, lane.outer).name
    grow_sizes(scope, node, lane.outputs[0])
    scope.build.nodes.append(node)
    for name, axis in zip(node.output, lane.outputs, strict=False):
        if name:
            scope.define(name, axis, lane.outer, is_astray=is_astray)
