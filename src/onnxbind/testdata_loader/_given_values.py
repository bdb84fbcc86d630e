"""The inputs and outputs that a caller gives, as a dict, a list or a table, put under the model's names."""

from collections.abc import Mapping
from typing import Any

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import OptionalInfo, Signature, TypeInfo
from onnxbind.values import FeedChecker, NamedValues, as_table, feeds_from_table


def name_inputs(given: object, signature: Signature) -> NamedValues:
    """Every input, an optional one that is left out as None, then the overridable ones that are given."""
    if as_table(given, signature) is not None:
        given = feeds_from_table(given, signature)
    elif isinstance(given, list | tuple) and len(given) < len(signature.inputs):
        given = dict(zip(signature.inputs, given, strict=False))  # Optional inputs may be left off the end.
    values = dict(_by_name(given, signature.inputs, signature.overridable, "input"))
    for name in values.keys() & signature.constraints.columns.keys():
        values[name] = FeedChecker(signature).coerced(name, values[name])
    missing = [
        Problem(f"input {name!r}", str(info or "a value"), "nothing")
        for name, info in signature.inputs.items()
        if name not in values and not isinstance(info, OptionalInfo)
    ]
    if missing:
        raise ValidationError(missing)
    names = [*signature.inputs, *(name for name in signature.overridable if name in values)]
    return NamedValues({name: values.get(name) for name in names})


def name_outputs(given: object, signature: Signature) -> NamedValues:
    """The outputs that are given, which may be only some."""
    values = _by_name(given, signature.outputs, {}, "output")
    return NamedValues({name: values[name] for name in signature.outputs if name in values})


def _by_name(
    given: object,
    positional: Mapping[str, TypeInfo | None],
    named_only: Mapping[str, TypeInfo | None],
    direction: str,
) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        if unknown := [name for name in given if name not in positional and name not in named_only]:
            known = f"one of {', '.join(map(repr, positional))}" if positional else "none"
            raise ValidationError(Problem(f"name of an {direction}", known, repr(name)) for name in unknown)
        return given
    if not isinstance(given, list | tuple):
        raise TypeError(f"the {direction}s of a data set are a dict or a list, not {type(given).__name__}")
    if given and len(given) != len(positional):
        raise ValidationError(Problem(f"{direction}s", f"a list of {len(positional)}", str(len(given))))
    return dict(zip(positional, given, strict=False))
