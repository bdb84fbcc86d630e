"""Appending a loss to a forward model."""

from collections.abc import Callable

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._builder import Builder, graphs_of, replace_all
from onnxbind.typeinfo import TensorInfo, from_proto

LABEL_NAMES = _CLASSES, _TARGET = "labels", "target"


def _cross_entropy(op: Builder, scores: str, labels: str, loss: str, **attributes: int) -> None:
    shape = op("Concat", op("Shape", scores, end=1), op("Shape", scores, start=2), axis=0)
    op("SoftmaxCrossEntropyLoss", scores, _fitted(op, labels, shape), out=loss, **attributes)


def _mse(op: Builder, prediction: str, target: str, loss: str) -> None:
    error = op("Sub", prediction, _fitted(op, target, op("Shape", prediction)))
    op("ReduceMean", op("Mul", error, error), out=loss, keepdims=0)


def _l1(op: Builder, prediction: str, target: str, loss: str) -> None:
    op(
        "ReduceMean",
        op("Abs", op("Sub", prediction, _fitted(op, target, op("Shape", prediction)))),
        out=loss,
        keepdims=0,
    )


def _bce_with_logits(op: Builder, logits: str, target: str, loss: str) -> None:
    # softplus(z) - y*z takes no logarithm of a sigmoid, which is 0 or 1 for large logits.
    terms = op("Sub", op("Softplus", logits), op("Mul", logits, _fitted(op, target, op("Shape", logits))))
    op("ReduceMean", terms, out=loss, keepdims=0)


def _fitted(op: Builder, label: str, shape: str) -> str:
    """A label of another size fails here. The loss itself would broadcast it, or use a part of the batch."""
    return op("Reshape", label, shape, allowzero=1)


LOSSES: dict[str, Callable[..., None]] = {
    "cross_entropy": _cross_entropy,
    "mse": _mse,
    "bce_with_logits": _bce_with_logits,
    "l1": _l1,
}


def append_loss(
    model: ModelProto, kind: str | None, source: ValueInfoProto, ignore_index: int | None
) -> ValueInfoProto:
    """Add the loss of the output `source` and its label input to `model`, and describe the loss."""
    if kind is not None and (not isinstance(kind, str) or kind not in LOSSES):
        raise ValidationError(Problem("loss", f"one of {', '.join(map(repr, LOSSES))} or None", repr(kind)))
    attributes = {} if ignore_index is None else {"ignore_index": ignore_index}
    if attributes and (kind != "cross_entropy" or type(ignore_index) is not int):
        expected = "a whole number, with loss='cross_entropy'"
        raise ValidationError(Problem("ignore_index", expected, f"{ignore_index!r} with loss={kind!r}"))
    info = from_proto(source.type)
    if not isinstance(info, TensorInfo) or not info.element_type.is_floating:
        note = "choose another output with loss_input"
        raise ValidationError(Problem(f"output {source.name!r}", "a floating tensor", str(info), note))
    if kind is None:
        if any(isinstance(size, int) and size > 1 for size in info.shape or ()):
            note = "with loss=None this output is the loss; reduce it, or name a loss"
            raise ValidationError(Problem(f"output {source.name!r}", "one element", str(info), note))
        return source
    label = _label(kind, source, info)
    op = Builder(model, "loss")
    if op.is_taken(label.name):
        if any(value.name == label.name for value in [*model.graph.input, *model.graph.output]):
            note = f"the {kind} loss needs that name; rename it, or use loss=None if the model has a loss"
            raise ValidationError(Problem("model", f"no input or output {label.name!r}", "one", note))
        _rename(model, label.name, op.fresh(label.name))
    loss = op.fresh("loss")
    LOSSES[kind](op, source.name, label.name, loss, **attributes)
    model.graph.input.append(label)
    model.graph.node.extend(op.take())
    return helper.make_tensor_value_info(loss, info.element_type.code, [])


def _label(kind: str, source: ValueInfoProto, info: TensorInfo) -> ValueInfoProto:
    label = ValueInfoProto(name=_TARGET, type=source.type)
    if kind != "cross_entropy":
        return label
    label.name, label.type.tensor_type.elem_type = _CLASSES, TensorProto.INT64
    if info.shape is not None:
        if len(info.shape) < 2:
            note = "cross entropy takes the classes along axis 1"
            raise ValidationError(Problem(f"output {source.name!r}", "rank 2 or more", str(info), note))
        del label.type.tensor_type.shape.dim[1]
    return label


def _rename(model: ModelProto, old: str, new: str) -> None:
    for graph in graphs_of(model.graph):
        for node in graph.node:
            for names in (node.input, node.output):
                if old in names:
                    replace_all(names, [new if name == old else name for name in names])
        for values in (graph.input, graph.output, graph.value_info, graph.initializer):
            for value in values:
                if value.name == old:
                    value.name = new
