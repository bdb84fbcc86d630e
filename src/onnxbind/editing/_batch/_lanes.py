"""Choosing the axis in which a batch passes through a node."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from onnxbind.editing._batch._labels import BROADCASTING, Labelling, Site, labelling
from onnxbind.editing._batch._moves import Batched

_TAKE_ONE_FOR_ALL = BROADCASTING | {
    "MatMul",
    "MatMulInteger",
    "Gemm",
    "FusedGemm",
    "QLinearAdd",
    "QLinearMul",
}


class Lane(NamedTuple):
    """The axis in each operand that must hold the rows, by position, and the axis in each output.

    `outer` is where the rows lie within those axes. An operand that is broadcast along them is left out.
    """

    inputs: Mapping[int, int]
    outputs: list[int]
    outer: int = 1


class Lanes:
    """The ways through a node. `batched` has its operands that hold rows, of which there were `traced`."""

    def __init__(self, site: Site, batched: Mapping[int, Batched], traced: int) -> None:
        self._site = site
        self._batched = batched
        self._traced = traced
        labels = labelling(site)
        self._all = [lane for label in labels.outputs[0] for lane in self._lane(labels, label)]
        self.define_the_batch = labels.defines_the_batch

    def where_it_lies(self) -> Lane | None:
        """A lane in which some operand has its rows already."""
        for position, value in sorted(self._batched.items(), key=lambda item: item[1].is_astray):
            for lane in self._all:
                if lane.inputs[position] == value.axis:
                    return lane._replace(outer=value.outer)
        return None

    def nearest(self) -> Lane | None:
        """The lane that takes the rows past the fewest elements, as a later Reshape expects them there."""
        position, value = next(iter(self._batched.items()))

        def entered(lane: Lane) -> Lane:
            axis = lane.inputs[position]
            return lane._replace(outer=value.row[axis] or 1) if axis < value.axis else lane

        def effort(lane: Lane) -> tuple[int, bool]:
            axis = lane.inputs[position]
            offset = math.prod(value.row[:axis]) * lane.outer
            return abs(offset - value.offset), value.row[axis] != 1

        return min(map(entered, self._all), key=effort, default=None)

    def _lane(self, labels: Labelling, label: Hashable) -> Iterator[Lane]:
        node, shapes, *_ = self._site
        if label is None or not all(label in each for each in labels.outputs):
            return
        axes = [list(each).index(label) for each in labels.outputs]
        axes += axes[-1:] * len(node.output)
        inputs = {
            position: list(each).index(label)
            for position, (name, each) in enumerate(zip(node.input, labels.inputs, strict=False))
            if label in each and (name in shapes or position in self._batched)
        }
        if not inputs.keys() >= self._batched.keys():
            return
        sizes = {shapes[name][axis] for name, axis in zip(node.output, axes, strict=False) if name in shapes}
        if node.op_type in _TAKE_ONE_FOR_ALL:
            inputs = {
                position: axis
                for position, axis in inputs.items()
                if position in self._batched or self._size(position, axis) != 1
            }
        if len(sizes | {self._size(position, axis) for position, axis in inputs.items()}) == 1:
            yield Lane(inputs, axes)

    def _size(self, position: int, axis: int) -> int:
        """As it was traced."""
        if position not in self._batched:
            return self._site.shapes[self._site.node.input[position]][axis]
        value = self._batched[position]
        return value.row[axis] * (self._traced if axis == value.axis else 1)
