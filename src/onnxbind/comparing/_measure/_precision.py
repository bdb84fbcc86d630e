"""The float types of a model's values, and which of them have rounded a value on its way."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, numpy_helper

from onnxbind.comparing._measure._noise import FIRST_OPSET
from onnxbind.comparing._measure._operators import ARITHMETIC, CASTS, EXACT, is_stepped
from onnxbind.errors import UnsupportedError
from onnxbind.graphs import (
    GraphIndex,
    annotate_types,
    find_schema,
    is_op,
    nested_graphs,
    nested_nodes,
    opset_versions,
    replace_all,
    sorted_nodes,
    standard_domain,
    subgraphs,
    typed_values,
    used_names,
    without_weights,
)
from onnxbind.graphs.opsets import default_opset, raise_opset
from onnxbind.typeinfo import BY_CODE, ElementType, float_facts

# By the code of each type. The 8-bit and smaller floats are left out: a cast to one is quantisation.
EPSILON = {
    element_type.code: float(float_facts(element_type).eps)
    for element_type in (ElementType.DOUBLE, ElementType.FLOAT, ElementType.FLOAT16, ElementType.BFLOAT16)
}
SINGLE = EPSILON[TensorProto.FLOAT]
_RAISED_OPSET = 15
CLASSICAL = "ai.onnx.ml"  # Its operators compute in float32, whatever their inputs are.


class Precision(NamedTuple):
    """The epsilon of the coarsest type that rounded a value, and the nodes on the longest way to it.

    `may_vary` says that runtimes may differ in it, as they do in a sum but not in a single product.
    """

    epsilon: float = 0.0
    depth: int = 0
    may_vary: bool = False

    @property
    def is_half(self) -> bool:
        return self.epsilon > SINGLE

    def joined(self, other: "Precision") -> "Precision":
        """The precision that covers both."""
        return Precision(
            max(self.epsilon, other.epsilon), max(self.depth, other.depth), self.may_vary or other.may_vary
        )


class Outline:
    """A model's nodes in order, with its functions spelled out and without its weights.

    `types` has the code of each tensor's element type, where that can be told. `rounded` names the inputs
    and weights that are rounded copies of the other side's. The rest are exact, in whatever type they come.
    """

    def __init__(self, model: ModelProto, rounded: Collection[str] = ()) -> None:
        self.source = model
        self.model = without_weights(model)
        if model.functions or (default_opset(model) or 0) < FIRST_OPSET:
            with suppress(UnsupportedError):  # Its types can still be read.
                self.model = raise_opset(self.model, _RAISED_OPSET)
        put_in_order(self.model)
        self.types = _element_types(self.model)
        self.precisions: dict[str, Precision] = defaultdict(Precision)
        for name in rounded:
            self.precisions[name] = Precision(self.epsilon(name))
        self._follow(self.model.graph)

    def epsilon(self, name: str) -> float:
        """That of a value's type; 0 if it is no tensor of floats."""
        return EPSILON.get(self.types.get(name, 0), 0.0)

    def precision(self, name: str) -> Precision:
        """A value that nothing has rounded counts as float32, or as double if it is one."""
        found = self.precisions[name]
        return found._replace(epsilon=found.epsilon or min(self.epsilon(name) or SINGLE, SINGLE))

    def _follow(self, graph: GraphProto) -> None:
        for node in graph.node:
            if is_op(node, "Shape", "Size"):
                continue
            reached = Precision()
            for name in used_names(node):
                reached = reached.joined(self.precisions[name])
            for body in subgraphs(node):
                self._follow(body)
                for value in body.output:
                    reached = reached.joined(self.precisions[value.name])
            for name in node.output:
                after = self._after(node, name, reached)
                self.precisions[name] = after._replace(may_vary=after.may_vary and not is_stepped(node))

    def _after(self, node: NodeProto, name: str, reached: Precision) -> Precision:
        epsilon = self.epsilon(name)
        if node.op_type in CASTS:
            is_widened = self.epsilon(node.input[0]) >= epsilon
            return reached if is_widened else reached.joined(Precision(epsilon))
        if node.domain == CLASSICAL:
            epsilon = max(epsilon, SINGLE)
        elif node.op_type in EXACT:
            return reached
        may_vary = node.op_type not in ARITHMETIC and node.op_type not in EXACT
        return reached.joined(Precision(epsilon, reached.depth + 1, may_vary))


def put_in_order(model: ModelProto) -> None:
    """Sort the nodes and record the types of the values, in place."""
    replace_all(model.graph.node, sorted_nodes(model.graph))
    annotate_types(model)


def _element_types(model: ModelProto) -> dict[str, int]:
    types = {}
    for scope in nested_graphs(model.graph):
        for name, value in typed_values(scope).items():
            types[name] = value.type.tensor_type.elem_type
    versions = opset_versions(model)
    for node in nested_nodes(model.graph.node):
        if not all(name in types for name in node.output):  # ONNX's inference stops at an unknown operator.
            for name, code in list(_types_of_results(node, versions, types)):
                types.setdefault(name, code)
    return {name: code for name, code in types.items() if code}


def _types_of_results(
    node: NodeProto, versions: Mapping[str, int], types: Mapping[str, int]
) -> Iterator[tuple[str, int]]:
    schema = find_schema(node.op_type, node.domain, versions.get(standard_domain(node.domain)))
    if schema is None:
        floats = [types[name] for name in node.input if types.get(name) in EPSILON]
        gives_integers = node.op_type.startswith(("QLinear", "QGemm", "QOrdered", "Quantize"))
        if floats and not gives_integers:
            yield node.output[0], floats[0]
        return
    operands = zip(schema.inputs, node.input, strict=False)
    bound = {formal.type_str: types[name] for formal, name in operands if name in types}
    for place, name in enumerate(node.output):
        formal = schema.outputs[min(place, len(schema.outputs) - 1)]
        if formal.type_str in bound:
            yield name, bound[formal.type_str]


def rounded_sources(ours: ModelProto, theirs: ModelProto) -> set[str]:
    """Those of our inputs and weights that are rounded copies of theirs, as far as types and shapes tell."""
    return set() if ours is theirs else _rounded_inputs(ours, theirs) | _rounded_weights(ours, theirs)


def _rounded_inputs(ours: ModelProto, theirs: ModelProto) -> set[str]:
    our_epsilons = _input_epsilons(ours)
    their_epsilons = _input_epsilons(theirs)
    finest = min(their_epsilons.values(), default=1.0)
    return {name for name, epsilon in our_epsilons.items() if epsilon > their_epsilons.get(name, finest)}


def _input_epsilons(model: ModelProto) -> dict[str, float]:
    codes = {name: value.type.tensor_type.elem_type for name, value in GraphIndex(model.graph).inputs.items()}
    return {name: EPSILON[code] for name, code in codes.items() if code in EPSILON}


def _rounded_weights(ours: ModelProto, theirs: ModelProto) -> set[str]:
    by_shape = defaultdict(list)
    for tensor in _float_weights(theirs).values():
        by_shape[tuple(tensor.dims)].append(tensor)
    found = set()
    for name, tensor in _float_weights(ours).items():
        if any(_loses_digits(original, tensor.data_type) for original in by_shape[tuple(tensor.dims)]):
            found.add(name)
    return found


def _float_weights(model: ModelProto) -> dict[str, TensorProto]:
    found = {tensor.name: tensor for graph in nested_graphs(model.graph) for tensor in graph.initializer}
    for node in nested_nodes(model.graph.node):
        if is_op(node, "Constant"):
            found[node.output[0]] = node.attribute[0].t
    return {name: tensor for name, tensor in found.items() if tensor.data_type in EPSILON}


def _loses_digits(original: TensorProto, code: int) -> bool:
    if EPSILON[code] <= EPSILON[original.data_type]:
        return False
    if original.external_data:
        return True  # It is too large to read for this.
    exact = numpy_helper.to_array(original)
    with np.errstate(all="ignore"):
        coarse = exact.astype(BY_CODE[code].dtype)
    return not np.array_equal(coarse.astype(exact.dtype), exact)
