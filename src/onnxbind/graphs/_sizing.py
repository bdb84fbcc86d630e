"""Where the values of a call, and not only its shapes, decide the shape of a result."""

from collections.abc import Iterable

from onnxbind._protos import GraphProto, NodeProto
from onnxbind.graphs._walk import initializer_names, sorted_nodes, subgraphs, used_names
from onnxbind.typeinfo import is_op, operand

_SIZING_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Split", "Pad", "TopK", "OneHot", "Compress"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "NonZero", "Unique"), (0,)),
    **dict.fromkeys(("StringSplit", "StringNormalizer", "Tokenizer"), (0,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "SplitToSequence", "SequenceAt", "Upsample"), (1,)),
    **dict.fromkeys(("Range", "NonMaxSuppression"), (0, 1, 2)),
    "Loop": (0, 1),
    "Slice": (1, 2, 3, 4),
    "Resize": (2, 3),
}


def sizing_operands(node: NodeProto) -> list[str]:
    return [name for place in _SIZING_OPERANDS.get(node.op_type, ()) if (name := operand(node, place))]


def sized_by_values(graph: GraphProto, sources: Iterable[str] | None = None) -> set[str]:
    """The values whose shape may follow the elements of `sources`, which are by default the inputs."""
    if sources is None:
        sources = {value.name for value in graph.input} - initializer_names(graph)
    return _followed(graph, set(sources))


def _followed(graph: GraphProto, from_values: set[str]) -> set[str]:
    """As `sized_by_values`. `from_values` gains each value whose elements follow one in it."""
    sized: set[str] = set()
    for node in sorted_nodes(graph):
        reads = used_names(node)
        if not sized.isdisjoint(reads) or _sizes_by_values(node, from_values.intersection(reads)):
            sized.update(filter(None, node.output))
            from_values.update(filter(None, node.output))
        elif not from_values.isdisjoint(reads) and not is_op(node, "Shape", "Size"):
            from_values.update(filter(None, node.output))
    return sized


def _sizes_by_values(node: NodeProto, sources: set[str]) -> bool:
    """Whether the elements of `sources` may decide a shape in the node, or in one of its subgraphs."""
    deciding = node.input[:1] if is_op(node, "If") else sizing_operands(node)
    if not sources.isdisjoint(deciding):
        return True
    for body in subgraphs(node) if sources else ():
        from_values = sources | {value.name for value in body.input[2 if is_op(node, "Loop") else 0 :]}
        if _followed(body, from_values) or (is_op(node, "Loop") and body.output[0].name in from_values):
            return True
    return False
