"""One row of a batch in two calls: does its result differ, and at which node does that begin?"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from onnxbind.auditing._agreement import OTHER_SHAPES, SAME_SHAPES, agree, tensors_of
from onnxbind.auditing._subject import Subject
from onnxbind.graphs import GraphIndex, sorted_nodes, used_names
from onnxbind.workers import Values

# The second row has a row on each side, for a sum that runs either way, and moves when four are reversed.
WATCHED = 1


class Batch(NamedTuple):
    """The feeds or the results of a call of `rows` rows, with the place of the watched one."""

    values: Values
    rows: int
    place: int = WATCHED


class Rows:
    """Knows the batch axes of each result, from calls with two numbers of rows."""

    def __init__(self, many: Batch, few: Batch) -> None:
        self._many = many
        self._arrays = tensors_of(many.values)
        self._axes: dict[str, list[int]] = {}
        self.resized: dict[str, list[int]] = {}  # Every axis that changes with the batch.
        for name, smaller in tensors_of(few.values).items():
            array = self._arrays.get(name)
            if array is None or array.ndim != smaller.ndim:
                continue
            pairs = list(enumerate(zip(array.shape, smaller.shape, strict=True)))
            self.resized[name] = [axis for axis, (size, other) in pairs if size != other]
            axes = [axis for axis, sizes in pairs if sizes == (many.rows, few.rows)]
            if axes:
                self._axes[name] = axes

    def differing(self, other: Batch) -> list[str]:
        """The results whose watched row is another in `other`. A row of another shape is only padded."""
        tolerance = SAME_SHAPES if other.rows == self._many.rows else OTHER_SHAPES
        names = []
        for name, array in tensors_of(other.values).items():
            row = self._row(name, array, other)
            if row is None:
                continue
            first = self._row(name, self._arrays[name], self._many)
            if row.shape == first.shape and not agree(first, row, tolerance):
                names.append(name)
        return names

    def unsteady(self, again: Batch) -> set[str]:
        """The results that differ anywhere when the first call is made `again`."""
        arrays = tensors_of(again.values)
        steady = [
            name
            for name in arrays
            if name in self._arrays and agree(self._arrays[name], arrays[name], SAME_SHAPES)
        ]
        return self._arrays.keys() - steady

    def _row(self, name: str, array: Any, batch: Batch) -> Any:
        if name not in self._axes or array.ndim != self._arrays[name].ndim:
            return None
        for axis in self._axes[name]:
            if array.shape[axis] != batch.rows:
                return None
            array = array.take([batch.place], axis)
        return array

    def spoiled(self, other: Batch) -> Iterator[str]:
        """The results with no batch axis that differ in `other`: a mean of the rows, or a merged axis."""
        for name, array in tensors_of(other.values).items():
            first = self._arrays.get(name)
            if name in self._axes or first is None or agree(first, array, SAME_SHAPES):
                continue
            if not any(
                self._agree_in_blocks(first, array, other, axis) for axis in self.resized.get(name, ())
            ):
                yield name

    def _agree_in_blocks(self, first: Any, array: Any, other: Batch, axis: int) -> bool:
        """For an axis that merges the batch with another, whichever of the two comes first."""
        if first.shape[axis] % self._many.rows or array.shape[axis] % other.rows:
            return False
        pairs = zip(_blocks(first, axis, self._many), _blocks(array, axis, other), strict=True)
        return any(agree(*pair, SAME_SHAPES) for pair in pairs)


def _blocks(array: Any, axis: int, batch: Batch) -> tuple[Any, Any]:
    places = np.arange(array.shape[axis])
    block = np.split(places, batch.rows)[batch.place]
    return array.take(block, axis), array.take(places[batch.place :: batch.rows], axis)


def inner_values(subject: Subject, model: ModelProto, calls: list[Batch]) -> list[Batch]:
    """Every value of the main graph that depends on an input, in each of `calls`."""
    exposed = ModelProto()
    exposed.CopyFrom(model)
    reached = set(calls[0].values)
    outputs = {value.name for value in model.graph.output}
    for node in sorted_nodes(model.graph):
        if not reached.isdisjoint(used_names(node)):
            reached.update(node.output)
            for name in set(node.output) - outputs - {""}:
                exposed.graph.output.add(name=name)
    with subject.replaced_by(exposed):
        return [call._replace(values=subject.run(call.values).outputs) for call in calls]


def mixing_node(model: ModelProto, output: str, many: Batch, few: Batch, other: Batch) -> NodeProto | None:
    """The node that first takes from other rows, given the `inner_values` of three calls."""
    rows = Rows(many, few)
    differing = set(rows.differing(other))
    index = GraphIndex(model.graph)
    _, needed = index.dependencies([output])
    differing &= needed
    node = next((node for node in sorted_nodes(model.graph) if differing.intersection(node.output)), None)
    # The row changes where a mean is taken from it, but the fault lies where the mean was made.
    spoiled = set(rows.spoiled(other))
    while node is not None:
        sources = [name for name in used_names(node) if name in spoiled and name in index.places]
        if not sources:
            break
        node = index.producer(sources[0])
    return node
