"""How much rounding each value of a model has been through."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from onnxbind.graphs import (
    Moving,
    annotate_types,
    is_op,
    nested_graphs,
    nested_nodes,
    replace_all,
    sorted_nodes,
    typed_values,
    used_names,
    without_weights,
)
from onnxbind.typeinfo import BY_CODE, ElementType

# The 8-bit and smaller floats are left out: casting to one is quantisation, and not rounding.
_EPSILON = {
    element_type: float(ml_dtypes.finfo(element_type.dtype).eps)  # type: ignore[no-untyped-call]
    for element_type in (
        ElementType.DOUBLE,
        ElementType.FLOAT,
        ElementType.FLOAT16,
        ElementType.BFLOAT16,
        ElementType.COMPLEX64,
        ElementType.COMPLEX128,
    )
}
SINGLE = _EPSILON[ElementType.FLOAT]

# Fast kernels for these are accurate relative to 1, and not to a result that is close to 0.
_SATURATING = frozenset(
    {"Sigmoid", "Tanh", "Erf", "Softplus", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Elu", "Selu"}
    | {"Celu", "Mish", "Swish", "HardSigmoid", "HardSwish", "LogSoftmax", "Sin", "Cos", "Log"}
)


class Precision(NamedTuple):
    """The epsilon of the coarsest float type on the way to a value, and the nodes on the longest way."""

    epsilon: float = 0.0
    depth: int = 0
    is_quantised: bool = False
    is_saturating: bool = False

    def joined(self, other: "Precision") -> "Precision":
        """The precision that covers both."""
        return Precision(
            max(self.epsilon, other.epsilon),
            max(self.depth, other.depth),
            self.is_quantised or other.is_quantised,
            self.is_saturating or other.is_saturating,
        )


def put_in_order(model: ModelProto) -> None:
    """Sort the nodes and record the types of the values, in place."""
    replace_all(model.graph.node, sorted_nodes(model.graph))
    annotate_types(model)


def model_precisions(model: ModelProto) -> dict[str, Precision]:
    """The precision of each value of any model, which is left as it is."""
    outline = without_weights(model)
    put_in_order(outline)
    return precisions(outline.graph)


def precisions(graph: GraphProto) -> dict[str, Precision]:
    """The precision of each value of a graph that was `put_in_order`. Any other name has the default."""
    epsilons = _epsilons(graph)
    found = defaultdict(Precision, {name: Precision(epsilon) for name, epsilon in epsilons.items()})
    for node in graph.node:
        reached = _after(node, found, epsilons)
        for name in node.output:
            found[name] = reached.joined(Precision(epsilons.get(name, 0.0)))
    return found


def _epsilons(graph: GraphProto) -> dict[str, float]:
    found = {}
    for scope in nested_graphs(graph):
        for name, value in typed_values(scope).items():
            element_type = BY_CODE.get(value.type.tensor_type.elem_type)
            if element_type in _EPSILON:
                found[name] = _EPSILON[element_type]
    return found


def _after(node: NodeProto, found: Mapping[str, Precision], epsilons: Mapping[str, float]) -> Precision:
    if is_op(node, "Shape", "Size"):
        return Precision()
    before = Precision()
    for name in used_names(node):
        before = before.joined(found[name])
    if is_op(node, *Moving.KEEP_ELEMENTS):
        return before
    steps = list(nested_nodes([node]))
    inner_epsilons = [epsilons.get(name, 0.0) for step in steps for name in step.output]
    # The classical models compute in float32, whatever their inputs are.
    own_epsilon = SINGLE if node.domain == "ai.onnx.ml" else 0.0
    return Precision(
        max([before.epsilon, own_epsilon, *inner_epsilons]),
        before.depth + len(steps),
        before.is_quantised or any("Quantize" in step.op_type for step in steps),
        node.op_type in _SATURATING or node.domain == "ai.onnx.ml",
    )


def nudged(feeds: Mapping[str, Any]) -> dict[str, Any]:
    """`feeds` with each float moved to a neighbouring one. What that changes, rounding may change too."""
    generator = np.random.default_rng(0)
    result = dict(feeds)
    for name, value in feeds.items():
        if isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64):
            towards = generator.choice(np.array([-np.inf, np.inf], value.dtype), value.shape)
            # A whole number may be a mask, a size or an index, where the smallest step is a large one.
            is_exact = value == np.round(value)
            with np.errstate(all="ignore"):
                result[name] = np.where(is_exact, value, np.nextafter(value, towards))
    return result
