"""Setting the dimensions that a graph's inputs and outputs declare."""

import re
from collections.abc import Callable, Collection, Mapping

from onnx import ModelProto, ValueInfoProto

from onnxbind._util import listed, shortened, suggestion
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import declared_dims, forget_inner_sizes, replace_dimensions, set_dim
from onnxbind.typeinfo import Dim, Signature
from onnxbind.values import dimension_names
from onnxbind.workers import dims_of

_AXIS = re.compile(r"(.+?)(?:\[(-?[0-9]{1,9})\]|[:.](-?[0-9]{1,9}))", re.DOTALL)
_LARGEST_SIZE = 2**63 - 1


def unknown(argument: str, name: str, what: str, known: Collection[str]) -> ValidationError:
    return ValidationError(
        Problem(argument, f"{what} ({listed(known)})", repr(name), suggestion(name, known))
    )


def declarations_of(model: ModelProto, argument: str, name: str) -> list[ValueInfoProto]:
    """A value may be both an input and an output."""
    values = [*model.graph.input, *model.graph.output]
    found = [value for value in values if value.name == name]
    if not found:
        raise unknown(argument, name, "an input or output", [value.name for value in values])
    return found


class DimensionEditor:
    """Changes `model` in place. `asked` has each axis that the user has set, and `changed` the new ones."""

    def __init__(self, model: ModelProto) -> None:
        self.asked: dict[tuple[str, int], Dim] = {}
        self.changed: set[tuple[str, int]] = set()
        self._model = model
        self._before = Signature.from_model(model)

    def set_shape(self, name: str, shape: tuple[Dim, ...]) -> None:
        """An output takes the rank too, as it may be declared with a wrong one."""
        for value in declarations_of(self._model, "types", name):
            tensor = value.type.tensor_type
            if len(tensor.shape.dim) == len(shape):
                continue
            if tensor.HasField("shape") and any(each.name == name for each in self._model.graph.input):
                rank = len(tensor.shape.dim)
                raise ValidationError(
                    Problem(name, f"an axis within its rank of {rank}", f"rank {len(shape)}")
                )
            del tensor.shape.dim[:]
            tensor.shape.dim.extend(tensor.shape.Dimension() for _ in shape)
        for axis, dim in enumerate(shape):
            self._set_axis(name, axis, _checked(f"types[{name!r}]", dim))

    def set_all(self, dims: Mapping[str, Dim], new_name: Callable[[str], str]) -> None:
        """Names change all at once, and then single axes. `new_name` gives that of an input or output."""
        signature = Signature.from_model(self._model)
        known = dimension_names([*signature.inputs.values(), *signature.outputs.values()])
        dims = {name: _checked(f"dims[{name!r}]", dim) for name, dim in dims.items()}
        replace_dimensions(self._model.graph, {name: dim for name, dim in dims.items() if name in known})
        for name, dim in dims.items():
            if name in known:
                continue
            axis = _AXIS.fullmatch(name)
            if axis is None:
                raise unknown("dims", name, "an axis such as 'x[0]', or a dimension's name", known)
            self._set_axis(new_name(axis[1]), int(axis[2] or axis[3]), dim)
        if self.changed:
            forget_inner_sizes(self._model.graph)
            self._rename_orphans({*dims, *self.asked.values()})

    def require_asked(self, result: ModelProto) -> None:
        """Hold the outputs of the finished model to the sizes that the user has asked of them."""
        outputs = Signature.from_model(result).outputs
        for (name, axis), dim in self.asked.items():
            shape = getattr(outputs.get(name), "shape", None) or ()
            if name in outputs and dim is not None and shape[axis : axis + 1] != (dim,):
                raise ValidationError(
                    Problem(name, f"{dim} on axis {axis}", str(outputs[name]), "calls show so")
                )

    def _set_axis(self, name: str, axis: int, new: Dim) -> None:
        for value in declarations_of(self._model, "dims", name):
            dims = list(declared_dims(value.type))
            if not -len(dims) <= axis < len(dims):
                raise ValidationError(
                    Problem(name, f"an axis within its rank of {len(dims)}", f"axis {axis}")
                )
            old = dims[axis]
            was = old.dim_value if old.HasField("dim_value") else old.dim_param or None
            if new != was:
                self.changed.add((name, axis % len(dims)))
            set_dim(old, new)
            self.asked[name, axis % len(dims)] = new

    def _rename_orphans(self, spoken_of: Collection[Dim]) -> None:
        """Where no input has a dimension's name any longer, the outputs follow the axis that had it."""
        after = Signature.from_model(self._model)
        in_use = {*dimension_names(after.inputs.values()), *spoken_of}
        successors: dict[str, Dim] = {}
        for name, info in after.inputs.items():
            for was, dim in zip(dims_of(self._before.inputs[name]), dims_of(info), strict=False):
                if isinstance(was, str) and was not in in_use:
                    successors[was] = dim if successors.get(was, dim) == dim else None
        replace_dimensions(self._model.graph, successors)


def _checked(path: str, dim: Dim) -> Dim:
    is_size = type(dim) is int and 0 <= dim <= _LARGEST_SIZE
    if not is_size and not isinstance(dim, str | None):
        raise ValidationError(Problem(path, "a size, a name or None", shortened(repr(dim))))
    return dim
