"""Reading the training, eval and optimizer models of onnxruntime-training 1.19."""

import copy
import re
from collections.abc import Collection

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto

from onnxbind.errors import FormatError, UnsupportedError, ValidationError
from onnxbind.graphs import (
    GraphIndex,
    NodeBuilder,
    attribute,
    describe_node,
    operand,
    remove_named,
    replace_all,
)
from onnxbind.training._artifacts.passes import derive_masks, set_inference_mode
from onnxbind.training._convention import GraphRoles, write_stamp
from onnxbind.training._optim import SGD, AdamW, Optimizer

_ACCUMULATOR = "InPlaceAccumulatorV2"
_BUFFER_SUFFIX = "_grad.accumulation.buffer"
_BLOCK_OUTPUT = re.compile(r"onnx::.+::\d+")  # How 1.19 names the values of a loss that it appends.
# What reads s and 1 - s of its binary cross entropy, in an eval model and in a training model.
_IN_THE_LOSS = (["Log", "Log", "Sub"], ["Div", "Div", "Log", "Log", "SigmoidGrad", "Sub"])


def is_legacy(model: ModelProto) -> bool:
    """Whether this is a training model of 1.19."""
    return any(node.op_type == _ACCUMULATOR for node in model.graph.node)


def convert_training(model: ModelProto, parameter_names: Collection[str]) -> ModelProto:
    """The same step as a pure graph in our convention. `parameter_names` are those of the checkpoint."""
    from onnxbind.autodiff import lower_legacy_graph

    model = _checked_copy(model)
    graph = model.graph
    gradients = _expose_gradients(graph)
    inputs = [value.name for value in graph.input]
    # The graph does not mark frozen parameters, but lists all parameters after the caller's inputs.
    first = next(at for at, name in enumerate(inputs) if name in gradients or name in parameter_names)
    stored = {tensor.name for tensor in graph.initializer}
    parameters = tuple(name for name in inputs[first:] if name not in stored)
    statistics = _expose_statistics(graph, set(parameters) - gradients.keys())
    _stabilise_binary_cross_entropy(model)
    typed_as = {output: name for name, output in (gradients | statistics).items()}
    lowered = lower_legacy_graph(model, typed_as)
    GraphRoles(parameters, gradients, statistics, derive_masks(lowered)).stamp(lowered)
    return lowered


def convert_eval(model: ModelProto) -> ModelProto:
    """A copy that a stock runtime loads, and that tells which outputs the original model had."""
    model = _checked_copy(model)
    outputs = _forward_outputs(model.graph)
    set_inference_mode(model)  # 1.19 switches BatchNormalization's mode, but leaves it three outputs.
    _stabilise_binary_cross_entropy(model)
    write_stamp(model, "eval", {"forward_outputs": outputs})
    return model


def read_optimizer(model: ModelProto) -> Optimizer:
    """The settings in an optimizer model, which is never run."""
    nodes = {node.op_type: node for node in model.graph.node}
    clipping = nodes.pop("InplaceClipGradNorm", None)
    update = nodes.pop("AdamWOptimizer", None) or nodes.pop("SGDOptimizerV2", None)
    if update is None and not any(value.name == "learning_rate" for value in model.graph.input):
        raise FormatError("this is not an optimizer model")
    if update is None or nodes:
        labels = [describe_node(node.op_type, node.domain, node.name, node.output) for node in nodes.values()]
        found = ", ".join(labels) or "no update"
        raise UnsupportedError(f"expected AdamW or SGD, and perhaps gradient clipping, but it has {found}")
    try:
        max_grad_norm = None if clipping is None else attribute(clipping, "max_norm", 1.0)
        if update.op_type == "SGDOptimizerV2":
            return SGD(max_grad_norm=max_grad_norm)
        return AdamW(
            betas=(attribute(update, "alpha", 0.9), attribute(update, "beta", 0.999)),
            eps=attribute(update, "epsilon", 1e-8),
            weight_decay=attribute(update, "weight_decay", 1e-2),
            correct_bias=attribute(update, "correct_bias", 1),
            mode=attribute(update, "adam_mode", 0),
            max_grad_norm=max_grad_norm,
        )
    except ValidationError as error:
        raise FormatError(str(error)) from None


def _checked_copy(model: ModelProto) -> ModelProto:
    for node in model.graph.node:
        if not node.output:
            raise FormatError(f"{describe_node(node.op_type, node.domain, node.name, [])} has no output")
    return copy.deepcopy(model)


def _expose_gradients(graph: GraphProto) -> dict[str, str]:
    """Make each accumulator give this step's gradient. Maps each trainable parameter to that output."""
    inputs, outputs = ({value.name for value in values} for values in (graph.input, graph.output))
    gradients = {}
    dropped: set[str] = set()
    for node in graph.node:
        if node.op_type == _ACCUMULATOR:
            name = operand(node, 0).removesuffix(_BUFFER_SUFFIX)
            if (
                name not in inputs - {operand(node, 0)}
                or not operand(node, 1)
                or not outputs & {node.output[0]}
            ):
                label = describe_node(node.op_type, node.domain, node.name, node.output)
                raise FormatError(f"{label} does not accumulate the gradient of one of the graph's inputs")
            gradients[name] = node.output[0]
            dropped.update((node.input[0], operand(node, 2)))
            node.CopyFrom(NodeProto(op_type="Identity", input=node.input[1:2], output=node.output[:1]))
    remove_named(graph.input, dropped)
    flags = set(gradients.values())
    for value in graph.output:
        if value.name in flags:
            value.ClearField("type")
    return gradients


def _expose_statistics(graph: GraphProto, frozen: Collection[str]) -> dict[str, str]:
    """Add outputs for the running statistics, which 1.19 overwrites in place. Maps each to its output."""
    latest: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "BatchNormInternal":
            for position, (name, updated) in enumerate(zip(node.input[3:], node.output[1:], strict=False), 3):
                if name in frozen and updated:
                    node.input[position] = latest.get(name, name)  # A layer applied twice is updated twice.
                    latest[name] = updated
    graph.output.extend(ValueInfoProto(name=name) for name in latest.values())
    return latest


def _forward_outputs(graph: GraphProto) -> list[str]:
    """The values that go into the appended loss, then those that the eval model returns besides."""
    in_loss = [node for node in graph.node if _BLOCK_OUTPUT.fullmatch(node.output[0])]
    computed = {name for node in graph.node for name in node.output if not _BLOCK_OUTPUT.fullmatch(name)}
    names = [name for node in in_loss for name in node.input] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(names) if name and name in computed]


def _stabilise_binary_cross_entropy(model: ModelProto) -> None:
    """BCEWithLogitsLoss takes log(s) and log(1 - s) of s = sigmoid(z), which is NaN once s rounds to 0 or 1.

    They become -softplus(-z) and -softplus(z). Their gradients divide by s and 1 - s, and then multiply by
    s * (1 - s); those factors are cancelled.
    """
    index = GraphIndex(model.graph)
    logits = {
        name: operand(node, 0) for node in index.nodes if node.op_type == "Sigmoid" for name in node.output
    }
    complements: dict[str, str] = {}  # s for 1 - s, and 1 - s for s.
    for node in index.nodes:
        share = operand(node, 1)
        if node.op_type == "Sub" and operand(node, 0).startswith("onnx::bceloss") and share in logits:
            rest = node.output[0]
            readers = [*index.readers(share), *index.readers(rest)]
            if sorted(reader.op_type for reader in readers if reader.op_type != "Shape") in _IN_THE_LOSS:
                complements |= {share: rest, rest: share}
    if not complements:
        return
    op = NodeBuilder(model, "stable")
    for node in index.nodes:
        if node.op_type == "Log" and (name := operand(node, 0)) in complements:
            argument = op("Neg", logits[name]) if name in logits else logits[complements[name]]
            op("Neg", op("Softplus", argument), out=node.output[0])
        elif node.op_type == "Div" and operand(node, 1) in complements:
            op("Mul", node.input[0], complements[node.input[1]], out=node.output[0])
        elif node.op_type == "SigmoidGrad" and operand(node, 1) in complements:
            op("Identity", node.input[0], out=node.output[0])
        else:
            op.nodes.append(node)
    replace_all(model.graph.node, op.take())
