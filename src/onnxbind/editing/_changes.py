"""Applying the changes that a user asked for to a copy of a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from onnx import ModelProto

from onnxbind.editing._batch import batches_in
from onnxbind.editing._casts import known_misfit, known_values
from onnxbind.editing._constraints import restated
from onnxbind.editing._dimensions import DimensionEditor, declarations_of, unknown
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import (
    cast_at_boundary,
    declared_dims,
    defined_names,
    has_type,
    inferred_declarations,
    prune,
    remove_zipmaps,
    rename_values,
    state_constraints,
)
from onnxbind.typeinfo import (
    BY_CODE,
    Constraints,
    Dim,
    ElementType,
    Signature,
    TensorInfo,
    TypeInfo,
    parse,
)


class Changes(NamedTuple):
    """The arguments of `edit`."""

    rename: Mapping[str, str]
    types: Mapping[str, TypeInfo | str]
    dims: Mapping[str, Dim]
    outputs: Sequence[str] | None
    no_zipmap: bool
    ranges: Mapping[str, Any]
    columns: Mapping[str, Iterable[str]]
    labels: Mapping[str, Iterable[str | int]]
    categories: Mapping[str, Iterable[str | int]]
    multiples: Mapping[str, int]
    mend: bool
    tensors_only: bool


class ModelEditor:
    """`original` has the chosen outputs and no other change. `signature` is that with all the changes.

    `model` has them too, but each of the freed `batches` is held at its traced size, as it needs a new graph.
    The dimensions in `not_rows` are freed as any other. `casts` has the old and new type of each cast tensor.
    """

    def __init__(self, source: ModelProto, changes: Changes, not_rows: Collection[str | None] = ()) -> None:
        self._changes = changes
        self.old_names = {new: old for old, new in changes.rename.items()}
        self.original = source if changes.outputs is None else self._with_outputs(source, changes.outputs)
        self.model = ModelProto()
        self.model.CopyFrom(self.original)
        before = Signature.from_model(self.original)
        self.keys = self._without_zipmaps() if changes.no_zipmap else {}
        self._rename(before)
        self.dimensions = DimensionEditor(self.model)
        self.casts: dict[str, tuple[ElementType, ElementType]] = {}
        for name, info in changes.types.items():
            self._set_type(self._new_name(name), info)
        self.dimensions.set_all(changes.dims, self._new_name)
        self._restate(before)
        self.signature = Signature.from_model(self.model)
        found = [
            each for each in batches_in(before, self.signature, self.old_names) if each.name not in not_rows
        ]
        asked = self.dimensions.asked.keys()
        self.batches = [each for each in found if each.traced]
        self.free_batches = [each for each in found if not each.traced and asked & each.inputs.items()]
        for batch in self.batches:
            batch.hold(self.model.graph)
        held = {axis for batch in self.batches for axis in (*batch.inputs.items(), *batch.outputs.items())}
        self.is_resized = not self.dimensions.changed <= held

    @property
    def needs_a_run(self) -> bool:
        """Whether `model` is other than the source in more than its constraints."""
        old = self.original.graph
        new = self.model.graph
        return self._changes.outputs is not None or old.input != new.input or old.output != new.output

    def _restate(self, before: Signature) -> None:
        changes = self._changes
        asked = Constraints(
            ranges=changes.ranges,
            columns=changes.columns,
            labels={**self.keys, **changes.labels},
            categories=changes.categories,
            multiples=changes.multiples,
        )
        new_dims = {name: dim for name, dim in changes.dims.items() if isinstance(dim, str)}
        state_constraints(self.model, Constraints())
        after = Signature.from_model(self.model, derive=bool(asked.categories or changes.labels))
        keys = {self._new_name(name): tuple(each) for name, each in self.keys.items()}
        proven = after.constraints.labels | keys
        after = attrs.evolve(after, constraints=attrs.evolve(after.constraints, labels=proven))
        constraints = restated(before, after, asked, changes.rename, new_dims)
        state_constraints(self.model, constraints)
        for name, (old, new) in self.casts.items():
            values = known_values(self.original, self.old_names.get(name, name), constraints, name)
            if misfit := known_misfit(name, values, old, new):
                raise ValidationError(misfit)

    def _new_name(self, name: str) -> str:
        return name if name in self.old_names else self._changes.rename.get(name, name)

    def _with_outputs(self, source: ModelProto, outputs: Sequence[str]) -> ModelProto:
        known = defined_names(source.graph)
        given = [outputs] if isinstance(outputs, str) else outputs
        spelt_as_before = [name if name in known else self.old_names.get(name, name) for name in given]
        names = list(dict.fromkeys(spelt_as_before))
        for name in names or [""]:
            if name not in known:
                raise unknown("outputs", name, "a value of the graph", sorted(known))
        model = prune(source, names)
        inferred = inferred_declarations(source)
        for value in model.graph.output:
            if not has_type(value) and value.name in inferred:
                value.type.CopyFrom(inferred[value.name].type)
                for dim in declared_dims(value.type):
                    if dim.dim_param.startswith("unk__"):
                        dim.Clear()
        return model

    def _without_zipmaps(self) -> dict[str, list[str | int]]:
        keys = remove_zipmaps(self.model, [value.name for value in self.model.graph.output])
        if not keys:
            raise ValidationError(Problem("no_zipmap", "an output that a ZipMap gives", "none"))
        return keys

    def _rename(self, before: Signature) -> None:
        names = self._changes.rename
        boundary = [*before.inputs, *before.overridable, *before.outputs]
        for old, new in names.items():
            if old not in boundary:
                raise unknown("rename", old, "an input or output", boundary)
            if not new or (new in boundary and new not in names) or self.old_names[new] != old:
                raise ValidationError(
                    Problem("rename", "a name that no other input or output has", repr(new))
                )
        rename_values(self.model.graph, names)

    def _set_type(self, name: str, given: TypeInfo | str) -> None:
        info = parse(given) if isinstance(given, str) else given
        value = declarations_of(self.model, "types", name)[0]
        if not has_type(value):
            value.type.CopyFrom(info.to_proto())
            return
        if not isinstance(info, TensorInfo) or not value.type.HasField("tensor_type"):
            raise ValidationError(Problem(name, "a change from one tensor type to another", str(info)))
        if info.element_type.code != value.type.tensor_type.elem_type:
            signature = Signature.from_model(self.model)
            if name in signature.overridable or (name in signature.inputs and name in signature.outputs):
                note = "it has an initializer, or is both an input and an output"
                raise ValidationError(Problem(name, "a value that can be cast", "one that cannot", note))
            self.casts[name] = (BY_CODE[value.type.tensor_type.elem_type], info.element_type)
            cast_at_boundary(self.model, name, info.element_type.code)
        if info.shape:
            self.dimensions.set_shape(name, info.shape)
