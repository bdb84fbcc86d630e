"""Which of a table's columns feed which input: one input per column, or all columns as one matrix."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
                matrices[name] = stated_columns(header, titles)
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


def stated_columns(header: Sequence[str], titles: Sequence[str]) -> list[int]:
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
