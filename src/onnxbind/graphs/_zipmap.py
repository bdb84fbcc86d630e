"""Taking ZipMap off a classifier, so that it gives its probabilities as a matrix."""

from collections.abc import Collection

from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs._edit import remove_unused_nodes, replace_all, standard_opset
from onnxbind.graphs._index import GraphIndex
from onnxbind.typeinfo import attribute


def remove_zipmaps(model: ModelProto, outputs: Collection[str]) -> dict[str, list[str | int]]:
    """Make a matrix of each of `outputs` that a ZipMap gives, in place. Returns their keys, by output."""
    graph = model.graph
    index = GraphIndex(graph)
    keys: dict[str, list[str | int]] = {}
    for value in graph.output:
        name = value.name
        zipmap = index.producer(index.before(name, "Identity"))
        if zipmap is None or zipmap.op_type != "ZipMap" or name not in outputs or index.uses[name] > 1:
            continue
        texts = [text.decode(errors="replace") for text in attribute(zipmap, "classlabels_strings", [])]
        keys[name] = texts or attribute(zipmap, "classlabels_int64s", [])
        last = index.nodes[index.places[name]]
        last.CopyFrom(helper.make_node("Identity", zipmap.input[:1], [name], name=last.name))
        value.CopyFrom(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, len(keys[name])]))
    if keys:
        inner = remove_unused_nodes(graph) - keys.keys()
        replace_all(graph.value_info, [value for value in graph.value_info if value.name in inner])
        if not standard_opset(model):
            model.opset_import.add(domain="", version=9)
    return keys
