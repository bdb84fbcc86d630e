"""Reading a graph backwards, from a value to the node that computes it.

This is the half of `graphs.GraphIndex` that a signature needs to derive its constraints, and so it lies
here. The other packages take these names from `graphs`.
"""

from typing import Any

from onnxbind._protos import AttributeProto, GraphProto, NodeProto, TensorProto

_STANDARD_DOMAINS = ("", "ai.onnx")
TO_THE_END = 2**31 - 1  # Exporters write this, or more, for the end of an axis.


class Moving:
    """The operators that only move the elements of their first input, by how much of it they keep."""

    RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
    REPEATS = ("Expand", "Tile")
    SELECTS = ("Slice", "Split", "Gather")
    QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")  # They keep the shape, and round the elements.

    KEEP_SHAPE = ("Identity", "Cast")
    KEEP_ORDER = (*KEEP_SHAPE, *RESHAPES)
    KEEP_ELEMENTS = (*KEEP_ORDER, "Transpose")


def is_op(node: NodeProto | None, *op_types: str) -> bool:
    """Whether `node` is one of these standard operators."""
    return node is not None and node.op_type in op_types and node.domain in _STANDARD_DOMAINS


def operand(node: NodeProto, index: int) -> str:
    """The name of an optional input, which is empty when it is absent."""
    return node.input[index] if index < len(node.input) else ""


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    from onnx import helper

    return next((helper.get_attribute_value(item) for item in node.attribute if item.name == name), default)


def field(node: NodeProto, name: str) -> AttributeProto:
    """The node's attribute, or an empty one. Its fields read as 0 or empty, whatever type a file gave it."""
    return next((each for each in node.attribute if each.name == name), AttributeProto())


class Producers:
    """Where each value of a graph comes from. `places` gives the place in `nodes` of its producer.

    `inputs` has those that a call must give. The graph must not change while the index is in use.
    """

    domains: tuple[str, ...] = _STANDARD_DOMAINS

    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self.nodes = list(graph.node)
        self.places = {name: place for place, node in enumerate(self.nodes) for name in node.output if name}
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name: value for value in graph.input if value.name not in self.initializers}

    def producer(self, name: str) -> NodeProto | None:
        return self.nodes[self.places[name]] if name in self.places else None

    def made_by(self, name: str, *op_types: str) -> NodeProto | None:
        """The node that computes `name`, if it is one of these operators."""
        node = self.producer(name)
        if node is None or node.op_type not in op_types or node.domain not in self.domains:
            return None
        return node

    def before(self, name: str, *op_types: str) -> str:
        """The value from which a chain of these operators, through their first inputs, makes `name`."""
        seen = set()  # A damaged graph may have a cycle.
        while name not in seen:
            seen.add(name)
            node = self.made_by(name, *op_types)
            if node is not None and node.input:
                name = node.input[0]
        return name

    def stored(self, name: str) -> TensorProto | None:
        """The initializer that `name` is, or the tensor of its Constant."""
        name = self.before(name, "Identity")
        constant = self.made_by(name, "Constant")
        if constant is None:
            return self.initializers.get(name)
        return next((item.t for item in constant.attribute if item.HasField("t")), None)
