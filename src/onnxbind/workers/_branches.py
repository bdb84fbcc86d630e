"""Rows that reach chosen branches of a tree ensemble.

Columns that are drawn apart from one another seldom meet all the tests on the way to a deep leaf. So some
rows are changed until they do. The branches that only one of the graphs has come first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from onnxbind.graphs import Forest
from onnxbind.typeinfo import InputPlace, Strand

_DEEPEST = 256  # A damaged tree may run in a circle.


class Cell(Protocol):
    """One column in one row of a call."""

    value: Any

    def choices(self, strands: Sequence[Strand], marks: Sequence[float]) -> Sequence[Any]:
        """Values that the cell may take. Those around the first of the `marks` come first."""


class _Test(NamedTuple):
    strand: Strand
    node: int
    wanted: bool


class Branches:
    """The branches of several graphs' forests. `names` gives the call's name for each graph's inputs."""

    def __init__(self, forests: Sequence[Sequence[Forest]], names: Sequence[Mapping[str, str]]) -> None:
        self._forests = [(forest, names[graph]) for graph, each in enumerate(forests) for forest in each]
        prints = [
            np.concatenate([np.empty(0, np.uint64), *(forest.prints[forest.branches] for forest in each)])
            for each in forests
        ]
        shared = prints[0] if prints else np.empty(0, np.uint64)
        for each in prints[1:]:
            shared = shared[np.isin(shared, each)]

        def own(forest: Forest) -> NDArray[np.int64]:
            return forest.branches[~np.isin(forest.prints[forest.branches], shared)]

        self._own = self._listed(own if len(forests) > 1 else lambda forest: np.empty(0, np.int64))
        self._last = self._listed(lambda forest: forest.last_branches)

    def __bool__(self) -> bool:
        return len(self._last) > 0

    def _listed(self, branches: Callable[[Forest], NDArray[np.int64]]) -> NDArray[np.int64]:
        """Rows of a forest's place and one of its branches."""
        pairs = [np.empty((0, 2), np.int64)]
        for place, (forest, _) in enumerate(self._forests):
            found = branches(forest)
            pairs.append(np.stack([np.full(len(found), place), found], axis=1))
        return np.concatenate(pairs)

    def aim(
        self, rows: int, cell: Callable[[InputPlace, int], Cell | None], rng: np.random.Generator
    ) -> None:
        """Send each of these rows down a branch."""
        own_rows = (rows + 1) // 2 if len(self._own) else 0
        chosen = [*cycled(self._own, own_rows, rng), *cycled(self._last, rows - own_rows, rng)]
        for row, (place, branch) in enumerate(chosen):
            forest, names = self._forests[place]
            tests: defaultdict[InputPlace, list[_Test]] = defaultdict(list)
            for test in _tests_before(forest, int(branch)):
                name, column = test.strand.place
                tests[InputPlace(names.get(name, name), column)].append(test)
            for depth, (column_place, each) in enumerate(tests.items()):
                found = cell(column_place, row)
                if found is not None:
                    _meet(forest, each, found, at_edge=depth == 0)


def cycled(items: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[Any]:
    """So many of the items in a random order, each once before any comes twice."""
    if count <= len(items):
        return np.take(items, rng.choice(len(items), count, replace=False), axis=0)
    return np.take(items, rng.permutation(np.resize(rng.permutation(len(items)), count)), axis=0)


def _tests_before(forest: Forest, branch: int) -> Iterator[_Test]:
    """The tests of inputs on the way from a branch up to its root."""
    for _ in range(_DEEPEST):
        node, side = divmod(branch, 2)
        strand = forest.flow.at(int(forest.features[node]))
        if strand is not None:
            yield _Test(strand, node, wanted=side == 0)
        branch = int(forest.reached_by[node])
        if branch < 0:
            return


def _meet(forest: Forest, tests: list[_Test], cell: Cell, *, at_edge: bool) -> None:
    """Give the cell a value that passes the tests. At the first one's edge, a moved threshold shows."""

    def passes(value: Any) -> bool:
        features = (test.strand.forth(value) for test in tests)
        return all(
            isinstance(feature, int | float) and forest.holds(test.node, feature) == test.wanted
            for test, feature in zip(tests, features, strict=True)
        )

    if not at_edge and passes(cell.value):
        return
    direct = (test for test in tests if test.strand.table is None)
    marks = [float(test.strand.back(forest.thresholds[test.node])) for test in direct]
    cell.value = next(filter(passes, cell.choices([test.strand for test in tests], marks)), cell.value)
