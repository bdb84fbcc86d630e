"""Applying the changes that a user asked for to a copy of a model."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from onnx import ModelProto, ValueInfoProto

from onnxbind._util import listed, shortened, suggestion
from onnxbind.editing._batch import declared_batches, freed_batches
from onnxbind.editing._casts import known_misfit, known_values
from onnxbind.editing._constraints import restated
from onnxbind.editing._declaring import Types, declare_outputs
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import (
    cast_at_boundary,
    declared_dims,
    defined_names,
    forget_inner_sizes,
    has_type,
    inferred_declarations,
    prune,
    remove_zipmaps,
    rename_values,
    replace_dimensions,
    set_dim,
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
from onnxbind.values import dimension_names
from onnxbind.workers import dims_of

_AXIS = re.compile(r"(.+?)(?:\[(-?[0-9]{1,9})\]|[:.](-?[0-9]{1,9}))", re.DOTALL)
_LARGEST_SIZE = 2**63 - 1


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


def _unknown(argument: str, name: str, what: str, known: Collection[str]) -> ValidationError:
    return ValidationError(
        Problem(argument, f"{what} ({listed(known)})", repr(name), suggestion(name, known))
    )


def _require_dim(path: str, dim: object) -> None:
    is_size = type(dim) is int and 0 <= dim <= _LARGEST_SIZE
    if not is_size and not isinstance(dim, str | None):
        raise ValidationError(Problem(path, "a size, a name or None", shortened(repr(dim))))


class ModelEditor:
    """`original` has the chosen outputs and no other change. `signature` is that with all the changes.

    `model` has them too, but each of the freed `batches` is held at its traced size, as it needs a new graph.
    """

    def __init__(self, source: ModelProto, changes: Changes) -> None:
        self._changes = changes
        self.old_names = {new: old for old, new in changes.rename.items()}
        self._asked: dict[tuple[str, int], Dim] = {}  # The axes that the user has set.
        self.casts: dict[str, tuple[ElementType, ElementType]] = {}  # From the old type to the new.
        self._resized: set[tuple[str, int]] = set()
        self.original = source if changes.outputs is None else self._with_outputs(source, changes.outputs)
        self.model = ModelProto()
        self.model.CopyFrom(self.original)
        before = Signature.from_model(self.original)
        self.keys = self._without_zipmaps() if changes.no_zipmap else {}
        self._rename(before)
        self._set_types_and_dimensions()
        self._restate(before, self.keys)
        self.signature = Signature.from_model(self.model)
        self.batches = list(freed_batches(before, self.signature, self.old_names))
        self.declared_batches = [
            batch
            for batch in declared_batches(before, self.signature, self.old_names)
            if not self._asked.keys().isdisjoint(batch.inputs.items())
        ]
        for batch in self.batches:
            batch.hold(self.model.graph)
            self._resized -= {*batch.inputs.items(), *batch.outputs.items()}
        self.is_resized = bool(self._resized)
        self.needs_a_run = changes.outputs is not None or self._differs_from_original()

    def declare_outputs(self, observed: Types) -> None:
        """Declare each output as calls have shown it, if the edit has left its type open."""
        untyped = [name for name, info in self.signature.outputs.items() if info is None]
        declare_outputs(
            self.model, observed if self.is_resized else {name: observed[name] for name in untyped}
        )

    def finish(self, model: ModelProto) -> None:
        """Hold the outputs of the whole result to the sizes that the user has asked of them."""
        outputs = Signature.from_model(model).outputs
        for (name, axis), dim in self._asked.items():
            shape = getattr(outputs.get(name), "shape", None) or ()
            if name in outputs and dim is not None and shape[axis : axis + 1] != (dim,):
                raise ValidationError(
                    Problem(name, f"{dim} on axis {axis}", str(outputs[name]), "calls show so")
                )

    def _differs_from_original(self) -> bool:
        old = self.original.graph
        new = self.model.graph
        return old.input != new.input or old.output != new.output

    def _set_types_and_dimensions(self) -> None:
        before = Signature.from_model(self.model)
        for name, info in self._changes.types.items():
            self._set_type(self._new_name(name), info)
        for name, dim in self._changes.dims.items():
            _require_dim(f"dims[{name!r}]", dim)
        known = self._dimension_names()
        replace_dimensions(
            self.model.graph, {name: dim for name, dim in self._changes.dims.items() if name in known}
        )
        for name, dim in self._changes.dims.items():
            if name not in known:
                self._set_dimension(name, dim)
        if self._resized:
            forget_inner_sizes(self.model.graph)
            self._rename_orphans(before)

    def _dimension_names(self) -> Collection[str]:
        signature = Signature.from_model(self.model)
        return dimension_names([*signature.inputs.values(), *signature.outputs.values()])

    def _rename_orphans(self, before: Signature) -> None:
        """Where no input has a dimension's name any longer, the outputs follow the axis that had it."""
        after = Signature.from_model(self.model)
        in_use = {*dimension_names(after.inputs.values()), *self._changes.dims, *self._asked.values()}
        successors: dict[str, Dim] = {}
        for name, info in after.inputs.items():
            for was, dim in zip(dims_of(before.inputs[name]), dims_of(info), strict=False):
                if isinstance(was, str) and was not in in_use:
                    successors[was] = dim if successors.get(was, dim) == dim else None
        replace_dimensions(self.model.graph, successors)

    def _restate(self, before: Signature, keys: Mapping[str, list[str | int]]) -> None:
        changes = self._changes
        asked = Constraints(
            ranges=changes.ranges,
            columns=changes.columns,
            labels={**keys, **changes.labels},
            categories=changes.categories,
            multiples=changes.multiples,
        )
        new_dims = {name: dim for name, dim in changes.dims.items() if isinstance(dim, str)}
        state_constraints(self.model, Constraints())
        after = Signature.from_model(self.model, derive=bool(asked.categories or changes.labels))
        proven = after.constraints.labels | {self._new_name(name): tuple(each) for name, each in keys.items()}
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
                raise _unknown("outputs", name, "a value of the graph", sorted(known))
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
                raise _unknown("rename", old, "an input or output", boundary)
            if not new or (new in boundary and new not in names) or self.old_names[new] != old:
                raise ValidationError(
                    Problem("rename", "a name that no other input or output has", repr(new))
                )
        rename_values(self.model.graph, names)

    def _declarations(self, argument: str, name: str) -> list[ValueInfoProto]:
        values = [*self.model.graph.input, *self.model.graph.output]
        found = [value for value in values if value.name == name]
        if not found:
            raise _unknown(argument, name, "an input or output", [value.name for value in values])
        return found

    def _set_type(self, name: str, given: TypeInfo | str) -> None:
        info = parse(given) if isinstance(given, str) else given
        value = self._declarations("types", name)[0]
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
        shape = info.shape or ()
        for axis, dim in enumerate(shape):
            _require_dim(f"types[{name!r}]", dim)
            self._set_axis(name, axis, dim, rank=len(shape))

    def _set_dimension(self, name: str, dim: Dim) -> None:
        axis = _AXIS.fullmatch(name)
        if axis is None:
            known = self._dimension_names()
            raise _unknown("dims", name, "an axis such as 'x[0]', or a dimension's name", known)
        self._set_axis(self._new_name(axis[1]), int(axis[2] or axis[3]), dim)

    def _set_axis(self, name: str, axis: int, new: Dim, rank: int | None = None) -> None:
        is_input = any(value.name == name for value in self.model.graph.input)
        for value in self._declarations("dims", name):
            tensor = value.type.tensor_type
            has_rank = tensor.HasField("shape") and (is_input or len(tensor.shape.dim) == rank)
            if rank is not None and not has_rank:
                tensor.ClearField("shape")
                tensor.shape.dim.extend(tensor.shape.Dimension() for _ in range(rank))
            dims = list(declared_dims(value.type))
            if not -len(dims) <= axis < len(dims) or rank not in (None, len(dims)):
                actual = f"axis {axis}" if rank is None else f"rank {rank}"
                raise ValidationError(Problem(name, f"an axis within its rank of {len(dims)}", actual))
            old = dims[axis]
            was = old.dim_value if old.HasField("dim_value") else old.dim_param or None
            if new != was:
                self._resized.add((name, axis % len(dims)))
            set_dim(old, new)
            self._asked[name, axis % len(dims)] = new
