"""Which value each loss is taken of, and along which axis its classes lie."""

import math
from collections.abc import Mapping

import attrs

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import Moving, attribute, require_values
from onnxbind.training._artifacts._choices import Choices
from onnxbind.training._artifacts._view import GraphView

LOSSES = ("cross_entropy", "mse", "bce_with_logits", "l1", "soft_cross_entropy", "causal_lm", "contrastive")
OF_CLASSES = ("cross_entropy", "soft_cross_entropy", "causal_lm")
_CONVERSIONS = (*Moving.KEEP_SHAPE, *Moving.QUANTIZERS)


@attrs.frozen
class Term:
    """The loss `kind` of `output`, which is computed from `source`: the logits, if the two differ."""

    output: str
    kind: str | None
    source: str
    weight: float
    axis: int | None

    @property
    def label_name(self) -> str | None:
        if self.kind in (None, "contrastive"):
            return None
        return "labels" if self.kind in ("cross_entropy", "causal_lm") else "target"


def terms_of(view: GraphView, choices: Choices) -> list[Term]:
    outputs = [value.name for value in view.model.graph.output]
    kinds: Mapping[str, str | None]
    if isinstance(choices.loss, Mapping) and choices.loss:
        kinds = choices.loss
    else:
        kinds = {outputs[0] if choices.loss_input is None else choices.loss_input: choices.loss}  # type: ignore[dict-item]
    _check(kinds, choices)
    require_values(view.model.graph, list(kinds))
    terms = []
    for output, kind in kinds.items():
        source, axis = (output, None) if choices.loss_input else _logits(view, output, kind)
        weight = float((choices.loss_weights or {}).get(output, 1))
        terms.append(
            Term(output, kind, source, weight, axis if choices.class_axis is None else choices.class_axis)
        )
    return terms


def _check(kinds: Mapping[str, str | None], choices: Choices) -> None:
    is_mapping = kinds is choices.loss
    problems = [
        Problem("loss", f"one of {', '.join(map(repr, LOSSES))} or None", repr(kind))
        for kind in kinds.values()
        if kind not in LOSSES and (is_mapping or kind is not None)
    ]
    if is_mapping and choices.loss_input is not None:
        problems.append(Problem("loss_input", "None beside a mapping of losses", repr(choices.loss_input)))
    for output, weight in (choices.loss_weights or {}).items():
        if output not in kinds:
            problems.append(Problem("loss_weights", f"a key among {listed(list(kinds))}", repr(output)))
        elif not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            problems.append(Problem("loss_weights", "a number that is not negative", repr(weight)))
    ignored = choices.ignore_index
    takes_numbers = any(kind in ("cross_entropy", "causal_lm") for kind in kinds.values())
    if ignored is not None and (not takes_numbers or type(ignored) is not int):
        expected = "a whole number, with loss='cross_entropy'"
        problems.append(Problem("ignore_index", expected, f"{ignored!r} with loss={choices.loss!r}"))
    if not any(kind in OF_CLASSES for kind in kinds.values()):
        for name, value in (
            ("class_axis", choices.class_axis),
            ("label_smoothing", choices.label_smoothing or None),
        ):
            if value is not None:
                problems.append(Problem(name, "a loss over classes", f"{value} with loss={choices.loss!r}"))
    if problems:
        raise ValidationError(problems)


def _logits(view: GraphView, output: str, kind: str | None) -> tuple[str, int | None]:
    """The value before a last Softmax or Sigmoid, which these losses apply themselves; and Softmax's axis."""
    converted = view.before(output, *_CONVERSIONS)
    softmax = view.made_by(converted, "Softmax")
    if softmax and kind in OF_CLASSES:
        return softmax.input[0], attribute(softmax, "axis", -1)
    sigmoid = view.made_by(converted, "Sigmoid")
    if sigmoid and kind in (*OF_CLASSES, "bce_with_logits"):
        return sigmoid.input[0], None
    return output, None


def class_axis(view: GraphView, term: Term, shape: tuple[object, ...]) -> int:
    """Axis 1, but the last for [batch, sequence, classes]."""
    rank = len(shape)
    if term.axis is not None:
        if not -rank <= term.axis < rank:
            raise ValidationError(
                Problem("class_axis", f"an axis of the {rank} of {term.output!r}", str(term.axis))
            )
        return term.axis % rank
    if term.kind == "causal_lm":
        return rank - 1
    if rank != 3:
        return 1
    is_second_fixed, is_last_fixed = (isinstance(size, int) for size in shape[1:])
    if is_second_fixed != is_last_fixed:
        return 2 if is_last_fixed else 1
    return 2 if _ends_in_a_linear_layer(view, term.source) else 1


def _ends_in_a_linear_layer(view: GraphView, name: str) -> bool:
    name = view.before(name, *_CONVERSIONS, "Reshape", "LogSoftmax")
    sum_node = view.made_by(name, "Add")
    makers = [view.producer(each) for each in (sum_node.input if sum_node else [name])]
    return any(node and ("MatMul" in node.op_type or node.op_type in ("Gemm", "Gather")) for node in makers)
