"""Rewriting the operators that know maps, since none builds a map from tensors or takes one apart.

Each rewrite does what onnxruntime's kernel does, also where the specification is silent.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxbind._protos import GraphProto, ModelProto, NodeProto, TensorProto
from onnxbind.graphs._containers._builder import BoundaryBuilder, Obstacle, described
from onnxbind.graphs._cut import inferred_declarations
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._walk import captured_names, subgraphs
from onnxbind.typeinfo import ElementType, MapInfo, TensorInfo, attribute, field, is_op, string_array
from onnxbind.values import Array

ML_DOMAIN = "ai.onnx.ml"
_FIRST_WITH_NEGATIVE_AXES = 11
_FIRST_WITH_SCATTER_ELEMENTS = 11
_FIRST_WITH_BOUNDS_AS_INPUTS = 10
_CAST_TARGETS = {
    b"TO_FLOAT": ElementType.FLOAT,
    b"TO_INT64": ElementType.INT64,
    b"TO_STRING": ElementType.STRING,
}


def is_ml_op(node: NodeProto | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and node.domain == ML_DOMAIN


def readers_of(graph: GraphProto, name: str) -> Iterator[tuple[GraphProto, NodeProto]]:
    """The nodes that read `name`, or a copy that Identity makes of it, at any depth and with their graphs."""
    index = GraphIndex(graph)
    for alias in index.after(name, "Identity"):
        for node in index.readers(alias):
            if alias in node.input:
                yield graph, node
            for body in subgraphs(node):
                if alias not in captured_names(body):
                    continue
                if {value.name for value in body.output} & {*GraphIndex(body).after(alias, "Identity")}:
                    raise Obstacle(f"{described(node)} returns it from a subgraph")
                yield from readers_of(body, alias)


def zipmap_keys(zipmap: NodeProto) -> Array:
    texts = field(zipmap, "classlabels_strings").strings
    return string_array(texts) if texts else np.array(field(zipmap, "classlabels_int64s").ints, np.int64)


def zipmap_matrix(op: BoundaryBuilder, model: ModelProto, zipmap: NodeProto, out: str) -> None:
    """A ZipMap also takes a vector, as one row."""
    scores = zipmap.input[0]
    if op.opset >= _FIRST_WITH_NEGATIVE_AXES:
        op("Flatten", scores, out=out, axis=-1)
        return
    declared = inferred_declarations(model).get(scores)
    if declared is not None and len(declared.type.tensor_type.shape.dim) == 1:
        op("Flatten", scores, out=out, axis=0)
    else:
        op("Identity", scores, out=out)


def rewrite_reader(
    op: BoundaryBuilder, graph: GraphProto, node: NodeProto, info: MapInfo, keys: str, values: str
) -> None:
    """Add the nodes that give the result of `node` from a map's `keys` and `values`."""
    assert isinstance(info.value, TensorInfo)
    if is_ml_op(node, "DictVectorizer"):
        row = _vectorized(op, node, info.key_type, info.value.element_type, keys, values)
    elif is_ml_op(node, "CastMap"):
        row = _cast_map(op, graph, node, info.value.element_type, keys, values)
    else:
        raise Obstacle(f"{described(node)} reads it, and is neither DictVectorizer nor CastMap")
    op("Flatten", row, out=node.output[0], axis=0)


def _vectorized(
    op: BoundaryBuilder, node: NodeProto, key_type: ElementType, element: ElementType, keys: str, values: str
) -> str:
    vocabulary = list(field(node, "string_vocabulary").strings)
    if key_type is not ElementType.STRING:  # LabelEncoder would need a later opset for integer keys.
        vocabulary = [b"%d" % key for key in field(node, "int64_vocabulary").ints]
        keys = op("Cast", keys, to=TensorProto.STRING)
    if not vocabulary:
        raise Obstacle(f"{described(node)} has no vocabulary for keys of type {key_type}")
    slot_of = {word: slot for slot, word in enumerate(dict.fromkeys(vocabulary))}
    count = len(slot_of)
    table: dict[str, Any] = {"cats_strings": list(slot_of), "cats_int64s": range(count)}
    slots = op("CategoryMapper", keys, domain=ML_DOMAIN, default_int64=count, default_string="", **table)
    row = _scattered(op, slots, values, count, element, "")
    if count == len(vocabulary):
        return row
    return op("Gather", row, op.constant([slot_of[word] for word in vocabulary]))


def _cast_map(
    op: BoundaryBuilder, graph: GraphProto, node: NodeProto, element: ElementType, keys: str, values: str
) -> str:
    target = _CAST_TARGETS.get(attribute(node, "cast_to", b"TO_FLOAT"))
    if target is None:
        raise Obstacle(f"{described(node)} has an unknown 'cast_to'")
    if target is ElementType.STRING and element is not ElementType.STRING:
        _require_read_back(graph, node)
        target = ElementType.DOUBLE
        million = op.constant(1e6, np.float64)
        values = op("Div", op("Round", op("Mul", op("Cast", values, to=target.code), million)), million)
    elif target is not element:
        values = op("Cast", values, to=target.code)
    if attribute(node, "map_form", b"DENSE") == b"DENSE":
        _, order = op.expand(
            "sort (keys) => (sorted, order) { n = Shape(keys) sorted, order = TopK<largest = 0>(keys, n) }",
            keys,
        )
        return op("Gather", values, order)
    count = attribute(node, "max_map", 1)
    slots = op("Where", op("Less", keys, op.constant(count)), keys, op.constant(count))
    # A negative key is an error, so it gets a slot that does not exist.
    slots = op("Where", op("Less", keys, op.constant(0)), op.constant(count + 1), slots)
    return _scattered(op, slots, values, count, target, "0.f")


def _require_read_back(graph: GraphProto, node: NodeProto) -> None:
    """CastMap writes a number with six decimals, and Cast cannot. A rounded double does for a parser."""
    index = GraphIndex(graph)
    text = node.output[0]
    parsers = [
        reader
        for reader in index.readers(text)
        if is_op(reader, "Cast") and attribute(reader, "to") in (TensorProto.FLOAT, TensorProto.DOUBLE)
    ]
    if len(parsers) < index.uses[text]:
        raise Obstacle(f"{described(node)} writes numbers as text, and no other operator spells them alike")


def _scattered(
    op: BoundaryBuilder, slots: str, values: str, count: int, element: ElementType, gap: str
) -> str:
    """A vector of `count` zeros, or texts `gap`, with `values` in their slots. Slot `count` is dropped."""
    blank = op.constant(gap if element is ElementType.STRING else 0, element.dtype)
    row = op("Expand", blank, op.constant([count + 1]))
    if op.opset >= _FIRST_WITH_SCATTER_ELEMENTS:
        row = op("ScatterElements", row, slots, values)
    else:
        row = op("Scatter", row, slots, values)
    if op.opset < _FIRST_WITH_BOUNDS_AS_INPUTS:
        return op("Slice", row, starts=[0], ends=[count])
    return op("Slice", row, op.constant([0]), op.constant([count]))
