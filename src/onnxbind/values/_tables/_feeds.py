"""A table as the feeds of a call."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import MapInfo, Signature, TensorInfo, TypeInfo, fixed_size, without_optional
from onnxbind.values._coerce import (
    Array,
    Refusal,
    cells_of,
    coercer,
    is_missing,
    matrix_of,
    records_of,
    table_columns,
)
from onnxbind.values._containers import NamedValues
from onnxbind.values._infer import describe
from onnxbind.values._tables._maps import as_map, input_of_whole_rows
from onnxbind.values._tables._plan import ColumnPlan, plan_columns, record_type, stated_columns
from onnxbind.values._tables._spellings import misspellings

Columns: TypeAlias = list[tuple[str, Any]]


class TableFeeds(NamedValues):
    """Feeds that were a table's cells. A session holds them to the spellings that its graph knows."""

    __slots__ = ()


def feeds_from_table(table: object, signature: Signature, *, strict: bool = False) -> NamedValues:
    """The canonical feeds that a pandas, pyarrow or polars table, or a list of records, stands for.

    Columns are matched to inputs by name, also as skl2onnx rewrites it (`fare (EUR)` is `fare__EUR_`), and
    other columns are left out. A model with one matrix input takes the columns that it states, by name,
    or else all columns, in order. A missing or
    ambiguous match is a `ValidationError`. `validate` and `Session.run` also take a table directly.
    """
    columns = as_table(table, signature)
    if columns is None:
        raise ValidationError(Problem("", "a table", describe(table)))
    feeds, problems = split_table(columns, signature, strict)
    if problems:
        raise ValidationError(problems)
    return TableFeeds(feeds)


def as_table(feeds: object, signature: Signature) -> Columns | None:
    """The columns of `feeds` if it is a table, or a list of records that is not one value for each input."""
    if not isinstance(feeds, list | tuple):
        return table_columns(feeds)
    if not feeds or not all(isinstance(row, Mapping) for row in feeds):
        return None
    first = without_optional(next(iter(signature.inputs.values()), None))
    if isinstance(first, MapInfo | None) and len(feeds) <= len(signature.inputs):
        return None
    titles = list(dict.fromkeys(title for row in feeds for title in row))
    header = list(map(str, titles))

    def column(place: int) -> list[Any]:
        return [row.get(titles[place]) for row in feeds]

    def has_lists(place: int) -> bool:
        return holds_lists(column(place))

    taker = input_of_whole_rows(header, signature, has_lists)
    if taker is not None:
        return [(taker, list(feeds))]
    # Records may have thousands of other keys between them.
    used = plan_columns(header, signature, has_lists).owners()
    return [(title, column(place) if place in used else []) for place, title in enumerate(header)]


def split_table(columns: Columns, signature: Signature, strict: bool) -> tuple[dict[str, Any], list[Problem]]:
    """The canonical feeds that the columns give, and the problems of the inputs that they do not."""
    header = [name for name, _ in columns]
    plan = plan_columns(header, signature, lambda index: holds_lists(columns[index][1]))
    return feeds_by_plan(columns, plan, signature, strict)


def feeds_by_plan(
    columns: Columns, plan: ColumnPlan, signature: Signature, strict: bool
) -> tuple[dict[str, Any], list[Problem]]:
    """Convert the columns that `plan` uses."""
    feeds = {}
    problems = list(plan.problems)
    for name, info in signature.inputs.items():
        try:
            if name in plan.matrices:
                used = [columns[index] for index in plan.matrices[name]]
                feeds[name] = _from_columns(used, without_optional(info), strict)
            elif name in plan.by_name:
                used = [columns[plan.by_name[name]]]
                feeds[name] = _from_column(used[0][1], info, strict)
            else:
                continue
        except ValidationError as error:
            problems += error.under(name).problems
        else:
            problems += misspellings(name, feeds[name], [title for title, _ in used], signature.constraints)
    return feeds, problems


def matrix_by_name(columns: Columns, titles: Sequence[str], info: TypeInfo | None, strict: bool) -> Any:
    """A matrix input from the columns that have its `titles`."""
    indices = stated_columns([name for name, _ in columns], titles)
    return _from_columns([columns[index] for index in indices], without_optional(info), strict)


def holds_lists(column: Any) -> bool:
    """Whether a column's cells are containers: by its Arrow type, or by the first cell that is there."""
    kind: Any = getattr(column, "type", None)
    if hasattr(kind, "num_fields"):
        return bool(getattr(kind, "storage_type", kind).num_fields)
    first = next((cell for cell in column if not is_missing(cell)), None)
    return hasattr(first, "__len__") and not isinstance(first, str | bytes)


def _from_column(column: Any, info: TypeInfo | None, strict: bool) -> Any:
    declared = without_optional(info)
    if record_type(info) is not None:
        return _from_maps(cells_of(column), info, strict)
    value = coercer(info, strict=strict, rounds=True)(column)
    return _fit_column(value, declared) if isinstance(declared, TensorInfo) else value


def _fit_column(column: Array, info: TensorInfo) -> Array:
    """Give `[N]` the rank that is declared, where that takes only axes of size 1."""
    if column.ndim != 1 or info.shape is None:
        return column
    if not info.shape:
        return column.reshape(()) if len(column) == 1 else column
    if all(fixed_size(dim) in (None, 1) for dim in info.shape[1:]):
        return column.reshape(len(column), *[1] * (len(info.shape) - 1))
    return column


def _from_columns(columns: Columns, info: TypeInfo | None, strict: bool) -> Any:
    rows = len(columns[0][1]) if columns else 0
    try:
        if isinstance(info, TensorInfo):
            return matrix_of(columns, rows, info.element_type, strict)
        return _from_maps(records_of(columns, rows), info, strict)
    except Refusal as refusal:
        actual = f"a table of {rows} rows and {len(columns)} columns"
        raise ValidationError(Problem("", str(info), actual, refusal.note)) from None


def _from_maps(cells: list[Any], info: TypeInfo | None, strict: bool) -> Any:
    """A sequence of maps takes a map from each row."""
    record = record_type(info)
    assert record is not None
    maps = [as_map(cell, record.key_type) for cell in cells]
    coerce = coercer(info, strict=strict, rounds=True)
    if not isinstance(without_optional(info), MapInfo):
        return coerce(maps)
    if len(maps) != 1:
        raise ValidationError(
            Problem("", str(info), "a table of several rows" if maps else "no row", "a map takes one row")
        )
    return coerce(maps[0])
