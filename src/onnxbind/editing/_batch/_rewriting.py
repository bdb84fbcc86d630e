"""Rewriting a whole model for any number of rows, and giving its outputs an axis for them."""

from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from onnx import GraphProto, ModelProto, ValueInfoProto
from onnx.inliner import inline_local_functions

from onnxbind.editing._batch._axes import Batch
from onnxbind.editing._batch._moves import Batched, Mover, RowCount
from onnxbind.editing._batch._nodes import rewrite_nodes
from onnxbind.editing._batch._scope import Remarks, Scope
from onnxbind.editing._batch._trace import Runner, Trace
from onnxbind.graphs import (
    GraphIndex,
    NodeBuilder,
    annotate_types,
    declared_dims,
    forget_inner_sizes,
    graphs_of,
    initializer_names,
    remove_named,
    remove_unused_nodes,
    rename_values,
    replace_all,
    set_dim,
    sized_by_values,
    sorted_nodes,
)
from onnxbind.typeinfo import Dim
from onnxbind.workers import Values

_OLDEST_OPSET = 9  # For a model that has only classical operators, and now needs a standard one.


class RowAxis(NamedTuple):
    """The axis along which an output joins its rows. It `is_new` if one row's output does not have it."""

    axis: int
    is_new: bool = False


class Rewritten(NamedTuple):
    """`outputs` has the axis of each output that is not the same for all rows."""

    model: ModelProto
    outputs: Mapping[str, RowAxis]
    remarks: Remarks


def rewritten(source: ModelProto, batch: Batch, call: Values, run: Runner) -> Rewritten:
    """A new model that takes the batch. `call` is one that `source` takes. Raises `Obstacle`."""
    model = _prepared(source)
    graph = model.graph
    trace = Trace(_typed(model), call, run)
    if not NodeBuilder(model, "").opset:
        model.opset_import.add(domain="", version=_OLDEST_OPSET)
    build = NodeBuilder(model, "batch")
    rows = RowCount(build, *next(iter(batch.inputs.items())), batch.traced)
    mover = Mover(build, rows, is_static=_is_static(graph, batch))
    scope = Scope(trace, mover, ChainMap(), Remarks())
    for name, axis in batch.inputs.items():
        scope.define(name, axis)
    rewrite_nodes(scope)
    index = GraphIndex(trace.graph)
    axes = {}
    names = {}
    with scope.building():
        for value in graph.output:
            result = _result(scope, index, batch, value.name)
            if result is not None:
                axes[value.name] = RowAxis(result.axis, is_new=_gains_an_axis(scope, value.name, result))
                names[value.name] = result.name
                _declare(value, scope, batch.name, result)
    needed_before = remove_unused_nodes(graph)
    replace_all(graph.node, [*rows.nodes, *scope.nodes])
    for value in graph.output:
        value.name = names.get(value.name, value.name)
    rename_values(graph, {moved: name for name, moved in names.items() if moved != name})
    _remove_unused(graph, needed_before)
    batch.declare_inputs(graph)
    return Rewritten(model, axes, scope.remarks)


def _prepared(source: ModelProto) -> ModelProto:
    """A copy whose nodes are all in its graphs, in an order that they can run in."""
    model = ModelProto()
    model.CopyFrom(inline_local_functions(source) if source.functions else source)
    forget_inner_sizes(model.graph)
    for graph in graphs_of(model.graph):
        replace_all(graph.node, sorted_nodes(graph))
    return model


def _typed(model: ModelProto) -> ModelProto:
    """A copy that records the types of its values, and no size that may be untrue."""
    typed = ModelProto()
    typed.CopyFrom(model)
    annotate_types(typed)
    for graph in graphs_of(typed.graph):
        for value in (*graph.value_info, *graph.output):
            for dim in declared_dims(value.type):
                dim.Clear()
    return typed


def _is_static(graph: GraphProto, batch: Batch) -> bool:
    """Whether every call has the shapes of the traced one, but for its rows."""
    weights = initializer_names(graph)
    given = {value.name: value.type for value in graph.input if value.name not in weights}
    if not all(each.tensor_type.HasField("shape") for each in given.values()):
        return False
    is_fixed = all(dim.HasField("dim_value") for each in given.values() for dim in declared_dims(each))
    return is_fixed and not sized_by_values(graph, given.keys() - batch.inputs.keys())


def _result(scope: Scope, index: GraphIndex, batch: Batch, name: str) -> Batched | None:
    """An output with its rows where a caller looks for them. None if it has nothing to do with them."""
    node = index.producer(name)
    value = scope.batched.get(name)
    if node is None or scope.trace.is_container(name):
        return value
    shape = scope.trace.shapes[name]
    axis = batch.outputs.get(name)
    if axis is not None and shape[axis : axis + 1] != (batch.traced,):
        axis = None
    if value is None:
        follows_a_shape = not index.dependencies([name])[1].isdisjoint(batch.inputs)
        if axis is None and not (follows_a_shape and shape[:1] == (batch.traced,)):
            return None
        return scope.placed(node, name, axis or 0)
    if axis is None:
        axis = _usual_axis(scope, batch, value)
    if axis is None:
        return scope.mover.stacked(value)
    return scope.placed(node, name, axis)


def _usual_axis(scope: Scope, batch: Batch, value: Batched) -> int | None:
    """None where the model removed the axis of the batch, as a squeeze does, so that a new one is needed."""
    for name in batch.inputs:
        given = scope.batched[name]
        # A state comes back as it was given, though more of its axes may have the size 1.
        if given.axis and given.row == value.row and (value.is_astray or given.offset == value.offset):
            return given.axis
    if value.has_own_axis and not (value.is_astray and value.row[0] == 1):
        return value.axis
    if not value.row or (value.is_astray and value.row[0] != 1):
        return None
    return 0


def _gains_an_axis(scope: Scope, name: str, result: Batched) -> bool:
    return len(result.row) > len(scope.trace.shapes.get(name, result.row))


def _declare(value: ValueInfoProto, scope: Scope, name: str | None, result: Batched) -> None:
    dims: list[Dim] = [_dim(dim.dim_value, dim.dim_param) for dim in declared_dims(value.type)]
    if _gains_an_axis(scope, value.name, result):
        dims.insert(0, 1)
    is_tensor = value.type.HasField("tensor_type")
    if len(dims) != len(result.row) and not is_tensor:
        return
    if scope.mover.is_static and is_tensor:
        dims = list(result.row)
    elif len(dims) != len(result.row):
        dims = [None] * len(result.row)
    size = result.row[result.axis]
    is_known = isinstance(dims[result.axis], int) and name is not None and name.isidentifier()
    dims[result.axis] = name if size == 1 else None
    if size > 1 and is_known:
        dims[result.axis] = f"{size}*{name}"
    if is_tensor and len(value.type.tensor_type.shape.dim) != len(dims):
        shape = value.type.tensor_type.shape
        replace_all(shape.dim, [shape.Dimension() for _ in dims])
    for declared, dim in zip(declared_dims(value.type), dims, strict=True):
        set_dim(declared, dim)


def _dim(size: int, name: str) -> Dim:
    return name or size or None


def _remove_unused(graph: GraphProto, needed_before: set[str]) -> None:
    """The constants that held the traced size go. One that a call may override stays."""
    unused = needed_before - remove_unused_nodes(graph) - {value.name for value in graph.input}
    remove_named(graph.initializer, unused)
