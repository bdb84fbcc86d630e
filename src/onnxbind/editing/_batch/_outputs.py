"""Putting the rows of each output where a caller looks for them, and declaring that."""

from collections.abc import Mapping

from onnxbind.editing._batch._axes import FreedBatch
from onnxbind.editing._batch._moves import Batched
from onnxbind.editing._batch._scope import RowScope
from onnxbind.editing._declaring import Types
from onnxbind.graphs import GraphIndex
from onnxbind.typeinfo import BY_CODE, Dim, TensorInfo, TypeInfo
from onnxbind.workers import dims_of, with_dims


def placed_outputs(scope: RowScope, batch: FreedBatch) -> dict[str, Batched]:
    """The value for each output that is not the same for any number of rows."""
    index = GraphIndex(scope.trace.graph)
    found = {value.name: _placed(scope, index, batch, value.name) for value in scope.trace.graph.output}
    return {name: value for name, value in found.items() if value is not None}


def gains_an_axis(scope: RowScope, name: str, result: Batched) -> bool:
    return len(result.row) > len(scope.shapes.get(name, result.row))


def output_types(
    scope: RowScope, batch: FreedBatch, results: Mapping[str, Batched], declared: Types
) -> Types:
    types = {}
    for name, result in results.items():
        info = declared[name]
        if not scope.trace.is_container(name):
            dims = list(dims_of(info))
            if gains_an_axis(scope, name, result):
                dims.insert(0, 1)
            if scope.mover.is_static:
                dims = list(result.row)
            elif len(dims) != len(result.row):
                dims = [None] * len(result.row)
            info = TensorInfo(BY_CODE[scope.trace.types[name].tensor_type.elem_type], dims)
        types[name] = _with_rows(info, result, batch.name)
    return types


def _placed(scope: RowScope, index: GraphIndex, batch: FreedBatch, name: str) -> Batched | None:
    node = index.producer(name)
    value = scope.batched.get(name)
    if node is None or scope.trace.is_container(name):
        return value
    own_axes = [axis for axis, size in enumerate(scope.shapes[name]) if size == scope.traced]
    if batch.outputs.get(name) in own_axes:
        return scope.placed(node, name, batch.outputs[name])
    if value is None:
        _, sources = index.dependencies([name])
        is_shaped_like_a_row = 0 in own_axes and not sources.isdisjoint(batch.inputs)  # As by a zeros_like.
        return scope.placed(node, name, 0) if is_shaped_like_a_row else None
    axis = _usual_axis(scope, batch, value)
    return scope.mover.stacked(value) if axis is None else scope.placed(node, name, axis)


def _usual_axis(scope: RowScope, batch: FreedBatch, value: Batched) -> int | None:
    """None where the model removed the axis of the batch, as a squeeze does, so that a new one is needed."""
    for name in batch.inputs:
        given = scope.batched[name]
        # A state comes back as it was given, though more of its axes may have the size 1.
        if given.axis and given.row == value.row and (value.is_astray or given.offset == value.offset):
            return given.axis
    if value.is_astray and value.row[:1] == (1,):
        return 0
    if value.has_own_axis:
        return value.axis
    return None if value.is_astray or not value.row else 0


def _with_rows(info: TypeInfo | None, result: Batched, name: str | None) -> TypeInfo | None:
    def grown(axis: int, dim: Dim) -> Dim:
        if axis != result.axis:
            return dim
        if result.has_own_axis:
            return name
        is_known = dim == result.row[axis] and name is not None and name.isidentifier()
        return f"{dim}*{name}" if is_known else None

    return with_dims(info, grown)
