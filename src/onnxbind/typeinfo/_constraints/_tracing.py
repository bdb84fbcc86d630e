"""Following a value of the main graph back to an input, a dimension or a stored tensor."""

import math

from onnx import AttributeProto, NodeProto, TensorProto, numpy_helper

from onnxbind.typeinfo._nodes import Moving, Producers, operand

_KEEP_VALUES = (*Moving.KEEP_ELEMENTS, *Moving.REPEATS)
_KEEP_SHAPE = (*Moving.KEEP_SHAPE, "DequantizeLinear")
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_MOST_STEPS = 64  # A damaged graph may run in a circle.
_LONGEST_LIST = 4096


def field(node: NodeProto, name: str) -> AttributeProto:
    """The node's attribute, or an empty one. Its fields read as 0 or empty, whatever type a file gave it."""
    return next((each for each in node.attribute if each.name == name), AttributeProto())


class Tracer(Producers):
    """A graph whose large tensors may lack their data."""

    domains = (*Producers.domains, "ai.onnx.ml", "com.microsoft")

    def origin(self, name: str) -> str:
        """The value whose integers `name` holds, in whatever shape."""
        for _ in range(_MOST_STEPS):
            node = self.made_by(name, *_KEEP_VALUES)
            if node is None or (node.op_type == "Cast" and field(node, "to").i not in _WIDE_INTEGERS):
                break
            name = operand(node, 0)
        return name

    def integer_input(self, name: str) -> str | None:
        """The input of integers whose elements `name` holds."""
        value = self.inputs.get(self.origin(name))
        if value is None or value.type.tensor_type.elem_type not in _WIDE_INTEGERS:
            return None
        return value.name

    def stored_size(self, name: str, axis: int) -> int | None:
        """The size of an axis of a stored tensor, which may be quantised."""
        name = self.before(name, *_KEEP_SHAPE)
        reshape = self.made_by(name, "Reshape")  # A table that shares the weights of a packed head.
        if reshape is not None and self.stored(operand(reshape, 0)) is not None:
            size = dict(enumerate(self.items(operand(reshape, 1)))).get(axis)
            return size if isinstance(size, int) and size > 0 else None
        tensor = self.stored(name)
        if tensor is None or not -len(tensor.dims) <= axis < len(tensor.dims):
            return None
        return tensor.dims[axis] or None

    def items(self, name: str) -> list[int | str]:
        """The elements of a short stored tensor of integers or text. Any other value has none."""
        name = self.origin(name)
        tensor = self.stored(name)
        constant = self.made_by(name, "Constant")
        if tensor is None and constant is not None:
            single = field(constant, "value_int")
            return [single.i] if single.name else list(field(constant, "value_ints").ints)
        if tensor is None or math.prod(tensor.dims) > _LONGEST_LIST or tensor.external_data:
            return []
        if tensor.data_type not in (*_WIDE_INTEGERS, TensorProto.STRING):
            return []
        try:
            return list(numpy_helper.to_array(tensor).ravel().tolist())
        except ValueError:  # Its data was stepped over.
            return []

    def number(self, name: str) -> int | None:
        items = self.items(name)
        return items[0] if len(items) == 1 and isinstance(items[0], int) else None

    def dimension(self, name: str, depth: int = 0) -> str | None:
        """The name of the inputs' dimension whose size the value `name` is."""
        name = self.origin(name)
        choice = self.made_by(name, "Gather", "Slice")
        shape = self.made_by(name if choice is None else self.origin(operand(choice, 0)), "Shape")
        if shape is None:
            return None
        axis = self._chosen_axis(shape, choice)
        return None if axis is None else self.axis_name(operand(shape, 0), axis, depth)

    def _chosen_axis(self, shape: NodeProto, choice: NodeProto | None) -> int | None:
        """The one axis whose size a Shape gives, by its own attributes or through the `choice` after it."""
        start = field(shape, "start")
        end = field(shape, "end")
        if choice is None:
            return start.i if end.i == start.i + 1 else None
        axis = self.number(operand(choice, 1))
        if axis is None or start.i or end.name:
            return None
        if choice.op_type == "Slice" and self.number(operand(choice, 2)) != axis + 1:
            return None
        return axis

    def axis_name(self, name: str, axis: int, depth: int = 0) -> str | None:
        """The name of the inputs' dimension that this axis of a value is."""
        lookup = self.made_by(self.before(name, *_KEEP_SHAPE), "Gather")
        if lookup is not None and axis >= 0 and not field(lookup, "axis").i:
            name = operand(lookup, 1)  # An embedding's first axes are those of its indices.
        name = self.before(name, *_KEEP_SHAPE)
        flattened = self.made_by(name, "Reshape")  # transformers' `ids.view(-1, ids.shape[-1])`.
        shape = flattened and self.made_by(operand(flattened, 1), "Concat")
        if shape and 0 <= axis < len(shape.input) and depth < _MOST_STEPS:
            return self.dimension(shape.input[axis], depth + 1)
        dims = self.inputs[name].type.tensor_type.shape.dim if name in self.inputs else ()
        if not -len(dims) <= axis < len(dims):
            return None
        return dims[axis].dim_param or None
