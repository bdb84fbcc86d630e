"""Choosing a model's parameters, and moving weights between initializers and inputs."""

from collections.abc import Collection, Iterable

from onnx import ModelProto, TensorProto, helper

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._walk import defined_names, nested_nodes
from onnxbind.training._builder import is_op, replace_all
from onnxbind.training._checkpoint_format import Array
from onnxbind.values import from_proto
from onnxbind.values._validate_names import suggestion

# Floating operands that configure an operator: it has no gradient for them, or none that is wanted.
_SETTINGS_FROM = {"Clip": 1, "Dropout": 1, "Pad": 1, "Pow": 1, "Range": 0, "Resize": 1, "Upsample": 1}


def name_list(argument: str, names: Iterable[str]) -> list[str]:
    listed = None if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise ValidationError(Problem(argument, "a list of names", repr(names)))
    return list(dict.fromkeys(listed))


def _is_floating(tensor: TensorProto) -> bool:
    return tensor.data_type in (
        TensorProto.FLOAT,
        TensorProto.DOUBLE,
        TensorProto.FLOAT16,
        TensorProto.BFLOAT16,
    )


def weight_names(model: ModelProto) -> list[str]:
    """The initializers that look like weights: floating, no scalars, and not just an operator's settings."""
    operands = {
        name
        for node in nested_nodes(model.graph.node)
        for name in node.input[: _SETTINGS_FROM[node.op_type] if is_op(node, *_SETTINGS_FROM) else None]
    }
    return [
        tensor.name
        for tensor in model.graph.initializer
        if _is_floating(tensor) and tensor.dims and tensor.name in operands
    ]


def check_choice(model: ModelProto, requires_grad: Collection[str], frozen: Collection[str]) -> None:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    values = defined_names(model.graph)
    problems = []
    for argument, names in (("requires_grad", requires_grad), ("frozen", frozen)):
        for name in names:
            if name not in tensors:
                note = "it is a value with no initializer" if name in values else suggestion(name, tensors)
                problems.append(Problem(argument, "the name of an initializer", repr(name), note))
    for name in requires_grad:
        if name in frozen:
            problems.append(Problem(name, "a place in requires_grad or in frozen", "both"))
        elif name in tensors and not _is_floating(tensors[name]):
            actual = str(from_proto(tensors[name]).dtype)
            problems.append(
                Problem(name, "a floating type of 16 bits or more", actual, "it cannot be trained")
            )
    if problems:
        raise ValidationError(problems)


def lift_initializers(model: ModelProto, names: Collection[str]) -> dict[str, Array]:
    """Make inputs of the initializers `names`, in their order and after all others. Gives their values."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    replace_all(graph.input, [value for value in graph.input if value.name not in stored])
    replace_all(graph.value_info, [value for value in graph.value_info if value.name not in stored])
    arrays = {}
    for tensor in graph.initializer:
        if tensor.name in names:
            arrays[tensor.name] = from_proto(tensor)
            graph.input.append(
                helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
            )
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in names:
            del graph.initializer[index]
    return arrays
