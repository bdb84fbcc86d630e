"""The models behind `Session.subgraph` and `Session.body`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from onnxbind._protos import ModelProto, ValueInfoProto
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import annotate_types, bodies, cut, defined_names, extract, has_type, lift_body
from onnxbind.typeinfo import TypeInfo, parse

OutputTypes: TypeAlias = Callable[[ModelProto], Mapping[str, TypeInfo | None]]
"""Asks the runtime what a model returns. It knows operators that ONNX's inference does not."""


def between(
    model: ModelProto,
    inputs: Sequence[str] | Mapping[str, TypeInfo | str] | None,
    outputs: Sequence[str] | None,
    ask_runtime: OutputTypes,
) -> ModelProto:
    """The part of `model`, or of one body nested in it, from `inputs` to `outputs`. `model` is changed."""
    annotate_types(model)
    model = _scope_of(model, [*(outputs or ()), *(inputs or ())], ask_runtime)
    stated = inputs if isinstance(inputs, Mapping) else {}
    types = {name: (parse(t) if isinstance(t, str) else t).to_proto() for name, t in stated.items()}
    if outputs is None:
        outputs = list(dict.fromkeys(value.name for value in model.graph.output))
    part = cut(model, None if inputs is None else list(inputs), outputs, types)
    _complete_inputs(part, model, ask_runtime)
    return part


def body_of(model: ModelProto, node: str, attribute: str | None, ask_runtime: OutputTypes) -> ModelProto:
    """The graph in `attribute` of the node that has the name, or an output named, `node`."""
    annotate_types(model)
    everywhere = list(bodies(model.graph))
    held = [place for place, holder, _ in everywhere if holder.name == node]
    held = held or [place for place, holder, _ in everywhere if node in holder.output]
    if not held:
        known = dict.fromkeys(holder.name or holder.output[0] for _, holder, _ in everywhere)
        expected = f"the name or an output of a node with a body ({', '.join(known) or 'there is none'})"
        raise ValidationError(Problem("node", expected, repr(node)))
    chosen = [place for place in held if attribute in (None, place[-1][1])]
    if len({(place[:-1], place[-1][0]) for place in held}) > 1:
        raise ValidationError(Problem("node", "a name that only one node has", repr(node)))
    if len(chosen) != 1:
        raise ValidationError(Problem("attribute", " or ".join(p[-1][1] for p in held), repr(attribute)))
    part = lift_body(model, chosen[0])
    _complete_inputs(part, model, ask_runtime)
    return part


def _scope_of(model: ModelProto, names: list[str], ask_runtime: OutputTypes) -> ModelProto:
    """`model`, or the one body that defines those of `names` that the main graph lacks."""
    foreign = set(names) - defined_names(model.graph)
    if not foreign:
        return model
    places = [place for place, _, graph in bodies(model.graph) if foreign <= defined_names(graph)]
    if len(places) > 1:
        note = "choose one with Session.body"
        raise ValidationError(Problem(min(foreign), "a name that only one body has", "several", note))
    if not places:
        return model
    lifted = lift_body(model, places[0])
    _complete_inputs(lifted, model, ask_runtime)
    return lifted


def _complete_inputs(part: ModelProto, whole: ModelProto, ask_runtime: OutputTypes) -> None:
    untyped = [value for value in part.graph.input if not has_type(value)]
    if not untyped:
        return
    outer = defined_names(whole.graph)
    asked = [ValueInfoProto(name=value.name) for value in untyped if value.name in outer]
    answers = ask_runtime(extract(whole, asked)) if asked else {}
    for value in untyped:
        if (info := answers.get(value.name)) is None:
            note = f"state it: subgraph(inputs={{{value.name!r}: 'float[]'}})"
            raise ValidationError(Problem(value.name, "a type that can be inferred", "none", note))
        value.type.CopyFrom(info.to_proto())
