"""A table as the feeds of a call: one input per column, or all columns as one matrix."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import MapInfo, OptionalInfo, SequenceInfo, Signature, TensorInfo, TypeInfo
from onnxbind.typeinfo._dims import fixed_size
from onnxbind.values._coerce import coercer, matrix_of, records_of
from onnxbind.values._coerce_foreign import column_items, table_columns
from onnxbind.values._coerce_numbers import Array, Refusal
from onnxbind.values._infer import describe
from onnxbind.values._named import NamedValues
from onnxbind.values._validate_names import listed, suggestion


def feeds_from_table(table: object, signature: Signature, *, strict: bool = False) -> NamedValues:
    """The canonical feeds that a pandas, pyarrow or polars table, or a structured array, stands for.

    Columns are matched to inputs by name, also as skl2onnx rewrites it (`fare (EUR)` is `fare__EUR_`), and
    other columns are left out. A model with one matrix input takes all columns, in order. A missing or
    ambiguous match is a `ValidationError`. `validate` and `Session.run` also take a table directly.
    """
    if (columns := table_columns(table)) is None:
        raise ValidationError(Problem("", "a table", describe(table)))
    feeds, problems = split_table(columns, signature, strict)
    if problems:
        raise ValidationError(problems)
    return NamedValues(feeds)


class Layout(NamedTuple):
    """Where a table's columns go: `by_name` gives each input a column, or `whole` takes them all."""

    by_name: dict[str, int]
    whole: str | None
    problems: list[Problem]


def required(info: TypeInfo | None) -> TypeInfo | None:
    """The type of a value that is present."""
    return required(info.element) if isinstance(info, OptionalInfo) else info


def _as_exported(name: str) -> str:
    """skl2onnx's spelling of a column's name."""
    name = re.sub(r"[^\w+]", "_", name)
    return f"_{name}" if re.match("[0-9]", name) else name


def loosely(name: str) -> str:
    """A name without what typing and spreadsheets vary: case, spaces, punctuation, composed accents."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, _as_exported, loosely)


def match_columns(header: Sequence[str], signature: Signature) -> tuple[dict[str, int], list[Problem]]:
    """The column of each input that has one, by the closest spelling, and the ambiguous matches."""
    found: dict[str, int] = {}
    problems = []
    inputs, free = list(signature.inputs), dict(enumerate(header))
    for spell in _SPELLINGS:
        columns: dict[str, list[int]] = {}
        for index, title in free.items():
            columns.setdefault(spell(title), []).append(index)
        claims: dict[str, list[str]] = {}
        for name in inputs:
            claims.setdefault(loosely(name) if spell is loosely else name, []).append(name)
        for spelling, names in claims.items():
            if not spelling or not (indices := columns.get(spelling)):
                continue
            if len(names) == len(indices) == 1:
                found[names[0]] = indices[0]
            else:
                titles = listed([header[index] for index in indices])
                note = "the match is ambiguous" + (f" among inputs {listed(names)}" if len(names) > 1 else "")
                problems += [
                    Problem(name, "one column of its own", f"columns {titles}", note) for name in names
                ]
            inputs = [name for name in inputs if name not in names]
            free = {index: title for index, title in free.items() if index not in indices}
    return found, problems


def lone_input(signature: Signature) -> str | None:
    """The input that can take a whole table, if the model needs just one."""
    needed = [name for name, info in signature.inputs.items() if not isinstance(info, OptionalInfo)]
    candidates = needed or list(signature.inputs)
    return candidates[0] if len(candidates) == 1 else None


def record_type(info: TypeInfo | None) -> MapInfo | None:
    """The map that holds one row, for an input that is a map or a sequence of maps."""
    info = required(info)
    record = info.element if isinstance(info, SequenceInfo) else info
    return record if isinstance(record, MapInfo) else None


def matrix_width(info: TypeInfo | None) -> int | None:
    """How many columns an input takes: None for any number."""
    info = required(info)
    if not isinstance(info, TensorInfo):
        return None if record_type(info) else 1
    if info.shape is None:
        return None
    return fixed_size(info.shape[1]) if len(info.shape) == 2 else 1


def lay_out(header: Sequence[str], signature: Signature, holds_lists: Callable[[int], bool]) -> Layout:
    """Decide which columns feed which inputs. `holds_lists` tells whether a column's cells are containers."""
    found, problems = match_columns(header, signature)
    lone = lone_input(signature)
    if lone is not None and not (lone in found and holds_lists(found[lone])):
        info = signature.inputs[lone]
        width = matrix_width(info)
        if width is None and lone in found and len(header) > 1 and not record_type(info):
            note = f"the match is ambiguous: it could take the column {header[found[lone]]!r}, or all of them"
            return Layout({}, None, [Problem(lone, str(info), f"columns {listed(header)}", note)])
        if width == 1 and len(header) == 1:
            return Layout({lone: 0}, None, [])
        if width != 1:
            if width in (None, len(header)):
                return Layout({}, lone, [])
            if len(header) == 1 and holds_lists(0):
                return Layout({lone: 0}, None, [])
            actual = f"{len(header)} column{'' if len(header) == 1 else 's'} ({listed(header)})"
            return Layout({}, None, [Problem(lone, str(info), actual, f"it takes {width} columns, in order")])
    spare = [title for index, title in enumerate(header) if index not in found.values()]
    settled = {*found, *(problem.path for problem in problems)}
    for name, info in signature.inputs.items():
        if name not in settled and not isinstance(info, OptionalInfo):
            hint = suggestion(name, spare) or f"the columns are {listed(header)}"
            problems.append(Problem(name, str(info), "nothing", f"its column is missing; {hint}"))
    return Layout(found, None, problems)


def split_table(
    columns: list[tuple[str, Any]], signature: Signature, strict: bool
) -> tuple[dict[str, Any], list[Problem]]:
    """The canonical feeds that the columns give, and the problems of the inputs that they do not."""
    layout = lay_out([name for name, _ in columns], signature, lambda index: _holds_lists(columns[index][1]))
    return feeds_by_layout(columns, layout, signature, strict)


def feeds_by_layout(
    columns: list[tuple[str, Any]], layout: Layout, signature: Signature, strict: bool
) -> tuple[dict[str, Any], list[Problem]]:
    """Convert the columns that `layout` uses."""
    feeds, problems = {}, list(layout.problems)
    for name, info in signature.inputs.items():
        try:
            if name == layout.whole:
                feeds[name] = _whole_table(columns, required(info), strict)
            elif name in layout.by_name:
                value = coercer(info, strict=strict)(columns[layout.by_name[name]][1])
                declared = required(info)
                feeds[name] = _fit_column(value, declared) if isinstance(declared, TensorInfo) else value
        except ValidationError as error:
            problems += error.under(name).problems
    return feeds, problems


def _holds_lists(column: Any) -> bool:
    first = (column_items(column.iloc[:1] if hasattr(column, "iloc") else column[:1]) or list(column[:1]))[:1]
    return any(hasattr(cell, "__len__") and not isinstance(cell, str | bytes) for cell in first)


def _fit_column(column: Array, info: TensorInfo) -> Array:
    """Give `[N]` the rank that is declared, where that takes only axes of size 1."""
    if column.ndim != 1 or info.shape is None:
        return column
    if not info.shape:
        return column.reshape(()) if len(column) == 1 else column
    if all(fixed_size(dim) in (None, 1) for dim in info.shape[1:]):
        return column.reshape(len(column), *[1] * (len(info.shape) - 1))
    return column


def _whole_table(columns: list[tuple[str, Any]], info: TypeInfo | None, strict: bool) -> Any:
    rows = len(columns[0][1]) if columns else 0
    actual = f"a table of {rows} rows and {len(columns)} columns"
    try:
        if isinstance(info, TensorInfo):
            return matrix_of(columns, rows, info.element_type, strict)
        if isinstance(info, MapInfo) and rows != 1:
            raise Refusal("a map takes one row")
        records = records_of(columns, rows)
    except Refusal as refusal:
        raise ValidationError(Problem("", str(info), actual, refusal.note)) from None
    return coercer(info, strict=strict)(records[0] if isinstance(info, MapInfo) else records)
