"""Declaring outputs as calls have shown them, but never with what only those calls had."""

from collections.abc import Mapping

from onnx import ModelProto, ValueInfoProto

from onnxbind.graphs import declared_dims, forget_inner_sizes, inferred_declarations, sized_by_values
from onnxbind.typeinfo import Dim, TypeInfo, denotations_to_json, with_denotations
from onnxbind.workers import dims_of, with_dims


def without_chance(
    model: ModelProto, declared: Mapping[str, TypeInfo | None], observed: Mapping[str, TypeInfo | None]
) -> dict[str, TypeInfo | None]:
    """The `observed` outputs, less each size that may follow the values of a call.

    A NonZero keeps every made-up element, so its count looks like the size of its input. In such an output,
    a size stays only if it was `declared` too, or ONNX's inference proves it.
    """
    doubtful = sized_by_values(model.graph).intersection(observed)
    inferred = _inferred_dims(model) if doubtful else {}

    def sure(name: str) -> TypeInfo | None:
        sources = [dims_of(declared[name]), inferred.get(name, ())]

        def kept(axis: int, dim: Dim) -> Dim:
            return dim if any(dim in dims[axis : axis + 1] for dims in sources) else None

        return with_dims(observed[name], kept)

    return {name: sure(name) if name in doubtful else info for name, info in observed.items()}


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
