"""The sum of a model's losses, the inputs that take its labels, and those that a step may leave out."""

from collections import Counter
from collections.abc import Mapping, Sequence

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import NodeBuilder, rename_values
from onnxbind.training._artifacts._choices import Choices
from onnxbind.training._artifacts._losses import _formulas as formulas
from onnxbind.training._artifacts._losses._formulas import ClassScores
from onnxbind.training._artifacts._losses._terms import Term, class_axis
from onnxbind.training._artifacts._view import GraphView
from onnxbind.training._convention import Fill
from onnxbind.typeinfo import TensorInfo, fixed_size, from_proto

_ELEMENTWISE = {"mse": formulas.mse, "l1": formulas.l1, "bce_with_logits": formulas.bce_with_logits}

_BY_TOKEN = {"mask": "ones", "positions": "positions", "segments": "zeros"}


@attrs.frozen
class Objective:
    """`counts` is empty where a session can tell them from the loss's own node."""

    loss: ValueInfoProto
    label_names: list[str]
    counts: dict[str, str]


def label_names(terms: Sequence[Term]) -> list[str]:
    """`labels` and `target`, each after its output's name if several losses take one."""
    takers = Counter(term.label_name for term in terms)
    names = [t.label_name if takers[t.label_name] == 1 else f"{t.output}_{t.label_name}" for t in terms]
    return [name if term.label_name and name else "" for name, term in zip(names, terms, strict=True)]


def free_label_names(model: ModelProto, terms: Sequence[Term]) -> dict[str, str]:
    """Rename the inner values that have the name of a label. Maps their old names to the new ones."""
    op, renamed = NodeBuilder(model, "loss"), {}
    for term, name in zip(terms, label_names(terms), strict=True):
        if name and any(value.name == name for value in [*model.graph.input, *model.graph.output]):
            note = (
                f"the {term.kind} loss needs that name; rename it, or use loss=None if the model has a loss"
            )
            raise ValidationError(Problem("model", f"no input, output or parameter {name!r}", "one", note))
        if name and op.is_taken(name):
            renamed[name] = op.fresh(name)
    if renamed:
        rename_values(model.graph, renamed)
    return renamed


def append_loss(
    model: ModelProto, terms: Sequence[Term], declared: Mapping[str, ValueInfoProto], choices: Choices
) -> Objective:
    """Add the nodes and the label inputs to `model`. `declared` describes each term's source."""
    first = declared[terms[0].source]
    info = _floating(first)
    if terms[0].kind is None:
        if any(isinstance(size, int) and size > 1 for size in info.shape or ()):
            note = "with loss=None this output is the loss; reduce it, or name a loss"
            raise ValidationError(Problem(f"output {first.name!r}", "one element", str(info), note))
        return Objective(first, [], {})
    names = label_names(terms)
    maker = _Maker(GraphView(model), choices, is_alone=len(terms) == 1 and terms[0].weight == 1)
    op = maker.op
    losses = [maker.loss(term, declared[term.source], name) for term, name in zip(terms, names, strict=True)]
    is_widened = terms[0].kind in ("causal_lm", "contrastive") or choices.label_smoothing
    code = info.element_type.code if maker.is_alone and not is_widened else TensorProto.FLOAT
    if not maker.is_alone or choices.label_smoothing:
        weights = [op.constant(term.weight, np.float32) for term in terms]
        op("Sum", *(op("Mul", op("Cast", one, to=code), w) for one, w in zip(losses, weights, strict=True)))
    last = op.nodes[-1]
    last.output[0] = op.fresh("loss")
    counts = {} if last.op_type == "SoftmaxCrossEntropyLoss" else maker.counts(first.name, len(terms))
    model.graph.node.extend(op.take())
    return Objective(
        helper.make_tensor_value_info(last.output[0], code, []), list(filter(None, names)), counts
    )


def _floating(source: ValueInfoProto) -> TensorInfo:
    info = from_proto(source.type)
    if not isinstance(info, TensorInfo) or not info.element_type.is_floating:
        note = "choose another output with loss_input"
        raise ValidationError(Problem(f"output {source.name!r}", "a floating tensor", str(info), note))
    return info


class _Maker:
    def __init__(self, view: GraphView, choices: Choices, *, is_alone: bool) -> None:
        self.op, self.is_alone = NodeBuilder(view.model, "loss"), is_alone
        self._view, self._choices = view, choices
        self._classes: list[ClassScores] = []

    def loss(self, term: Term, source: ValueInfoProto, label: str) -> str:
        op, info = self.op, _floating(source)
        if term.kind in _ELEMENTWISE:
            target = self._fitted(ValueInfoProto(name=label, type=source.type), op("Shape", source.name))
            return _ELEMENTWISE[term.kind](op, source.name, target, info.element_type.code)
        if term.kind == "soft_cross_entropy":
            return self._soft(term, source, label)
        if term.kind == "contrastive":
            classes = formulas.pair_scores(op, self._embeddings(source))
        else:
            classes = self._numbered(term, source, label)
        self._classes.append(classes)
        if self.is_alone and not self._choices.label_smoothing:
            return formulas.cross_entropy(op, classes)
        return formulas.smoothed_cross_entropy(op, classes, self._choices.label_smoothing)

    def counts(self, source: str, terms: int) -> dict[str, str]:
        """A sum of losses is a mean over the rows, and has the accuracy of its first classifier."""
        if not self._classes:
            return {}
        op, classes = self.op, self._classes[0]
        counts = {"labels": formulas.count(op, classes.counted(op))}
        if terms > 1:
            counts = {"labels": op("Squeeze", op("Shape", source, end=1)), "classified": counts["labels"]}
        return counts | {"correct": formulas.count(op, classes.correct(op))}

    def _axis_and_rank(self, term: Term, source: ValueInfoProto) -> tuple[int, int | None]:
        info = _floating(source)
        shape = info.shape
        if shape is None and (term.kind == "causal_lm" or term.axis not in (None, 1)):
            shape = (None,) * (3 if term.kind == "causal_lm" else len(self._view.shape(source.name) or ()))
        if shape is None:
            return 1, None
        if len(shape) < 2 or (term.kind == "causal_lm" and len(shape) != 3):
            expected = "[batch, sequence, vocabulary]" if term.kind == "causal_lm" else "rank 2 or more"
            note = f"{term.kind} needs an axis for the classes"
            raise ValidationError(Problem(f"output {source.name!r}", expected, str(info), note))
        return class_axis(self._view, term, shape), len(shape)

    def _numbered(self, term: Term, source: ValueInfoProto, name: str) -> ClassScores:
        op, scores, ignored = self.op, source.name, self._choices.ignore_index
        axis, rank = self._axis_and_rank(term, source)
        label = ValueInfoProto(name=name, type=source.type)
        label.type.tensor_type.elem_type = TensorProto.INT64
        if label.type.tensor_type.shape.dim:
            del label.type.tensor_type.shape.dim[axis]
        shape = op("Concat", op("Shape", scores, end=axis), op("Shape", scores, start=axis + 1), axis=0)
        labels = self._fitted(label, shape)
        if term.kind == "causal_lm":
            ignored = formulas.IGNORED_TOKEN if ignored is None else ignored
            scores, labels = (
                op("Cast", scores, to=TensorProto.FLOAT),
                formulas.next_tokens(op, labels, ignored),
            )
        if axis != 1 and rank is not None:
            scores, labels = (
                formulas.as_rows(op, scores, axis, rank),
                op("Reshape", labels, op.constant([-1])),
            )
        return ClassScores(scores, labels, ignored)

    def _soft(self, term: Term, source: ValueInfoProto, name: str) -> str:
        op, scores = self.op, source.name
        shares = self._fitted(ValueInfoProto(name=name, type=source.type), op("Shape", scores))
        axis, rank = self._axis_and_rank(term, source)
        if axis != 1 and rank is not None:
            scores, shares = (formulas.as_rows(op, each, axis, rank) for each in (scores, shares))
        likeliest = op("ArgMax", op("Cast", shares, to=TensorProto.FLOAT), axis=1, keepdims=0)
        self._classes.append(ClassScores(scores, likeliest))
        return formulas.soft_cross_entropy(op, scores, shares, self._choices.label_smoothing)

    def _embeddings(self, source: ValueInfoProto) -> str:
        info = _floating(source)
        rank = len(info.shape or self._view.shape(source.name) or ())
        if rank not in (2, 3):
            expected = "[batch, width] or [batch, sequence, width]"
            raise ValidationError(Problem(f"output {source.name!r}", expected, str(info)))
        states = self.op("Cast", source.name, to=TensorProto.FLOAT)
        return states if rank == 2 else formulas.masked_mean(self.op, states, self._view.roles.padding_mask())

    def _fitted(self, label: ValueInfoProto, shape: str) -> str:
        """A label of another shape fails here. The loss would broadcast it, or use a part of the batch."""
        self._view.model.graph.input.append(label)
        op, value = self.op, label.name
        demand = f"{value} must fit the model's output"  # The runtime's message quotes the name of the node.
        if len(label.type.tensor_type.shape.dim) != 1:  # A transposed one has the right number of elements.
            padded = op("Add", shape, op("Abs", op("Sub", shape, op("Shape", value))))
            value = op("Reshape", value, padded, allowzero=1, name=f"{demand} on each axis")
        return op("Reshape", value, shape, allowzero=1, name=demand)


def fills_of(view: GraphView) -> dict[str, Fill]:
    fills = {name: _fill(view, name) for name in view.roles.inputs}
    return {name: fill for name, fill in fills.items() if fill is not None}


def _fill(view: GraphView, name: str) -> Fill | None:
    purpose = view.roles.purpose(name)
    rank = len(view.roles.shape(name))
    if purpose is None:
        return None
    if purpose.value in _BY_TOKEN and rank == 2:
        return Fill(_BY_TOKEN[purpose.value], ("batch", "sequence"))
    if purpose.value == "cache switch":
        return Fill("zeros", [1] * rank)
    if purpose.value == "cache" and rank >= 4:
        return _empty_cache(view, name)
    return None


def _empty_cache(view: GraphView, name: str) -> Fill | None:
    def measure(value: str, axis: int) -> int | None:
        shape = view.shape(value)
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    dims = view.roles.shape(name)
    *stacked, _, heads, length, head_size = map(fixed_size, dims)
    if head_size is None:  # onnxruntime-genai leaves it free.
        head_size = view.roles.state_size(name, len(dims) - 1, measure)
    if length or not head_size:
        return None
    return Fill("zeros", [*(size or 0 for size in stacked), "batch", heads or 0, 0, head_size])
