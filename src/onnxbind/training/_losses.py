"""Appending a loss to a forward model."""

from collections.abc import Callable

from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._builder import Builder, graphs_of, replace_all
from onnxbind.typeinfo import ElementType, TensorInfo, from_proto

LABEL_NAMES = _CLASSES, _TARGET = "labels", "target"


def _cross_entropy(
    op: Builder, scores: str, labels: str, loss: str, _: TensorInfo, **attributes: int
) -> None:
    op("SoftmaxCrossEntropyLoss", scores, labels, out=loss, **attributes)


def _mse(op: Builder, prediction: str, target: str, loss: str, _: TensorInfo) -> None:
    error = op("Sub", prediction, target)
    op("ReduceMean", op("Mul", error, error), out=loss, keepdims=0)


def _l1(op: Builder, prediction: str, target: str, loss: str, _: TensorInfo) -> None:
    op("ReduceMean", op("Abs", op("Sub", prediction, target)), out=loss, keepdims=0)


def _bce_with_logits(op: Builder, logits: str, target: str, loss: str, info: TensorInfo) -> None:
    # softplus(z) - y*z takes no logarithm of a sigmoid, which is 0 or 1 for large logits.
    if info.element_type in (ElementType.FLOAT, ElementType.FLOAT16):
        softplus = op("Softplus", logits)
    else:  # onnxruntime has no Softplus for double, and ONNX none for bfloat16 before opset 22.
        first = op.constant([0])
        stacked = op("Unsqueeze", logits, first)
        pair = op(
            "Concat", stacked, op("CastLike", op("ConstantOfShape", op("Shape", stacked)), logits), axis=0
        )
        if op.opset >= 18:
            softplus = op("ReduceLogSumExp", pair, first, keepdims=0)
        else:
            softplus = op("ReduceLogSumExp", pair, axes=[0], keepdims=0)
    op("ReduceMean", op("Sub", softplus, op("Mul", logits, target)), out=loss, keepdims=0)


def _fitted(op: Builder, label: ValueInfoProto, source: str) -> str:
    """A label of another shape fails here. The loss would broadcast it, or use a part of the batch."""
    if label.name == _CLASSES:
        shape = op("Concat", op("Shape", source, end=1), op("Shape", source, start=2), axis=0)
    else:
        shape = op("Shape", source)
    value = label.name
    demand = f"{value} must fit the model's output"  # The runtime's message quotes the name of the node.
    if len(label.type.tensor_type.shape.dim) != 1:  # A transposed one has the right number of elements.
        padded = op("Add", shape, op("Abs", op("Sub", shape, op("Shape", value))))
        value = op("Reshape", value, padded, allowzero=1, name=f"{demand} on each axis")
    return op("Reshape", value, shape, allowzero=1, name=demand)


LOSSES: dict[str, Callable[..., None]] = {
    "cross_entropy": _cross_entropy,
    "mse": _mse,
    "bce_with_logits": _bce_with_logits,
    "l1": _l1,
}


def free_label_name(model: ModelProto, kind: str | None) -> dict[str, str]:
    """Rename an inner value that has the name of the loss's label. Maps its old name to the new one."""
    name, op = _CLASSES if kind == "cross_entropy" else _TARGET, Builder(model, "loss")
    if kind is None or not op.is_taken(name):
        return {}
    if any(value.name == name for value in [*model.graph.input, *model.graph.output]):
        note = f"the {kind} loss needs that name; rename it, or use loss=None if the model has a loss"
        raise ValidationError(Problem("model", f"no input, output or parameter {name!r}", "one", note))
    new = op.fresh(name)
    _rename(model, name, new)
    return {name: new}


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
    loss = op.fresh("loss")
    LOSSES[kind](op, source.name, _fitted(op, label, source.name), loss, info, **attributes)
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
