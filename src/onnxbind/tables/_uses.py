"""What a caller asks of a table, and so what each column is for: an input, a copy, or nothing."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import attrs

from onnxbind._util import listed, suggestion
from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._numbers import read_number
from onnxbind.typeinfo import ElementType, Signature, TensorInfo, TypeInfo, without_optional
from onnxbind.values import (
    ColumnPlan,
    coercer,
    lone_input,
    loosely,
    match_columns,
    matrix_width,
    plan_columns,
    record_type,
)

_CHOICES = {"decimal": (".", ","), "header": (True, False), "blank_rows": ("keep", "skip")}


class RequestError(ValidationError):
    """The fault is in an argument, such as `keep` or `fill`, and not in the table's rows."""


@attrs.frozen
class CsvChoices:
    """What the user has said about a file, where the text leaves it open."""

    encoding: str | None = None
    decimal: str | None = None
    header: bool | None = None
    blank_rows: Literal["keep", "skip"] | None = None

    def __attrs_post_init__(self) -> None:
        for name, (one, other) in _CHOICES.items():
            given = getattr(self, name)
            # The type counts, as pandas' `header=0` equals `False` and means the opposite.
            if given is not None and (given not in (one, other) or not isinstance(given, type(one))):
                raise RequestError(Problem(name, f"{one!r} or {other!r}", repr(given)))


@attrs.frozen
class TableRequest:
    """What a caller asks of a table."""

    signature: Signature
    keep: Sequence[str] = ()
    fill: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen
class ColumnUses:
    """The use of each column, by its place. `types` has the type of the cells of those that feed an input.

    Attributes:
        lists: Those of them whose cells are containers.
        makes_maps: Whether each row becomes a map, in which a missing cell has no key.
    """

    header: Sequence[str]
    plan: ColumnPlan
    types: Mapping[int, ElementType | None]
    fills: Mapping[int, Any]
    kept: Sequence[int]
    lists: Collection[int]
    makes_maps: bool

    @cached_property
    def numeric(self) -> set[int]:
        return {column for column, kind in self.types.items() if kind not in (None, ElementType.STRING)}

    @cached_property
    def used_titles(self) -> set[str]:
        return {self.header[column] for column in (*self.types, *self.kept)}

    def stand_in(self, column: int) -> Any:
        """What a missing cell becomes; None if it is a problem."""
        element_type = self.types[column]
        if column in self.lists:
            return None
        if column in self.fills or element_type is None:
            return self.fills.get(column)
        if element_type is ElementType.STRING:
            return ""
        return math.nan if element_type.is_floating else None


def column_uses(
    header: Sequence[str], request: TableRequest, holds_lists: Callable[[int], bool], *, named: bool = True
) -> ColumnUses:
    signature = request.signature
    if not named:  # There is nothing to match, so stated columns are taken in their order.
        signature = attrs.evolve(signature, constraints=attrs.evolve(signature.constraints, columns={}))
    kept = places_of(header, request.keep, "keep")
    plan = _plan_around(header, signature, set(kept), holds_lists)
    types = {column: _cell_type(signature.inputs[name]) for column, name in plan.owners().items()}
    by_input = {name: plan.by_name[name] for name in request.fill if name in plan.by_name}
    others = [name for name in request.fill if name not in by_input]
    places = by_input | dict(zip(others, places_of(header, others, "fill"), strict=True))
    fills = {
        column: fill_value(name, request.fill[name], types[column])
        for name, column in places.items()
        if column in types
    }
    makes_maps = any(record_type(signature.inputs[name]) for name in plan.matrices)
    return ColumnUses(header, plan, types, fills, kept, set(filter(holds_lists, types)), makes_maps)


def places_of(header: Sequence[str], names: Iterable[str], argument: str) -> list[int]:
    found, _ = match_columns(header, names)
    problems = [
        Problem(argument, f"one of the columns ({listed(header)})", repr(name), suggestion(name, header))
        for name in names
        if name not in found
    ]
    if problems:
        raise RequestError(problems)
    return [found[name] for name in names]


def _plan_around(
    header: Sequence[str], signature: Signature, kept: set[int], holds_lists: Callable[[int], bool]
) -> ColumnPlan:
    """A model that takes all columns does not take the kept ones, unless it needs them to be complete."""
    lone = lone_input(signature)
    if (
        lone is None
        or lone in signature.constraints.columns
        or matrix_width(signature.inputs[lone]) == len(header)
    ):
        return plan_columns(header, signature, holds_lists)
    named = {*match_columns(header, [lone])[0].values(), *known_keys(header, lone, signature)}
    places = [place for place in range(len(header)) if place not in kept or place in named]
    plan = plan_columns(
        [header[place] for place in places], signature, lambda index: holds_lists(places[index])
    )
    by_name = {name: places[index] for name, index in plan.by_name.items()}
    matrices = {name: [places[index] for index in indices] for name, indices in plan.matrices.items()}
    return ColumnPlan(by_name, matrices, plan.problems)


def known_keys(header: Sequence[str], name: str, signature: Signature) -> set[int]:
    """The columns that are keys which a map input knows. Keeping one must not take it from the model."""
    keys = set(map(loosely, map(str, signature.constraints.keys.get(name, ()))))
    return {place for place, title in enumerate(header) if keys and loosely(title) in keys}


def _cell_type(info: TypeInfo | None) -> ElementType | None:
    record = record_type(info)
    cell = without_optional(record.value if record else info)
    return cell.element_type if isinstance(cell, TensorInfo) and not cell.element_type.is_complex else None


def fill_value(name: str, value: Any, element_type: ElementType | None) -> Any:
    """The value as a cell of its column. Text may spell a number, as on the command line."""
    if element_type is None:
        return value
    if isinstance(value, str) and element_type is not ElementType.STRING:
        number = read_number(value, ".")
        if number is not None:
            value = number
    path = f"fill[{name!r}]"
    try:
        array = coercer(TensorInfo(element_type), rounds=True)(value)
    except ValidationError as error:
        raise RequestError(error.under(path).problems) from None
    if array.ndim:
        raise RequestError(Problem(path, "one value", f"an array of shape {list(array.shape)}"))
    return array.item()
