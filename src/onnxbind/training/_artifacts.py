"""Generating the training, eval and optimizer models, and the first checkpoint, from a forward model."""

import copy
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import attrs
from onnx import ModelProto, ValueInfoProto, shape_inference

from onnxbind._files import StrPath
from onnxbind.errors import Problem, SignatureWarning, ValidationError
from onnxbind.graphs._models import ModelSource, save_model
from onnxbind.graphs._opset import raise_opset
from onnxbind.graphs._prune import declarations, dependencies, extract, require_values
from onnxbind.training import _convention, _modes
from onnxbind.training._builder import replace_all
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._convention import Layout
from onnxbind.training._declared_shapes import correct_declarations
from onnxbind.training._fusion import fuse
from onnxbind.training._losses import LABEL_NAMES, append_loss, free_label_name
from onnxbind.training._opening import open_model
from onnxbind.training._optimizer_graph import optimizer_model
from onnxbind.training._optimizers import Optimizer, resolve_optimizer
from onnxbind.training._parameters import check_choice, lift_initializers, name_list, weight_names
from onnxbind.training._randomness import derive_masks
from onnxbind.values._validate_names import listed

_OLDEST_OPSET = 17  # The first with LayerNormalization.


@attrs.frozen
class Artifacts:
    training_model: ModelProto
    eval_model: ModelProto
    optimizer_model: ModelProto | None
    checkpoint: Checkpoint

    def save(self, directory: StrPath, prefix: str = "") -> None:
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        training, optimizing = (
            folder / f"{prefix}{name}" for name in (_convention.TRAINING_FILE, _convention.OPTIMIZER_FILE)
        )
        # Gone first and written last: a folder that is left half old and half new does not open.
        training.unlink(missing_ok=True)
        self.checkpoint.save(folder / f"{prefix}{_convention.CHECKPOINT_FILE}")
        save_model(self.eval_model, folder / f"{prefix}{_convention.EVAL_FILE}")
        if self.optimizer_model is None:
            optimizing.unlink(missing_ok=True)
        else:
            save_model(self.optimizer_model, optimizing)
        save_model(self.training_model, training)


def generate_artifacts(
    model: ModelSource,
    directory: StrPath,
    *,
    requires_grad: Iterable[str] | None = None,
    frozen: Iterable[str] = (),
    loss: str | None = "cross_entropy",
    optimizer: str | Optimizer | None = "adamw",
    max_grad_norm: float | None = None,
    outputs: Iterable[str] | None = None,
    loss_input: str | None = None,
    ignore_index: int | None = None,
    freeze_batch_norm: bool = False,
) -> None:
    """Write `training_model.onnx`, `eval_model.onnx`, `optimizer_model.onnx` and `checkpoint` for a model.

    `requires_grad` names the initializers to train; by default, every weight that the loss depends on and
    that is not in `frozen`. Those in `frozen` are kept in the checkpoint, and the rest stay in the graphs.

    `loss` is "cross_entropy" (it adds the input `labels`), "mse", "l1", "bce_with_logits" (these add
    `target`), or None when the model computes its own. It is taken of the first output, or of `loss_input`.
    Cross entropy leaves out the labels equal to `ignore_index`.
    `outputs` names further values for each step to return after the loss.

    `optimizer` is "adamw", "sgd", an `AdamW` or an `SGD`. `max_grad_norm` clips the gradients' joint norm.
    With `freeze_batch_norm`, a train step normalises with the running statistics and leaves them alone.
    """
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
    ).save(directory)


def build_artifacts(
    model: ModelSource,
    *,
    requires_grad: Iterable[str] | None = None,
    frozen: Iterable[str] = (),
    loss: str | None = "cross_entropy",
    optimizer: str | Optimizer | None = "adamw",
    max_grad_norm: float | None = None,
    outputs: Iterable[str] | None = None,
    loss_input: str | None = None,
    ignore_index: int | None = None,
    freeze_batch_norm: bool = False,
    keep_modes: bool = False,
) -> Artifacts:
    """`generate_artifacts` in memory. With `keep_modes`, each node is differentiated as the model has it."""
    settings = _optimizer_settings(optimizer, max_grad_norm)
    frozen = name_list("frozen", frozen)
    chosen = None if requires_grad is None else name_list("requires_grad", requires_grad)
    forward = raise_opset(open_model(model, "forward"), _OLDEST_OPSET)
    forward_outputs = [value.name for value in forward.graph.output]
    if not forward_outputs:
        raise ValidationError(Problem("model", "an output to take the loss of", "none"))
    statistics: list[str] = []
    if not keep_modes:
        _modes.untie_initializers(forward, [*(chosen or ()), *frozen])
        _modes.set_inference_mode(forward)
        stored = {tensor.name for tensor in forward.graph.initializer}
        statistics = [name for name in _modes.statistic_names(forward) if name in stored]
    check_choice(forward, chosen or (), frozen)
    source = forward_outputs[0] if loss_input is None else loss_input
    if outputs is None:
        outputs = forward_outputs if loss is None else ()
    extras = [name for name in name_list("outputs", outputs) if loss is not None or name != source]
    require_values(forward.graph, [source, *extras])
    if chosen is None:
        needed = dependencies(forward.graph, [source])[1]
        chosen = [name for name in weight_names(forward) if name in needed and name not in frozen]
    trainable = set(chosen) - set(statistics)  # People do list every initializer.
    if not trainable:
        raise ValidationError(Problem("requires_grad", "at least one weight to train", "none"))

    arrays = lift_initializers(forward, {*trainable, *frozen, *statistics})
    correct_declarations(forward)
    renamed = free_label_name(forward, loss)
    first, *others = _declarations(forward, [renamed.get(name, name) for name in (source, *extras)])
    _set_outputs(forward, [append_loss(forward, loss, first, ignore_index), *others])
    replace_all(forward.graph.input, sorted(forward.graph.input, key=lambda value: value.name in arrays))
    training = training_graph(
        forward,
        list(arrays),
        trainable,
        freeze_batch_norm=freeze_batch_norm,
        keep_modes=keep_modes,
    )
    _convention.write_stamp(forward, "eval", {"forward_outputs": forward_outputs})
    return Artifacts(
        training,
        copy.deepcopy(forward),  # A message keeps the memory of the weights deleted from it.
        None if settings is None else optimizer_model(settings),
        Checkpoint(arrays, frozen=arrays.keys() - trainable),
    )


def _optimizer_settings(choice: str | Optimizer | None, max_grad_norm: float | None) -> Optimizer | None:
    if choice is None:
        if max_grad_norm is not None:
            raise ValidationError(Problem("optimizer", "one that max_grad_norm can apply to", "None"))
        return None
    settings = resolve_optimizer(choice)
    return settings if max_grad_norm is None else attrs.evolve(settings, max_grad_norm=max_grad_norm)


def _declarations(model: ModelProto, names: Sequence[str]) -> list[ValueInfoProto]:
    declared = declarations(model.graph)
    if not all(name in declared and _has_shape(declared[name]) for name in names):
        declared = declarations(shape_inference.infer_shapes(model, data_prop=True).graph)
    for name in names:
        if name not in declared or not declared[name].HasField("type"):
            raise ValidationError(Problem(name, "a value whose type is known", "one that cannot be inferred"))
    return [declared[name] for name in names]


def _set_outputs(model: ModelProto, outputs: Sequence[ValueInfoProto]) -> None:
    """The model's own outputs stay declared, for export."""
    graph = model.graph
    returned = {value.name for value in [*outputs, *graph.input]}
    inner = {value.name: value for value in [*graph.value_info, *graph.output] if value.name not in returned}
    replace_all(graph.value_info, inner.values())
    replace_all(graph.output, outputs)


def _has_shape(value: ValueInfoProto) -> bool:
    return value.type.tensor_type.HasField("shape")


def training_graph(
    forward: ModelProto,
    parameters: Sequence[str],
    trainable: Collection[str],
    *,
    freeze_batch_norm: bool = False,
    keep_modes: bool = False,
) -> ModelProto:
    """The training model for an eval model, whose first output is the loss and which takes `parameters`."""
    from onnxbind.autodiff._gradient import append_gradients

    model = extract(forward, forward.graph.output, forward.graph.input)
    statistics: dict[str, str] = {}
    random_key = None
    if not keep_modes:
        fuse(model)
        _modes.set_training_dropout(model)
        random_key = derive_masks(model)
        if not freeze_batch_norm:
            statistics = _modes.set_training_batch_norm(model, parameters)
    declared = declarations(model.graph)
    model.graph.output.extend(
        ValueInfoProto(name=new, type=declared[old].type) for old, new in statistics.items()
    )
    wrt = [name for name in parameters if name in trainable]
    inputs = [copy.deepcopy(value) for value in model.graph.input]
    for value in model.graph.input:
        # Autodiff trusts equal names, and would drop the node that holds a label to the output's size.
        if value.name in LABEL_NAMES:
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
    model, gradients, unreached = append_gradients(model, model.graph.output[0].name, wrt)
    replace_all(model.graph.input, inputs)
    if unreached and not keep_modes:
        message = f"the loss does not depend smoothly on {listed(unreached)}, so the gradient is always zero"
        warnings.warn(SignatureWarning(message), stacklevel=4)
    updates = set(statistics.values())
    replace_all(model.graph.output, sorted(model.graph.output, key=lambda value: value.name in updates))
    Layout(tuple(parameters), dict(gradients), statistics, random_key).stamp(model)
    return model
