"""Each loss as nodes."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxbind.graphs import NodeBuilder

IGNORED_TOKEN = -100
_TEMPERATURE = 0.05  # The usual one for sentence embeddings.


class ClassScores(NamedTuple):
    """Scores with the classes along axis 1, the right class for each, and the label that does not count."""

    scores: str
    labels: str
    ignored: int | None = None

    def counted(self, op: NodeBuilder) -> str:
        return op("Not", op("Equal", self.labels, op.constant(-1 if self.ignored is None else self.ignored)))

    def correct(self, op: NodeBuilder) -> str:
        best = op("ArgMax", op("Cast", self.scores, to=TensorProto.FLOAT), axis=1, keepdims=0)
        return op("And", op("Equal", best, self.labels), self.counted(op))


def count(op: NodeBuilder, marks: str) -> str:
    return op("ReduceSum", op("Cast", marks, to=TensorProto.INT64), keepdims=0)


def _reduced(op: NodeBuilder, op_type: str, value: str, axis: int, keepdims: int = 0) -> str:
    if op.opset >= 18 or op_type == "ReduceSum":
        return op(op_type, value, op.constant([axis]), keepdims=keepdims)
    return op(op_type, value, axes=[axis], keepdims=keepdims)


def _number(op: NodeBuilder, number: float, like: str) -> str:
    return op("CastLike", op.constant(number, np.float64), like)


def _attributes(classes: ClassScores) -> dict[str, int]:
    return {} if classes.ignored is None else {"ignore_index": classes.ignored}


def cross_entropy(op: NodeBuilder, classes: ClassScores) -> str:
    return op("SoftmaxCrossEntropyLoss", classes.scores, classes.labels, **_attributes(classes))  # type: ignore[arg-type]


def smoothed_cross_entropy(op: NodeBuilder, classes: ClassScores, smoothing: float) -> str:
    """As PyTorch's, but 0 where no label counts."""
    scores, counted = op("Cast", classes.scores, to=TensorProto.FLOAT), classes.counted(op)
    total = op("SoftmaxCrossEntropyLoss", scores, classes.labels, reduction="sum", **_attributes(classes))  # type: ignore[arg-type]
    if smoothing:
        uniform = _reduced(op, "ReduceMean", op("LogSoftmax", scores, axis=1), 1)
        spread = op("ReduceSum", op("Mul", uniform, op("CastLike", counted, scores)), keepdims=0)
        kept = op("Mul", total, _number(op, 1 - smoothing, scores))
        total = op("Sub", kept, op("Mul", spread, _number(op, smoothing, scores)))
    return op("Div", total, op("CastLike", op("Max", count(op, counted), op.constant(1)), scores))


def soft_cross_entropy(op: NodeBuilder, scores: str, shares: str, smoothing: float) -> str:
    logarithms = op("LogSoftmax", scores, axis=1)
    each = _reduced(op, "ReduceSum", op("Mul", logarithms, shares), 1)
    if smoothing:
        spread = op("Mul", _reduced(op, "ReduceMean", logarithms, 1), _number(op, smoothing, scores))
        each = op("Add", op("Mul", each, _number(op, 1 - smoothing, scores)), spread)
    return op("Neg", op("ReduceMean", each, keepdims=0))


def mse(op: NodeBuilder, prediction: str, target: str, _: int) -> str:
    error = op("Sub", prediction, target)
    return op("ReduceMean", op("Mul", error, error), keepdims=0)


def l1(op: NodeBuilder, prediction: str, target: str, _: int) -> str:
    return op("ReduceMean", op("Abs", op("Sub", prediction, target)), keepdims=0)


def bce_with_logits(op: NodeBuilder, logits: str, target: str, element_type: int) -> str:
    # softplus(z) - y*z takes no logarithm of a sigmoid, which is 0 or 1 for large logits.
    if element_type in (TensorProto.FLOAT, TensorProto.FLOAT16):
        softplus = op("Softplus", logits)
    else:  # onnxruntime has no Softplus for double, and ONNX none for bfloat16 before opset 22.
        stacked = op("Unsqueeze", logits, op.constant([0]))
        zeros = op("CastLike", op("ConstantOfShape", op("Shape", stacked)), logits)
        softplus = _reduced(op, "ReduceLogSumExp", op("Concat", stacked, zeros, axis=0), 0)
    return op("ReduceMean", op("Sub", softplus, op("Mul", logits, target)), keepdims=0)


def as_rows(op: NodeBuilder, scores: str, axis: int, rank: int) -> str:
    """A matrix with a column for each class."""
    if axis != rank - 1:
        scores = op("Transpose", scores, perm=[*(each for each in range(rank) if each != axis), axis])
    return op("Flatten", scores, axis=-1)


def next_tokens(op: NodeBuilder, labels: str, ignored: int) -> str:
    """The labels move, and not the logits, which are far larger."""
    later = op("Slice", labels, op.constant([1]), op.constant([2**62]), op.constant([1]))
    return op("Pad", later, op.constant([0, 0, 0, 1]), op.constant(ignored))


def masked_mean(op: NodeBuilder, states: str, mask: str | None) -> str:
    """The mean of [batch, sequence, width] over the tokens that are not padding."""
    if mask is None:
        return _reduced(op, "ReduceMean", states, 1)
    weights = op("Unsqueeze", op("CastLike", mask, states), op.constant([2]))
    tokens = op("Max", _reduced(op, "ReduceSum", weights, 1), _number(op, 1, states))
    return op("Div", _reduced(op, "ReduceSum", op("Mul", states, weights), 1), tokens)


def pair_scores(op: NodeBuilder, embeddings: str) -> ClassScores:
    """Rows 0 and 1 are a pair, and so on. Each first one must pick its own among all the second ones."""
    squares = _reduced(op, "ReduceSum", op("Mul", embeddings, embeddings), 1, keepdims=1)
    units = op("Div", embeddings, op("Sqrt", op("Max", squares, _number(op, 1e-24, embeddings))))
    shape = op("Concat", op.constant([-1, 2]), op("Shape", units, start=1), axis=0)
    pairs = op("Reshape", units, shape, name="a batch must have an even number of rows, in pairs")
    first, second = (op("Gather", pairs, op.constant(side), axis=1) for side in (0, 1))
    scores = op("Div", op("MatMul", first, op("Transpose", second)), _number(op, _TEMPERATURE, units))
    size = op("Squeeze", op("Shape", scores, end=1))
    return ClassScores(scores, op("Range", op.constant(0), size, op.constant(1)))
