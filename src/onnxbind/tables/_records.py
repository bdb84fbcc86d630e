"""Records as parts of a table: a list of them, or a file of JSON Lines."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

import attrs

from onnxbind._util import parse_json, with_line_feeds
from onnxbind.errors import FormatError, ValidationError
from onnxbind.tables._part import Part, numbered
from onnxbind.tables._uses import TableRequest
from onnxbind.typeinfo import ElementType
from onnxbind.values import column_names, from_items, match_columns

_PART = 2 << 20  # Characters of JSON Lines.


@attrs.define
class Records(Part):
    """`keys` has the key of each title. A record that lacks a key has a missing value there."""

    records: Sequence[Mapping[Any, Any]]
    keys: Sequence[Any]
    is_json: bool

    def column(self, place: int) -> list[Any]:
        key = self.keys[place]
        return [record.get(key) for record in self.records]

    def cells(self, place: int, element_type: ElementType | None) -> list[Any]:
        return self._read(self.column(place), element_type)

    def maps(self, span: slice, without: Sequence[str], element_type: ElementType | None) -> list[Any]:
        records = self.records[span]
        maps = [{key: item for key, item in record.items() if str(key) not in without} for record in records]
        return self._read(maps, element_type)

    def has_no_order(self, place: int) -> bool:
        return self.keys[place] not in self._fullest

    @cached_property
    def _fullest(self) -> Collection[Any]:
        return max(self.records, key=len, default=self.keys)

    def _read(self, cells: list[Any], element_type: ElementType | None) -> list[Any]:
        if not self.is_json or element_type is None:
            return cells
        if dict not in map(type, cells):
            with suppress(ValidationError):
                return list(from_items(cells, element_type))
        return [_from_json(cell, element_type) for cell in cells]


def _from_json(cell: Any, element_type: ElementType) -> Any:
    """A cell with JSON's special spellings read. A bad one stays, and is refused later with its row."""
    with suppress(ValidationError):
        if isinstance(cell, dict) and cell.keys() != {"base64"}:
            return {key: from_items(item, element_type) for key, item in cell.items()}
        return from_items(cell, element_type)
    return cell


def record_parts(
    records: Sequence[Mapping[Any, Any]], request: TableRequest, is_json: bool
) -> Iterator[Part]:
    keys = _first_keys(records, request)
    yield Records(list(map(str, keys)), len(records), numbered(0), records, keys, is_json)


def json_lines_parts(pieces: Iterable[str], request: TableRequest) -> Iterator[Part]:
    """Each part has the titles of the first, and then its own."""
    first: list[Any] | None = None
    for numbers, records in _groups(pieces):
        if first is None:
            first = _first_keys(records, request)
        keys = list(dict.fromkeys(chain(first, *records)))
        place = lambda row, numbers=numbers: f"line {numbers[row]}"  # noqa: E731
        yield Records(keys, len(records), place, records, keys, True)
    if first is None:
        raise FormatError("the file is empty")


def _first_keys(records: Sequence[Mapping[Any, Any]], request: TableRequest) -> list[Any]:
    """A record may leave out a missing value.

    So the fullest one gives the order, and a column with a fill need not show at all.
    """
    fullest = max(records, key=len) if records else {}
    keys = list(dict.fromkeys(chain(fullest, chain.from_iterable(records))))
    expected = column_names(request.signature)
    if not records:
        return list(dict.fromkeys([*expected, *request.keep]))
    found, ambiguous = match_columns(list(map(str, keys)), expected)
    absent = set(expected).difference(found, (problem.path for problem in ambiguous))
    fills = list(request.fill)
    return keys + [fills[place] for place in match_columns(fills, sorted(absent))[0].values()]


def _groups(pieces: Iterable[str]) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """Records and their lines. Where a group ends depends on the text alone, and not on its pieces."""
    numbers: list[int] = []
    records: list[dict[str, Any]] = []
    size = 0
    for number, line in enumerate(_lines(pieces), 1):
        if not line.strip():
            continue
        numbers.append(number)
        records.append(_record(line, number))
        size += len(line)
        if size >= _PART:
            yield numbers, records
            numbers = []
            records = []
            size = 0
    if records:
        yield numbers, records


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for piece in pieces:
        first, *others = with_line_feeds(piece).split("\n")
        begun.append(first)
        if others:
            yield "".join(begun)
            begun = [others.pop()]
            yield from others
    yield "".join(begun)


def _record(line: str, number: int) -> dict[str, Any]:
    try:
        record = parse_json(line, first_line=number)
    except FormatError as error:
        if f"line {number}" in str(error):
            raise
        raise FormatError(f"line {number}: {error}") from None
    if not isinstance(record, dict):
        raise FormatError(f"line {number} is no JSON object; a table has one record on each line")
    return record
