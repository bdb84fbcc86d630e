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


def observed_outputs(model: ModelProto, space: Space, trials: Sequence[Trial]) -> Types:
    """The types that these calls of `model` have shown."""

    def without_made_up_names(_: int, dim: Dim) -> Dim:
        return None if dim in space.unnamed else dim

    observed = {
        name: with_dims(observed_type(name, info, trials), without_made_up_names)
        for name, info in space.declared.outputs.items()
    }
    is_complete = all(len({trial.sizes[name] for trial in trials}) > 1 for name in space.variables)
    return without_chance(model, observed, is_complete=is_complete)


def without_chance(model: ModelProto, observed: Types, *, is_complete: bool) -> Types:
    """The `observed` outputs, less each size that other calls might not have.

    A NonZero keeps every made-up element, so its count looks like the size of its input. And unless the calls
    varied every dimension, which `is_complete` says, a number may follow one that they did not. Such a size
    stays only if `model` declares it too, or ONNX's inference proves it.
    """
    signature = Signature.from_model(model)
    declared = signature.outputs
    given = dimension_names(signature.inputs.values())
    by_values = sized_by_values(model.graph)
    inferred = {} if is_complete and by_values.isdisjoint(observed) else _inferred_dims(model)

    def sure(name: str) -> TypeInfo | None:
        def kept(axis: int, dim: Dim) -> Dim:
            is_doubtful = name in by_values or (isinstance(dim, int) and not is_complete)
            was = next(iter(dims_of(declared[name])[axis:]), None)
            if not is_doubtful or dim in (was, *inferred.get(name, ())[axis : axis + 1]):
                return dim
            is_own_name = isinstance(was, str) and was not in given and not parse_expression(was)
            return was if is_own_name else None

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
