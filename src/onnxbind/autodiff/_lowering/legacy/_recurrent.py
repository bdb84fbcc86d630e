"""onnxruntime-training's recurrent layers.

Its forward node hands the gates to its gradient node. Here that output carries, instead, the inputs and
outputs of our own expansion of the layer, which the gradient node then walks backwards.
"""

import attrs
from onnx import GraphProto

from onnxbind.autodiff._backward import backward
from onnxbind.autodiff._graph import Builder, Node, Outputs
from onnxbind.autodiff._lowering.legacy._operators import lowering, maker_of
from onnxbind.autodiff._rules import recurrent

_TAPE = "RecurrentTape"
_RESULTS = {"LSTM": 3, "GRU": 2}
_GATES = {"LSTMGrad": 8, "GRUGrad": 7}  # The input that takes them; a cotangent for each result follows.
_LENGTHS = 4  # The input that has no place among the gradients.


def restore_frozen_layers(graph: GraphProto) -> None:
    """A layer that no gradient passes through is left to the runtime's kernel, which is faster."""
    used = {name for node in graph.node for name in node.input if name}
    for node in graph.node:
        layer = node.op_type.removesuffix("Training")
        if layer != node.op_type and layer in _RESULTS and used.isdisjoint(node.output[_RESULTS[layer] :]):
            node.op_type, node.domain = layer, ""
            del node.output[_RESULTS[layer] :]


@lowering("LSTMTraining", "GRUTraining")
def forward(op: Builder, node: Node) -> Outputs:
    layer = node.op_type.removesuffix("Training")
    handles = [value and op.alias(value) for value in node.inputs]
    for handle in filter(None, handles):
        handle.active, handle.contents = handle.may_be_floating, None
    results = recurrent(op, attrs.evolve(node, op_type=layer, inputs=handles, schema=op.schema(layer)))
    tape = op.alias(results[0], as_if=Node(_TAPE, [*results, *handles]))
    outputs = [*map(op.alias, results), tape, tape]
    for output in outputs:  # The rest of the graph has its gradient nodes already.
        output.active = False
    return outputs


@lowering(*_GATES)
def gradients(op: Builder, node: Node) -> Outputs:
    gates, count = _GATES[node.op_type], _RESULTS[node.op_type.removesuffix("Grad")]
    taped = maker_of(node, gates, _TAPE).inputs
    seeds = [(result, node.get(gates + 1 + at)) for at, result in enumerate(taped[:count])]
    inputs = [value for at, value in enumerate(taped[count:]) if at != _LENGTHS]
    targets = list(filter(None, inputs))
    found = dict(zip(targets, backward(op, list(op.scope.nodes), seeds, targets), strict=True))
    return [value and (found[value] or value.full_like(0)) for value in inputs]
