"""Named arrays laid end to end, so that one call can update them all."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Specs: TypeAlias = Mapping[str, tuple[DType, tuple[int, ...]]]

_ALIGNMENT = 64  # A cache line, and what onnxruntime's own tensors have.
_HUGE_PAGE = 2 << 20


def aligned_zeros(size: int, dtype: DType) -> Array:
    """Zeros that take up no memory until they are written."""
    # On Linux numpy asks for huge pages for 4 MiB or more, and gets those that lie wholly inside the array.
    alignment = _HUGE_PAGE if size * dtype.itemsize >= _HUGE_PAGE else _ALIGNMENT
    raw = np.zeros(size * dtype.itemsize + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + size * dtype.itemsize].view(dtype)


def working_dtype(dtype: DType) -> DType:
    """The type in which a parameter's optimizer works: a squared gradient underflows in half precision."""
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def is_narrow(dtype: DType) -> bool:
    """Whether a parameter of this type needs a float32 master copy to keep small updates."""
    return dtype != working_dtype(dtype)


class FlatArrays:
    """Zeroed arrays by name in `views`, held in one of `buffers` for each element type of `specs`.

    Those made from the same `specs` have the same `spans`. With `working`, the arrays have the
    `working_dtype` of their element type.
    """

    def __init__(self, specs: Specs, *, working: bool = False) -> None:
        sizes: dict[DType, int] = {}
        self.spans: dict[str, slice] = {}
        for name, (dtype, shape) in specs.items():
            start = sizes.get(dtype, 0)
            self.spans[name] = slice(start, start + math.prod(shape))
            sizes[dtype] = self.spans[name].stop + -self.spans[name].stop % (_ALIGNMENT // dtype.itemsize)
        self._item_sizes = {name: dtype.itemsize for name, (dtype, _) in specs.items()}
        self.buffers = {
            dtype: aligned_zeros(size, working_dtype(dtype) if working else dtype)
            for dtype, size in sizes.items()
        }
        self.views = {
            name: self.buffers[dtype][self.spans[name]].reshape(shape)
            for name, (dtype, shape) in specs.items()
        }

    def chunks(self, names: Iterable[str], size: int) -> Iterator[slice]:
        """Stretches of at most `size` elements that cover `names`, which have one element type."""
        for run in self._runs(names):
            for start in range(run.start, run.stop, size):
                yield slice(start, min(start + size, run.stop))

    def _runs(self, names: Iterable[str]) -> list[slice]:
        """The spans of `names`, with neighbours joined across their padding."""
        runs: list[slice] = []
        for name in sorted(names, key=lambda name: (self.spans[name].start, self.spans[name].stop)):
            span = self.spans[name]
            if runs and (span.start - runs[-1].stop) * self._item_sizes[name] < _ALIGNMENT:
                span = slice(runs.pop().start, span.stop)
            runs.append(span)
        return runs
