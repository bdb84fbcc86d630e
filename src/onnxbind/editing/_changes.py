"""Applying the changes that a user asked for to a copy of a model."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import ModelProto, ValueInfoProto

from onnxbind._util import listed, suggestion
from onnxbind.editing._constraints import restated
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
    replace_dimension,
    set_dim,
    state_constraints,
)
from onnxbind.typeinfo import (
    Constraints,
    Dim,
    Signature,
    TensorInfo,
    TypeInfo,
    denotations_to_json,
    parse,
    with_denotations,
)
from onnxbind.values import dimension_names

_AXIS = re.compile(r"(.+?)(?:\[(-?[0-9]+)\]|[:.](-?[0-9]+))", re.DOTALL)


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

    def touch_the_graph(self) -> bool:
        return bool(self.rename or self.types or self.dims or self.outputs or self.no_zipmap)


def _unknown(argument: str, name: str, what: str, known: Collection[str]) -> ValidationError:
    return ValidationError(
        Problem(argument, f"{what} ({listed(known)})", repr(name), suggestion(name, known))
    )


class ModelEditor:
    """`original` has the chosen outputs and no other change. `model` has all the changes."""

    def __init__(self, source: ModelProto, changes: Changes) -> None:
        self._changes = changes
        self._old_names = {new: old for old, new in changes.rename.items()}
        self._asked: dict[tuple[str, int], Dim] = {}  # The axes that the user has set.
        self._is_resized = False
        self.original = source if changes.outputs is None else self._with_outputs(source, changes.outputs)
        self.model = ModelProto()
        self.model.CopyFrom(self.original)
        before = Signature.from_model(self.original)
        self._untyped = {self._new_name(name) for name, info in before.outputs.items() if info is None}
        keys = self._without_zipmaps() if changes.no_zipmap else {}
        self._rename(before)
        for name, info in changes.types.items():
            self._set_type(self._new_name(name), info)
        for name, dim in changes.dims.items():
            self._set_dimension(name, dim)
        if self._is_resized:
            forget_inner_sizes(self.model.graph)
        asked = Constraints(
            ranges=changes.ranges,
            columns=changes.columns,
            labels={**keys, **changes.labels},
            categories=changes.categories,
            multiples=changes.multiples,
        )
        new_dims = {name: dim for name, dim in changes.dims.items() if isinstance(dim, str)}
        state_constraints(self.model, Constraints())
        after = Signature.from_model(self.model, derive=bool(asked.categories))
        self._declared_outputs = after.outputs
        state_constraints(self.model, restated(before, after, asked, changes.rename, new_dims))

    def declare_output(self, value: ValueInfoProto, observed: TypeInfo | None) -> None:
        """Declare an output as calls have shown it, if the edit has left its type open."""
        if observed is None or not (self._is_resized or value.name in self._untyped):
            return
        shape = getattr(observed, "shape", None) or ()
        for (name, axis), dim in self._asked.items():
            if name == value.name and dim is not None and shape[axis : axis + 1] != (dim,):
                raise ValidationError(Problem(name, f"{dim} on axis {axis}", str(observed), "calls show so"))
        denotations = denotations_to_json(self._declared_outputs[value.name])
        value.type.CopyFrom(with_denotations(observed, denotations).to_proto())

    def _new_name(self, name: str) -> str:
        return name if name in self._old_names else self._changes.rename.get(name, name)

    def _with_outputs(self, source: ModelProto, outputs: Sequence[str]) -> ModelProto:
        known = defined_names(source.graph)
        given = [outputs] if isinstance(outputs, str) else outputs
        spelt_as_before = [name if name in known else self._old_names.get(name, name) for name in given]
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
            if not new or (new in boundary and new not in names) or self._old_names[new] != old:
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
            cast_at_boundary(self.model, name, info.element_type.code)
        shape = info.shape or ()
        for axis, dim in enumerate(shape):
            self._set_axis(name, axis, dim, rank=len(shape))

    def _set_dimension(self, name: str, dim: Dim) -> None:
        is_size = type(dim) is int and dim >= 0
        if not is_size and not isinstance(dim, str | None):
            raise ValidationError(Problem(f"dims[{name!r}]", "a size, a name or None", repr(dim)))
        signature = Signature.from_model(self.model)
        known = dimension_names([*signature.inputs.values(), *signature.outputs.values()])
        axis = _AXIS.fullmatch(name)
        if name in known:
            replace_dimension(self.model.graph, name, dim)
        elif axis is not None:
            self._set_axis(self._new_name(axis[1]), int(axis[2] or axis[3]), dim)
        else:
            raise _unknown("dims", name, "an axis such as 'x[0]', or a dimension's name", known)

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
                self._is_resized = True
            set_dim(old, new)
            self._asked[name, axis % len(dims)] = new
