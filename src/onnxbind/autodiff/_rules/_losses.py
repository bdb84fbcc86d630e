"""The two losses that ONNX defines."""

import attrs

from onnxbind.autodiff._graph import INT64, Builder, Gradients, Node, Value, rule
from onnxbind.autodiff._rules._activations import log_softmax_gradient
from onnxbind.autodiff._rules._indexing import gather_gradient


@attrs.frozen
class _Samples:
    """The labels of a loss, with ignored ones made valid, and how much each counts in the result."""

    labels: Value
    counted: Value | None
    weights: Value | None
    divisor: Value | None

    @classmethod
    def of(cls, node: Node, labels: Value, class_weights: Value | None, like: Value) -> "_Samples":
        op = like.op
        labels, counted = labels.cast(INT64), None
        if (ignored := node.attr("ignore_index")) is not None:
            valid = op.Not(op.Equal(labels, ignored))
            labels, counted = labels.masked(valid), valid.cast_like(like)
        weights = counted
        if class_weights is not None:
            weights = op.Gather(class_weights, labels) * (counted or 1)
        divisor = None
        if node.attr("reduction", "mean") == "mean":
            if weights is None:
                divisor = op.Size(labels).cast_like(like)
            else:  # A batch whose labels are all ignored teaches nothing, rather than NaN.
                total = op.ReduceSum(weights, keepdims=0)
                divisor = total + op.Equal(total, 0).cast_like(like)
        return cls(labels, counted, weights, divisor)

    def cotangent(self, d_loss: Value) -> Value:
        """Of each sample's unweighted loss, with an axis for the classes unless it is one number for all."""
        each = d_loss / (self.divisor or 1) * (self.weights or 1)
        return each if each.shape == () else each.unsqueeze(1)

    def add_at_labels(self, base: Value, amounts: Value) -> Value:
        at = self.labels.unsqueeze(1)
        return base.op.ScatterElements(base, at, amounts.expand_like(at), axis=1, reduction="add")

    def class_weights_gradient(
        self, d_loss: Value, loss: Value, log_probabilities: Value, like: Value
    ) -> Value:
        each = -like.op.GatherElements(log_probabilities, self.labels.unsqueeze(1), axis=1).squeeze(1)
        slope = each if self.divisor is None else (each - loss) / self.divisor
        return gather_gradient(d_loss * slope * (self.counted or 1), self.labels, like, 0)


def cross_entropy_gradient(
    node: Node, d_loss: Value, log_probabilities: Value, labels: Value, class_weights: Value | None
) -> Value:
    """Of the scores of a SoftmaxCrossEntropyLoss with the attributes of `node`."""
    samples = _Samples.of(node, labels, class_weights, d_loss)
    each = samples.cotangent(d_loss)
    return samples.add_at_labels(d_loss.op.Exp(log_probabilities) * each, -each)


@rule("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    op: Builder, node: Node, d_loss: Value | None, d_log: Value | None = None
) -> Gradients:
    scores, labels, weights = node[0], node[1], node.get(2)
    log_probabilities = op.widen(op.output(node, 1))
    log_probabilities = op.alias(log_probabilities, scores.type)
    through_log = d_log and log_softmax_gradient(d_log, log_probabilities, [1])
    if d_loss is None:
        return [through_log]
    d_scores = cross_entropy_gradient(node, d_loss, log_probabilities, labels, weights) + (through_log or 0)
    samples = _Samples.of(node, labels, weights, d_loss)
    d_weights = weights and samples.class_weights_gradient(d_loss, node.result, log_probabilities, weights)
    return d_scores, None, d_weights


@rule("NegativeLogLikelihoodLoss")
def negative_log_likelihood(op: Builder, node: Node, d_loss: Value) -> Gradients:
    x, labels, weights = node[0], node[1], node.get(2)
    samples = _Samples.of(node, labels, weights, d_loss)
    dx = samples.add_at_labels(x.full_like(0), -samples.cotangent(d_loss))
    return dx, None, weights and samples.class_weights_gradient(d_loss, node.result, x, weights)
