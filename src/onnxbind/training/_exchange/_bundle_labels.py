"""What Python does about class labels, as nodes of a bundle's graphs, so that every language does it."""

from functools import partial, reduce

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxbind.graphs import NodeBuilder, attribute, is_op, rename_values
from onnxbind.training._convention import CLASS_LOSSES
from onnxbind.training._flat import working_dtype


def guard_labels(model: ModelProto, label_count: str | None = None) -> None:
    """Make the loss, which is the first output, fail at a negative label that is not the ignored one.

    `label_count` is the number of labels that count. If it is 0, the loss is 0, as the Trainer's is.
    """
    graph = model.graph
    nodes = [node for node in graph.node if is_op(node, *CLASS_LOSSES)]
    if not nodes:
        return
    op = NodeBuilder(model, "labels")
    name = graph.output[0].name
    code = graph.output[0].type.tensor_type.elem_type
    wide = working_dtype(helper.tensor_dtype_to_np_dtype(code))
    unchecked = op.fresh("unchecked_loss")
    rename_values(graph, {name: unchecked})
    graph.output[0].name = name

    loss = op("Cast", unchecked, to=helper.np_dtype_to_tensor_dtype(wide))
    if label_count is not None:
        has_rows = op("Greater", op("Size", nodes[0].input[1]), op.constant(0))
        is_all_ignored = op("And", has_rows, op("Equal", label_count, op.constant(0)))
        loss = op("Where", is_all_ignored, op.constant(0, wide), loss)

    wrong = reduce(partial(op, "Add"), [_count_wrong_labels(op, node) for node in nodes])
    # ONNX has no assertion. An index out of range fails on a CPU, and the error has the node's name.
    zero = op("Gather", op.constant([0], wide), wrong, name="labels must be class numbers from 0")
    # A GPU checks no index, so there the loss is NaN.
    loss = op("Where", op("Equal", wrong, op.constant(0)), op("Add", loss, zero), op.constant(np.nan, wide))
    op("Cast", loss, to=code, out=name)
    graph.node.extend(op.take())


def _count_wrong_labels(op: NodeBuilder, loss: NodeProto) -> str:
    """The runtime would count a negative label back from the last class, and train on that."""
    labels = op("Cast", loss.input[1], to=TensorProto.INT64)
    is_wrong = op("Less", labels, op.constant(0))
    ignored = attribute(loss, "ignore_index")
    if ignored is not None:
        is_wrong = op("And", is_wrong, op("Not", op("Equal", labels, op.constant(ignored))))
    return op("ReduceSum", op("Cast", is_wrong, to=TensorProto.INT64), keepdims=0)
