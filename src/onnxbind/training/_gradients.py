"""The gradients that a session has accumulated."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._flat import Array, FlatArrays, Specs
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import coerce

# Elements to a chunk. Larger ones fall out of the cache between an update's passes; smaller ones pay
# more for Python's calls than they gain.
CHUNK = 48 * 1024


class GradientStore:
    """Two sides of flat gradients: `side` holds the sum, and a train step writes into the other.

    A step that fails has therefore changed nothing, and the first one after a reset costs no copy: the
    sides change places. `tables` get their gradients as a few rows, and so need only one side.
    A narrow parameter's gradient is kept in float32.
    """

    def __init__(self, specs: Specs, tables: Collection[str]) -> None:
        self._sides = (FlatArrays(specs, working=True), FlatArrays(specs, working=True))
        self.side = 0
        self.overwrite = True
        # The rows of each table that may hold something other than zero.
        self._filled: dict[str, Array] = {name: np.zeros(specs[name][1][0], np.bool_) for name in tables}
        self._specs = specs
        self._dense = list(self._chunks([name for name in specs if name not in tables]))
        self._all = [*self._dense, *self._chunks(list(tables))]

    def sides_of(self, name: str) -> tuple[FlatArrays, FlatArrays]:
        """Where the sum for `name` lies when `side` is 0, and when it is 1."""
        return (self._sides[0], self._sides[0]) if name in self._filled else self._sides

    def _chunks(self, names: list[str]) -> Iterator[tuple[Array, Array]]:
        """What each side holds, stretch by stretch, for names that are all tables or all not."""
        for dtype in self._sides[0].buffers:
            alike = [name for name in names if self._specs[name][0] == dtype]
            for span in self._sides[0].chunks(alike, CHUNK):
                first, second = self.sides_of(alike[0])
                yield first.buffers[dtype][span], second.buffers[dtype][span]

    def targets(self, side: int) -> dict[str, Array]:
        """Where a step writes the gradient of each parameter that is not a table."""
        return {name: view for name, view in self._sides[side].views.items() if name not in self._filled}

    def names(self) -> Collection[str]:
        return self._sides[0].views.keys()

    def view(self, name: str) -> Array:
        return self.sides_of(name)[self.side].views[name]

    def assign(self, name: str, value: Array) -> None:
        np.copyto(self.view(name), value)
        if name in self._filled:
            self._filled[name].fill(True)

    def commit(self, rows: Mapping[str, tuple[Array, Array]], weight: float = 1.0) -> None:
        """Take in a finished step: what it wrote to the other side, and each table's indices and rows.

        `weight` multiplies a step that is added to others.
        """
        # A warning raised as an error would leave the sum half done.
        if not self.overwrite:
            with np.errstate(all="ignore"):
                self._add_dense(weight)
                self._add_tables(rows, weight)
            return
        self.side = 1 - self.side
        if rows:
            for name, filled in self._filled.items():
                self.view(name)[filled] = 0
                filled.fill(False)
            with np.errstate(all="ignore"):
                self._add_tables(rows, 1.0)
        self.overwrite = False

    def _add_dense(self, weight: float) -> None:
        for sides in self._dense:
            total, written = sides[self.side], sides[1 - self.side]
            if weight != 1:
                np.multiply(written, weight, written)
            np.add(total, written, total)

    def _add_tables(self, rows: Mapping[str, tuple[Array, Array]], weight: float) -> None:
        for name, (indices, updates) in rows.items():
            table = self.view(name)
            indices = indices.reshape(-1) % len(table)
            updates = updates.astype(table.dtype, copy=False).reshape(len(indices), *table.shape[1:])
            if weight != 1:
                updates = updates * weight
            _add_rows(table, indices, updates)
            self._filled[name][indices] = True

    def scale(self, factor: float) -> None:
        for sides in self._all:
            np.multiply(sides[self.side], factor, sides[self.side])
        if not math.isfinite(factor):
            for filled in self._filled.values():
                filled.fill(True)

    def norm(self) -> float:
        """The L2 norm of all gradients together."""
        squares = 0.0
        for sides in self._all:
            values = sides[self.side]
            part = float(np.einsum("i,i->", values, values))
            if math.isinf(part):  # Exploding gradients are what clipping is for.
                part = float(np.square(values, dtype=np.float64).sum())
            squares += part
        return math.sqrt(squares)


def _add_rows(table: Array, indices: Array, rows: Array) -> None:
    """`table[indices] += rows` where indices may repeat; several times faster than `np.add.at`."""
    order = np.argsort(indices, kind="stable")
    distinct, starts, counts = np.unique(indices[order], return_index=True, return_counts=True)
    sums = rows[order[starts]]
    for group in np.flatnonzero(counts > 1).tolist():
        sums[group] = rows[order[starts[group] : starts[group] + counts[group]]].sum(axis=0)
    table[distinct] += sums


class SummedGradients(Mapping[str, Array]):
    """Each trainable parameter's gradient, summed over the train steps since the last reset.

    Reading gives a read-only copy, which later steps leave alone. Assign to change a gradient.
    That of a float16 or bfloat16 parameter is float32.
    """

    def __init__(self, store: GradientStore) -> None:
        self._store = store

    def __getitem__(self, name: str) -> Array:
        copy = self._store.view(name).copy()
        copy.flags.writeable = False
        return copy

    def __setitem__(self, name: str, value: object) -> None:
        current = self._store.view(name)
        element_type = ElementType.from_dtype(current.dtype)
        try:
            array = coerce(value, TensorInfo(element_type, None))
        except ValidationError as error:
            raise error.under(name) from None
        if array.shape != current.shape:
            expected, actual = (str(TensorInfo(element_type, each.shape)) for each in (current, array))
            raise ValidationError(Problem(name, expected, actual))
        self._store.assign(name, array)

    def __contains__(self, name: object) -> bool:
        return name in self._store.names()

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.names())

    def __len__(self) -> int:
        return len(self._store.names())

    def __repr__(self) -> str:
        return f"SummedGradients({list(self)})"
