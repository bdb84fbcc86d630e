"""Made-up calls whose values are those that the graphs know.

Each input's numbers are drawn first, then its categories and words. Then some rows are sent down the trees'
branches, and last a few values become unknown or missing.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxbind._protos import GraphProto
from onnxbind.graphs import InputFacts, attribute
from onnxbind.typeinfo import BY_CODE, Constraints, ElementType, InputPlace
from onnxbind.workers._branches import Branches
from onnxbind.workers._columns import Column, joined_columns
from onnxbind.workers._matrix import DrawSettings, MapMatrix, Matrix, cell_in
from onnxbind.workers._numbers import NumberPlan, turns_of
from onnxbind.workers._texts import texts_wanted

_MOST_AIMED_ROWS = 2048


class KnownValues:
    """What these graphs know about their inputs. `names[i]` gives the call's names for graph i's inputs.

    Attributes:
        rows_wanted: How many rows it takes to visit each category, n-gram and interval between landmarks
            once. It is 0 if the graphs tell nothing. A map is one row, so it takes so many calls.
    """

    def __init__(
        self, graphs: Sequence[GraphProto], names: Sequence[Mapping[str, str]] | None = None
    ) -> None:
        renamings = [{} for _ in graphs] if names is None else names
        facts = [InputFacts(graph) for graph in graphs]
        self._columns = joined_columns(facts, renamings)
        self._branches = Branches([each.forests for each in facts], renamings)
        self._keys: dict[str, dict[Any, None]] = {}
        self._map_types: dict[str, ElementType | None] = {}
        for each, renamed in zip(facts, renamings, strict=True):
            for name, keys in each.keys.items():
                self._keys.setdefault(renamed.get(name, name), {}).update(keys)
                self._map_types[renamed.get(name, name)] = BY_CODE.get(each.element_type(InputPlace(name)))
        self._numerals = {
            renamed.get(name, name)
            for graph, renamed in zip(graphs, renamings, strict=True)
            for name in _read_as_numbers(graph)
        }
        self._plans: dict[tuple[Any, ...], NumberPlan] = {}
        columns = [column for each in self._columns.values() for column in each.values()]
        everyone = range(len(graphs))
        hosts = [graph for graph in everyone if not any(each.refuses_some(graph) for each in columns)]
        self._hosts = hosts or list(everyone) or [0]
        turns = max(map(_rows_wanted, columns), default=0)
        self.rows_wanted: int = max(turns * (2 if self._branches else 1), int(bool(self._keys)))

    def drawn(
        self,
        call: Mapping[str, Any],
        constraints: Constraints,
        rng: np.random.Generator,
        *,
        scale: float = 1.0,
        strangers: bool = False,
    ) -> dict[str, Any]:
        """A call of the same types and shapes as `call`, which `sample` made, with better values.

        Floats about which the graphs tell nothing are multiplied by `scale`. With `strangers`, a few values
        are unknown or missing, where a graph is ready for that. At least one graph takes all the categories
        of a call: if each graph refuses some of another's, the graphs take turns by chance.
        """
        draw = DrawSettings(constraints, rng, scale, self._hosts[rng.integers(len(self._hosts))], self._plans)
        result = {}
        matrices = {}
        with np.errstate(all="ignore"):
            for name, value in call.items():
                matrix = self._matrix(name, value, draw)
                if matrix is None:
                    result[name] = draw.scaled(name, value)
                    continue
                matrix.fill(strangers=strangers, in_halves=bool(self._branches))
                matrices[name] = matrix
            if self._branches and matrices:
                rows = min(max(matrix.aimed_rows for matrix in matrices.values()), _MOST_AIMED_ROWS)
                self._branches.aim(rows, lambda place, row: cell_in(matrices, place, row), rng)
            for name, matrix in matrices.items():
                if strangers:
                    matrix.add_strangers()
                result[name] = matrix.value(strangers=strangers)
        for name in sorted(self._numerals & call.keys()):
            result[name] = {key: _numeral(item, rng) for key, item in (result[name] or {}).items()}
        return {name: result[name] for name in call}

    def _matrix(self, name: str, value: Any, draw: DrawSettings) -> Matrix | None:
        columns = self._columns.get(name, {None: Column()})
        map_type = self._map_types.get(name)
        if isinstance(value, Mapping) and value and map_type is not None and self._keys[name]:
            return MapMatrix(name, value, list(self._keys[name]), map_type, columns, draw)
        return draw.matrix(name, value, columns)


def _read_as_numbers(graph: GraphProto) -> list[str]:
    """The maps whose values a CastMap makes numbers of. It fails on any other text."""
    casts = [node for node in graph.node if node.op_type == "CastMap"]
    return [node.input[0] for node in casts if attribute(node, "cast_to") != b"TO_STRING"]


def _numeral(item: Any, rng: np.random.Generator) -> Any:
    return str(rng.integers(100)) if isinstance(item, str) else item


def _rows_wanted(column: Column) -> int:
    categories = len(column.categories)
    if column.is_closed:
        return categories
    words = texts_wanted(column.words) if column.words.separator is not None else len(column.words.grams)
    return max(2 * categories, turns_of(column.numbers), words)
