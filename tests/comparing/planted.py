"""onnxruntime with a fault planted in it, which the environment variable PLANTED_FAULT describes."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def spoil(graph, node, factor):
    right = f"{node.output[0]}/right"
    nodes = [
        helper.make_node("Constant", [], [f"{right}/factor"], value=numpy_helper.from_array(factor)),
        helper.make_node("Mul", [right, f"{right}/factor"], [node.output[0]]),
    ]
    node.output[0] = right
    graph.node.extend(nodes)


class Prepared:
    def __init__(self, model):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(self, inputs):
        names = [value.name for value in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, inputs, strict=True)))


def prepare(model, device):
    """The fault is `kernel:TYPE`, `crash:TYPE`, `nan:TYPE` or `fused:FIRST:SECOND`."""
    kind, *op_types = os.environ["PLANTED_FAULT"].split(":")
    graph = model.graph
    types = {value.name: value.type for value in onnx.shape_inference.infer_shapes(model).graph.value_info}
    is_half = any(each.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for each in types.values())
    is_half |= any(value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for value in graph.input)
    factor = np.array(np.nan if kind == "nan" else 1.05, np.float16 if is_half else np.float32)
    inner = {node.output[0] for node in graph.node if node.op_type == op_types[0]}
    inner -= {value.name for value in graph.output}
    for node in [node for node in graph.node if node.op_type == op_types[-1]]:
        if kind == "crash":
            os.abort()
        if kind != "fused" or not inner.isdisjoint(node.input):
            spoil(graph, node, factor)
    return Prepared(model)
