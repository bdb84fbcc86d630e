"""One row of a batch in two calls: does its result differ, and at which node does that begin?"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from onnxbind.auditing._agreement import OTHER_SHAPES, SAME_SHAPES, agree, tensors_of
from onnxbind.auditing._subject import Subject
from onnxbind.graphs import GraphIndex, computed_from, sorted_nodes, used_names
from onnxbind.workers import Values

# The second row has a row on each side, for a sum that runs either way, and moves when four are reversed.
WATCHED = 1


class BatchAxis(NamedTuple):
    """The feeds or the results of a call of `rows` rows, with the place of the watched one."""

    values: Values
    rows: int
    place: int = WATCHED


class Rows:
    """Knows the batch axes of each result of `many`: those that keep their ratio to the rows in `others`.

    Such an axis may merge the batch with another, and either of the two may come first.
    """

    def __init__(self, many: BatchAxis, others: Iterable[BatchAxis]) -> None:
        self._many = many
        self._arrays = tensors_of(many.values)
        self._axes = {name: list(range(array.ndim)) for name, array in self._arrays.items()}
        for other in others:
            arrays = tensors_of(other.values)
            for name in self._axes:
                self._axes[name] = self._axes_in(name, arrays.get(name), other.rows)

    def _axes_in(self, name: str, array: Any, rows: int) -> list[int]:
        first = self._arrays[name]
        if array is None or array.ndim != first.ndim:
            return []
        whole = [axis for axis in self._axes[name] if first.shape[axis] % self._many.rows == 0]
        return [axis for axis in whole if first.shape[axis] // self._many.rows * rows == array.shape[axis]]

    def differing(self, other: BatchAxis) -> list[str]:
        """The results whose watched row is another in `other`. A row of another shape is only padded."""
        tolerance = SAME_SHAPES if other.rows == self._many.rows else OTHER_SHAPES
        names = []
        for name, array in tensors_of(other.values).items():
            axes = self._axes.get(name)
            if not axes or self._axes_in(name, array, other.rows) != axes:
                continue
            firsts = _watched(self._arrays[name], axes, self._many)
            pairs = list(zip(firsts, _watched(array, axes, other), strict=True))
            if all(first.shape == row.shape and not agree(first, row, tolerance) for first, row in pairs):
                names.append(name)
        return names

    def changed(self, other: BatchAxis) -> set[str]:
        """The results that differ anywhere in `other`."""
        arrays = tensors_of(other.values)
        same = [
            name
            for name in arrays.keys() & self._arrays
            if agree(self._arrays[name], arrays[name], SAME_SHAPES)
        ]
        return self._arrays.keys() - same

    def has_rows(self, name: str) -> bool:
        return bool(self._axes[name])


def _watched(array: Any, axes: list[int], batch: BatchAxis) -> tuple[Any, Any]:
    """The watched row if the batch comes first in a merged axis, and if it comes last."""
    block = array
    strided = array
    for axis in axes:
        places = np.arange(array.shape[axis])
        block = block.take(np.split(places, batch.rows)[batch.place], axis)
        strided = strided.take(places[batch.place :: batch.rows], axis)
    return block, strided


def inner_values(subject: Subject, model: ModelProto, calls: list[BatchAxis]) -> list[BatchAxis]:
    """Every value of the main graph that depends on an input, in each of `calls`."""
    exposed = ModelProto()
    exposed.CopyFrom(model)
    inputs = calls[0].values.keys()
    outputs = {value.name for value in model.graph.output}
    for name in sorted(computed_from(model.graph, inputs) - inputs - outputs):
        exposed.graph.output.add(name=name)
    with subject.replaced_by(exposed):
        return [call._replace(values=subject.run(call.values).outputs) for call in calls]


def mixing_node(
    model: ModelProto, output: str, many: BatchAxis, few: BatchAxis, other: BatchAxis
) -> NodeProto | None:
    """The node that first takes from other rows, given the `inner_values` of three calls."""
    rows = Rows(many, [few])
    differing = set(rows.differing(other))
    index = GraphIndex(model.graph)
    _, needed = index.dependencies([output])
    differing &= needed
    node = next((node for node in sorted_nodes(model.graph) if differing.intersection(node.output)), None)
    # The row changes where a mean is taken from it, but the fault lies where the mean was made.
    spoiled = {name for name in rows.changed(other) if not rows.has_rows(name)}
    while node is not None:
        sources = [name for name in used_names(node) if name in spoiled]
        if not sources:
            break
        node = index.producer(sources[0])
    return node
