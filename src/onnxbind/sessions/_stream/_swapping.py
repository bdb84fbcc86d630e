"""Steps on a state of fixed size, through two sets of arrays that are bound once and take turns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.errors import ExecutionError
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Arrays, Engine
from onnxbind.values import NamedValues

_MOST_COPIED_BYTES = 256 << 10  # Past this, copying the feeds and the results costs more than it saves.
_ndarray = np.ndarray


class SwappingSteps:
    """A step writes only the side that does not hold the state, so one that fails has changed nothing."""

    def __init__(
        self,
        feeds: Arrays,
        results: Arrays,
        sides: list[Arrays],
        calls: list[Callable[[Stop | None], object]],
    ) -> None:
        self._feeds = [(name, array, array.dtype, array.shape) for name, array in feeds.items()]
        self._results = list(results.items())
        self._sides = sides
        self._calls = calls
        self._side = 0

    def step(self, feeds: object, stop: Stop | None) -> NamedValues | None:
        """The results, or None for a call that is not like the first."""
        if type(feeds) is not dict or len(feeds) != len(self._feeds):
            return None
        for name, array, dtype, shape in self._feeds:
            value = feeds.get(name)
            if type(value) is not _ndarray or value.shape != shape or value.dtype != dtype:
                return None
            array[...] = value
        try:
            self._calls[self._side](stop)
        except ExecutionError:  # An output may have another shape this time.
            return None
        if stop is not None:
            stop.check()
        results = NamedValues()
        for name, array in self._results:
            results[name] = array.copy()
        self._side = 1 - self._side
        return results

    def state(self) -> dict[str, NDArray[Any]]:
        return _copies(self._sides[self._side])


def swapping_steps(
    engine: Engine, feeds: Arrays, results: Arrays, state: Arrays, pairs: Mapping[str, str]
) -> SwappingSteps | None:
    """Steps shaped like one that has left `state`; None if the engine cannot take them."""
    copied = [*feeds.values(), *results.values()]
    if any(type(value) is not _ndarray for value in [*copied, *state.values()]):
        return None
    if sum(array.nbytes for array in copied) > _MOST_COPIED_BYTES:
        return None
    own_feeds = _copies(feeds)
    own_results = _copies(results)
    sides: list[Arrays] = [_copies(state), _copies(state)]
    calls = []
    for read, written in (sides, sides[::-1]):
        targets = {output: written[name] for output, name in pairs.items()}
        call = engine.fixed_call({**own_feeds, **read}, own_results | targets)
        if call is None:
            return None
        calls.append(call)
    return SwappingSteps(own_feeds, own_results, sides, calls)


def _copies(arrays: Arrays) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in arrays.items()}
