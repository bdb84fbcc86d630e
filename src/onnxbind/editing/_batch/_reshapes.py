"""The nodes that read a shape, or that are given one. It is here that a traced size is written down."""

import math

from onnx import NodeProto, helper

from onnxbind.editing._batch._moves import Batched
from onnxbind.editing._batch._scope import RowScope
from onnxbind.editing._batch._trace import Shape
from onnxbind.graphs import Moving, attribute, is_op, operand

_FIRST_WITH_AXES_AS_OPERAND = 13
_SIZES = {"Resize": 3, "AffineGrid": 1}  # The operand that holds the shape of the result.


def measure(scope: RowScope, node: NodeProto) -> None:
    """A Shape or a Size goes on giving what it gave with the traced rows."""
    value = scope.batched[node.input[0]]
    axes = range(len(value.row))[attribute(node, "start", 0) : attribute(node, "end")]
    sizes = scope.mover.traced_sizes(value, axes)
    if is_op(node, "Size"):
        scope.build("ReduceProd", sizes, keepdims=0, out=node.output[0])
    else:
        scope.build.nodes[-1].output[0] = node.output[0]


def reshape(scope: RowScope, node: NodeProto) -> bool:
    """Rewrite a Reshape or a Flatten, or a change of shape from or to a scalar. False for other nodes."""
    if not is_op(node, *Moving.RESHAPES):
        return False
    value = scope.batched[node.input[0]]
    shape = scope.shapes[node.output[0]]
    is_of_a_scalar = not value.row or not shape
    if not is_of_a_scalar and not is_op(node, "Reshape", "Flatten"):
        return False
    place = _place_after(scope, node, value, shape)
    if place is None:
        value = scope.placed(node, value.name, 0)
        place = _place_after(scope, node, value, shape) or (0, 1)
    result = scope.define(node.output[0], *place, is_astray=value.is_astray)
    if is_of_a_scalar or scope.mover.is_static:
        scope.mover.reshaped(value.name, result)
        scope.build.nodes[-1].name = node.name
        return True
    node.input[0] = value.name
    if is_op(node, "Reshape"):
        _grow_target(scope, node, value, result.axis)
    scope.build.nodes.append(node)
    return True


def grow_sizes(scope: RowScope, node: NodeProto, axis: int) -> None:
    """Let the operand that holds the shape of a result follow the rows, which are at `axis` there."""
    rank = len(scope.shapes.get(node.output[0], ()))
    if is_op(node, "Expand"):
        target = scope.trace.values[node.input[1]].tolist()
        place = axis - rank + len(target)
        if place >= 0 and target[place] != 1:
            node.input[1] = scope.mover.for_all_rows(node.input[1], place, len(target))
    elif node.op_type in _SIZES:
        sizes = operand(node, _SIZES[node.op_type])
        axes = [each % rank for each in attribute(node, "axes", range(rank))]
        if scope.shapes.get(sizes, (0,)) != (0,) and axis in axes:
            node.input[_SIZES[node.op_type]] = scope.mover.for_all_rows(sizes, axes.index(axis), len(axes))


def name_squeezed_axes(scope: RowScope, node: NodeProto) -> None:
    """Without axes, a Squeeze would remove the batch when it has one row, and keep it otherwise."""
    if not is_op(node, "Squeeze") or operand(node, 1) or attribute(node, "axes"):
        return
    axes = [axis for axis, size in enumerate(scope.shapes[node.input[0]]) if size == 1]
    del node.input[1:], node.attribute[:]
    if not axes:
        node.op_type = "Identity"
    elif scope.build.opset < _FIRST_WITH_AXES_AS_OPERAND:
        node.attribute.append(helper.make_attribute("axes", axes))
    else:
        node.input.append(scope.build.constant(axes))
        scope.trace.values[node.input[1]] = axes


def _place_after(scope: RowScope, node: NodeProto, value: Batched, shape: Shape) -> tuple[int, int] | None:
    """None if the rows have to be moved first. One call cannot tell where they are amid a free size."""
    place = _place_in(shape, value, scope.traced)
    if scope.mover.is_static:
        return place
    if is_op(node, "Flatten") and value.row:
        place = _flattened_place(value, attribute(node, "axis", 1))
    if place is None:
        return None
    axis, outer = place
    return place if outer in (1, shape[axis] // scope.traced) else None


def _place_in(shape: Shape, value: Batched, traced: int) -> tuple[int, int] | None:
    """Where a Reshape to the traced `shape` puts the rows. None if it tears them apart.

    Between two axes, the rows may go with either. Any choice is right, and a good one saves a later move.
    """
    places = []
    for axis, size in enumerate(shape):
        outer, rest = divmod(value.offset, math.prod(shape[:axis]) or 1)
        if outer and not rest and size % (outer * traced) == 0:
            places.append((axis, outer))

    def fitness(place: tuple[int, int]) -> tuple[bool, ...]:
        axis, outer = place
        is_own = shape[axis] == traced
        is_of_features = 0 < axis == len(shape) - 1
        return is_own, is_own and axis == value.axis, not is_of_features, outer == 1

    return max(places, key=fitness, default=None)


def _flattened_place(value: Batched, split: int) -> tuple[int, int]:
    before = len(value.row[:split])
    if value.axis < before:
        return 0, value.offset
    return 1, math.prod(value.row[before : value.axis]) * value.outer


def _grow_target(scope: RowScope, node: NodeProto, value: Batched, axis: int) -> None:
    """-1 takes up the rows by itself. 0 copies a size, which is right only if the rows keep their axis."""
    build = scope.build
    target = scope.trace.values[node.input[1]].tolist()
    if 0 in target and axis != value.axis and not attribute(node, "allowzero"):
        own = scope.mover.traced_sizes(value, range(len(value.row)))
        picks = [place if size else len(target) + place for place, size in enumerate(target)]
        node.input[1] = build("Gather", build("Concat", node.input[1], own, axis=0), build.constant(picks))
    if target[axis] != -1:
        node.input[1] = scope.mover.for_all_rows(node.input[1], axis, len(target))
