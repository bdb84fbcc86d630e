"""Computing activations again in the backward pass, in place of keeping them from the forward one."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto

from onnxbind.graphs import (
    NodeBuilder,
    attribute,
    dependencies,
    is_op,
    remove_unused_nodes,
    replace_all,
    summarise,
    summary_of,
    used_names,
)

# What they give does not hold their input's memory, and no gradient flows through it.
_READ_NO_ELEMENTS = ("Shape", "Size")
# The nodes of the backward pass whose result a recomputed block may wait for.
_GATES = ("Add", "Gemm", "MatMul", "Mul", "ConvTranspose", "Conv")
_FEWEST_NODES = 8


def recompute_activations(model: ModelProto, parameters: Collection[str], gradients: Iterable[str]) -> None:
    """Cut the forward pass into blocks where few values cross. Only those are kept for the backward pass."""
    graph, gradients = model.graph, set(gradients)
    results = [value.name for value in graph.output if value.name not in gradients]
    made = {name for node in dependencies(graph, results)[0] for name in node.output}
    forward = [node for node in graph.node if node.output[0] in made]
    backward = [node for node in graph.node if node.output[0] not in made]
    fed = _following(forward, {value.name for value in graph.input} - set(parameters))
    activations = (_following(forward, parameters) & fed) - set(parameters)
    *blocks, last = _blocks(forward, activations)
    owner = {name: at for at, block in enumerate(blocks) for name in _inner(block, activations, results)}
    late = _following(backward, activations.intersection(name for node in last for name in node.output))
    op, gate = NodeBuilder(model, "again"), None
    copies: dict[str, str] = {}
    for node in backward:
        for position, name in enumerate(() if is_op(node, *_READ_NO_ELEMENTS) else node.input):
            if name in owner and gate is not None:
                if name not in copies:
                    again = _again(op, blocks[owner[name]], activations, gate)
                    copies |= {own: copy for own, copy in again.items() if owner.get(own) == owner[name]}
                node.input[position] = copies[name]
        summary = summary_of(node)
        if summary is not None:
            replace_all(summary.input, [copies.get(name, name) for name in summary.input])
            summarise(node, summary)
        op.nodes.append(node)
        if node.output[0] in late and node.op_type in _GATES:
            gate = node.output[0]
    replace_all(graph.node, [*forward, *op.take()])
    remove_unused_nodes(graph)


def _following(nodes: Sequence[NodeProto], sources: Collection[str]) -> set[str]:
    """`sources`, and the values that are computed from their elements."""
    found = set(sources)
    for node in nodes:
        if not is_op(node, *_READ_NO_ELEMENTS) and not found.isdisjoint(used_names(node)):
            found.update(filter(None, node.output))
    return found


def _blocks(nodes: Sequence[NodeProto], activations: set[str]) -> list[list[NodeProto]]:
    """About the square root of the nodes' number, which keeps the least in all."""
    nodes = [node for node in nodes if node.output[0] in activations]
    last_use = {name: at for at, node in enumerate(nodes) for name in used_names(node)}
    ends = Counter(at for name, at in last_use.items() if name in activations)
    crossing, alive = [], 0
    for at, node in enumerate(nodes):
        alive += sum(name in last_use for name in node.output) - ends[at]
        crossing.append(alive)
    length = max(_FEWEST_NODES, math.isqrt(len(nodes)) // 2)
    most = sorted(crossing)[len(nodes) // (2 * length)] if nodes else 0
    blocks: list[list[NodeProto]] = [[]]
    for node, count in zip(nodes, crossing, strict=True):
        blocks[-1].append(node)
        if count <= most and len(blocks[-1]) >= length and node is not nodes[-1]:
            blocks.append([])
    return blocks


def _inner(block: Sequence[NodeProto], activations: set[str], results: Collection[str]) -> set[str]:
    """The values of `block` that are not kept anyway. One with a subgraph is left as it is."""
    if any(item.type == AttributeProto.GRAPH for node in block for item in node.attribute):
        return set()
    return activations.intersection(name for node in block for name in node.output) - set(results)


def _again(op: NodeBuilder, block: Sequence[NodeProto], activations: set[str], gate: str) -> dict[str, str]:
    """Copy `block`, to run once `gate` is there. Maps its values to their copies.

    Its inputs are reshaped by a zero that is computed from `gate`, so no optimiser can merge the copy with
    the original.
    """
    first = op("Slice", op("Reshape", gate, op.constant([-1])), op.constant([0]), op.constant([1]))
    number = op("ReduceSum", op("Cast", first, to=TensorProto.FLOAT), keepdims=0)
    zero = op("Cast", op("Less", number, number), to=TensorProto.INT64)
    names: dict[str, str] = {}
    for node in block:
        for name in node.input:
            if name in activations and name not in names:
                names[name] = op("Reshape", name, op("Add", op("Shape", name), zero), allowzero=1)
        names |= {name: op.fresh(f"{name}_again") for name in node.output if name}
        copy = NodeProto.FromString(node.SerializeToString())
        copy.name = f"{names[node.output[0]]}/{node.op_type}"
        replace_all(copy.input, [names.get(name, name) for name in node.input])
        replace_all(copy.output, [names.get(name, name) for name in node.output])
        if is_op(copy, "BatchNormalization") and attribute(copy, "training_mode"):
            # onnxruntime 1.32 updates running statistics where they lie, so the copy gets ones of its own.
            copy.input[3:] = [op("Neg", name) for name in copy.input[3:]]
        op.nodes.append(copy)
    return names
