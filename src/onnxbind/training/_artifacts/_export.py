"""Cutting an inference model out of the eval model."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, shape_inference

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._prune import declarations, prune
from onnxbind.training._builder import replace_all
from onnxbind.training._checkpoint_format import Array
from onnxbind.training._convention import read_stamp, remove_stamp
from onnxbind.values import to_proto


def inference_model(
    eval_model: ModelProto, outputs: Sequence[str] | None, parameters: Mapping[str, Array]
) -> ModelProto:
    """What `outputs` need of `eval_model`, with `parameters` as initializers."""
    if outputs is None:
        stamp = read_stamp(eval_model, "eval") or {}
        outputs = stamp.get("forward_outputs") or [value.name for value in eval_model.graph.output[1:]]
    if isinstance(outputs, str) or not outputs or len(set(outputs)) < len(outputs):
        raise ValidationError(Problem("outputs", "a list of one or more distinct names", repr(outputs)))
    declared = declarations(eval_model.graph)
    if not all(name in declared for name in outputs):
        eval_model = shape_inference.infer_shapes(eval_model, data_prop=True)
    model = prune(eval_model, outputs)
    remove_stamp(model)
    graph = model.graph
    for value in graph.input:
        if value.name in parameters:
            graph.initializer.append(to_proto(parameters[value.name], name=value.name))
    replace_all(graph.input, [value for value in graph.input if value.name not in parameters])
    return model
