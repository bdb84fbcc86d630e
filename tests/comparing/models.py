"""Models that give chosen values, and short ways to compare small models."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxbind.conformance import compare_models
from onnxbind.testdata_loader import load_case
from onnxbind.values import infer
from tests.sessions.models import model

EPSILON = 2.0**-23
ON_REFERENCE = {"backend": "reference", "against": "reference"}


class Optional(NamedTuple):
    """An optional float tensor, which may be absent."""

    value: np.ndarray | None = None


def _constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def _add_output(graph, name, value):
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    match value:
        case np.ndarray():
            graph.node.append(_constant(name, value))
            declared = infer(value).to_proto()
        case Optional(None):
            graph.node.append(helper.make_node("Optional", [], [name], type=floats))
            declared = helper.make_optional_type_proto(floats)
        case Optional(array):
            graph.node.append(_constant(f"{name}_value", array))
            graph.node.append(helper.make_node("Optional", [f"{name}_value"], [name]))
            declared = helper.make_optional_type_proto(floats)
        case [dict() as first, *_]:
            graph.node.append(_constant(f"{name}_rows", np.float32([list(row.values()) for row in value])))
            zipping = {"domain": "ai.onnx.ml", "classlabels_strings": list(first)}
            graph.node.append(helper.make_node("ZipMap", [f"{name}_rows"], [name], **zipping))
            score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
            declared = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, score))
        case _:
            items = [f"{name}_{place}" for place in range(len(value))]
            graph.node.extend(map(_constant, items, value))
            graph.node.append(helper.make_node("SequenceConstruct", items, [name]))
            declared = helper.make_sequence_type_proto(floats)
    graph.output.append(helper.make_value_info(name, declared))


def giving(**outputs):
    """A model with no inputs, whose outputs are these arrays, optionals, and lists of arrays or dicts."""
    result = model("g() => () {}")
    for name, value in outputs.items():
        _add_output(result.graph, name, value)
    return result


def difference(actual, expected, name="y", **options):
    """The `OutputDifference` of a model that gives `actual` from one that gives `expected`."""
    result = compare_models(giving(**{name: actual}), giving(**{name: expected}), inputs={}, **options)
    (output,) = result.outputs
    assert result.verdict == output.verdict
    return output


def compared(a, b=None, **options):
    """`compare_models` for graphs in ONNX's text syntax."""
    return compare_models(model(a), None if b is None else model(b), **options)


def texts(*items):
    return np.array(items, object)


def saved_nodes(folder):
    return [node.op_type for node in load_case(folder).model.graph.node if node.op_type != "Constant"]


def saved_call(folder):
    """The inputs and the expected outputs of the case in `folder`."""
    (data_set,) = load_case(folder).data_sets
    return data_set.inputs, data_set.outputs
