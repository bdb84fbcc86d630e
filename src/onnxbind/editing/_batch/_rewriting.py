"""Rewriting a whole model for any number of rows."""

from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from onnx import GraphProto, ModelProto
from onnx.inliner import inline_local_functions

from onnxbind.editing._batch._axes import FreedBatch
from onnxbind.editing._batch._moves import Mover, RowCount
from onnxbind.editing._batch._nodes import rewrite_nodes
from onnxbind.editing._batch._outputs import gains_an_axis, output_types, placed_outputs
from onnxbind.editing._batch._scope import Remarks, RowScope
from onnxbind.editing._batch._trace import Runner, Trace, has_fixed_shape
from onnxbind.editing._declaring import declare_outputs
from onnxbind.graphs import (
    NodeBuilder,
    annotate_types,
    declared_dims,
    ensure_standard_opset,
    forget_inner_sizes,
    graphs_of,
    initializer_names,
    remove_named,
    remove_unused_nodes,
    rename_values,
    replace_all,
    sized_by_values,
    sorted_nodes,
)
from onnxbind.typeinfo import Signature
from onnxbind.workers import Values


class RowAxis(NamedTuple):
    """The axis along which an output joins its rows. It `is_new` if one row's output does not have it."""

    axis: int
    is_new: bool = False


class Rewritten(NamedTuple):
    """`outputs` has the axis of each output that is not the same for all rows."""

    model: ModelProto
    outputs: Mapping[str, RowAxis]
    remarks: Remarks


def rewritten(source: ModelProto, batch: FreedBatch, call: Values, run: Runner) -> Rewritten:
    """A new model that takes the batch. `call` is one that `source` takes. Raises `CannotBatch`."""
    model = _prepared(source)
    graph = model.graph
    trace = Trace(_typed(model), call, run)
    build = NodeBuilder(model, "batch")
    rows = RowCount(build, *next(iter(batch.inputs.items())), batch.traced)
    scope = RowScope(trace, Mover(build, rows, is_static=_is_static(graph, batch)), ChainMap(), Remarks())
    for name, axis in batch.inputs.items():
        scope.define(name, axis)
    rewrite_nodes(scope)
    with scope.building():
        results = placed_outputs(scope, batch)
    declare_outputs(model, output_types(scope, batch, results, Signature.from_model(model).outputs))
    axes = {
        name: RowAxis(each.axis, is_new=gains_an_axis(scope, name, each)) for name, each in results.items()
    }
    moved = {name: each.name for name, each in results.items() if each.name != name}
    needed_before = remove_unused_nodes(graph)
    replace_all(graph.node, [*rows.nodes, *scope.nodes])
    for value in graph.output:
        value.name = moved.get(value.name, value.name)
    rename_values(graph, {inner: name for name, inner in moved.items()})
    # The constants that held the traced size go. One that a call may override stays.
    unused = needed_before - remove_unused_nodes(graph) - {value.name for value in graph.input}
    remove_named(graph.initializer, unused)
    batch.declare_inputs(graph)
    return Rewritten(model, axes, scope.remarks)


def _prepared(source: ModelProto) -> ModelProto:
    """A copy whose nodes are all in its graphs, in an order that they can run in."""
    model = ModelProto()
    model.CopyFrom(inline_local_functions(source) if source.functions else source)
    ensure_standard_opset(model)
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


def _is_static(graph: GraphProto, batch: FreedBatch) -> bool:
    """Whether every call has the shapes of the traced one, but for its rows."""
    weights = initializer_names(graph)
    given = {value.name: value for value in graph.input if value.name not in weights}
    is_fixed = all(map(has_fixed_shape, given.values()))
    return is_fixed and not sized_by_values(graph, given.keys() - batch.inputs.keys())
