"""Taking ZipMap off a classifier, so that it gives its probabilities as a matrix."""

from collections.abc import Collection

from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs._edit import replace_all
from onnxbind.graphs._extract import dependencies
from onnxbind.graphs._walk import producers, use_counts
from onnxbind.typeinfo import attribute, is_op


def remove_zipmaps(model: ModelProto, outputs: Collection[str]) -> dict[str, list[str | int]]:
    """Make a matrix of each of `outputs` that a ZipMap gives, in place. Returns their keys, by output."""
    graph = model.graph
    makers, uses = producers(graph.node), use_counts(graph)
    keys: dict[str, list[str | int]] = {}
    for value in graph.output:
        last = node = makers.get(value.name)
        while node is not None and is_op(node, "Identity"):
            node = makers.get(node.input[0])
        if (
            last is None
            or node is None
            or node.op_type != "ZipMap"
            or value.name not in outputs
            or uses[value.name] > 1
        ):
            continue
        texts = attribute(node, "classlabels_strings", [])
        keys[value.name] = [text.decode(errors="replace") for text in texts] or list(
            attribute(node, "classlabels_int64s", [])
        )
        last.CopyFrom(helper.make_node("Identity", [node.input[0]], [value.name], name=last.name))
        value.CopyFrom(
            helper.make_tensor_value_info(value.name, TensorProto.FLOAT, [None, len(keys[value.name])])
        )
    if keys:
        nodes, needed = dependencies(graph, [value.name for value in graph.output])
        replace_all(graph.node, nodes)
        replace_all(
            graph.value_info,
            [each for each in graph.value_info if each.name in needed and each.name not in keys],
        )
        if not any(opset.domain in ("", "ai.onnx") for opset in model.opset_import):
            model.opset_import.add(domain="", version=9)
    return keys
