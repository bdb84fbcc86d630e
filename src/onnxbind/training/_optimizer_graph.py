"""The optimizer model: one update as a graph of standard operators, stamped with its settings.

It works on flat float32 buffers. A session reads the settings and updates in place, which is faster;
the graph lets a program in any language take the same step on a stock runtime.
"""

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxbind.errors import FormatError, ValidationError
from onnxbind.training._builder import Builder
from onnxbind.training._convention import read_stamp, write_stamp
from onnxbind.training._optimizers import OPTIMIZERS, SGD, AdamW, Optimizer

_OPSET, _IR_VERSION = 17, 8


def optimizer_model(settings: Optimizer) -> ModelProto:
    moments = ["first_order_moments"] + (["second_order_moments"] if isinstance(settings, AdamW) else [])
    state = ["params", *moments]
    inputs = [
        helper.make_tensor_value_info("learning_rate", TensorProto.FLOAT, [1]),
        helper.make_tensor_value_info("step", TensorProto.INT64, [1]),
        *(
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["size"])
            for name in ["params", "gradients", *moments]
        ),
    ]
    outputs = [helper.make_tensor_value_info(f"new_{name}", TensorProto.FLOAT, ["size"]) for name in state]
    model = helper.make_model(
        helper.make_graph([], "optimizer", inputs, outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="onnxbind",
    )
    op = Builder(model, "optimizer")
    gradients = _clipped(op, settings.max_grad_norm)
    results = (
        _adamw(op, settings, gradients) if isinstance(settings, AdamW) else _sgd(op, settings, gradients)
    )
    for result, output in zip(results, outputs, strict=True):
        op("Identity", result, out=output.name)
    model.graph.node.extend(op.take())
    kind = next(name for name, cls in OPTIMIZERS.items() if isinstance(settings, cls))
    write_stamp(model, "optimizer", {"optimizer": kind, "settings": attrs.asdict(settings)})
    return model


def read_settings(model: ModelProto) -> Optimizer | None:
    """The settings that `optimizer_model` was given; None for a model that it did not make."""
    fields = read_stamp(model, "optimizer")
    if fields is None:
        return None
    try:
        return OPTIMIZERS[fields["optimizer"]](**fields["settings"])
    except (KeyError, TypeError, OverflowError, ValidationError) as error:
        raise FormatError(f"the optimizer settings in its metadata are damaged ({error})") from None


def _number(op: Builder, value: float) -> str:
    return op.constant(value, np.float32)


def _times(op: Builder, factor: float, value: str) -> str:
    return op("Mul", _number(op, factor), value)


def _clipped(op: Builder, max_norm: float | None) -> str:
    if max_norm is None:
        return "gradients"
    limit = _number(op, max_norm)
    return op("Mul", "gradients", op("Div", limit, op("Max", op("ReduceL2", "gradients"), limit)))


def _adamw(op: Builder, settings: AdamW, gradients: str) -> list[str]:
    b1, b2 = settings.betas
    first = op("Add", _times(op, b1, "first_order_moments"), _times(op, 1 - b1, gradients))
    squares = op("Mul", gradients, gradients)
    second = op("Add", _times(op, b2, "second_order_moments"), _times(op, 1 - b2, squares))
    rate, eps = "learning_rate", _number(op, settings.eps)
    if settings.correct_bias:
        root = op("Sqrt", _correction(op, b2))
        rate = op("Div", op("Mul", rate, root), _correction(op, b1))
        if settings.mode == 0:
            eps = op("Mul", eps, root)
    update = op("Mul", rate, op("Div", first, op("Add", op("Sqrt", second), eps)))
    decay = op("Sub", _number(op, 1), _times(op, settings.weight_decay, "learning_rate"))
    if settings.mode == 0:
        return [op("Sub", op("Mul", "params", decay), update), first, second]
    return [op("Mul", op("Sub", "params", update), decay), first, second]


def _correction(op: Builder, beta: float) -> str:
    # In double: 1 - 0.999^1 keeps only four digits in float.
    power = op("Pow", op.constant(beta, np.float64), op("Cast", "step", to=TensorProto.DOUBLE))
    return op("Cast", op("Sub", op.constant(1, np.float64), power), to=TensorProto.FLOAT)


def _sgd(op: Builder, settings: SGD, gradients: str) -> list[str]:
    direction, velocity = gradients, "first_order_moments"
    if settings.weight_decay:
        direction = op("Add", direction, _times(op, settings.weight_decay, "params"))
    if settings.momentum:
        velocity = op("Add", _times(op, settings.momentum, velocity), direction)
        ahead = settings.nesterov
        direction = op("Add", direction, _times(op, settings.momentum, velocity)) if ahead else velocity
    return [op("Sub", "params", op("Mul", "learning_rate", direction)), velocity]
