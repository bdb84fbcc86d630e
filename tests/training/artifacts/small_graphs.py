"""Graphs of a few nodes, with the traces that each exporter leaves, for the tests of parameters."""

import numpy as np
import onnxruntime

from onnxbind.training._artifacts import describe_parameters
from tests.training.models import model_of

ONES = np.ones(4, np.float32)
ZEROS = np.zeros(4, np.float32)


def graph(nodes, weights, *, inputs="float[n,4] x", outputs="float[] y", producer="", names=None):
    """`names` gives nodes their names, by their first outputs."""
    model = model_of(f"({inputs}) => ({outputs}) {{ {nodes} }}", **weights)
    model.producer_name = producer
    for domain in {node.domain for node in model.graph.node} - {""}:
        model.opset_import.add(domain=domain, version=1)
    for node in model.graph.node:
        node.name = (names or {}).get(node.output[0], "")
    return model


def torchscript(nodes, weights, **options):
    return graph(nodes, weights, producer="pytorch", **options)


def dynamo(nodes, weights, *, parameters, buffers=(), calls=None, modules=None, folded=None):
    """A graph with the notes of PyTorch's dynamo exporter.

    `calls` gives, by a node's output, the function that made it and the parameters and buffers that this
    read. `modules` gives its module. `folded` gives what each initializer was computed from.
    """
    model = graph(nodes, weights, producer="pytorch")
    kinds = dict.fromkeys(parameters, "PARAMETER") | dict.fromkeys(buffers, "BUFFER")
    lines = [f"{_placeholder(name)}: {kind} target='{name}'" for name, kind in kinds.items()]
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.range_constraints", value="{}")
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(["# inputs", *lines])
    )
    nodes = {node.output[0]: node for node in model.graph.node}
    for output, (function, *read) in (calls or {}).items():
        arguments = ", ".join(f"%{_placeholder(name)}" for name in read)
        call = (
            f"%{output} : call_function[target=torch.ops.aten.{function}.default](args = (%x, {arguments}))"
        )
        nodes[output].metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    for output, module in (modules or {}).items():
        nodes[output].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", module, output]))
    for name, sources in (folded or {}).items():
        declared = model.graph.value_info.add(name=name)
        declared.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str(sources))
    return model


def _placeholder(name):
    return "p_" + name.replace(".", "_")


def described(model):
    return {info.name: info for info in describe_parameters(model)}


def roles(model):
    return {info.name: info.role for info in describe_parameters(model)}


def aliases(model):
    return {info.name: info.aliases for info in describe_parameters(model)}


def run(model, **feeds):
    """The first output, from onnxruntime alone."""
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return onnxruntime.InferenceSession(source).run(None, feeds)[0]
