"""What a model that computes its own loss predicts, which is what an export of it gives.

Its labels are inputs like any other. They are those that its other outputs do without. If that leaves none,
they are told by how they meet the prediction: a mask or a baseline reaches no layer either, and must stay.
"""

import re
from collections.abc import Collection

from onnx import NodeProto

from onnxbind.graphs import Moving, computed_from
from onnxbind.training._artifacts._view import FLOATING, GraphView
from onnxbind.training._convention import CLASS_LOSSES

_PRODUCTS = ("Conv", "MatMul", "Gemm", "Attention", "LSTM", "GRU", "RNN")
_COMPARISONS = (*CLASS_LOSSES, "Sub")
_MOVES = (*Moving.KEEP_ELEMENTS, "Expand", "Slice")
_LABEL_NAME = re.compile(r"label|target|^y(_true)?$", re.IGNORECASE)


def predictions(view: GraphView, trainable: Collection[str]) -> list[str]:
    """The outputs that need no labels; if there are none, the values that the loss compares with them.

    An output that is only expanded to the labels' shape, as by PyTorch's `mse_loss`, is changed not to be.
    """
    outputs = [value.name for value in view.graph.output]
    layers = [node for node in view.nodes if _is_layer(view, node, trainable)]
    layers = layers or [node for node in view.nodes if any(name in trainable for name in node.input)]
    unexpanded = {name: view.before(name, "Expand") for name in outputs[1:]}
    labels = _unused(view, unexpanded.values()) or _compared_inputs(view, layers)
    if not labels:
        return outputs
    labelled = computed_from(view.graph, labels)
    free = [name for name, source in unexpanded.items() if source not in labelled]
    for name in labelled.intersection(free):
        expansion = view.nodes[view.places[name]]
        expansion.op_type = "Identity"
        expansion.input[:] = [unexpanded[name]]
    return free or _compared(view, layers, labelled) or outputs


def _is_layer(view: GraphView, node: NodeProto, trainable: Collection[str]) -> bool:
    sources = [view.before(name, *Moving.KEEP_ELEMENTS, *Moving.QUANTIZERS) for name in node.input]
    if node.op_type == "Gather":
        return sources[0] in trainable
    is_product = any(part in node.op_type for part in _PRODUCTS)
    return is_product and any(name in view.initializers for name in sources)


def _unused(view: GraphView, outputs: Collection[str]) -> set[str]:
    """The inputs that no tensor of real numbers among `outputs` needs; none if there is no such tensor."""
    tensors = [name for name in outputs if _is_real_tensor(view, name)]
    _, needed = view.dependencies(tensors or view.inputs)
    return view.inputs.keys() - needed


def _is_real_tensor(view: GraphView, name: str) -> bool:
    return view.element_type(name) in FLOATING and view.shape(name) not in ([], [1])


def _compared_inputs(view: GraphView, layers: list[NodeProto]) -> set[str]:
    """Of the inputs that reach no layer: the only one, those that are named as labels, or those compared."""
    _, before_layers = view.dependencies(name for node in layers for name in node.output)
    candidates = view.inputs.keys() - before_layers
    named = set(filter(_LABEL_NAME.search, candidates))
    if len(candidates) == 1 or named:
        return named or candidates
    results = computed_from(view.graph, (name for node in layers for name in node.output))
    meetings = [
        node for node in view.nodes if node.op_type in _COMPARISONS and results.intersection(node.input)
    ]
    return candidates.intersection(
        view.before(name, *_MOVES) for node in meetings[-1:] for name in node.input
    )


def _compared(view: GraphView, layers: list[NodeProto], labelled: set[str]) -> list[str]:
    """The values that meet the labels. Those that come from one, as log(p) and log(1 - p) do, count as it."""
    results = {name for node in layers for name in node.output}
    predicted = {
        name for name in computed_from(view.graph, results) - labelled if _is_real_tensor(view, name)
    }
    meeting = [node for node in view.nodes if not labelled.isdisjoint(node.output)]
    compared = {name for node in meeting for name in node.input if name in predicted}
    origins = set(compared)
    while len(origins) > 1:
        latest = max(origins, key=view.places.__getitem__)
        if latest in results:
            return sorted(compared, key=view.places.__getitem__)
        origins.remove(latest)
        origins.update(predicted.intersection(view.reads[view.places[latest]]))
    # A language model cuts its scores and its labels to shift them, and flattens both.
    is_shifted = any(node.op_type == "Slice" and node.input[0] in labelled for node in meeting)
    return [view.before(name, *_MOVES) if is_shifted else name for name in origins]
