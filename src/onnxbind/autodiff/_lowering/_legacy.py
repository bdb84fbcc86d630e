"""Lowering a training graph of onnxruntime-training 1.19 to standard operators."""

import copy
import re
from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto

from onnxbind._util import printable
from onnxbind.autodiff._backward import typed_like
from onnxbind.autodiff._graph import Reader, Value, write_model
from onnxbind.autodiff._lowering._legacy_operators import LOWERINGS, restore_frozen_layers
from onnxbind.autodiff._rules import unbroadcast
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import (
    GraphIndex,
    describe_node,
    every_name,
    fresh_name,
    operand,
    pool_before_relu,
    standard_domain,
)

# 1.19 names the gradient of `x` "x_grad", and its parts "x_grad_0" and so on where `x` has several users.
_GRADIENT_NAME = re.compile(r"(.+)_grad(?:_\d+)?", re.DOTALL)


def lower_legacy_graph(model: ModelProto, typed_as: Mapping[str, str]) -> ModelProto:
    """`model`, which is changed on the way, with the same inputs and outputs and no training operator.

    `typed_as` maps some outputs to the input whose type and shape they must have.
    """
    graph = model.graph
    _give_pools_their_input(graph)
    pool_before_relu(graph, _mask_before_unpooling(graph))
    restore_frozen_layers(graph)
    reader = Reader(model, replacements=LOWERINGS)
    op, values = reader.op, reader.values
    backward_names = {f"{graph.output[0].name}_grad"}
    for node in graph.node:
        is_backward = not backward_names.isdisjoint(node.input)
        if is_backward or node.op_type.endswith(("Grad", "Training", "Internal")):
            _require_known(reader, node)
        reader.read([node], values, reader.version)
        if is_backward:
            backward_names.update(filter(None, node.output))
            _shape_gradients(reader, node)
    outputs: dict[str, Value] = {}
    for name in (value.name for value in graph.output):
        if name not in values:
            raise FormatError(printable(f"nothing defines its output {name!r}"))
        outputs[name] = values[name]
        if name in typed_as:
            like = values[typed_as[name]]
            outputs[name] = op.alias(values[name].reshape_like(like), like.type)
    return write_model(reader, outputs)


def _require_known(reader: Reader, node: NodeProto) -> None:
    """A forward operator that we do not know is left to the runtime, which may well have a kernel for it."""
    domain = standard_domain(node.domain)
    if (domain, node.op_type) not in LOWERINGS and reader.op.schema(node.op_type, domain) is None:
        label = describe_node(node.op_type, node.domain, node.name, node.output)
        known = "the onnxruntime-training operators that onnxbind lowers"
        raise UnsupportedError(f"{label} is not one of {known}")


def _shape_gradients(reader: Reader, node: NodeProto) -> None:
    """Tell the builder that a gradient has its value's shape, which spares most sums and reshapes."""
    values = reader.values
    for name in node.output:
        if name in values and (match := _GRADIENT_NAME.fullmatch(name)) and match[1] in values:
            gradient, value = values[name], values[match[1]]
            # 1.19 takes any two symbolic sizes for equal, and so misses the sum over the batch that BERT's
            # position embeddings need. It passes such a gradient on through one of these nodes.
            has_same_rank = len(gradient.shape or ()) == len(value.shape or ()) > 0
            if node.op_type in ("Identity", "Neg") and has_same_rank:
                gradient = unbroadcast(gradient, value)
            values[name] = typed_like(reader.op, gradient, value)


def _mask_before_unpooling(graph: GraphProto) -> set[str]:
    """Exchange each ReluGrad with the MaxPoolGrad before it, and give the names of those pools' indices.

    They no longer matter in a window with no positive element, so the forward nodes can be exchanged too.
    """
    index = GraphIndex(graph)
    taken = every_name(graph)
    loose_indices = set()
    for relu_grad in [node for node in graph.node if node.op_type == "ReluGrad" and len(node.input) == 2]:
        unpooled, rectified = relu_grad.input
        pool_grad = index.producer(unpooled)
        if pool_grad is None or pool_grad.op_type != "MaxPoolGrad":
            continue
        indices = operand(pool_grad, 1)
        pool = index.made_by(indices, "MaxPool")
        if pool is None or index.uses[unpooled] != 1 or index.uses[indices] != 1:
            continue
        relu = index.made_by(operand(pool, 0), "Relu")
        if relu is None or rectified not in (*relu.input, *relu.output):
            continue
        passed = fresh_name(f"{pool.output[0]}/passed", taken)
        first = _rewired(relu_grad, [pool_grad.input[0], pool.output[0]], [passed])
        relu_grad.CopyFrom(_rewired(pool_grad, [passed, indices], relu_grad.output))
        pool_grad.CopyFrom(first)
        loose_indices.add(indices)
    return loose_indices


def _rewired(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str]) -> NodeProto:
    result = copy.deepcopy(node)
    result.input[:] = inputs
    result.output[:] = outputs
    return result


def _give_pools_their_input(graph: GraphProto) -> None:
    """AveragePoolGrad is not told the shape of its result, which a stride leaves open."""
    pooled = {
        f"{output}_grad": node.input[:1]
        for node in graph.node
        if node.op_type == "AveragePool"
        for output in node.output
    }
    for node in graph.node:
        if node.op_type == "AveragePoolGrad" and len(node.input) == 1:
            node.input.extend(pooled.get(node.input[0], []))
