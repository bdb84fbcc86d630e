"""Lowering a training graph of onnxruntime-training 1.19 to standard operators."""

import re
from collections.abc import Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto

from onnxbind._text import printable
from onnxbind.autodiff._backward import _shaped_as
from onnxbind.autodiff._legacy_operators import LOWERINGS
from onnxbind.autodiff._reading import Reader
from onnxbind.autodiff._value import Value
from onnxbind.autodiff._writing import write_model
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs._inline import describe_node, standard_domain

# 1.19 names the gradient of `x` "x_grad", and its parts "x_grad_0" and so on where `x` has several users.
_GRADIENT_NAME = re.compile(r"(.+)_grad(?:_\d+)?", re.DOTALL)


def lower_training_operators(model: ModelProto, typed_as: Mapping[str, str]) -> ModelProto:
    """`model`, which is changed on the way, with the same inputs and outputs and no training operator.

    `typed_as` maps some outputs to the input whose type and shape they must have.
    """
    graph = model.graph
    _give_pools_their_input(graph)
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
            _shape_gradients(reader, node.output)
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
        raise UnsupportedError(
            f"{label} is not one of the onnxruntime-training operators that onnxbind lowers"
        )


def _shape_gradients(reader: Reader, names: Sequence[str]) -> None:
    """Tell the builder that a gradient has its value's shape, which spares most sums and reshapes."""
    values = reader.values
    for name in names:
        if name in values and (match := _GRADIENT_NAME.fullmatch(name)) and match[1] in values:
            values[name] = _shaped_as(reader.op, values[name], values[match[1]])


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
