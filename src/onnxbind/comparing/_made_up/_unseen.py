"""Where two models differ in a part that few calls reach: a row of a table, a leaf, a word."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxbind.graphs import GraphIndex, Moving, attribute, is_op, node_title

_ROUNDING = 1e-4
_LOOKING_UP = ("TreeEnsemble", "OneHotEncoder", "LabelEncoder", "CategoryMapper", "DictVectorizer", "TfIdf")
_ALL_TRIED = 512  # The calls try each of so few categories, and so show whether a new order matters.


def changed_rows(ours: ModelProto, theirs: ModelProto) -> dict[str, NDArray[np.int64]]:
    """For each of our inputs that picks rows of a table: those that differ in their table of that name."""
    index = GraphIndex(ours.graph)
    found = {}
    for node, rows in _changed_tables(index, theirs):
        name = index.before(node.input[1], *Moving.KEEP_ELEMENTS)
        if name in index.inputs:
            found[name] = rows
    return found


def unseen_changes(ours: ModelProto, theirs: ModelProto) -> list[str]:
    """The nodes that look up other numbers, in two models that have the same nodes in the same order."""
    if ours is theirs or list(map(_wiring, ours.graph.node)) != list(map(_wiring, theirs.graph.node)):
        return []
    found = [node for node, _ in _changed_tables(GraphIndex(ours.graph), theirs)]
    for node, partner in zip(ours.graph.node, theirs.graph.node, strict=True):
        if node.op_type.startswith(_LOOKING_UP) and _has_other_lists(node, partner):
            found.append(node)
    return list(map(node_title, found))


def _wiring(node: NodeProto) -> tuple[str, list[str], list[str]]:
    return node.op_type, list(node.input), list(node.output)


def _changed_tables(index: GraphIndex, theirs: ModelProto) -> Iterator[tuple[NodeProto, NDArray[np.int64]]]:
    stored = {tensor.name: tensor for tensor in theirs.graph.initializer}
    for node in index.nodes:
        if not is_op(node, "Gather") or attribute(node, "axis", 0):
            continue
        name = index.before(node.input[0], *Moving.KEEP_SHAPE, "DequantizeLinear")
        table = index.initializers.get(name)
        if table is not None and name in stored and _is_other_table(table, stored[name]):
            differs = _differs(numpy_helper.to_array(table), numpy_helper.to_array(stored[name]))
            rows = np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))
            if rows.size:
                yield node, rows


def _is_other_table(ours: TensorProto, theirs: TensorProto) -> bool:
    is_alike = ours.dims == theirs.dims and ours.data_type == theirs.data_type and bool(ours.dims)
    return is_alike and not (ours.external_data or theirs.external_data) and ours != theirs


def _has_other_lists(ours: NodeProto, theirs: NodeProto) -> bool:
    partners = {each.name: each for each in theirs.attribute}
    for each in ours.attribute:
        partner = partners.get(each.name, each)
        if each == partner or each.name == "nodes_hitrates":  # A hint for speed.
            continue
        our_items = _items(each)
        their_items = _items(partner)
        if our_items.ndim == 1 and our_items.size <= _ALL_TRIED and not ours.op_type.startswith("Tree"):
            our_items = np.sort(our_items)
            their_items = np.sort(their_items)
        if our_items.shape != their_items.shape or _differs(our_items, their_items).any():
            return True
    return False


def _items(field: AttributeProto) -> NDArray[np.generic]:
    value = helper.get_attribute_value(field)
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def _differs(ours: NDArray[np.generic], theirs: NDArray[np.generic]) -> NDArray[np.bool_]:
    if ours.dtype.kind != "f":
        return np.asarray(ours != theirs)
    return np.asarray(~np.isclose(ours, theirs, rtol=_ROUNDING, atol=0, equal_nan=True))
