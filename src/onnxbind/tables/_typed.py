"""The parts of a table as blocks.

The first part settles what each column is for. A later part is matched to it by title, and is refused if it
would have settled something else.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.tables._block import Block
from onnxbind.tables._part import Part
from onnxbind.tables._uses import ColumnUses, TableRequest, column_uses, fill_value, known_keys, places_of
from onnxbind.typeinfo import ElementType
from onnxbind.values import (
    ColumnPlan,
    Refusal,
    column_names,
    holds_lists,
    input_of_whole_rows,
    is_missing,
    match_columns,
)

_PLAIN = {int, float, str, bool}


class _WholeRows(NamedTuple):
    """How a table is read when each row is one map. `unfed` are the kept titles that are no key of it."""

    kept: list[str]
    unfed: list[str]
    fills: dict[str, Any]

    def maps(self, part: Part, span: slice, element_type: ElementType | None) -> list[Any]:
        try:
            maps = part.maps(span, self.unfed, element_type)
        except Refusal as refusal:
            raise ValidationError(Problem("table", "a key for each column", refusal.note)) from None
        fills = self.fills
        for entries in maps if fills else ():
            entries.update((key, fill) for key, fill in fills.items() if _is_gap(entries.get(key), True))
        return maps


class PartReader:
    def __init__(self, request: TableRequest, size: int, note: Callable[[str], None]) -> None:
        self._request = request
        self._size = size
        self._note = note
        self._noted: set[int] = set()
        self._uses: ColumnUses | None = None
        self._whole_rows: _WholeRows | None = None
        self._kept_types: dict[str, Any] = {}

    def needs(self, title: str) -> bool:
        """Whether a column has to be read. Until the first part has come, each may."""
        if self._uses is None or self._whole_rows is not None:
            return True
        return title in self._uses.used_titles

    def blocks(self, part: Part) -> Iterator[Block]:
        """At least one, which may be empty."""
        uses = self._uses = self._uses or self._settled(part)
        if self._whole_rows is None:
            places = self._places(part, uses)
            kept_places = [places[column] for column in uses.kept]
            cells = {column: part.cells(places[column], uses.types[column]) for column in uses.types}
        else:
            kept_places = _places_in(part, self._whole_rows.kept)
        kept = [self._kept(part, place) for place in kept_places]
        for start in range(0, max(part.rows, 1), self._size):
            span = slice(start, min(start + self._size, part.rows))
            place = _shifted(part.place, start)
            if self._whole_rows is None:
                values = {column: self._filled(cells[column][span], column, place) for column in cells}
            else:
                values = {0: self._whole_rows.maps(part, span, uses.types[0])}
            yield Block(uses, span.stop - start, values, [column[span] for column in kept], place)

    def _settled(self, part: Part) -> ColumnUses:
        request = self._request

        def has_lists(place: int) -> bool:
            return holds_lists(part.column(place))

        taker = input_of_whole_rows(part.titles, request.signature, has_lists)
        if taker is not None:
            # Sparse records may have thousands of keys between them, so they are never made columns.
            kept = [part.titles[place] for place in places_of(part.titles, request.keep, "keep")]
            fed = known_keys(kept, taker, request.signature)
            unfed = [title for place, title in enumerate(kept) if place not in fed]
            uses = column_uses([taker], TableRequest(request.signature), lambda _: True)
            fills = _map_fills(part.titles, unfed, taker, request, uses.types[0])
            self._whole_rows = _WholeRows(kept, unfed, fills)
            return uses
        uses = column_uses(part.titles, request, has_lists)
        if uses.plan.problems:
            raise ValidationError(uses.plan.problems)
        _refuse_lost_order(part, uses.plan, request)
        return uses

    def _places(self, part: Part, uses: ColumnUses) -> Mapping[int, int]:
        """Where the part has each column that is used."""
        used = sorted({*uses.types, *uses.kept})
        if part.titles == uses.header:
            return dict(zip(used, used, strict=True))
        known = set(uses.header)
        new = [title for title in part.titles if title not in known]
        if new and self._overturn(new, uses):
            title = next((title for title in new if self._overturn([title], uses)), new[0])
            cells = part.column(part.titles.index(title))
            row = next((row for row, cell in enumerate(cells) if cell is not None), 0)
            expected = f"the columns of the rows above ({listed(uses.header)})"
            note = "the model would take it, so give it in the first row too"
            raise ValidationError(Problem(part.place(row), expected, f"the new column {title!r}", note))
        return dict(zip(used, _places_in(part, [uses.header[column] for column in used]), strict=True))

    def _overturn(self, new: list[str], uses: ColumnUses) -> bool:
        """Whether the model would have been fed otherwise if the first part had had these columns too."""
        if any(match_columns(new, [*column_names(self._request.signature), *uses.used_titles])):
            return True
        request = attrs.evolve(self._request, fill={})
        return column_uses([*uses.header, *new], request, uses.lists.__contains__).plan != uses.plan

    def _kept(self, part: Part, place: int) -> Any:
        from onnxbind.tables._arrow import kept_column

        title = part.titles[place]
        column = kept_column(part.column(place), self._kept_types.get(title), title, part.place)
        self._kept_types[title] = column.type
        return column

    def _filled(self, cells: Any, column: int, place: Callable[[int], str]) -> Any:
        """The cells, with a stand-in for each missing one where there is any."""
        uses = self._uses
        assert uses is not None
        stand_in = uses.stand_in(column)
        is_given = column in uses.fills
        if stand_in is None:
            return cells
        if isinstance(cells, list):
            cells, first = _filled_list(cells, stand_in, is_given)
        else:
            from onnxbind.tables._arrow import filled_array

            cells, first = filled_array(cells, stand_in, is_given, uses.types[column])
        if first is not None and not is_given and column not in self._noted:
            self._noted.add(column)
            meaning = "empty text" if uses.types[column] is ElementType.STRING else "NaN"
            title = uses.header[column]
            self._note(f"column {title!r}, first in {place(first)}: a missing value, read as {meaning}")
        return cells


def _shifted(place: Callable[[int], str], start: int) -> Callable[[int], str]:
    return lambda row: place(start + row)


def _places_in(part: Part, titles: Sequence[str]) -> list[int]:
    places: dict[str, list[int]] = {}
    for place, title in enumerate(part.titles):
        places.setdefault(title, []).append(place)
    for title in titles:
        count = len(places.get(title, ()))
        if count != 1:
            expected = f"one column {title!r}, as in the rows above"
            raise ValidationError(Problem(part.place(0), expected, str(count or "none")))
    return [places[title][0] for title in titles]


def _map_fills(
    titles: Sequence[str],
    unfed: Sequence[str],
    name: str,
    request: TableRequest,
    element_type: ElementType | None,
) -> dict[str, Any]:
    """A fill names a column, or a key that the model knows."""
    keys = list(dict.fromkeys([*titles, *map(str, request.signature.constraints.keys.get(name, ()))]))
    places = places_of(keys, list(request.fill), "fill")
    return {
        keys[place]: fill_value(given, value, element_type)
        for place, (given, value) in zip(places, request.fill.items(), strict=True)
        if keys[place] not in unfed
    }


def _refuse_lost_order(part: Part, plan: ColumnPlan, request: TableRequest) -> None:
    for name, places in plan.matrices.items():
        lost = [part.titles[place] for place in places if part.has_no_order(place)]
        if lost and name not in request.signature.constraints.columns:
            note = "the table does not show its place among them; state them with `onnxbind edit --columns`"
            raise ValidationError(Problem(name, "columns in order", f"the column {lost[0]!r}", note))


def _is_gap(cell: Any, with_nan: bool) -> bool:
    if type(cell) not in _PLAIN and is_missing(cell):
        return True
    return with_nan and hasattr(cell, "is_integer") and cell != cell


def _filled_list(cells: list[Any], stand_in: Any, with_nan: bool) -> tuple[list[Any], int | None]:
    """The cells, and the first of those that were missing."""
    if not with_nan and _PLAIN.issuperset(map(type, cells)):
        return cells, None
    gaps = [_is_gap(cell, with_nan) for cell in cells]
    if not any(gaps):
        return cells, None
    return [stand_in if is_gap else cell for cell, is_gap in zip(cells, gaps, strict=True)], gaps.index(True)
