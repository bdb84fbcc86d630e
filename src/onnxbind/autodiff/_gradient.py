"""Models that compute gradients."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import ModelProto, TypeProto

from onnxbind.autodiff._backward import backward
from onnxbind.autodiff._graph import FLOATING, Reader, Value, declared_name, type_proto, write_model
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import ModelSource, defined_names, fresh_name, load_model
from onnxbind.typeinfo import from_proto


def gradient(model: ModelSource, of: str, wrt: Sequence[str]) -> ModelProto:
    """A model that computes the gradients of the value `of` with respect to the values `wrt`.

    The result takes the inputs of `model`, then the cotangent `<of>_grad`, which is shaped like `of`; it
    returns `<name>_grad` for each of `wrt`. The nodes that it adds are standard operators at opset 18, or at
    the opset of `model` if that is later. `model` is not changed.

    Args:
        model: A path, the bytes of a file, or a `ModelProto`.
        of: The name of an output, or of an inner value.
        wrt: The names of floating-point inputs, initializers or inner values.

    Raises `UnsupportedError`, naming the operator and the node, if one between `wrt` and `of` has no
    gradient rule, and `ValidationError` if a name is not what it must be.
    """
    reader = _read(_loaded(model), of, wrt)
    result = reader.values[of]
    names = [f"{name}_grad" for name in wrt]
    taken = {value.name for value in reader.inputs}
    if clashes := [name for name in [f"{of}_grad", *names] if name in taken]:
        expected = "a free name for a gradient"
        raise ValidationError(Problem(name, expected, "the name of an input") for name in clashes)
    seed = reader.op.input(f"{of}_grad", result.type)
    gradients = _differentiate(reader, result, seed, wrt)
    outputs = {
        name: _as_output(reader.values[source], value)
        for name, source, value in zip(names, wrt, gradients, strict=True)
    }
    if outputs.get(seed.name, seed).root is not seed:
        raise ValidationError(Problem(seed.name, "a free name for the cotangent", "the name of a gradient"))
    return write_model(reader, outputs, [*reader.inputs, seed])


class WithGradients(NamedTuple):
    """`gradients` maps each variable to its output. Those of the `unreached` variables are all zeros."""

    model: ModelProto
    gradients: dict[str, str]
    unreached: list[str]


def append_gradients(model: ModelProto, loss: str, wrt: Sequence[str]) -> WithGradients:
    """`model` with one more output for each of `wrt`: the gradient of the sum of `loss`.

    It is float32 for a narrower variable. The backward pass is too, so no loss has to be scaled.
    """
    reader = _read(model, loss, wrt)
    result = reader.values[loss]
    found = dict(zip(wrt, _differentiate(reader, result, result.full_like(1), wrt), strict=True))
    outputs = {item.name: reader.values[item.name] for item in model.graph.output}
    taken = defined_names(model.graph)
    names = {name: fresh_name(f"{name}_grad", taken) for name in wrt}
    for name, value in found.items():
        outputs[names[name]] = _as_output(reader.op.widen(reader.values[name]), value)
    return WithGradients(write_model(reader, outputs), names, [name for name in wrt if found[name] is None])


class Inferred(NamedTuple):
    """`constants` has the elements of each small value that is the same in every run."""

    types: dict[str, TypeProto]
    constants: dict[str, NDArray[Any]]


def infer_values(model: ModelProto) -> Inferred:
    """What is known of each value of the main graph, as far as it follows from the inputs and the nodes.

    Unlike onnx's inference, this reads no weight, sees through onnxruntime's fused operators, and takes
    from the model's other declarations only a type or a rank that is otherwise lost.
    """
    values = Reader(model).read_graph().values
    types = {name: type_proto(value.type, declared_name) for name, value in values.items()}
    return Inferred(
        {name: proto for name, proto in types.items() if proto.WhichOneof("value")},
        {name: value.constant for name, value in values.items() if value.constant is not None},
    )


def infer_types(model: ModelProto) -> dict[str, TypeProto]:
    return infer_values(model).types


def _loaded(source: ModelSource) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise ValidationError(Problem("model", "a path, bytes or a ModelProto", type(source).__name__))
    return load_model(source, external_data=True)


def _read(model: ModelProto, of: str, wrt: Sequence[str]) -> Reader:
    _check_names(model, of, wrt)
    reader = Reader(model, wrt).read_graph()
    if problems := [
        Problem(
            name, "a floating-point tensor", _describe(reader.values[name]), "nothing else has a gradient"
        )
        for name in dict.fromkeys([of, *wrt])
        if reader.values[name].dtype not in FLOATING
    ]:
        raise ValidationError(problems)
    return reader


def _check_names(model: ModelProto, of: str, wrt: Sequence[str]) -> None:
    if isinstance(wrt, str) or not wrt:
        raise ValidationError(Problem("wrt", "a list of one or more names", repr(wrt)))
    problems = []
    known = defined_names(model.graph)
    if of not in known:
        outputs = ", ".join(repr(item.name) for item in model.graph.output)
        problems.append(Problem(of, "the name of an output", "an unknown name", f"the outputs are {outputs}"))
    seen = set()
    for name in wrt:
        if name not in known:
            problems.append(Problem(name, "the name of a value in the graph", "an unknown name"))
        elif name in seen:
            problems.append(Problem(name, "each name once", "it twice"))
        seen.add(name)
    if problems:
        raise ValidationError(problems)


def _describe(value: Value) -> str:
    proto = type_proto(value.type)
    return str(from_proto(proto)) if proto.WhichOneof("value") else "a value of unknown type"


def _differentiate(reader: Reader, result: Value, seed: Value, wrt: Sequence[str]) -> list[Value | None]:
    op = reader.op
    targets = [reader.values[name] for name in wrt]
    return backward(op, list(op.main.nodes), [(result, op.widen(seed))], targets)


def _as_output(variable: Value, found: Value | None) -> Value:
    value = variable.full_like(0) if found is None else found.cast_like(variable)
    return variable.op.alias(value, variable.type)
