"""Where two graphs differ in a way that made-up calls may not reach: a row of a table, a leaf, a limit."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxbind.graphs import (
    GraphIndex,
    Moving,
    attribute,
    find_schema,
    is_op,
    nested_graphs,
    nested_nodes,
    node_title,
    opset_versions,
    standard_domain,
)
from onnxbind.typeinfo import TO_THE_END

_ROUNDING = 1e-4
_LOOKING_UP = ("TreeEnsemble", "OneHotEncoder", "LabelEncoder", "CategoryMapper", "DictVectorizer", "TfIdf")
_ALL_TRIED = 512  # The calls try each of so few categories, and so show whether a new order matters.

# These have several spellings for one meaning, and a change of meaning shows in any call.
_SHAPING = (*Moving.RESHAPES, "Expand", "Reduce")
_SPELLINGS = ("axis", "axes", "nodes_hitrates")


def changed_rows(ours: ModelProto, theirs: ModelProto) -> dict[str, NDArray[np.int64]]:
    """For each of our inputs that picks rows of a table: those that differ in their table of that name."""
    index = GraphIndex(ours.graph)
    stored = {tensor.name: tensor for tensor in theirs.graph.initializer}
    found = {}
    for node in index.nodes:
        if not is_op(node, "Gather") or attribute(node, "axis", 0):
            continue
        name = index.before(node.input[0], *Moving.KEEP_SHAPE, "DequantizeLinear")
        picker = index.before(node.input[1], *Moving.KEEP_ELEMENTS)
        if picker in index.inputs and name in index.initializers and name in stored:
            rows = _other_rows(index.initializers[name], stored[name])
            if rows.size:
                found[picker] = rows
    return found


def _other_rows(ours: TensorProto, theirs: TensorProto) -> NDArray[np.int64]:
    if not ours.dims or ours.dims != theirs.dims or not _can_differ(ours, theirs):
        return np.empty(0, np.int64)
    differs = _differs(numpy_helper.to_array(ours), numpy_helper.to_array(theirs))
    return np.flatnonzero(differs.reshape(len(differs), -1).any(axis=1))


def ignored_inputs(ours: ModelProto, theirs: ModelProto, partners: Mapping[str, str]) -> list[str]:
    """The inputs that no output of ours depends on, though one of theirs does."""
    our_needs = _needed(ours)
    their_needs = _needed(theirs)
    # Old models list every weight as an input, and an optimiser may leave a folded one there.
    weights = {tensor.name for tensor in ours.graph.initializer if np.prod(tensor.dims) > 1}
    names = [value.name for value in ours.graph.input if value.name not in our_needs | weights]
    their_inputs = {value.name for value in theirs.graph.input}
    return [name for name in names if partners.get(name, name) in their_needs & their_inputs]


def _needed(model: ModelProto) -> set[str]:
    return GraphIndex(model.graph).dependencies(value.name for value in model.graph.output)[1]


def is_edit(ours: ModelProto, theirs: ModelProto) -> bool:
    """Whether the models are wired alike, and differ in a setting or a weight."""
    return any(
        _is_other(our_setting, their_setting, floats_count=True, order_counts=True)
        for _, our_setting, their_setting in _settings_side_by_side(ours, theirs)
    )


def unseen_changes(ours: ModelProto, theirs: ModelProto, *, are_equal: bool) -> list[str]:
    """The nodes with other settings or weights, in two models that are wired alike.

    If the outputs `are_equal`, no change has shown. Otherwise other floats count only in a lookup, as
    elsewhere they may be what made the rounding.
    """
    found = []
    for node, our_setting, their_setting in _settings_side_by_side(ours, theirs):
        floats_count = are_equal or node.op_type.startswith(("Gather", *_LOOKING_UP))
        order_counts = node.op_type.startswith("Tree")
        if _is_other(our_setting, their_setting, floats_count=floats_count, order_counts=order_counts):
            found.append(node_title(node))
    return list(dict.fromkeys(found))


def _settings_side_by_side(ours: ModelProto, theirs: ModelProto) -> Iterator[tuple[NodeProto, Any, Any]]:
    """Each setting or weight of our nodes, with theirs. There is none unless they are wired alike."""
    our_steps = _Steps(ours)
    their_steps = _Steps(theirs)
    if our_steps.wiring != their_steps.wiring:
        return
    for node, partner in zip(our_steps.nodes, their_steps.nodes, strict=True):
        their_settings = dict(their_steps.settings(partner))
        for name, setting in dict(our_steps.settings(node)).items():
            if name in their_settings:
                yield node, setting, their_settings[name]


class _Steps:
    """A model's nodes at every depth, but for its constants. `wiring` does not depend on names."""

    def __init__(self, model: ModelProto) -> None:
        self._versions = opset_versions(model)
        graphs = list(nested_graphs(model.graph))
        self._stored: dict[str, Any] = {each.name: each for graph in graphs for each in graph.initializer}
        self.nodes = []
        for node in nested_nodes(model.graph.node):
            if is_op(node, "Constant"):
                self._stored[node.output[0]] = helper.get_attribute_value(node.attribute[0])
            else:
                self.nodes.append(node)
        names = [value.name for graph in graphs for value in graph.input if value.name not in self._stored]
        names += [name for node in self.nodes for name in node.output]
        places = {name: place for place, name in enumerate(names)}
        self.wiring = [(node.op_type, [places.get(name) for name in node.input]) for node in self.nodes]

    def settings(self, node: NodeProto) -> Iterator[tuple[str | int, Any]]:
        """Its attributes by name, with their defaults, and its stored operands by place."""
        if node.op_type.startswith(_SHAPING):
            return
        schema = find_schema(node.op_type, node.domain, self._versions.get(standard_domain(node.domain)))
        defaults = [each.default_value for each in schema.attributes.values()] if schema else []
        for each in (*defaults, *node.attribute):
            if (
                each.type not in (AttributeProto.UNDEFINED, AttributeProto.GRAPH)
                and each.name not in _SPELLINGS
            ):
                yield each.name, helper.get_attribute_value(each)
        for place, name in enumerate(node.input):
            if name in self._stored and not (is_op(node, "Slice") and place == 3):
                yield place, self._stored[name]


def _is_other(ours: Any, theirs: Any, *, floats_count: bool, order_counts: bool) -> bool:
    if isinstance(ours, TensorProto) and isinstance(theirs, TensorProto) and not _can_differ(ours, theirs):
        return False
    our_items = _items(ours)
    their_items = _items(theirs)
    if our_items.dtype.kind == "f" and not floats_count:
        return False
    if our_items.size != their_items.size:
        return True
    if our_items.size <= _ALL_TRIED and not order_counts:
        our_items = np.sort(our_items)
        their_items = np.sort(their_items)
    return bool(_differs(our_items, their_items).any())


def _can_differ(ours: TensorProto, theirs: TensorProto) -> bool:
    """A copy in another type is rounded, and external data is too large to read for this."""
    is_stored_alike = ours.data_type == theirs.data_type and not (ours.external_data or theirs.external_data)
    return is_stored_alike and ours != theirs


def _items(value: Any) -> NDArray[Any]:
    items = np.ravel(numpy_helper.to_array(value) if isinstance(value, TensorProto) else value)
    return items.clip(-TO_THE_END, TO_THE_END) if items.dtype == np.int64 else items


def _differs(ours: NDArray[Any], theirs: NDArray[Any]) -> NDArray[np.bool_]:
    if ours.dtype.kind != "f":
        return np.asarray(ours != theirs)
    return np.asarray(~np.isclose(ours, theirs, rtol=_ROUNDING, atol=0, equal_nan=True))
