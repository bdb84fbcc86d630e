"""Quantised weights as constants, which onnxruntime lays out for its fast kernel.

They stay quantised. With weights that are inputs, MatMulNBits expands the whole layer on each run.
"""

from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import every_name, fresh_name, replace_all
from onnxbind.sessions._engine import Arrays


def as_constants(model: ModelProto, unchanging: Arrays) -> Arrays:
    """Make the MatMulNBits nodes read initializers whose data is outside the model. Gives that data."""
    graph = model.graph
    nodes = [node for node in graph.node if node.op_type == "MatMulNBits" and node.input[1] in unchanging]
    names = dict.fromkeys(name for node in nodes for name in node.input[1:] if name in unchanging)
    taken = every_name(graph) if names else set()
    copies = {name: fresh_name(f"{name}_constant", taken) for name in names}
    for name, copy in copies.items():
        code = helper.np_dtype_to_tensor_dtype(unchanging[name].dtype)
        tensor = graph.initializer.add(name=copy, data_type=code, dims=unchanging[name].shape)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    for node in nodes:
        replace_all(node.input, [copies.get(name, name) for name in node.input])
    return {copy: unchanging[name] for name, copy in copies.items()}
