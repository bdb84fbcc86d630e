"""Summaries: what a stretch of standard nodes computes, said as one operator.

ONNX has no operator for a convolution's weight gradient, so a graph spells it out in many nodes. The last of
them carries a summary in its doc string. Every runtime ignores that, and a session that has a faster way to
the same value need not recognise the spelling.
"""

import json

from onnx import NodeProto, helper

WEIGHT_GRADIENT = "ConvWeightGradient"
"""Takes a Conv's input and the gradient of its output, and has that Conv's attributes."""

_PREFIX = "onnxbind: "


def summarise(node: NodeProto, summary: NodeProto) -> None:
    """State that `summary` gives the first output of `node`. Its attributes are integers or lists of them."""
    attributes = {item.name: helper.get_attribute_value(item) for item in summary.attribute}
    fields = [node.output[0], summary.op_type, list(summary.input), attributes]
    node.doc_string = _PREFIX + json.dumps(fields, sort_keys=True)


def summary_of(node: NodeProto) -> NodeProto | None:
    """The node that `summarise` was given. A doc string that says anything else is only text."""
    try:
        if not node.doc_string.startswith(_PREFIX):
            return None
        output, op_type, inputs, attributes = json.loads(node.doc_string.removeprefix(_PREFIX))
        if [output] != node.output[:1]:
            return None  # An optimiser has given the node another job, and kept its doc string.
        return helper.make_node(op_type, inputs, [output], **attributes)
    except (TypeError, ValueError, RecursionError):
        return None
