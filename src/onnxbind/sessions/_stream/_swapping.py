"""Steps on a state of fixed size, through two sets of arrays that are bound once and take turns."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Engine
from onnxbind.values import NamedValues

_MOST_COPIED_BYTES = 256 << 10  # Past this, copying the feeds and the results costs more than it saves.
_ndarray = np.ndarray


class SwappingSteps:
    """A step writes only the side that does not hold the state, so one that fails has changed nothing."""

    def __init__(
        self,
        feeds: dict[str, NDArray[Any]],
        results: dict[str, NDArray[Any]],
        sides: tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]],
        calls: list[Callable[[Stop | None], object]],
    ) -> None:
        self._feeds = [(name, array, array.dtype, array.shape) for name, array in feeds.items()]
        self._results = list(results.items())
        self._sides, self._calls = sides, calls
        self._side = 0

    @classmethod
    def like(
        cls,
        engine: Engine,
        feeds: Mapping[str, Any],
        results: Mapping[str, Any],
        state: Mapping[str, Any],
        pairs: Mapping[str, str],
    ) -> "SwappingSteps | None":
        """Steps shaped like this one, which has left `state`; None if the engine cannot take them."""
        if not all(
            type(value) is _ndarray for values in (feeds, results, state) for value in values.values()
        ):
            return None
        if sum(array.nbytes for array in (*feeds.values(), *results.values())) > _MOST_COPIED_BYTES:
            return None
        own_feeds, own_results, first, second = map(_copies, (feeds, results, state, state))
        calls = []
        for read, written in ((first, second), (second, first)):
            targets = {output: written[name] for output, name in pairs.items()}
            call = engine.fixed_call(own_feeds | read, own_results | targets)
            if call is None:
                return None
            calls.append(call)
        return cls(own_feeds, own_results, (first, second), calls)

    def step(self, feeds: dict[str, Any], stop: Stop | None) -> NamedValues | None:
        """The results, or None for feeds that are not like the first."""
        if len(feeds) != len(self._feeds):
            return None
        for name, array, dtype, shape in self._feeds:
            value = feeds.get(name)
            if type(value) is not _ndarray or value.shape != shape or value.dtype != dtype:
                return None
            array[...] = value
        self._calls[self._side](stop)
        if stop is not None:
            stop.check()
        results = NamedValues()
        for name, array in self._results:
            results[name] = array.copy()
        self._side ^= 1
        return results

    def state(self) -> dict[str, NDArray[Any]]:
        return _copies(self._sides[self._side])


def _copies(arrays: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {name: array.copy() for name, array in arrays.items()}
