"""The gradients that a session has accumulated."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint_format import Array
from onnxbind.training._flat import DType, FlatArrays, Specs, working_dtype
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import coerce

# Elements to a chunk. Larger ones fall out of the cache between an update's passes; smaller ones pay
# more for Python's calls than they gain.
_CHUNK = 48 * 1024


class Chunk(NamedTuple):
    """A stretch of the flat buffer of `dtype`, with what each of the two sides holds there."""

    dtype: DType
    span: slice
    sides: tuple[Array, Array]


class GradientStore:
    """Two sides of flat gradients: `side` holds the sum, and a train step writes into the other.

    A step that fails has therefore changed nothing, and the first one after a reset costs no copy: the
    sides change places. `tables` get their gradients as a few rows, and so need only one side.
    """

    def __init__(self, specs: Specs, tables: Collection[str]) -> None:
        self._sides = (FlatArrays(specs), FlatArrays(specs))
        self.side = 0
        self.overwrite = True
        # The rows of each table that may hold something other than zero.
        self._filled: dict[str, Array] = {name: np.zeros(specs[name][1][0], np.bool_) for name in tables}
        self._specs = specs
        self._dense = list(self._chunks(_CHUNK, tables=False))
        self._all = self.chunks()

    def chunks(self, size: int = _CHUNK) -> list[Chunk]:
        """All gradients, in stretches of at most `size` elements."""
        return [*self._chunks(size, tables=False), *self._chunks(size, tables=True)]

    def _chunks(self, size: int, *, tables: bool) -> Iterator[Chunk]:
        layout = self._sides[0]
        names = [name for name in self._specs if (name in self._filled) == tables]
        for dtype, first in layout.buffers.items():
            second = first if tables else self._sides[1].buffers[dtype]
            for run in layout.runs(name for name in names if self._specs[name][0] == dtype):
                for start in range(run.start, run.stop, size):
                    span = slice(start, min(start + size, run.stop))
                    yield Chunk(dtype, span, (first[span], second[span]))

    def targets(self, side: int) -> dict[str, Array]:
        """Where a step writes the gradient of each parameter that is not a table."""
        return {name: view for name, view in self._sides[side].views.items() if name not in self._filled}

    def names(self) -> Collection[str]:
        return self._sides[0].views.keys()

    def view(self, name: str) -> Array:
        return self._sides[0 if name in self._filled else self.side].views[name]

    def assign(self, name: str, value: Array) -> None:
        np.copyto(self.view(name), value)
        if name in self._filled:
            self._filled[name].fill(True)

    def commit(self, rows: Mapping[str, tuple[Array, Array]]) -> None:
        """Take in a finished step: what it wrote to the other side, and each table's indices and rows."""
        if self.overwrite:
            self.side = 1 - self.side
        if rows or not self.overwrite:
            with np.errstate(all="ignore"):  # A warning raised as an error would leave the sum half done.
                self._add(rows)
        self.overwrite = False

    def _add(self, rows: Mapping[str, tuple[Array, Array]]) -> None:
        for chunk in () if self.overwrite else self._dense:
            total = chunk.sides[self.side]
            np.add(total, chunk.sides[1 - self.side], total)
        for name, (indices, updates) in rows.items():
            table, filled = self.view(name), self._filled[name]
            if self.overwrite:
                table[filled] = 0
                filled.fill(False)
            indices = indices.reshape(-1) % len(table)
            _add_rows(table, indices, updates.reshape(len(indices), *table.shape[1:]))
            filled[indices] = True

    def scale(self, factor: float) -> None:
        for chunk in self._all:
            total = chunk.sides[self.side]
            np.multiply(total, working_dtype(chunk.dtype).type(factor), total, casting="unsafe")
        if not math.isfinite(factor):
            for filled in self._filled.values():
                filled.fill(True)

    def norm(self) -> float:
        """The L2 norm of all gradients together."""
        squares = 0.0
        for chunk in self._all:
            values = chunk.sides[self.side].astype(working_dtype(chunk.dtype), copy=False)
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


class Gradients(Mapping[str, Array]):
    """Each trainable parameter's gradient, summed over the train steps since the last reset.

    Reading gives a read-only copy, which later steps leave alone. Assign to change a gradient.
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
        return f"Gradients({list(self)})"
