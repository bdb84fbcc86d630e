"""The models that a gradient check makes from a case's model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper

from onnxbind.graphs import (
    every_name,
    find_schema,
    fresh_name,
    model_nodes,
    nested_graphs,
    opset_versions,
    replace_all,
    standard_domain,
    stored_tensors,
)

TRAINABLE = frozenset({TensorProto.BFLOAT16, TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE})
"""Narrower floats are too coarse to hold a gradient."""

_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type", "softmax_precision")


def trainable_names(values: Sequence[ValueInfoProto]) -> list[str]:
    return list(
        dict.fromkeys(value.name for value in values if value.type.tensor_type.elem_type in TRAINABLE)
    )


def settings(model: ModelProto) -> set[str]:
    """The values that some operator takes as an input which its schema marks as not differentiable."""
    versions, names = opset_versions(model), set()
    for node in model_nodes(model):
        schema = find_schema(node.op_type, node.domain, versions.get(standard_domain(node.domain)))
        for name, formal in zip(node.input, schema.inputs if schema else (), strict=False):
            if formal.differentiation_category == defs.OpSchema.DifferentiationCategory.NonDifferentiable:
                names.add(name)
    return names


def with_loss(
    model: ModelProto, parameters: Mapping[str, NDArray[Any]], ranks: Mapping[str, int]
) -> tuple[ModelProto, dict[str, str]]:
    """A copy whose `parameters` are initializers, and whose first output is a weighted sum of others.

    `ranks` has the outputs to sum. Also gives the name of the input that weighs each of them.
    """
    result = _copy(model)
    graph, taken = result.graph, every_name(model.graph)
    replace_all(graph.input, [item for item in graph.input if item.name not in parameters])
    replace_all(graph.initializer, [item for item in graph.initializer if item.name not in parameters])
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in parameters.items())

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        graph.node.append(
            helper.make_node(op_type, inputs, [fresh_name(f"check/{op_type}", taken)], **attributes)
        )
        return graph.node[-1].output[0]

    weights, terms = {name: fresh_name(f"{name}_weights", taken) for name in ranks}, []
    code = TensorProto.DOUBLE if TensorProto.DOUBLE in _types(graph.output) else TensorProto.FLOAT
    for name, rank in ranks.items():
        graph.input.append(helper.make_tensor_value_info(weights[name], code, [None] * rank))
        terms.append(add("ReduceSum", add("Mul", add("Cast", name, to=code), weights[name]), keepdims=0))
    graph.output.insert(0, helper.make_tensor_value_info(add("Sum", *terms), code, []))
    return result, weights


def _types(values: Sequence[ValueInfoProto]) -> set[int]:
    return {value.type.tensor_type.elem_type for value in values}


def widened(model: ModelProto, code: int) -> ModelProto:
    """A copy that computes in the floating type `code` wherever it did in a narrower one."""
    result = _copy(model)
    narrower = TRAINABLE - {TensorProto.DOUBLE, code}
    for graph in nested_graphs(result.graph):
        del graph.value_info[:]
        for value in [*graph.input, *graph.output]:
            if value.type.tensor_type.elem_type in narrower:
                value.type.tensor_type.elem_type = code
    for tensor in stored_tensors(result):
        if tensor.data_type in narrower:
            array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(code))
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for node in model_nodes(result):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in narrower:
                attribute.i = code
    return result


def coarsest_epsilon(model: ModelProto) -> float:
    """The spacing at 1 of the coarsest floating type that the model's signature or casts name."""
    codes = _types([*model.graph.input, *model.graph.output])
    codes |= {
        item.i for node in model_nodes(model) for item in node.attribute if item.name in _TYPE_ATTRIBUTES
    }
    return (
        2.0**-7
        if TensorProto.BFLOAT16 in codes
        else float(np.finfo(np.float16 if TensorProto.FLOAT16 in codes else np.float32).eps)
    )


def _copy(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    return result
