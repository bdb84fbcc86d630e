"""Which inputs may be given large numbers, and which have examples in the graph."""

from typing import Any

from onnx import GraphProto, NodeProto, numpy_helper

from onnxbind.comparing._measure import Outline
from onnxbind.graphs import GraphIndex, Moving, is_op, nested_nodes, operand, used_names
from onnxbind.typeinfo import BY_CODE

_SIZING = ("Expand", "Tile", "Resize", "Upsample", "OneHot")
_COUNTING = ("Range", "ConstantOfShape")

# Operators that take any integer as their first operand, as any operand, and as any where it cannot overflow.
_TAKE_AS_FIRST = {*Moving.KEEP_ELEMENTS, *Moving.REPEATS, *Moving.SELECTS, "Shape", "Size", "Div", "Mod"}
_TAKE_AS_FIRST |= {"DequantizeLinear", "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"}
_TAKE_AS_FIRST |= {"ArrayFeatureExtractor", "Scaler", "Normalizer", "LinearRegressor", "LinearClassifier"}
_TAKE_AS_ANY = {"Concat", "Where", "Min", "Max", "Clip", "Relu", "Sign", "Equal", "Less", "Greater"}
_TAKE_IF_WIDE = {"Add", "Sub", "Mul", "Neg", "Abs", "ReduceSum", "ReduceMax", "ReduceMin", "MatMul"}
_WIDE_BITS = 32


def sizing_values(graph: GraphProto) -> set[str]:
    """The values that may set the size of a result, where a large number would fill the memory."""
    found: set[str] = set()
    for node in reversed(list(nested_nodes(graph.node))):
        passes_on = not found.isdisjoint(node.output) and not is_op(node, "Shape", "Size")
        if passes_on or is_op(node, *_COUNTING):
            found.update(used_names(node))
        elif is_op(node, *_SIZING):
            found.update(node.input[1:])
    return found


def stored_examples(graph: GraphProto) -> dict[str, Any]:
    """For each input whose distance to stored rows is measured, as by nearest neighbours: those rows."""
    index = GraphIndex(graph)
    found = {}
    for node in index.nodes:
        if node.op_type not in ("Scan", "CDist"):
            continue
        name = index.before(node.input[0], *Moving.KEEP_SHAPE)
        rows = index.stored(operand(node, 1))
        if name in index.inputs and rows is not None and not rows.external_data:
            dims = index.inputs[name].type.tensor_type.shape.dim
            if [dim.dim_value for dim in dims[1:]] == rows.dims[1:]:
                found[name] = numpy_helper.to_array(rows)
    return found


def restricted_integers(outline: Outline) -> set[str]:
    """The integers that may serve as indices, axes or divisors, and so cannot be just any number."""
    found: set[str] = set()
    index = GraphIndex(outline.model.graph)
    for node, reads in zip(reversed(index.nodes), reversed(index.reads), strict=True):
        passes_on = any(name in found and _bits(name, outline) for name in node.output)
        for name in reads:
            if (passes_on and not is_op(node, "Shape", "Size")) or not _takes_any(node, name, outline):
                found.add(name)
    return found


def _takes_any(node: NodeProto, name: str, outline: Outline) -> bool:
    if node.op_type in _TAKE_AS_FIRST:
        return name not in node.input[1:]
    is_wide = _bits(name, outline) >= _WIDE_BITS
    return node.op_type in _TAKE_AS_ANY or (is_wide and node.op_type in _TAKE_IF_WIDE)


def _bits(name: str, outline: Outline) -> int:
    """The width of a tensor's integers; 0 if it has none. One of unknown type may have any."""
    element_type = BY_CODE.get(outline.types.get(name, 0))
    if element_type is None:
        return 1
    return (element_type.bits or 0) if element_type.is_integer else 0
