"""Cutting an inference model out of the eval model."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import Weights, has_type, inferred_declarations, prune, replace_all
from onnxbind.training._artifacts._layers import merge_adapters
from onnxbind.training._checkpoint import Array
from onnxbind.training._convention import Adapters, read_stamp, remove_stamp


def inference_model(
    eval_model: ModelProto,
    outputs: Sequence[str] | None,
    parameters: Mapping[str, Array],
    weights: Weights,
    lora: Adapters | None,
) -> ModelProto:
    """What `outputs` need of `eval_model`, with `parameters` as initializers. Large ones go in `weights`."""
    stamp = read_stamp(eval_model, "eval") or {}
    if outputs is None:
        outputs = stamp.get("forward_outputs") or [value.name for value in eval_model.graph.output[1:]]
    if isinstance(outputs, str) or not outputs or len(set(outputs)) < len(outputs):
        raise ValidationError(Problem("outputs", "a list of one or more distinct names", repr(outputs)))
    model = prune(eval_model, outputs)
    untyped = [value for value in model.graph.output if not has_type(value)]
    inferred = inferred_declarations(eval_model) if untyped else {}
    for value in untyped:
        if value.name in inferred:
            value.type.CopyFrom(inferred[value.name].type)
    remove_stamp(model)
    graph = model.graph
    for value in graph.input:
        if value.name in parameters:
            graph.initializer.append(weights.tensor(value.name, parameters[value.name]))
    replace_all(graph.input, [value for value in graph.input if value.name not in parameters])
    if lora is not None and parameters:
        return merge_adapters(model, weights, stamp.get("merges", []), lora.alpha / lora.rank)
    return model
