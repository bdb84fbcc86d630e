"""Checking a step's feeds, and explaining a failure that they caused."""

import re
import warnings
from collections.abc import Collection
from typing import Any

import attrs
from onnx import GraphProto, ModelProto

from onnxbind.errors import ExecutionError, Problem, SignatureWarning, ValidationError
from onnxbind.graphs._attributes import attribute
from onnxbind.training._builder import is_op, operand
from onnxbind.training._runners import Runner
from onnxbind.typeinfo import Signature
from onnxbind.values._validate import DimsMode, FeedChecker

_BAD_INDEX = re.compile("out of (data )?(range|bounds)", re.IGNORECASE)


class Feeder:
    """Stands between the caller and one graph. `signature` leaves out what the session handles itself."""

    def __init__(
        self,
        model: ModelProto,
        inputs: Collection[str],
        outputs: Collection[str],
        dims: DimsMode,
        strict: bool,
    ) -> None:
        whole, inputs, outputs = Signature.from_model(model), set(inputs), set(outputs)
        self.signature = attrs.evolve(
            whole,
            inputs={name: info for name, info in whole.inputs.items() if name not in inputs},
            outputs={name: info for name, info in whole.outputs.items() if name not in outputs},
            overridable={},
        )
        self._checker = FeedChecker(self.signature, dims=dims, strict=strict)
        self._labels = [label for label in _labels(model.graph) if label[0] in self.signature.inputs]

    def run(self, runner: Runner, feeds: object, target: int) -> dict[str, Any]:
        if isinstance(feeds, list | tuple) and len(feeds) == len(self.signature.inputs):
            feeds = dict(zip(self.signature.inputs, feeds, strict=True))  # The checker is quickest on a dict.
        values, _, findings = self._checker.check(feeds)
        for name, ignored in self._labels:
            # The runtime would count a negative label back from the last class, and train on that.
            labels = values[name]
            if labels.min(initial=0) < 0 and (wrong := labels[(labels < 0) & (labels != ignored)]).size:
                note = "to leave samples out, generate the artifacts with ignore_index"
                raise ValidationError(Problem(name, "class numbers from 0", str(wrong[0]), note))
        if findings:
            risk = "gradient graphs rely on dimensions of one name being equal"
            warnings.warn(SignatureWarning(f"{ValidationError(findings)}; {risk}"), stacklevel=3)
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


def _labels(graph: GraphProto) -> list[tuple[str, int | None]]:
    """The values that losses take as class numbers, each with the number that its loss ignores."""
    sources: dict[str, str] = {}
    for node in graph.node:
        if is_op(node, "Reshape") and node.output:
            sources[node.output[0]] = sources.get(operand(node, 0), operand(node, 0))
    return [
        (sources.get(operand(node, 1), operand(node, 1)), attribute(node, "ignore_index"))
        for node in graph.node
        if is_op(node, "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
    ]
