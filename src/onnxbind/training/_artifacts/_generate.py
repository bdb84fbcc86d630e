"""The public way to make artifacts."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from onnxbind._util import StrPath, refuse_overwriting
from onnxbind.graphs import ModelSource
from onnxbind.training import _convention
from onnxbind.training._artifacts._build import build_artifacts
from onnxbind.training._lora import LoRA
from onnxbind.training._optim import Optimizer


def generate_artifacts(
    model: ModelSource,
    directory: StrPath,
    *,
    requires_grad: Iterable[str] | None = None,
    frozen: Iterable[str] = (),
    loss: str | Mapping[str, str] | None = "cross_entropy",
    optimizer: str | Optimizer | None = "adamw",
    max_grad_norm: float | None = None,
    outputs: Iterable[str] | None = None,
    loss_input: str | None = None,
    ignore_index: int | None = None,
    freeze_batch_norm: bool = False,
    loss_weights: Mapping[str, float] | None = None,
    class_axis: int | None = None,
    label_smoothing: float = 0.0,
    new_head: int | None = None,
    lora: LoRA | None = None,
    recompute: bool = False,
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint` for a model.

    Args:
        model: A forward model, as a path, bytes or a `ModelProto`.
        directory: The folder to write to.
        requires_grad: What to train: initializers' names, PyTorch's names, or globs of either. By default,
            every weight that the loss depends on; with `lora`, only the adapters.
        frozen: What not to train, but to keep in the checkpoint. Other weights stay in the graphs.
        loss: "cross_entropy" or "causal_lm", which add the input `labels`; "mse", "l1", "bce_with_logits" or
            "soft_cross_entropy", which add `target`; "contrastive"; a mapping of outputs to those; or None,
            if the first output is the loss.
        optimizer: "adamw", "sgd" or an `Optimizer`.
        max_grad_norm: Clips the gradients' joint norm.
        outputs: Further values for each step to return after the loss.
        loss_input: The value to take the loss of. By default it is the first output, or its logits.
        ignore_index: A label that does not count. For "causal_lm" it is -100.
        freeze_batch_norm: Normalise with the running statistics, and leave them alone.
        loss_weights: A factor for the loss of each output in `loss`.
        class_axis: Where the classes lie, if the model's shapes do not tell.
        label_smoothing: The share of each label that is spread over all classes.
        new_head: Replace the last layer by one for so many classes, or add one to a backbone.
        lora: Add these adapters, and train them.
        recompute: Keep only each block's input, and compute the rest again in the backward pass.
    """
    if isinstance(model, str | os.PathLike):
        refuse_overwriting([Path(directory, name) for name in _convention.FILES], [model])
    build_artifacts(
        model,
        requires_grad=requires_grad,
        frozen=frozen,
        loss=loss,
        optimizer=optimizer,
        max_grad_norm=max_grad_norm,
        outputs=outputs,
        loss_input=loss_input,
        ignore_index=ignore_index,
        freeze_batch_norm=freeze_batch_norm,
        loss_weights=loss_weights,
        class_axis=class_axis,
        label_smoothing=label_smoothing,
        new_head=new_head,
        lora=lora,
        recompute=recompute,
    ).save(directory)
