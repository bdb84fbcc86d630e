"""Steps on a state of fixed size, through two sets of arrays that are bound once and take turns."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import ExecutionError
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Arrays, Engine
from onnxbind.sessions._stream._held import Held
from onnxbind.values import NamedValues

_MOST_COPIED_BYTES = 256 << 10  # Past this, copying the feeds and the results costs more than it saves.
_ndarray = np.ndarray


class SwappingSteps:
    """Each of the two `sides` has a state of its own, and the same constants.

    A step reads one side and writes the other, so one that fails or is taken back has changed nothing.
    """

    def __init__(
        self,
        feeds: Arrays,
        results: Arrays,
        sides: list[Held],
        calls: list[Callable[[Stop | None], object]],
    ) -> None:
        self.sides = sides
        self._feeds = [(name, array, array.dtype, array.shape) for name, array in feeds.items()]
        self._results = list(results.items())
        self._calls = calls
        self._readers: list[weakref.ref[Any]] = []

    def lend(self, reader: object) -> None:
        """Write no side while `reader` lives."""
        self._readers = [each for each in self._readers if each() is not None]
        self._readers.append(weakref.ref(reader))

    def step(self, side: int, feeds: object, stop: Stop | None) -> NamedValues | None:
        """The results, or None for a call that has to take the ordinary way."""
        if self._readers:
            if any(each() is not None for each in self._readers):
                return None
            self._readers = []
        calls = self._calls
        if not calls or type(feeds) is not dict or len(feeds) != len(self._feeds):
            return None
        for name, array, dtype, shape in self._feeds:
            value = feeds.get(name)
            if type(value) is not _ndarray or value.shape != shape or value.dtype != dtype:
                return None
            array[...] = value
        try:
            calls[side](stop)
        except ExecutionError:  # An output may have another shape this time.
            return None
        results = NamedValues()
        for name, array in self._results:
            results[name] = array.copy()
        return results

    def close(self) -> None:
        """Let go of the runtime. The arrays stay."""
        self._calls = []


def swapping_steps(
    engine: Engine, feeds: Arrays, results: Arrays, held: Held, pairs: Mapping[str, str]
) -> SwappingSteps | None:
    """Steps shaped like one that has left `held`; None if the engine cannot take them."""
    copied = [*feeds.values(), *results.values()]
    if any(type(value) is not _ndarray for value in [*copied, *held.values.values()]):
        return None
    if sum(array.nbytes for array in copied) > _MOST_COPIED_BYTES:
        return None
    own_feeds = _copies(feeds)
    own_results = _copies(results)
    state = {name: held.values[name] for name in pairs.values()}
    sides = [Held(held.values | _copies(state), held.ties) for _ in range(2)]
    calls = []
    for read, written in (sides, sides[::-1]):
        targets = {output: written.values[name] for output, name in pairs.items()}
        call = engine.fixed_call(own_feeds | read.values, own_results | targets)
        if call is None:
            return None
        calls.append(call)
    return SwappingSteps(own_feeds, own_results, sides, calls)


def _copies(arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in arrays.items()}
