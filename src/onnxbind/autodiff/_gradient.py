"""Models that compute gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx import ModelProto

from onnxbind.autodiff._backward import backward
from onnxbind.autodiff._inference import type_proto
from onnxbind.autodiff._reading import Reader
from onnxbind.autodiff._value import FLOATING, Value
from onnxbind.autodiff._writing import write_model
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs._walk import defined_names, fresh_name, initializer_names
from onnxbind.typeinfo import from_proto


def gradient(model: ModelProto, of: str, wrt: Sequence[str]) -> ModelProto:
    """A model that computes the gradients of the output `of` with respect to the values `wrt`.

    `wrt` names floating-point inputs or initializers. The result takes the inputs of `model`, then the
    cotangent `<of>_grad`, which is shaped like `of`; it returns `<name>_grad` for each of `wrt`. It is made
    of standard operators at opset 18, or at the opset of `model` if that is later. `model` is not changed.

    Raises `UnsupportedError`, naming the operator and the node, if one between `wrt` and `of` has no
    gradient rule, and `ValidationError` if a name is not what it must be.
    """
    reader = _read(model, of, wrt)
    result = reader.values[of]
    names = [f"{name}_grad" for name in wrt]
    taken = {value.name for value in reader.inputs}
    if clashes := [name for name in [f"{of}_grad", *names] if name in taken]:
        raise ValidationError(
            Problem(name, "a free name for a gradient", "the name of an input") for name in clashes
        )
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
    """`model` with one more output for each of `wrt`: the gradient of the sum of `loss`."""
    reader = _read(model, loss, wrt)
    result = reader.values[loss]
    found = dict(zip(wrt, _differentiate(reader, result, result.full_like(1), wrt), strict=True))
    outputs = {item.name: reader.values[item.name] for item in model.graph.output}
    taken = defined_names(model.graph)
    names = {name: fresh_name(f"{name}_grad", taken) for name in wrt}
    outputs |= {names[name]: _as_output(reader.values[name], value) for name, value in found.items()}
    return WithGradients(write_model(reader, outputs), names, [name for name in wrt if found[name] is None])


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
    if not isinstance(model, ModelProto):
        raise ValidationError(
            Problem("model", "a ModelProto", type(model).__name__, "read a file with onnx.load")
        )
    if isinstance(wrt, str) or not wrt:
        raise ValidationError(Problem("wrt", "a list of one or more names", repr(wrt)))
    problems = []
    if of not in defined_names(model.graph):
        outputs = ", ".join(repr(item.name) for item in model.graph.output)
        problems.append(Problem(of, "the name of an output", "an unknown name", f"the outputs are {outputs}"))
    leaves = initializer_names(model.graph) | {item.name for item in model.graph.input}
    seen = set()
    for name in wrt:
        if name not in leaves:
            problems.append(Problem(name, "the name of an input or initializer", "another name"))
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
    return backward(
        op, list(op.main.nodes), [(result, op.widen(seed))], [reader.values[name] for name in wrt]
    )


def _as_output(variable: Value, found: Value | None) -> Value:
    value = variable.full_like(0) if found is None else found.cast_like(variable)
    return variable.op.alias(value, variable.type)
