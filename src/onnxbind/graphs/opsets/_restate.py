"""A model at an earlier opset with the same operators, for a test of those very operators."""

import copy
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from onnxbind.graphs._edit import remove_named
from onnxbind.graphs._inline import TypeOf, opset_versions, standard_domain
from onnxbind.graphs._walk import nested_nodes
from onnxbind.graphs.opsets._convert import value_types
from onnxbind.graphs.opsets._downgrades import downgrade_node
from onnxbind.graphs.opsets._upgrades import changes_between, tensor_type
from onnxbind.typeinfo import attribute, operand

ConstantOf = Callable[[str], NDArray[Any] | None]


class _NoEarlierForm(Exception):
    pass


def restated_at(model: ModelProto, opset: int, constant_of: ConstantOf) -> ModelProto | None:
    """A copy at `opset` that means the same, or None. No operator is replaced by its definition.

    An input whose value `constant_of` knows may become the attribute that it once was.
    """
    newer = opset_versions(model).get("", 0)
    result = copy.deepcopy(model)
    if newer <= opset:
        return result
    if model.functions:
        return None
    type_of = value_types(model)
    try:
        for node in list(nested_nodes(result.graph.node)):
            if not standard_domain(node.domain):
                _restate(_Node(node, type_of, constant_of), newer, opset)
    except _NoEarlierForm:
        return None
    for entry in result.opset_import:
        if not standard_domain(entry.domain):
            entry.version = opset
    return result


class _Node:
    """A node that is changed in place."""

    def __init__(self, proto: NodeProto, type_of: TypeOf, constant_of: ConstantOf) -> None:
        self.proto, self.type_of, self._constant_of = proto, type_of, constant_of

    def take(self, name: str, default: Any = None) -> Any:
        value = attribute(self.proto, name, default)
        remove_named(self.proto.attribute, [name])
        return value

    def put(self, name: str, value: Any) -> None:
        self.proto.attribute.append(helper.make_attribute(name, value))

    def take_input(self, index: int) -> Any:
        """Remove the last input, if the node has it, and give its value as Python's."""
        name = operand(self.proto, index)
        value = self._constant_of(name) if name else None
        _require((value is not None or not name) and not any(self.proto.input[index + 1 :]))
        del self.proto.input[index:]
        return None if value is None else value.tolist()

    def rank(self) -> int:
        """The rank of the first input; 0 if it is unknown."""
        return len(tensor_type(self.proto.input[0], self.type_of).shape.dim)


def _require(condition: object) -> None:
    if not condition:
        raise _NoEarlierForm


def _restate(node: _Node, newer: int, older: int) -> None:
    op_type = node.proto.op_type
    for version in reversed(changes_between(op_type, older, newer)):
        undo = _UNDO.get((op_type, version)) or (_reduced_axes if op_type.startswith("Reduce") else None)
        _require(undo)
        undo(node)  # type: ignore[misc]
    earlier = downgrade_node(node.proto, newer, older, node.type_of, is_respelt=True)
    _require(earlier is not None)
    if earlier is not None and earlier is not node.proto:
        node.proto.CopyFrom(earlier)


def _reduced_axes(node: _Node) -> None:
    axes, skips = node.take_input(1), node.take("noop_with_empty_axes")
    _require(axes or not skips)
    if axes:
        node.put("axes", axes)


def _listed(name: str) -> Callable[[_Node], None]:
    def undo(node: _Node) -> None:
        values = node.take_input(1)
        _require(values != [])
        if values is not None:
            node.put(name, values)

    return undo


def _equal_parts(node: _Node) -> None:
    count, axis = node.take("num_outputs"), attribute(node.proto, "axis", 0)
    if count is not None:
        _require(node.rank())
        size = tensor_type(node.proto.input[0], node.type_of).shape.dim[axis].dim_value
        _require(size and size % count == 0)


def _last_axis(node: _Node) -> None:
    axis, rank = node.take("axis", -1), node.rank()
    _require(rank and axis in (-1, rank - 1))
    node.put("axis", rank - 1)


def _grid_sample(node: _Node) -> None:
    mode = node.take("mode", b"linear")
    _require(node.rank() == 4)
    node.put("mode", mode if mode == b"nearest" else b"bi" + mode)


def _fourier_axis(node: _Node) -> None:
    axis = node.take_input(2)
    node.put("axis", -2 if axis is None else axis)


def _inference_only(node: _Node) -> None:
    _require(not node.take("training_mode"))


def _unshifted(node: _Node) -> None:
    _require(node.take("coordinate_transformation_mode") == b"output_half_pixel")


_UNDO: dict[tuple[str, int], Callable[[_Node], None]] = {
    ("BatchNormalization", 9): lambda node: None,
    ("BatchNormalization", 14): _inference_only,
    ("DFT", 20): _fourier_axis,
    ("GridSample", 20): _grid_sample,
    ("RoiAlign", 16): _unshifted,
    ("Split", 13): _listed("split"),
    ("Split", 18): _equal_parts,
    ("Squeeze", 13): _listed("axes"),
    ("Unsqueeze", 13): _listed("axes"),
    **{(name, 13): _last_axis for name in ("Hardmax", "LogSoftmax", "Softmax")},
}
