"""Which of the axes that an edit frees count rows.

The rows of a batch are independent, and the steps of a sequence are not. No graph that was traced at one
step shows which of the two an axis is, so the name that the user gives it decides, and else its place.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto

from onnxbind.graphs import declared_dims, set_dim
from onnxbind.typeinfo import Dim, Signature, TensorInfo, fixed_size, parse_expression

_OF_ROWS = re.compile(r"batch|^(b|n|bs|bsz|rows?)$", re.IGNORECASE)
_OF_STEPS = re.compile(r"seq|len|time|step|frame|token|past|cache|^[tsl]$", re.IGNORECASE)


class FreedBatch(NamedTuple):
    """A batch of any size, in the place of `traced` rows. `name` is None if it is left anonymous.

    `traced` is 0 if the model declared no size for it, though its graph may hold one.
    `inputs` gives its axis in each input that has it, and `outputs` in each for which the user chose one.
    """

    name: str | None
    traced: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    @property
    def may_be_a_set(self) -> bool:
        """Whether the model may be meant to work across the rows, as across the points of a cloud."""
        return self.traced > 1 and self.name is not None and not _OF_ROWS.search(self.name)

    def hold(self, graph: GraphProto) -> None:
        """Declare the traced size again."""
        self._declare(graph, {**self.outputs, **self.inputs}, self.traced)

    def declare_inputs(self, graph: GraphProto) -> None:
        self._declare(graph, self.inputs, self.name)

    def declare_only(self, graph: GraphProto) -> None:
        """For a graph that was not rewritten, and may or may not take the batch."""
        self._declare(graph, {**self.outputs, **self.inputs}, self.name)

    def _declare(self, graph: GraphProto, axes: Mapping[str, int], dim: Dim) -> None:
        for value in (*graph.input, *graph.output):
            if value.name in axes:
                set_dim(list(declared_dims(value.type))[axes[value.name]], dim)


class _Axis(NamedTuple):
    """`was` is its size before the edit, if it had one."""

    input: str
    place: int
    rank: int
    was: int | None


def batches_in(before: Signature, after: Signature, old_names: Mapping[str, str]) -> Iterator[FreedBatch]:
    """`old_names` has the name in `before` of each input that was renamed."""
    for name, axes in _free_axes(before, after, old_names):
        sizes = {axis.was for axis in axes if axis.was is not None}
        traced = max(sizes, default=0)
        if len(sizes) > 1 or 0 in sizes or not _may_count_rows(name or "", traced, axes):
            continue
        shapes = {output: _shape(info) for output, info in after.outputs.items()}
        chosen = {output: shape.index(name) for output, shape in shapes.items() if name and name in shape}
        yield FreedBatch(name, traced, {axis.input: axis.place for axis in axes}, chosen)


def _free_axes(
    before: Signature, after: Signature, old_names: Mapping[str, str]
) -> Iterator[tuple[str | None, list[_Axis]]]:
    """Each dimension that an input has at most once, and no arithmetic has. Anonymous first axes are one."""
    axes: dict[str | None, list[_Axis]] = {}
    for name, info in after.inputs.items():
        old = _shape(before.inputs[old_names.get(name, name)])
        for place, (was, dim) in enumerate(zip(old, _shape(info), strict=False)):
            is_freed_first = place == 0 and fixed_size(was) is not None
            if isinstance(dim, str) or (dim is None and is_freed_first):
                axes.setdefault(dim, []).append(_Axis(name, place, len(old), fixed_size(was)))
    expressions = {dim: expression for dim in axes if (expression := parse_expression(dim or ""))}
    in_arithmetic = {name for expression in expressions.values() for name in expression.names}
    for dim, found in axes.items():
        if dim not in {*expressions, *in_arithmetic} and len({axis.input for axis in found}) == len(found):
            yield dim, found


def _may_count_rows(name: str, traced: int, axes: list[_Axis]) -> bool:
    """A vector of several numbers is more often a signal than a batch of scalars."""
    if "batch" in name.lower():
        return True
    if traced > 1 and all(axis.rank == 1 for axis in axes):
        return False
    is_first = any(axis.place == 0 for axis in axes)
    return bool(_OF_ROWS.search(name)) or (is_first and not _OF_STEPS.search(name))


def _shape(info: object) -> tuple[Dim, ...]:
    return tuple(info.shape or ()) if isinstance(info, TensorInfo) else ()
