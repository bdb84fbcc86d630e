"""One input of a call while its values are drawn.

It is taken as a matrix whose columns are its last axis. A map is one row, whose columns are its keys.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind.typeinfo import MISSING, Constraints, ElementType, InputPlace, Range, Strand, element_type_of
from onnxbind.workers._branches import cycled
from onnxbind.workers._columns import Column, Columns
from onnxbind.workers._numbers import NumberPlan
from onnxbind.workers._texts import texts, tokens

_STRANGERS = 0.08  # The share of a column's values that are unknown or missing.
_PLAIN_ROWS = 0.25
_ABSENT_KEYS = 0.2
_MOST_CHOICES = 256


@attrs.frozen
class DrawSettings:
    """The settings of one call. `host` is the graph that takes all of its categories."""

    constraints: Constraints
    rng: np.random.Generator
    scale: float
    host: int
    plans: dict[tuple[Any, ...], NumberPlan]

    def matrix(self, name: str, value: Any, columns: Columns) -> "Matrix | None":
        if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind in "bc":
            return None
        if len(columns) == 1 or not value.ndim:
            return Matrix(name, value, {None: columns.get(0, columns[None])}, self)
        by_position: Columns = {at: columns.get(at, columns[None]) for at in range(value.shape[-1])}
        return Matrix(name, value, by_position, self)

    def scaled(self, name: str, value: Any) -> Any:
        """A value that no graph tells anything about, with its floats scaled."""
        if isinstance(value, list):
            return [self.scaled(name, item) for item in value]
        if isinstance(value, Mapping):
            return {key: self.scaled(name, item) for key, item in value.items()}
        if isinstance(value, float):  # A map's value, whose type may be as narrow as float32.
            return self.scaled(name, np.array(value, np.float32)).item()
        if isinstance(value, np.ndarray) and value.dtype.kind == "c":
            parts = self.scaled(name, np.stack([value.real, value.imag]))
            return np.asarray(parts[0] + 1j * parts[1], value.dtype)
        matrix = self.matrix(name, value, {None: Column()})
        if matrix is None:
            return value
        matrix.fill(strangers=False, in_halves=False)
        return matrix.value(strangers=False)


class Matrix:
    """One input while it is drawn. With the one column None, all its elements lie in that column."""

    def __init__(self, name: str, sampled: NDArray[Any], columns: Columns, draw: DrawSettings) -> None:
        self.draw = draw
        self.shape = sampled.shape
        self.columns = list(columns.values())
        self.places = {key: place for place, key in enumerate(columns)}
        self.cells = sampled.reshape(-1, len(columns)).copy()
        self.type = element_type_of(sampled.dtype) or ElementType.STRING
        if self.type is ElementType.STRING:
            self.cells = self.cells.astype(object)
        self.limits: Range | None = draw.constraints.ranges.get(name)
        self.stated = self._stated_categories(name)
        self.plan = self._plan(name)
        self._categories: dict[int, NDArray[Any]] = {}

    @property
    def aimed_rows(self) -> int:
        """The first half of the rows may be sent down a tree's branches."""
        return (len(self.cells) + 1) // 2

    def _stated_categories(self, name: str) -> set[Any] | None:
        """The only values that the constraints allow, unless they just repeat what one graph accepts."""
        constraints = self.draw.constraints
        if name not in constraints.categories or name in constraints.lenient:
            return None
        listed = set(constraints.categories[name])
        for graph in self.columns[0].accepted if constraints.derived else ():
            if listed == {value for column in self.columns for value in column.accepted.get(graph, ())} - {
                MISSING
            }:
                return None
        return listed

    def _plan(self, name: str) -> NumberPlan | None:
        if self.type is ElementType.STRING:
            return None
        numbers = [column.numbers for column in self.columns]
        key = (name, len(numbers), self.type, self.limits)
        if key not in self.draw.plans:
            self.draw.plans[key] = NumberPlan(numbers, self.type, self.limits)
        return self.draw.plans[key]

    def fill(self, *, strangers: bool, in_halves: bool) -> None:
        rng = self.draw.rng
        entries = self.shape[0] if len(self.shape) > 1 else len(self.cells)
        plain = np.repeat(rng.random(entries) < _PLAIN_ROWS, len(self.cells) // entries)[:, None]
        middle = self.aimed_rows if in_halves else 0
        for rows in (slice(middle), slice(middle, None)):
            part = self.cells[rows]
            if not len(part):
                continue
            if self.plan is not None and self.stated is None:
                part[:] = self.plan.drawn(part, rng, self.draw.scale, plain[rows])
            for place, column in enumerate(self.columns):
                if column.words.grams and not column.is_closed:
                    self._fill_words(part[:, place], place, strangers=strangers)
                elif column.categories:
                    self._fill_categories(part[:, place], place)

    def _fits(self, value: Any) -> bool:
        if self.plan is None or isinstance(value, str):
            return self.plan is None and isinstance(value, str)
        least, most = self.plan.held
        return bool(least <= value <= most) and (self.type.is_floating or value == int(value))

    def categories(self, place: int) -> NDArray[Any]:
        """Those of a column's categories that this call may have."""
        if place not in self._categories:
            column = self.columns[place]
            accepted = column.accepted.get(self.draw.host, column.categories)
            values = [value for value in column.categories if value in accepted and self._fits(value)]
            if self.stated is not None:
                values = [value for value in values if value in self.stated]
            if not column.encoded and self.plan is not None:
                values = [value for value in values if self._is_safe(value, place, self.plan)]
            self._categories[place] = np.array(values, self.cells.dtype)
        return self._categories[place]

    def _is_safe(self, value: Any, place: int, plan: NumberPlan) -> bool:
        """Whether a number that the graph only compares with may be given, as a padding id may."""
        if self.type.is_floating:
            return bool(plan.low[place] <= value <= plan.high[place])
        if self.limits is not None:
            return bool(plan.held[1] > 1)
        return value not in (0, 1) and not self.columns[place].numbers.may_count

    def _fill_categories(self, cells: NDArray[Any], place: int) -> None:
        rng = self.draw.rng
        values = self.categories(place)
        if not len(values):
            return
        count = len(cells)
        if not self.columns[place].is_closed:
            share = min(len(values) / 8, 0.5)
            count = max(rng.binomial(count, share), min(len(values), count // 2))
        cells[rng.choice(len(cells), count, replace=False)] = cycled(values, count, rng)

    def _fill_words(self, cells: NDArray[Any], place: int, *, strangers: bool) -> None:
        words = self.columns[place].words
        if words.separator is None:
            drawn = tokens(words, len(cells), self.draw.rng)
            cells[:] = [
                token if self._fits(token) else cell for token, cell in zip(drawn, cells, strict=True)
            ]
        elif self.plan is None:
            fillers = list(self.categories(place))  # Stop words.
            if strangers:
                fillers.append(self._stranger(place))
            cells[:] = texts(words, len(cells), fillers, self.draw.rng)

    def _stranger(self, place: int) -> Any:
        """A value that the column's graphs do not know, or None."""
        column = self.columns[place]
        tried = range(len(column.categories) + len(column.words.grams) + 1)
        if self.plan is None:
            words = (f"unseen{number}" for number in tried)
            return next(word for word in words if _is_new(word, column))
        least = max(int(self.plan.low[place]), 0)
        numbers = (least + number for number in tried)
        return next((number for number in numbers if _is_new(number, column) and self._fits(number)), None)

    def add_strangers(self) -> None:
        for place, column in enumerate(self.columns):
            takes_tokens = bool(column.words.grams) and column.words.separator is None
            if column.ignores_strangers or takes_tokens:
                self._sprinkle(place, self._stranger(place))
            if column.takes_missing and self.type.is_floating and self.limits is None:
                self._sprinkle(place, np.nan)

    def _sprinkle(self, place: int, value: Any) -> None:
        if value is None or self.stated is not None:
            return
        rows = len(self.cells)
        count = max(self.draw.rng.binomial(rows, _STRANGERS), min(rows // 4, 1))
        self.cells[self.draw.rng.choice(rows, count, replace=False), place] = value

    def value(self, *, strangers: bool) -> Any:
        return self.cells.reshape(self.shape)


def _is_new(value: Any, column: Column) -> bool:
    return value not in column.categories and (value,) not in column.words.grams


class MapMatrix(Matrix):
    """A map, as one row. A key whose value is 0 is left out, which means the same to the model."""

    def __init__(
        self,
        name: str,
        sampled: Mapping[Any, Any],
        keys: list[Any],
        element_type: ElementType,
        columns: Columns,
        draw: DrawSettings,
    ) -> None:
        self._keys = keys
        self._example = next(iter(sampled.values()))
        row = np.resize(np.concatenate([np.ravel(value) for value in sampled.values()]), len(keys))
        if element_type.is_floating and name not in draw.constraints.ranges:
            row = draw.rng.uniform(-1, 1, len(keys))
        elif element_type.is_integer and name not in draw.constraints.ranges:
            row = draw.rng.integers(1, 4, len(keys))
        by_key = {key: columns.get(key, columns[None]) for key in keys}
        super().__init__(name, row.astype(element_type.dtype)[None], by_key, draw)

    def fill(self, *, strangers: bool, in_halves: bool) -> None:
        super().fill(strangers=strangers, in_halves=in_halves)
        if self.plan is None:
            return
        rng = self.draw.rng
        for place in rng.choice(
            len(self._keys), rng.binomial(len(self._keys) - 1, _ABSENT_KEYS), replace=False
        ):
            column = self.columns[place]
            if not column.accepted and column.numbers.low <= 0 <= column.numbers.high:
                self.cells[0, place] = 0

    def value(self, *, strangers: bool) -> Any:
        entries = {key: value for key, value in zip(self._keys, self.cells[0].tolist(), strict=True) if value}
        if not entries:  # A runtime cannot tell the types of an empty map.
            entries[self._keys[0]] = self.cells[0].tolist()[0]
        if strangers:
            names = (f"unseen{number}" for number in itertools.count())
            unknown = names if isinstance(self._keys[0], str) else itertools.count()
            entries[next(key for key in unknown if key not in self.places)] = next(iter(entries.values()))
        if isinstance(self._example, np.ndarray):
            return {key: np.full_like(self._example, value) for key, value in entries.items()}
        return entries


@attrs.define
class _Cell:
    matrix: Matrix
    row: int
    place: int

    @property
    def value(self) -> Any:
        return self.matrix.cells.item(self.row, self.place)

    @value.setter
    def value(self, value: Any) -> None:
        self.matrix.cells[self.row, self.place] = value

    def choices(self, strands: Sequence[Strand], marks: Sequence[float]) -> list[Any]:
        matrix = self.matrix
        known = matrix.categories(self.place)
        found = cycled(known, min(len(known), _MOST_CHOICES), matrix.draw.rng).tolist()
        if len(known) > _MOST_CHOICES:
            named = [key for strand in strands if len(strand.table or ()) == 1 for key in strand.table or ()]
            found += known[np.isin(known, [*named, *marks])].tolist()
        plan = matrix.plan
        if plan is None or matrix.columns[self.place].is_closed or matrix.stated is not None:
            return list(found)
        if not plan.is_drawn[self.place]:
            return list(found)
        near = [plan.around(mark, self.place) for mark in marks]
        return [*itertools.chain(*near), *found]


def cell_in(matrices: Mapping[str, Matrix], place: InputPlace, row: int) -> _Cell | None:
    matrix = matrices.get(place.name)
    if matrix is None or row >= matrix.aimed_rows:
        return None
    column = matrix.places.get(place.column, 0 if matrix.shape[-1:] == (1,) else None)
    return None if column is None else _Cell(matrix, row, column)
