"""The constraints that a graph proves: the rows of its tables, and the classes of its classifiers."""

from collections.abc import Iterator

from onnx import GraphProto, NodeProto

from onnxbind.typeinfo._constraints._constraints import Constraints, Range
from onnxbind.typeinfo._constraints._tracing import Tracer, field
from onnxbind.typeinfo._dims import is_anonymous
from onnxbind.typeinfo._nodes import Moving, operand

_CLASSIFIERS = ("ZipMap", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
_KEEP_CLASSES = (*Moving.KEEP_SHAPE, "Reshape", "Normalizer", "Softmax")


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
    return Constraints(
        ranges=ranges | stated.ranges,
        columns=stated.columns,
        labels={**labels, **stated.labels},
        derived=True,
    )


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
