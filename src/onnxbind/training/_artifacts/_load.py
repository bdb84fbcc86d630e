"""Reading the artifacts that a session is given, whether ours or onnxruntime-training's."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import TypeAlias

from onnx import ModelProto

from onnxbind._files import StrPath, naming
from onnxbind.errors import FormatError
from onnxbind.graphs._models import ModelSource, load_model
from onnxbind.graphs._walk import model_nodes
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._convention import Layout, read_stamp
from onnxbind.training._flat import Specs
from onnxbind.training._optimizer_graph import read_settings
from onnxbind.training._optimizers import SGD, AdamW, Optimizer
from onnxbind.typeinfo import Signature, TensorInfo

CheckpointSource: TypeAlias = Checkpoint | StrPath | bytes


def _blaming(source: ModelSource, role: str) -> AbstractContextManager[None]:
    return naming(source if isinstance(source, str | os.PathLike) else f"the {role} model")


def open_model(source: ModelSource, role: str) -> ModelProto:
    """A model with its external data, whose names can be put into the nodes that we add."""
    model = load_model(source, external_data=True)
    names = [
        name for node in model_nodes(model) for name in (node.op_type, node.domain, *node.input, *node.output)
    ]
    names += [value.name for value in (*model.graph.input, *model.graph.output, *model.graph.value_info)]
    with _blaming(source, role):
        if any(isinstance(name, bytes) for name in names):  # Protobuf's way to give what it cannot decode.
            raise FormatError("a name in its graph is not UTF-8")
    return model


def open_checkpoint(source: CheckpointSource) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else Checkpoint.load(source)


def open_training_model(source: ModelSource, checkpoint: Checkpoint) -> tuple[ModelProto, Layout, Specs]:
    """The model in our convention, its layout, and each parameter's type and shape."""
    model = open_model(source, "training")
    with _blaming(source, "training"):
        layout = Layout.of(model)
        if layout is None:
            from onnxbind.training import _legacy

            if _legacy.is_legacy(model):
                model = _legacy.convert_training(model, checkpoint.parameters)
                layout = Layout.of(model)
        if layout is None:
            raise FormatError("this is not a training model; make one with generate_artifacts")
        if not model.graph.output or model.graph.output[0].name in layout.outputs:
            raise FormatError("it has no loss among its outputs")
        return model, layout, _parameter_specs(Signature.from_model(model), layout)


def _parameter_specs(signature: Signature, layout: Layout) -> Specs:
    specs = {}
    for name in layout.parameters:
        info = signature.inputs.get(name)
        sizes = info.shape if isinstance(info, TensorInfo) else None
        shape = tuple(size for size in sizes or () if isinstance(size, int) and size >= 0)
        if not isinstance(info, TensorInfo) or shape != sizes:
            raise FormatError(f"its parameter {name!r} must be a tensor of a fixed shape, not {info}")
        if name in layout.gradients and not info.element_type.is_floating:
            raise FormatError(f"its trainable parameter {name!r} must be floating, not {info}")
        specs[name] = (info.element_type.dtype, shape)
    return specs


def open_eval_model(source: ModelSource, parameters: Collection[str]) -> ModelProto:
    model = open_model(source, "eval")
    with _blaming(source, "eval"):
        if read_stamp(model, "eval") is None:
            from onnxbind.training import _legacy

            if _legacy.is_legacy(model):
                raise FormatError("expected the eval model, but this one trains")
            model = _legacy.convert_eval(model)
        if parameters and not any(value.name in parameters for value in model.graph.input):
            raise FormatError("it takes none of the training model's parameters, so it is not its eval model")
    return model


def open_optimizer(source: ModelSource | Optimizer) -> Optimizer:
    if isinstance(source, AdamW | SGD):
        return source
    model = load_model(source, external_data=False)
    with _blaming(source, "optimizer"):
        if (settings := read_settings(model)) is not None:
            return settings
        from onnxbind.training import _legacy

        return _legacy.read_optimizer(model)
