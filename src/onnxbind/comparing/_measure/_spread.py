"""Running the shaken copy of a model, and measuring how far each element of its outputs moves."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto

from onnxbind._util import StrPath
from onnxbind.comparing._measure._noise import noise_table
from onnxbind.comparing._measure._numbers import Floats, Pair, pair_up
from onnxbind.comparing._measure._shaking import DEVIATIONS_ALLOWED
from onnxbind.graphs import ModelSource
from onnxbind.workers import Values, WorkerSession

# Loads a model, and gives the function that calls it. Either raises `OnnxBindError` if it fails.
Opener: TypeAlias = Callable[[ModelProto], Callable[[Values], Mapping[str, Any]]]


class Run(NamedTuple):
    """A model with its `outputs` for some `calls`, and the way to `open` a changed copy of it."""

    model: ModelProto
    calls: Sequence[Values]
    outputs: Sequence[Values]
    open: Opener

    def only(self, chosen: Sequence[int]) -> "Run":
        """The run with these calls alone."""
        calls = [self.calls[place] for place in chosen]
        return self._replace(calls=calls, outputs=[self.outputs[place] for place in chosen])


class _Moments:
    """The sums from which the standard deviation of each element follows."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self.total = np.zeros(size)
        self.squares = np.zeros(size)

    def add(self, shifts: Floats) -> None:
        self.count += 1
        self.total += shifts
        with np.errstate(over="ignore"):
            self.squares += np.square(shifts)

    def deviation(self) -> Floats:
        with np.errstate(over="ignore", invalid="ignore"):
            variance = (self.squares - np.square(self.total) / self.count) / max(self.count - 1, 1)
        return np.sqrt(np.where(np.isfinite(variance) & (variance > 0), variance, 0.0))


class Spread:
    """What rounding can do to the outputs of a `run` with these `names`. `shake` makes the shaken copy."""

    def __init__(self, run: Run, names: Sequence[str], shake: Callable[[], ModelProto]) -> None:
        self._run = run
        self._names = names
        self._shake = shake
        self._moments: dict[tuple[str, int], _Moments] = {}
        self._samples = [0] * len(run.calls)
        self._rng = np.random.default_rng(0)

    def measure(self, calls: Sequence[int], samples: int) -> None:
        """Make each of these calls until there are this many `samples` of it."""
        for call in calls if self._names else ():
            while self._samples[call] < samples:
                for name, value in self.sample(call).items():
                    self._add(name, call, value)
                self._samples[call] += 1

    def sample(self, call: int) -> dict[str, Any]:
        """The outputs of the shaken copy for one of the calls, with new noise."""
        table, twins, run = self._opened
        outputs = run({**self._run.calls[call], table: noise_table(self._rng)})
        return {name: outputs[twin] for name, twin in zip(self._names, twins, strict=True)}

    def allowed(self, name: str, pair: Pair) -> Floats:
        """How far each element of an output's `pair` may be off; 0 in a call that was not measured."""
        found = np.zeros(pair.finite.size)
        for call, part in enumerate(np.split(found, pair.ends[:-1])):
            if (name, call) in self._moments:
                part[:] = DEVIATIONS_ALLOWED * self._moments[name, call].deviation()
        return found[pair.finite]

    @cached_property
    def _opened(self) -> tuple[str, list[str], Callable[[Values], Values]]:
        """The copy's input for the noise, its outputs, and the way to call it."""
        model = self._shake()
        return model.graph.input[-1].name, [value.name for value in model.graph.output], self._run.open(model)

    def _add(self, name: str, call: int, value: Any) -> None:
        plain = self._run.outputs[call][name]
        if (name, call) not in self._moments:
            self._moments[name, call] = _Moments(pair_up([plain], [plain]).finite.size)
        moments = self._moments[name, call]
        pair = pair_up([value], [plain])
        shifts = np.zeros(moments.total.size)
        if pair.finite.size == shifts.size:
            shifts[pair.finite] = pair.actual - pair.expected
        moments.add(shifts)


def opened(session: WorkerSession, folder: StrPath | None, model: ModelSource) -> Callable[[Values], Values]:
    """Load a model in a worker, in place of the one that it has. `folder` holds the external data."""

    def call(feeds: Values) -> Values:
        reply = session.run(feeds)
        reply.raise_failure()
        return reply.outputs

    session.load(model, folder, optimised=False).raise_failure()
    return call
