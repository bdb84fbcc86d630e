"""The walk over a graph, which gives each node to the function that may block it."""

from collections.abc import Callable

from onnx import ModelProto, NodeProto

from onnxbind.errors import OnnxBindError
from onnxbind.graphs import (
    WEIGHT_GRADIENT,
    is_op,
    remove_named,
    remove_unused_nodes,
    replace_all,
    sorted_nodes,
    summary_of,
    used_names,
)
from onnxbind.training._blocked import _convolution_nodes, _elementwise_nodes, _moving_nodes, _summing_nodes
from onnxbind.training._blocked._layout import DOMAIN, BlockedOps
from onnxbind.training._blocked._values import Values

_OLDEST_OPSET = 15

_REWRITES: dict[str, Callable[[Values, NodeProto], bool]] = {
    "BatchNormalization": _summing_nodes.batch_norm,
    "Concat": _moving_nodes.concat,
    "Conv": _convolution_nodes.conv,
    "ConvTranspose": _convolution_nodes.conv_transpose,
    "MaxPool": _moving_nodes.max_pool,
    "Pad": _moving_nodes.pad,
    "Split": _moving_nodes.split,
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean", "ReduceSum"), _summing_nodes.reduction),
    **dict.fromkeys(("Shape", "Size"), _moving_nodes.measure),
    **dict.fromkeys(_elementwise_nodes.ELEMENTWISE, _elementwise_nodes.elementwise),
}


def use_blocked_kernels(model: ModelProto, block_size: Callable[[], int | None]) -> bool:
    """Change `model` in place, and tell if anything changed. `block_size` is asked only if it convolves."""
    graph = model.graph
    if not any(is_op(node, "Conv", "ConvTranspose") for node in graph.node):
        return False
    block = block_size()
    if block is None:
        return False
    op = BlockedOps(model, block)
    if op.builder.opset < _OLDEST_OPSET:
        return False
    try:
        values = Values(model, op)
    except OnnxBindError:
        return False  # The runtime may well run a graph that we cannot type, or else says what is wrong.
    for node in sorted_nodes(graph):
        if not _rewrite(values, node):
            for name in used_names(node):
                values.plain(name)
            op.builder.nodes.append(node)
    for output in graph.output:
        values.plain(output.name)
    if not any(node.domain == DOMAIN for node in op.builder.nodes):
        return False
    replace_all(graph.node, op.builder.take())
    needed = remove_unused_nodes(graph)
    remove_named(graph.initializer, values.view.initializers.keys() - needed)
    model.opset_import.add(domain=DOMAIN, version=1)
    return True


def _rewrite(values: Values, node: NodeProto) -> bool:
    summary = summary_of(node)
    if summary is not None and summary.op_type == WEIGHT_GRADIENT:
        return _convolution_nodes.weight_gradient(values, summary)
    if node.op_type not in _REWRITES or not is_op(node, node.op_type):
        return False
    return _REWRITES[node.op_type](values, node)
