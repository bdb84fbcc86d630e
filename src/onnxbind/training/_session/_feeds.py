"""Checking a step's feeds, and explaining a failure that they caused."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np
from onnx import GraphProto, ModelProto

from onnxbind._util import warn
from onnxbind.errors import ExecutionError, Problem, SignatureWarning, ValidationError
from onnxbind.graphs import attribute, is_op, operand
from onnxbind.sessions import RepeatedRun
from onnxbind.training._convention import CLASS_LOSSES, Fill, GraphRoles
from onnxbind.training._flat import Array
from onnxbind.typeinfo import Signature, TensorInfo, TypeInfo
from onnxbind.values import DimsMode, FeedChecker

_BAD_INDEX = re.compile("out of (data )?(range|bounds)", re.IGNORECASE)


class Batch(NamedTuple):
    """Checked feeds, and the ways in which their sizes contradict the signature."""

    values: dict[str, Any]
    findings: list[Problem]


class Feeder:
    """Stands between the caller and one graph. `signature` leaves out what the session handles itself."""

    def __init__(
        self, model: ModelProto, roles: GraphRoles, hidden: Collection[str], dims: DimsMode, strict: bool
    ) -> None:
        whole = Signature.from_model(model)
        hidden, supplied = set(hidden), set(roles.inputs)
        self._fills = {name: fill for name, fill in roles.fills.items() if name in whole.inputs}
        self._tokens = roles.tokens
        self.signature = attrs.evolve(
            whole,
            inputs={
                name: info
                for name, info in whole.inputs.items()
                if name not in supplied and name not in self._fills
            },
            outputs={name: info for name, info in whole.outputs.items() if name not in hidden},
            overridable={name: whole.inputs[name] for name in self._fills},
        )
        self._checker = FeedChecker(self.signature, dims=dims, strict=strict)
        self._labels = [label for label in _labels(model.graph) if label[0] in self.signature.inputs]

    def check(self, feeds: object) -> Batch:
        """The values of a step, with those that it may leave out filled in."""
        if isinstance(feeds, list | tuple) and len(feeds) == len(self.signature.inputs):
            feeds = dict(zip(self.signature.inputs, feeds, strict=True))  # The checker is quickest on a dict.
        values, _, findings = self._checker.check(feeds)
        for name, ignored in self._labels:
            # The runtime would count a negative label back from the last class, and train on that.
            labels = values[name]
            if labels.min(initial=0) >= 0:
                continue
            wrong = labels[(labels < 0) & (labels != ignored)]
            if wrong.size:
                note = "to leave samples out, generate the artifacts with that ignore_index"
                raise ValidationError(Problem(name, "class numbers from 0", str(wrong[0]), note))
        if findings:
            risk = "gradient graphs rely on dimensions of one name being equal"
            warn(SignatureWarning(f"{ValidationError(findings)}; {risk}"))
        for name, fill in self._fills.items():
            if name not in values:
                values[name] = filled(fill, self.signature.overridable[name], values[self._tokens].shape)
        return Batch(values, findings)

    def run(self, runner: RepeatedRun, batch: Batch, target: int) -> dict[str, Any]:
        values, findings = batch
        try:
            return runner.run(values, target)
        except ExecutionError as error:
            notes = [f"The likely cause: {finding}" for finding in findings]
            if _BAD_INDEX.search(str(error)):
                notes += [
                    f"{name!r} goes up to {values[name].max(initial=0)}; are there that many classes?"
                    for name, _ in self._labels
                ]
            if not notes:
                raise
            raise ExecutionError("\n".join([str(error), *notes])) from error


def filled(fill: Fill, info: TypeInfo | None, tokens: tuple[int, ...]) -> Array:
    assert isinstance(info, TensorInfo)
    sizes = {"batch": tokens[0], "sequence": tokens[-1]}
    shape = [sizes[size] if isinstance(size, str) else size for size in fill.shape]
    array = np.zeros(shape, info.element_type.dtype)
    if fill.value == "ones":
        array.fill(1)
    elif fill.value == "positions":
        array[...] = np.arange(shape[-1])
    return array


def row_count(values: Iterable[Any]) -> int:
    """The length of a batch's last value with an axis, which is the label when there is one."""
    lengths = [len(value) for value in values if isinstance(value, np.ndarray) and value.ndim]
    return lengths[-1] if lengths else 1


def _labels(graph: GraphProto) -> list[tuple[str, int | None]]:
    """The values that losses take as class numbers, each with the number that its loss ignores."""
    sources: dict[str, str] = {}
    for node in graph.node:
        if is_op(node, "Reshape", "Slice", "Pad") and node.output:
            sources[node.output[0]] = sources.get(operand(node, 0), operand(node, 0))
    return [
        (sources.get(operand(node, 1), operand(node, 1)), attribute(node, "ignore_index"))
        for node in graph.node
        if is_op(node, *CLASS_LOSSES)
    ]
