"""A copy of a model that rounds at random, to show how far rounding can move each element of an output.

Each node that rounds gets operands that are off by a small random share. The error then takes the model's
own way, so it is large where large terms cancel, and small in a small column beside a large one.

The copy keeps the plain nodes beside the shaken ones. Whatever gives whole numbers or jumps reads the plain
values, so the noise changes no shape, index, branch or step of a quantiser.
"""

from collections import ChainMap
from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.comparing._measure import _operators as operators
from onnxbind.comparing._measure._noise import Noise
from onnxbind.comparing._measure._precision import CLASSICAL, EPSILON, SINGLE, Outline
from onnxbind.graphs import (
    NodeBuilder,
    attribute,
    graphs_of,
    initializer_names,
    is_op,
    nested_nodes,
    remove_unused_nodes,
    replace_all,
    subgraphs,
    used_names,
)

DEVIATIONS_ALLOWED = 6

# The epsilons that one operand may be off by, which is that many standard deviations of its noise.
_OF_SHORT = 32
_OF_SUM = 128
_OF_HALF = 10  # Half precision is summed in float32.
# The deviation of the noise at a tie or a step, in epsilons of the largest element.
_AT_AN_EDGE = 16
_AT_AN_EDGE_IN_HALF = 2

_Twins = ChainMap[str, str]  # The shaken twin of each value that has one.


def shaken(outline: Outline, outputs: Collection[str]) -> ModelProto:
    """The copy. Its outputs stand for `outputs`, in that order, and its last input takes a `noise_table`."""
    model = _with_outputs(outline, outputs)
    build = NodeBuilder(model, "shaken")
    noise = Noise(build)
    _Shaker(outline, build, noise).shake(model.graph, ChainMap())
    return _completed(model, outline, noise)


def edges(outline: Outline, *, with_quantisers: bool) -> set[str]:
    """The floats whose last bits may differ between honest runs, and then decide a tie or a step."""
    found: set[str] = set()
    for node in nested_nodes(outline.model.graph.node):
        if operators.quantises(node):
            found.update(node.input[:1] if with_quantisers else ())
        elif operators.jumps(node) or node.op_type in operators.CHOOSING:
            found.update(name for name in node.input if outline.precisions[name].may_vary)
    return {name for name in found if outline.epsilon(name)}


def shaken_at_edges(
    outline: Outline, outputs: Collection[str], moved: set[str], epsilon: float
) -> ModelProto:
    """A copy in which the `moved` values go up and down by a few `epsilon` of their largest element."""
    model = _with_outputs(outline, outputs)
    build = NodeBuilder(model, "shaken")
    noise = Noise(build)
    deviation = epsilon * (_AT_AN_EDGE_IN_HALF if epsilon > SINGLE else _AT_AN_EDGE)
    for graph in graphs_of(model.graph):
        for node in graph.node:
            if operators.jumps(node) or node.op_type in operators.CHOOSING:
                node.input[:] = [
                    noise.jittered(name, outline.types[name], deviation) if name in moved else name
                    for name in node.input
                ]
            build.nodes.append(node)
        replace_all(graph.node, build.take())
    return _completed(model, outline, noise)


def _with_outputs(outline: Outline, outputs: Collection[str]) -> ModelProto:
    model = ModelProto()
    model.CopyFrom(outline.model)
    del model.metadata_props[:]
    declared = {value.name: value for value in outline.model.graph.output}
    replace_all(model.graph.output, [declared[name] for name in outputs])
    return model


def _completed(model: ModelProto, outline: Outline, noise: Noise) -> ModelProto:
    graph = model.graph
    replace_all(graph.node, [*noise.shared, *graph.node])
    remove_unused_nodes(graph)
    source = outline.source.graph
    replace_all(graph.input, [*source.input, noise.input])
    held = initializer_names(graph)
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name not in held)
    replace_all(graph.sparse_initializer, source.sparse_initializer)
    return model


class _Shaker:
    def __init__(self, outline: Outline, build: NodeBuilder, noise: Noise) -> None:
        self._outline = outline
        self._build = build
        self._noise = noise
        self._weights = initializer_names(outline.source.graph)

    def shake(self, graph: GraphProto, outer: _Twins) -> None:
        """Add the shaken nodes to `graph`. `outer` has the twins of the values that it may capture."""
        twins = outer.new_child()
        self._weights |= initializer_names(graph)
        for node in graph.node:
            self._build.nodes.append(node)
            self._add_twin(node, twins)
        for value in graph.output:
            twin = twins.get(value.name, value.name)
            if self._is_rounded_to_half(value.name):
                deviation = _deviation(self._outline.epsilon(value.name), is_sum=False)
                twin = self._noise.shrunk(twin, self._outline.types[value.name], deviation, spares_ones=False)
            value.name = twin
        replace_all(graph.node, self._build.take())

    def _add_twin(self, node: NodeProto, twins: _Twins) -> None:
        if self._weights.issuperset(used_names(node)):
            self._weights.update(node.output)
        carried = [name for name in node.output if self._may_hold_floats(name)]
        results = {name: name for name in carried}
        if carried and not operators.jumps(node):
            results = self._rerun(node, twins) or results
        for name in carried:
            twins[name] = self._off_by_an_amount(results[name], name, node)

    def _may_hold_floats(self, name: str) -> bool:
        code = self._outline.types.get(name)
        return bool(name) and (code is None or code in EPSILON)

    def _rerun(self, node: NodeProto, twins: _Twins) -> dict[str, str]:
        """Add the node again, on shaken operands. Gives its new outputs; none if nothing would change."""
        operands = [twins.get(name, name) for name in node.input]
        if node.op_type in operators.ONE_OPERAND:
            operands[1:] = node.input[1:]
        for place in self._rounded_operands(node):
            name = node.input[place]
            operands[place] = self._off_by_a_share(operands[place], name, node)
        if operands == list(node.input) and not any(subgraphs(node)):
            return {}
        twin = NodeProto()
        twin.CopyFrom(node)
        twin.name = ""
        twin.input[:] = operands
        twin.output[:] = [name and self._build.fresh(f"{name}/shaken") for name in node.output]
        around = self._build.take()
        for body in subgraphs(twin):
            self.shake(body, twins)
        around.append(twin)
        self._build.nodes = around
        return dict(zip(node.output, twin.output, strict=True))

    def _rounded_operands(self, node: NodeProto) -> list[int]:
        floats = [place for place, name in enumerate(node.input) if self._outline.epsilon(name)]
        if node.op_type in operators.EXACT or node.op_type == "DequantizeLinear":
            return []
        first = [place for place in floats if place == 0]
        if node.op_type in operators.CASTS:
            return first if self._is_rounding_cast(node) else []
        if node.op_type in operators.ONE_OPERAND:
            return first
        # Noise on one factor does for both. A folded normalisation rounds its weights into new ones.
        computed = [place for place in floats if node.input[place] not in self._weights]
        return floats if is_op(node, "BatchNormalization") else computed or floats

    def _is_rounding_cast(self, node: NodeProto) -> bool:
        """Whether it rounds, or ends a stretch in a coarser type that did."""
        before = self._outline.epsilon(node.input[0])
        after = self._outline.epsilon(node.output[0])
        return after > before or (after < before <= self._outline.precisions[node.input[0]].epsilon)

    def _is_rounded_to_half(self, name: str) -> bool:
        return self._outline.epsilon(name) > SINGLE and self._outline.precisions[name].is_half

    def _epsilon(self, node: NodeProto, operand: str) -> float:
        least = SINGLE if node.domain == CLASSICAL else 0.0
        return max(self._outline.epsilon(operand), self._outline.epsilon(node.output[0]), least)

    def _off_by_a_share(self, twin: str, name: str, node: NodeProto) -> str:
        epsilon = self._epsilon(node, name)
        is_cast = node.op_type in operators.CASTS
        deviation = _deviation(epsilon, is_sum=not (is_cast or node.op_type in operators.SHORT))
        # A mask is worked into a bias as `(1 - mask) * -1e9`, which is exact.
        may_be_mask = is_op(node, "Add", "Sub", "Mul") or (is_cast and epsilon <= SINGLE)
        return self._noise.shrunk(twin, self._outline.types[name], deviation, spares_ones=may_be_mask)

    def _off_by_an_amount(self, twin: str, name: str, node: NodeProto) -> str:
        """Add the error of a node that has terms inside it, which the size of its result does not tell."""
        size = node.input[0] if node.op_type in operators.GATED else _inner_terms(node)
        if size is None or not self._outline.epsilon(name):
            return twin
        deviation = _deviation(min(self._epsilon(node, name), SINGLE), is_sum=True)
        return self._noise.shifted(twin, self._outline.types[name], deviation, size)


def _deviation(epsilon: float, *, is_sum: bool) -> float:
    allowed = _OF_SUM if is_sum else _OF_SHORT
    return (_OF_HALF if epsilon > SINGLE else allowed) * epsilon / DEVIATIONS_ALLOWED


def _inner_terms(node: NodeProto) -> ArrayLike | None:
    """The size of the terms that a node adds up or rounds inside, if its operands do not tell it."""
    if node.op_type in operators.TREES:
        return _leaf_sums(node)
    if node.op_type in ("SVMRegressor", "SVMClassifier"):
        return float(np.abs(attribute(node, "coefficients", [1.0])).max())
    return 1.0 if node.op_type in operators.SATURATING else None


def _leaf_sums(node: NodeProto) -> ArrayLike:
    """For each target, the length of a vector of one leaf from each tree. Classes share the largest."""
    weights = _listed(node, "target_weights", "class_weights", "leaf_weights")
    targets = _listed(node, "target_ids", "class_ids", "leaf_targetids").astype(np.int64)
    trees = len(np.unique(_listed(node, "target_treeids", "class_treeids", "tree_roots")))
    count = attribute(node, "n_targets", 1)
    squares = np.bincount(targets, np.square(weights), count)
    sums = np.sqrt(trees * squares / np.maximum(np.bincount(targets, minlength=count), 1))
    return sums.max() if node.op_type == "TreeEnsembleClassifier" else sums


def _listed(node: NodeProto, *names: str) -> NDArray[np.float64]:
    """The numbers under whichever of these names the node has, as a list or as a tensor."""
    for name in names:
        items = attribute(node, name, attribute(node, f"{name}_as_tensor"))
        if items is not None:
            return np.asarray(
                numpy_helper.to_array(items) if isinstance(items, TensorProto) else items, float
            )
    return np.empty(0)
