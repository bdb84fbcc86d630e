"""The constraints that a graph proves: the rows of its tables, its classes and categories, and more.

Each rule starts at a node that bounds a value, and a `Tracer` follows that value back to an input, a
dimension or a stored tensor.
"""

import math
from collections.abc import Iterator

import attrs

from onnxbind._protos import GraphProto, NodeProto, TensorProto
from onnxbind.typeinfo._constraints import Constraints, Range
from onnxbind.typeinfo._dims import is_anonymous
from onnxbind.typeinfo._forward import ForwardTracer
from onnxbind.typeinfo._listing import listed_values
from onnxbind.typeinfo._nodes import Moving, Producers, field, is_op, operand

_CLASSIFIERS = ("ZipMap", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_KEEP_CLASSES = (*Moving.KEEP_SHAPE, "Reshape", "Normalizer", "Softmax")

_KEEP_VALUES = (*Moving.KEEP_ELEMENTS, *Moving.REPEATS)
_KEEP_SHAPE = (*Moving.KEEP_SHAPE, "DequantizeLinear")
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_MOST_STEPS = 64  # A damaged graph may run in a circle.
_LONGEST_LIST = 4096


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
        if tensor is None or tensor.data_type not in (*_WIDE_INTEGERS, TensorProto.STRING):
            return []
        try:
            return list(ForwardTracer.array_of(tensor, _LONGEST_LIST).ravel().tolist())
        except ValueError:  # It is long, or its data is elsewhere or was stepped over.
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


def with_derived(stated: Constraints, graph: GraphProto) -> Constraints:
    """`stated`, and what `graph` proves about the names that it leaves out."""
    tracer = Tracer(graph)
    highest: dict[str, int] = {}
    for node in graph.node:
        for name, limit in _limits(node, tracer):
            if name is not None and limit is not None and not is_anonymous(name):
                highest[name] = min(limit, highest.get(name, limit))
    ranges: dict[str, Range] = {name: (0, limit) for name, limit in highest.items()}
    labels = {value.name: classes for value in graph.output if (classes := _classes(value.name, tracer))}
    listed = listed_values(graph)
    return attrs.evolve(
        stated,
        ranges=ranges | stated.ranges,
        labels={**labels, **stated.labels},
        categories=listed.categories | stated.categories,
        keys=listed.keys | stated.keys,
        multiples=_multiples(tracer) | stated.multiples,
        lenient=listed.lenient.difference(stated.categories) | stated.lenient,
        column_categories=listed.column_categories | stated.column_categories,
        derived=True,
        derived_categories=True,
    )


def _multiples(tracer: Tracer) -> dict[str, int]:
    """The dimensions that a node cuts into equal parts, and fails on if it cannot."""
    multiples: dict[str, int] = {}
    for node in tracer.nodes:
        parts = {}
        has_sizes = operand(node, 1) or field(node, "split").name or field(node, "num_outputs").name
        if is_op(node, "SpaceToDepth"):
            parts = dict.fromkeys((2, 3), field(node, "blocksize").i)
        elif is_op(node, "Split") and not has_sizes:
            parts = {field(node, "axis").i: len(node.output)}
        for axis, count in parts.items():
            name = tracer.axis_name(operand(node, 0), axis)
            if name is not None and not is_anonymous(name) and count > 1:
                multiples[name] = math.lcm(count, multiples.get(name, 1))
    return {name: count for name, count in multiples.items() if count < 2**63}


def _limits(node: NodeProto, tracer: Tracer) -> Iterator[tuple[str | None, int | None]]:
    """Inputs and dimensions, each with the highest value that this node can take."""
    if node.op_type in ("Gather", "GatherBlockQuantized"):
        axis = field(node, "axis" if node.op_type == "Gather" else "gather_axis").i
        rows = tracer.stored_size(operand(node, 0), axis)
        if rows is not None:
            yield tracer.integer_input(operand(node, 1)), rows - 1
            yield _positions(operand(node, 1), rows, tracer)
    elif node.op_type == "EmbedLayerNormalization":
        for indices, table in ((0, 2), (1, 4), (8, 3)):
            rows = tracer.stored_size(operand(node, table), 0)
            yield tracer.integer_input(operand(node, indices)), rows and rows - 1
        if not operand(node, 8):
            yield tracer.axis_name(operand(node, 0), 1), tracer.stored_size(operand(node, 3), 0)
    elif node.op_type == "Add":  # A table of positions that is cut to the sequence, and added to it.
        for name in node.input:
            yield _leading_part(tracer.origin(name), tracer)


def _positions(indices: str, rows: int, tracer: Tracer) -> tuple[str | None, int | None]:
    """The dimension along which `indices` count, and how long it can be with a table of `rows`."""
    name = tracer.origin(indices)
    offset = 0
    shift = tracer.made_by(name, "Add")
    if shift is not None:
        name = tracer.origin(operand(shift, 0))
        offset = max(tracer.number(operand(shift, 1)) or 0, 0)
    counting = tracer.made_by(name, "Range")
    if counting is None:
        return _leading_part(name, tracer)
    if tracer.number(operand(counting, 2)) != 1 or tracer.number(operand(counting, 0)) != 0 or rows <= offset:
        return None, None
    return tracer.dimension(operand(counting, 1)), rows - offset


def _leading_part(name: str, tracer: Tracer) -> tuple[str | None, int | None]:
    """For `stored[..., :n]`: the dimension that `n` is, and the length of the stored axis."""
    part = tracer.made_by(name, "Slice")
    if part is None or tracer.number(operand(part, 1)) != 0:
        return None, None
    axis = tracer.number(operand(part, 3)) if operand(part, 3) else 0
    if axis is None or (operand(part, 4) and tracer.number(operand(part, 4)) != 1):
        return None, None
    length = tracer.stored_size(operand(part, 0), axis)
    return tracer.dimension(operand(part, 2)), None if length == 1 else length  # One row broadcasts.


def _classes(output: str, tracer: Tracer) -> list[str | int]:
    name = tracer.before(output, *_KEEP_CLASSES)
    lookup = tracer.made_by(name, "ArrayFeatureExtractor")
    if lookup is not None and tracer.made_by(tracer.origin(operand(lookup, 1)), "ArgMax"):
        return tracer.items(operand(lookup, 0))
    node = tracer.made_by(name, *_CLASSIFIERS)
    if node is None:
        return []
    if node.op_type == "SVMClassifier" and name != node.output[0] and not field(node, "prob_a").name:
        return []  # Its scores are for pairs of classes.
    for each in node.attribute:
        if each.name.startswith("classlabels_") and (each.strings or each.ints):
            return [text.decode(errors="replace") for text in each.strings] or list(each.ints)
    return []
