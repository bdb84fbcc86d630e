"""Following a value of the main graph back to an input, a dimension or a stored tensor."""

import math

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, numpy_helper

_KEEP_VALUES = (
    "Identity",
    "Cast",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Transpose",
    "Expand",
    "Tile",
)
_KEEP_SHAPE = ("Identity", "Cast", "DequantizeLinear")
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_MOST_STEPS = 64  # A damaged graph may run in a circle.
_LONGEST_LIST = 4096


def attribute(node: NodeProto, name: str) -> AttributeProto:
    """The node's attribute, or an empty one, whose numbers are 0."""
    return next((each for each in node.attribute if each.name == name), AttributeProto())


def operand(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


class Tracer:
    """A graph whose large tensors may lack their data."""

    def __init__(self, graph: GraphProto) -> None:
        self._makers = {name: node for node in graph.node for name in node.output if name}
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {value.name: value.type.tensor_type for value in graph.input}
        for node in graph.node:
            if node.op_type == "Constant" and node.output and attribute(node, "value").HasField("t"):
                self._tensors[node.output[0]] = attribute(node, "value").t

    def maker(self, name: str, *op_types: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and node.op_type in op_types and node.input else None

    def behind(self, name: str, op_types: tuple[str, ...]) -> str:
        """The value from which `name` comes through only these operators."""
        for _ in range(_MOST_STEPS):
            node = self.maker(name, *op_types)
            if node is None:
                break
            name = node.input[0]
        return name

    def origin(self, name: str) -> str:
        """The value whose integers `name` holds, in whatever shape."""
        for _ in range(_MOST_STEPS):
            node = self.maker(name, *_KEEP_VALUES)
            if node is None or (node.op_type == "Cast" and attribute(node, "to").i not in _WIDE_INTEGERS):
                break
            name = node.input[0]
        return name

    def integer_input(self, name: str) -> str | None:
        """The input of integers whose elements `name` holds."""
        name = self.origin(name)
        if name not in self._inputs or name in self._tensors:
            return None
        return name if self._inputs[name].elem_type in _WIDE_INTEGERS else None

    def stored_size(self, name: str, axis: int) -> int | None:
        """The size of an axis of a stored tensor, which may be quantised."""
        name = self.behind(name, _KEEP_SHAPE)
        reshape = self.maker(name, "Reshape")  # A table that shares the weights of a packed head.
        if reshape is not None and reshape.input[0] in self._tensors:
            size = dict(enumerate(self.items(operand(reshape, 1)) or ())).get(axis)
            return size if isinstance(size, int) and size > 0 else None
        tensor = self._tensors.get(name)
        if tensor is None or not -len(tensor.dims) <= axis < len(tensor.dims):
            return None
        return tensor.dims[axis] or None

    def items(self, name: str) -> list[int | str] | None:
        """The elements of a short stored tensor of integers or text."""
        name = self.origin(name)
        node = self._makers.get(name)
        if node is not None and node.op_type == "Constant" and name not in self._tensors:
            single = attribute(node, "value_int")
            return [single.i] if single.name else list(attribute(node, "value_ints").ints) or None
        tensor = self._tensors.get(name)
        if tensor is None or math.prod(tensor.dims) > _LONGEST_LIST or tensor.external_data:
            return None
        if tensor.data_type not in (*_WIDE_INTEGERS, TensorProto.STRING):
            return None
        try:
            return list(numpy_helper.to_array(tensor).ravel().tolist())
        except ValueError:  # Its data was stepped over.
            return None

    def number(self, name: str) -> int | None:
        items = self.items(name) or []
        return items[0] if len(items) == 1 and isinstance(items[0], int) else None

    def dimension(self, name: str, depth: int = 0) -> str | None:
        """The name of the inputs' dimension whose size the value `name` is."""
        name = self.origin(name)
        node = self.maker(name, "Gather", "Slice")
        shape = self.maker(self.origin(node.input[0]) if node else name, "Shape")
        if shape is None:
            return None
        if node is None:
            axis: int | None = attribute(shape, "start").i
            is_single = attribute(shape, "end").i == attribute(shape, "start").i + 1
        else:
            axis = self.number(operand(node, 1))
            end = self.number(operand(node, 2))
            is_single = node.op_type == "Gather" or (axis is not None and end == axis + 1)
            is_single &= not shape.attribute or not (
                attribute(shape, "start").i or attribute(shape, "end").name
            )
        return self._axis_name(shape.input[0], axis, depth) if is_single and axis is not None else None

    def _axis_name(self, name: str, axis: int, depth: int = 0) -> str | None:
        lookup = self.maker(self.behind(name, _KEEP_SHAPE), "Gather")
        if lookup is not None and axis >= 0 and not attribute(lookup, "axis").i:
            name = operand(lookup, 1)  # An embedding's first axes are those of its indices.
        name = self.behind(name, _KEEP_SHAPE)
        flattened = self.maker(name, "Reshape")  # transformers' `ids.view(-1, ids.shape[-1])`.
        shape = flattened and self.maker(operand(flattened, 1), "Concat")
        if shape and 0 <= axis < len(shape.input) and depth < _MOST_STEPS:
            return self.dimension(shape.input[axis], depth + 1)
        dims = self._inputs[name].shape.dim if name in self._inputs else ()
        return dims[axis].dim_param or None if -len(dims) <= axis < len(dims) else None

    def sequence_name(self, tokens: str) -> str | None:
        return self._axis_name(tokens, 1)
