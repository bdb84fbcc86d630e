"""A table as the feeds of a call: one input per column, or all columns as one matrix."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from onnxbind._util import MOST_SUGGESTIONS, listed, suggestion
from onnxbind.errors import Problem, ValidationError
from onnxbind.typeinfo import (
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values._coerce import (
    Array,
    Refusal,
    coercer,
    column_items,
    matrix_of,
    records_of,
    table_columns,
)
from onnxbind.values._containers import NamedValues
from onnxbind.values._infer import describe

Columns: TypeAlias = list[tuple[str, Any]]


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
    return NamedValues(feeds)


def as_table(feeds: object, signature: Signature) -> Columns | None:
    """The columns of `feeds` if it is a table, or a list of records that is not one value for each input."""
    if not isinstance(feeds, list | tuple):
        return table_columns(feeds)
    if not feeds or not all(isinstance(row, Mapping) for row in feeds):
        return None
    first = without_optional(next(iter(signature.inputs.values()), None))
    if isinstance(first, MapInfo | None) and len(feeds) <= len(signature.inputs):
        return None
    titles = dict.fromkeys(title for row in feeds for title in row)
    return [(str(title), [row.get(title) for row in feeds]) for title in titles]


class ColumnPlan(NamedTuple):
    """Where a table's columns go: `by_name` gives an input one column, and `matrices` several, in order."""

    by_name: dict[str, int]
    matrices: dict[str, list[int]]
    problems: list[Problem]

    def owners(self) -> dict[int, str]:
        """The input that each used column feeds."""
        owners = {index: name for name, indices in self.matrices.items() for index in indices}
        return owners | {index: name for name, index in self.by_name.items()}


def _as_exported(name: str) -> str:
    """skl2onnx's spelling of a column's name."""
    name = re.sub(r"[^\w+]", "_", name)
    return f"_{name}" if re.match("[0-9]", name) else name


def loosely(name: str) -> str:
    """A name without what typing and spreadsheets vary: case, spaces, punctuation, composed accents."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


_SPELLINGS: tuple[Callable[[str], str], ...] = (str, _as_exported, loosely)


def match_columns(header: Sequence[str], names: Iterable[str]) -> tuple[dict[str, int], list[Problem]]:
    """The column of each name that has one, by the closest spelling, and the ambiguous matches."""
    found: dict[str, int] = {}
    problems = []
    wanted = dict.fromkeys(names)
    free = dict(enumerate(header))
    for spell in _SPELLINGS:
        if not wanted:
            break
        columns: dict[str, list[int]] = {}
        for index, title in free.items():
            columns.setdefault(spell(title), []).append(index)
        claims: dict[str, list[str]] = {}
        for name in wanted:
            claims.setdefault(loosely(name) if spell is loosely else name, []).append(name)
        for spelling, rivals in claims.items():
            indices = columns.get(spelling)
            if not spelling or not indices:
                continue
            if len(rivals) == len(indices) == 1:
                found[rivals[0]] = indices[0]
            else:
                titles = listed([header[index] for index in indices])
                note = "the match is ambiguous"
                if len(rivals) > 1:
                    note += f" among inputs {listed(rivals)}"
                problems += [
                    Problem(name, "one column of its own", f"columns {titles}", note) for name in rivals
                ]
            for name in rivals:
                del wanted[name]
            for index in indices:
                del free[index]
    return found, problems


def column_names(signature: Signature) -> list[str]:
    """The names that a table's columns are matched to: the inputs', and the stated columns of a matrix."""
    stated = signature.constraints.columns
    return list(dict.fromkeys(title for name in signature.inputs for title in stated.get(name, [name])))


def lone_input(signature: Signature) -> str | None:
    """The input that can take a whole table, if the model needs just one."""
    needed = [name for name, info in signature.inputs.items() if not isinstance(info, OptionalInfo)]
    candidates = needed or list(signature.inputs)
    return candidates[0] if len(candidates) == 1 else None


def record_type(info: TypeInfo | None) -> MapInfo | None:
    """The map that holds one row, for an input that is a map or a sequence of maps."""
    info = without_optional(info)
    record = info.element if isinstance(info, SequenceInfo) else info
    return record if isinstance(record, MapInfo) else None


def matrix_width(info: TypeInfo | None) -> int | None:
    """How many columns an input takes: None for any number."""
    info = without_optional(info)
    if not isinstance(info, TensorInfo):
        return None if record_type(info) else 1
    if info.shape is None:
        return None
    return fixed_size(info.shape[1]) if len(info.shape) == 2 else 1


def plan_columns(
    header: Sequence[str], signature: Signature, holds_lists: Callable[[int], bool]
) -> ColumnPlan:
    """Decide which columns feed which inputs. `holds_lists` tells whether a column's cells are containers."""
    found, problems = match_columns(header, signature.inputs)
    matrices: dict[str, list[int]] = {}
    for name, titles in signature.constraints.columns.items():
        if name in signature.inputs and not (name in found and holds_lists(found[name])):
            found.pop(name, None)
            try:
                matrices[name] = _stated_columns(header, titles)
            except ValidationError as error:
                problems += [attrs.evolve(problem, path=name) for problem in error.problems]
    settled = {*found, *matrices, *(problem.path for problem in problems)}
    lone = lone_input(signature)
    if lone is not None and lone not in signature.constraints.columns:
        plan = _plan_for_lone(header, lone, signature, found.get(lone), holds_lists)
        if plan is not None:
            return plan
    used = set(found.values())
    spare = [title for index, title in enumerate(header) if index not in used]
    for name, info in signature.inputs.items():
        if name not in settled and not isinstance(info, OptionalInfo):
            hint = _hint(name, spare, header, len(problems))
            problems.append(Problem(name, str(info), "nothing", f"its column is missing; {hint}"))
    return ColumnPlan(found, matrices, problems)


def _hint(name: str, spare: Sequence[str], header: Sequence[str], earlier: int) -> str:
    near = suggestion(name, spare) if earlier < MOST_SUGGESTIONS else ""
    return near or f"the columns are {listed(header)}"


def _stated_columns(header: Sequence[str], titles: Sequence[str]) -> list[int]:
    found, ambiguous = match_columns(header, titles)
    problems = [Problem("", f"one column for {each.path!r}", each.actual, each.note) for each in ambiguous]
    settled = {*found, *(each.path for each in ambiguous)}
    used = set(found.values())
    spare = [title for index, title in enumerate(header) if index not in used]
    for title in titles:
        if title not in settled:
            problems.append(
                Problem("", f"the column {title!r}", "none", _hint(title, spare, header, len(problems)))
            )
    if problems:
        raise ValidationError(problems)
    return [found[title] for title in titles]


def _plan_for_lone(
    header: Sequence[str],
    lone: str,
    signature: Signature,
    own: int | None,
    holds_lists: Callable[[int], bool],
) -> ColumnPlan | None:
    """The plan for a model's only input, unless it is simply to take the column of its name, `own`."""
    if own is not None and holds_lists(own):
        return None
    info = signature.inputs[lone]
    width = matrix_width(info)
    if width is None and own is not None and len(header) > 1 and not record_type(info):
        note = f"the match is ambiguous: it could take the column {header[own]!r}, or all of them"
        return ColumnPlan({}, {}, [Problem(lone, str(info), f"columns {listed(header)}", note)])
    if width == 1:
        return ColumnPlan({lone: 0}, {}, []) if len(header) == 1 else None
    if width in (None, len(header)):
        return ColumnPlan({}, {lone: list(range(len(header)))}, [])
    if len(header) == 1 and holds_lists(0):
        return ColumnPlan({lone: 0}, {}, [])
    actual = f"{len(header)} column{'' if len(header) == 1 else 's'} ({listed(header)})"
    return ColumnPlan({}, {}, [Problem(lone, str(info), actual, f"it takes {width} columns, in order")])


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
        declared = without_optional(info)
        try:
            if name in plan.matrices:
                feeds[name] = _whole_table(
                    [columns[index] for index in plan.matrices[name]], declared, strict
                )
            elif name in plan.by_name:
                value = coercer(info, strict=strict)(columns[plan.by_name[name]][1])
                feeds[name] = _fit_column(value, declared) if isinstance(declared, TensorInfo) else value
        except ValidationError as error:
            problems += error.under(name).problems
    return feeds, problems


def matrix_by_name(columns: Columns, titles: Sequence[str], info: TypeInfo | None, strict: bool) -> Any:
    """A matrix input from the columns that have its `titles`."""
    indices = _stated_columns([name for name, _ in columns], titles)
    return _whole_table([columns[index] for index in indices], without_optional(info), strict)


def holds_lists(column: Any) -> bool:
    """Whether the first cell of a column is a container."""
    head = column.iloc[:1] if hasattr(column, "iloc") else column[:1]
    cells = column_items(head) or list(head)
    return any(hasattr(cell, "__len__") and not isinstance(cell, str | bytes) for cell in cells)


def _fit_column(column: Array, info: TensorInfo) -> Array:
    """Give `[N]` the rank that is declared, where that takes only axes of size 1."""
    if column.ndim != 1 or info.shape is None:
        return column
    if not info.shape:
        return column.reshape(()) if len(column) == 1 else column
    if all(fixed_size(dim) in (None, 1) for dim in info.shape[1:]):
        return column.reshape(len(column), *[1] * (len(info.shape) - 1))
    return column


def _whole_table(columns: Columns, info: TypeInfo | None, strict: bool) -> Any:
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
