"""How a node is rewritten when its operator's meaning or signature changes in a later opset.

onnx's own converter is not used from opset 7 on: it needs the whole model serialised, cannot convert one
node of a function body, and gives Resize-10 the sampling grid of Resize-11.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TypeProto, helper, numpy_helper

from onnxbind.errors import UnsupportedError
from onnxbind.graphs._edit import remove_named
from onnxbind.graphs._inline import TypeOf, describe_node, standard_domain
from onnxbind.graphs._walk import fresh_name
from onnxbind.typeinfo import attribute

OLDEST = 7
"""The first opset with numpy's broadcasting, and the oldest that `upgrade_node` reads."""


def tensor_type(name: str, type_of: TypeOf) -> TypeProto.Tensor:
    """What is known of a tensor, which may be nothing."""
    return (type_of(name) or TypeProto()).tensor_type


class _Edit:
    """A copy of a node being changed, with the nodes added around it."""

    def __init__(self, node: NodeProto, target: int, type_of: TypeOf, taken: set[str]) -> None:
        self.target = target
        self.node = NodeProto()
        self.node.CopyFrom(node)
        self.before: list[NodeProto] = []
        self.after: list[NodeProto] = []
        self.data = tensor_type(node.input[0], type_of) if node.input else TypeProto.Tensor()
        self._taken = taken

    def take(self, name: str, default: Any = None) -> Any:
        """Remove an attribute and give its value."""
        value = attribute(self.node, name, default)
        remove_named(self.node.attribute, [name])
        return value

    def put(self, **attributes: Any) -> None:
        self.node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())

    def fresh(self, role: str) -> str:
        return fresh_name(f"{self.node.output[0]}/{role}", self._taken)

    def prepend(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        self.before.append(helper.make_node(op_type, inputs, [self.fresh(op_type)], **attributes))
        return self.before[-1].output[0]

    def constant(self, value: Any, dtype: type) -> str:
        return self.prepend("Constant", [], value=numpy_helper.from_array(np.asarray(value, dtype)))

    def set_input(self, index: int, name: str) -> None:
        self.node.input.extend([""] * (index + 1 - len(self.node.input)))
        self.node.input[index] = name

    def move(self, name: str, index: int, dtype: type = np.int64, *, like_data: bool = False) -> None:
        """Turn an attribute, if the node has it, into input `index`."""
        if (value := self.take(name)) is None:
            return
        moved = self.constant(value, dtype)
        if like_data and self.data.elem_type:
            moved = self.prepend("Cast", [moved], to=self.data.elem_type)
        elif like_data:
            moved = self.prepend("CastLike", [moved, self.node.input[0]])
        self.set_input(index, moved)

    def refuse(self, reason: str) -> UnsupportedError:
        node = self.node
        label = describe_node(node.op_type, node.domain, node.name, node.output)
        return UnsupportedError(f"{label} has no equal in later opsets: {reason}")


def _axes_to_input(edit: _Edit) -> None:
    edit.move("axes", 1)


def _batch_normalization_9(edit: _Edit) -> None:
    if not edit.take("spatial", 1):
        raise edit.refuse("spatial=0")


def _batch_normalization_14(edit: _Edit) -> None:
    if any(edit.node.output[1:]):
        outputs = [*edit.node.output, ""][:3]
        edit.node.output[:] = [name or edit.fresh("statistic") for name in outputs]
        edit.put(training_mode=1)
    else:
        del edit.node.output[1:]


def _mean_variance_normalization_9(edit: _Edit) -> None:
    """The experimental operator before it had switches in place of `axes`."""
    axes = [0, 1, 2, 3] if edit.take("across_channels", 0) else [0, 2, 3]
    if edit.take("normalize_variance", 1):
        edit.put(axes=axes)
    else:
        inputs = [edit.node.input[0]]
        if edit.target >= 18:
            mean = edit.prepend("ReduceMean", [*inputs, edit.constant(axes, np.int64)])
        else:
            mean = edit.prepend("ReduceMean", inputs, axes=axes)
        edit.node.op_type = "Sub"
        edit.node.input.append(mean)


def _scan_9(edit: _Edit) -> None:
    raise edit.refuse("Scan-8 has a batch axis")


def _slice_10(edit: _Edit) -> None:
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        edit.move(name, index)


def _top_k_10(edit: _Edit) -> None:
    edit.set_input(1, edit.constant([edit.take("k")], np.int64))


def _upsample_10(edit: _Edit) -> None:
    edit.node.op_type = "Resize"


def _upsample_11(edit: _Edit) -> None:
    data, scales = edit.node.input
    edit.node.input[:] = [data, edit.constant([], np.float32), scales]
    edit.put(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _resize_11(edit: _Edit) -> None:
    """Resize-10 rounds to the nearest sample downwards where it enlarges, and upwards where it shrinks."""
    mode = edit.take("mode", b"nearest")
    _upsample_11(edit)
    edit.put(mode=mode)
    if mode == b"nearest":
        (data, roi, scales), one = edit.node.input, edit.constant(1, np.float32)
        inputs = [data, roi, edit.prepend("Min", [scales, one])]
        grid = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
        shrunk = edit.prepend("Resize", inputs, **grid)
        edit.node.input[:] = [shrunk, roi, edit.prepend("Max", [scales, one])]


def _clip_11(edit: _Edit) -> None:
    edit.move("min", 1, np.float32, like_data=True)
    edit.move("max", 2, np.float32, like_data=True)


def _pad_11(edit: _Edit) -> None:
    edit.move("pads", 1)
    edit.move("value", 2, np.float32, like_data=True)


def _scatter_11(edit: _Edit) -> None:
    edit.node.op_type = "ScatterElements"


def _softmax_13(edit: _Edit) -> None:
    """Before opset 13 these operators act on all axes from `axis` on, as if they were one."""
    axis = edit.take("axis", 1)
    edit.put(axis=-1)
    if axis == -1 or (edit.data.HasField("shape") and axis == len(edit.data.shape.dim) - 1):
        return
    shape = edit.prepend("Shape", edit.node.input[:1])
    edit.node.input[0] = edit.prepend("Flatten", edit.node.input[:1], axis=axis)
    flat = edit.fresh("flat")
    edit.after.append(helper.make_node("Reshape", [flat, shape], edit.node.output[:1]))
    edit.node.output[0] = flat


def _roi_align_16(edit: _Edit) -> None:
    edit.put(coordinate_transformation_mode="output_half_pixel")


def _split_18(edit: _Edit) -> None:
    if not any(edit.node.input[1:]):
        del edit.node.input[1:]
        edit.put(num_outputs=len(edit.node.output))


def _dft_20(edit: _Edit) -> None:
    edit.set_input(2, edit.constant(edit.take("axis", 1), np.int64))


def _grid_sample_20(edit: _Edit) -> None:
    edit.put(mode=edit.take("mode", b"bilinear").removeprefix(b"bi"))


def _group_normalization_21(edit: _Edit) -> None:
    """Scale and bias had one entry for each group, and now have one for each channel."""
    groups = edit.take("num_groups")
    edit.put(num_groups=groups)
    channels = edit.prepend("Shape", edit.node.input[:1], start=1, end=2)
    width = edit.prepend("Div", [channels, edit.constant([groups], np.int64)])
    for index in (1, 2):
        column = edit.prepend("Reshape", [edit.node.input[index], edit.constant([-1, 1], np.int64)])
        edit.node.input[index] = edit.prepend("Reshape", [edit.prepend("Expand", [column, width]), channels])


def _hamming_window_29(edit: _Edit) -> None:
    """The coefficients became attributes, with other defaults."""
    edit.put(alpha=25 / 46, beta=21 / 46)


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# By operator, in order: the opset that made a change, and the rewrite that keeps the node's meaning.
_STEPS: dict[str, dict[int, Callable[[_Edit], None]]] = {
    "BatchNormalization": {9: _batch_normalization_9, 14: _batch_normalization_14},
    "Clip": {11: _clip_11},
    "DFT": {20: _dft_20},
    "Dropout": {12: lambda edit: edit.move("ratio", 1, np.float32)},
    "GridSample": {20: _grid_sample_20},
    "GroupNormalization": {21: _group_normalization_21},
    "HammingWindow": {29: _hamming_window_29},
    "MeanVarianceNormalization": {9: _mean_variance_normalization_9},
    "Pad": {11: _pad_11},
    "Resize": {11: _resize_11},
    "RoiAlign": {16: _roi_align_16},
    "Scan": {9: _scan_9},
    "Scatter": {11: _scatter_11},
    "Slice": {10: _slice_10},
    "Split": {13: lambda edit: edit.move("split", 1), 18: _split_18},
    "TopK": {10: _top_k_10},
    "Upsample": {9: lambda edit: edit.move("scales", 1, np.float32), 10: _upsample_10, 11: _upsample_11},
    **{name: {13: _softmax_13} for name in ("Hardmax", "LogSoftmax", "Softmax")},
    **{name: {13: _axes_to_input} for name in ("ReduceSum", "Squeeze", "Unsqueeze")},
    **{f"Reduce{name}": {18: _axes_to_input} for name in _REDUCTIONS},
}


def changes_between(op_type: str, older: int, newer: int) -> dict[int, Callable[[_Edit], None]]:
    """The rewrites that take a node of the default domain from opset `older` to `newer`, by their opset."""
    return {version: step for version, step in _STEPS.get(op_type, {}).items() if older < version <= newer}


def upgrade_node(
    node: NodeProto, older: int, newer: int, type_of: TypeOf, taken: set[str]
) -> list[NodeProto]:
    """Nodes that mean at opset `newer` what `node` means at `older`. Its subgraphs are left as they are."""
    steps = changes_between(node.op_type, older, newer)
    if not steps or standard_domain(node.domain):
        return [node]
    edit = _Edit(node, newer, type_of, taken)
    for step in steps.values():
        step(edit)
    return [*edit.before, edit.node, *edit.after]
