"""The training model: an eval model in training mode, with its gradients."""

import copy
from collections.abc import Collection, Sequence

import attrs
from onnx import ModelProto, ValueInfoProto

from onnxbind._util import listed, warn
from onnxbind.errors import SignatureWarning
from onnxbind.graphs import declarations, extract, nested_nodes, remove_named, replace_all
from onnxbind.training._artifacts._choices import Choices
from onnxbind.training._artifacts._losses import Objective
from onnxbind.training._artifacts.passes import (
    derive_masks,
    fuse,
    recompute_activations,
    set_training_batch_norm,
    set_training_dropout,
)
from onnxbind.training._convention import GraphRoles


def training_graph(
    forward: ModelProto,
    roles: GraphRoles,
    trainable: Collection[str],
    objective: Objective,
    choices: Choices,
    *,
    keep_modes: bool,
) -> ModelProto:
    """`forward` has the loss as its first output. `roles` is what is known of the result before this."""
    from onnxbind.autodiff import append_gradients

    unused = set(objective.counts.values()) - set(roles.counts.values())
    model = extract(forward, [v for v in forward.graph.output if v.name not in unused], forward.graph.input)
    statistics: dict[str, str] = {}
    random_key = None
    if not keep_modes:
        fuse(model)
        _keep_activations_real(model)
        set_training_dropout(model)
        random_key = derive_masks(model)
        if not choices.freeze_batch_norm:
            statistics = set_training_batch_norm(model, roles.parameters)
    declared = declarations(model.graph)
    model.graph.output.extend(
        ValueInfoProto(name=new, type=declared[old].type) for old, new in statistics.items()
    )
    wrt = [name for name in roles.parameters if name in trainable]
    inputs = [copy.deepcopy(value) for value in model.graph.input]
    _forget_dimension_names(model, objective.label_names)
    model, gradients, unreached = append_gradients(model, model.graph.output[0].name, wrt)
    replace_all(model.graph.input, inputs)
    if unreached and not keep_modes:
        message = f"the loss does not depend smoothly on {listed(unreached)}, so the gradient is always zero"
        warn(SignatureWarning(message))
    if choices.recompute:
        recompute_activations(model, wrt, gradients.values())
    updates = set(statistics.values())
    replace_all(model.graph.output, sorted(model.graph.output, key=lambda value: value.name in updates))
    attrs.evolve(roles, gradients=dict(gradients), statistics=statistics, random_key=random_key).stamp(model)
    return model


def _forget_dimension_names(model: ModelProto, labels: Sequence[str]) -> None:
    """Autodiff trusts equal names, and would drop the node that holds a label to the output's size."""
    for value in model.graph.input:
        if value.name in labels:
            for dim in value.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")


def _keep_activations_real(model: ModelProto) -> None:
    """At a lower accuracy level, MatMulNBits rounds its input too, and no gradient would be exact."""
    for node in nested_nodes(model.graph.node):
        if node.op_type == "MatMulNBits":
            remove_named(node.attribute, ["accuracy_level"])
