"""Declaring outputs as calls have shown them, but never with what only those calls had."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, ValueInfoProto

from onnxbind.auditing import observed_type
from onnxbind.graphs import declared_dims, forget_inner_sizes, inferred_declarations, sized_by_values
from onnxbind.typeinfo import (
    Dim,
    Signature,
    TypeInfo,
    denotations_to_json,
    parse_expression,
    with_denotations,
)
from onnxbind.values import dimension_names
from onnxbind.workers import Space, Trial, dims_of, with_dims

Types = Mapping[str, TypeInfo | None]


def observed_outputs(
    model: ModelProto, space: Space, trials: Sequence[Trial], *, is_audited: bool = False
) -> Types:
    """The types that these calls of `model` have shown. If it `is_audited`, they went past its constants."""

    def without_made_up_names(_: int, dim: Dim) -> Dim:
        return None if dim in space.unnamed else dim

    observed = {
        name: with_dims(observed_type(name, info, trials), without_made_up_names)
        for name, info in space.declared.outputs.items()
    }
    is_varied = all(len({trial.sizes[name] for trial in trials}) > 1 for name in space.variables)
    return without_chance(model, observed, is_varied=is_varied, is_audited=is_audited)


def without_chance(model: ModelProto, observed: Types, *, is_varied: bool, is_audited: bool) -> Types:
    """The `observed` outputs, less each size that other calls might not have.

    A NonZero keeps every made-up element, so its count looks like the size of its input. A number may follow
    a dimension that no call varied. An axis that is left open may be cut at a length that only an audit
    reaches. Such a size stays only if `model` declares it too, or ONNX's inference proves it.
    """
    signature = Signature.from_model(model)
    given = dimension_names(signature.inputs.values())
    by_values = sized_by_values(model.graph)
    inferred = _inferred_dims(model) if observed != signature.outputs else {}

    def sure(name: str) -> TypeInfo | None:
        declared = dims_of(signature.outputs[name])

        def kept(axis: int, dim: Dim) -> Dim:
            was = declared[axis] if axis < len(declared) else None
            is_open = was is None or (isinstance(was, str) and was not in given and not parse_expression(was))
            is_chance = name in by_values or (isinstance(dim, int) and not is_varied)
            is_guess = is_open and not is_audited and signature.outputs[name] is not None
            if not (is_chance or is_guess) or dim in (was, *inferred.get(name, ())[axis : axis + 1]):
                return dim
            return was if is_open else None

        return with_dims(observed[name], kept)

    return {name: sure(name) for name in observed}


def declare_outputs(model: ModelProto, types: Types) -> None:
    was = Signature.from_model(model).outputs
    for value in model.graph.output:
        info = types.get(value.name)
        if info is not None and info != was[value.name]:
            declare(value, info, was[value.name])


def declare(value: ValueInfoProto, info: TypeInfo, was: TypeInfo | None) -> None:
    """The denotations of the type that it `was` stay, where they fit."""
    fits = was is not None and type(was) is type(info) and len(dims_of(was)) == len(dims_of(info))
    value.type.CopyFrom((with_denotations(info, denotations_to_json(was)) if fits else info).to_proto())


def without_output_sizes(model: ModelProto) -> ModelProto:
    """A copy. A runtime believes the sizes of an output where a later node reads it."""
    copy = ModelProto()
    copy.CopyFrom(model)
    forget_inner_sizes(copy.graph)
    for value in copy.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    return copy


def _inferred_dims(model: ModelProto) -> dict[str, list[Dim]]:
    found = inferred_declarations(without_output_sizes(model))
    return {
        name: [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in declared_dims(value.type)
        ]
        for name, value in found.items()
    }
