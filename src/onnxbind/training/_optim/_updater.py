"""Handing an optimizer the parameters: group by group, in place, and on several threads where it allows."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxbind.errors import ExecutionError
from onnxbind.training._checkpoint import OptimizerState, SignalsHeld, TrainingState
from onnxbind.training._flat import Array, DType, FlatArrays, aligned_zeros, is_narrow, working_dtype
from onnxbind.training._gradients import CHUNK, GradientStore
from onnxbind.training._optim._optimizer import Group, Optimizer, TensorState, grouped
from onnxbind.training._optim._registry import foreign_name

# Elements. Threads take turns at the interpreter's lock between numpy's calls, so they need longer chunks.
_THREADED_CHUNK = 1 << 18
_MOST_THREADS = 8  # The update is bound by memory.


class _Piece(NamedTuple):
    """A tensor or a flat stretch, with its gradient on each side of the store."""

    group: int
    name: str
    weights: Array
    gradients: tuple[Array, Array]
    moments: tuple[Array, ...]


_Calls: TypeAlias = list[tuple[Group, list[TensorState]]]  # One thread's calls of `Optimizer.step`.


class Updater:
    """Takes the steps of one optimizer on a training state. The caller holds the state's lock."""

    def __init__(
        self,
        optimizer: Optimizer,
        state: TrainingState,
        gradients: GradientStore,
        aliases: Mapping[str, Sequence[str]],
        threads: int | None,
    ) -> None:
        self.optimizer, self._state, self._gradients = optimizer, state, gradients
        self._specs = state.trainable_specs()
        shapes = {name: shape for name, (_, shape) in self._specs.items()}
        self._groups = grouped(optimizer, shapes, aliases)
        title = type(optimizer).__name__
        state.bind_moments(len(optimizer.moments), optimizer.learning_rate, title, foreign_name(optimizer))
        assert state.optimizer is not None
        assert state.moments is not None
        self.progress: OptimizerState = state.optimizer
        self._moments = state.moments

        size = sum(map(math.prod, shapes.values()))
        count = 1
        if optimizer.elementwise:
            count = max(1, min(threads or os.cpu_count() or 1, _MOST_THREADS, size // _THREADED_CHUNK))
            pieces = list(self._stretches(_chunk_size(size, count)))
        else:
            pieces = list(self._tensors())
        self._shares = [self._calls(pieces[index::count]) for index in range(count)]
        self._pool: ThreadPoolExecutor | None = None
        self._pool_process = 0

    def step(self, learning_rate: float) -> None:
        """Take a whole step: Ctrl-C waits for its end, and a state that an error has torn is marked."""
        state, limit = self._state, self.optimizer.max_grad_norm
        if state.moments is not self._moments:
            raise ExecutionError("another session has given this checkpoint another optimizer")
        # A warning raised as an error would leave the step half done.
        with SignalsHeld(), np.errstate(all="ignore"):
            if limit is not None:
                norm = self._gradients.norm()
                if norm > limit:
                    self._gradients.scale(limit / norm)
            state.refresh_masters()
            state.is_torn = True
            self._update_all(learning_rate, self.progress.step + 1)
            state.round_masters()
            self.progress.step += 1
            state.is_torn = False

    def reset(self) -> None:
        """Go back to zero moments and no steps."""
        with SignalsHeld():
            for moment in self._moments:
                for buffer in moment.buffers.values():
                    buffer.fill(0)
            self.progress.step = 0

    def close(self) -> None:
        if self._pool is not None and self._pool_process == os.getpid():
            self._pool.shutdown()

    def _update_all(self, rate: float, count: int) -> None:
        own, *others = (sides[self._gradients.side] for sides in self._shares)
        if not others:
            _update(own, rate, count)
            return
        if self._pool is None or self._pool_process != os.getpid():  # A fork leaves the threads behind.
            self._pool, self._pool_process = ThreadPoolExecutor(len(others), "onnxbind-update"), os.getpid()
        pending = [self._pool.submit(_update_quietly, calls, rate, count) for calls in others]
        try:
            _update(own, rate, count)
        finally:
            wait(pending)
        for future in pending:
            future.result()

    def _weights_of(self, name: str) -> FlatArrays:
        assert self._state.masters is not None
        return self._state.masters if is_narrow(self._specs[name][0]) else self._state.homes[name]

    def _tensors(self) -> Iterator[_Piece]:
        for index, group in enumerate(self._groups):
            for name in group.names:
                first, second = (side.views[name] for side in self._gradients.sides_of(name))
                moments = tuple(moment.views[name] for moment in self._moments)
                yield _Piece(index, name, self._weights_of(name).views[name], (first, second), moments)

    def _stretches(self, size: int) -> Iterator[_Piece]:
        """Neighbours that share a group and their buffers, joined and then cut to `size` elements."""
        alike: dict[tuple[int, DType, FlatArrays, tuple[FlatArrays, FlatArrays]], list[str]] = {}
        for index, group in enumerate(self._groups):
            for name in group.names:
                key = (index, self._specs[name][0], self._weights_of(name), self._gradients.sides_of(name))
                alike.setdefault(key, []).append(name)
        for (index, dtype, home, sides), names in alike.items():
            # A parameter with a home of its own lies at the start of that.
            offset = sides[0].spans[names[0]].start - home.spans[names[0]].start
            for span in sides[0].chunks(names, size):
                weights = home.buffers[dtype][span.start - offset : span.stop - offset]
                first, second = (side.buffers[dtype][span] for side in sides)
                moments = tuple(moment.buffers[dtype][span] for moment in self._moments)
                yield _Piece(index, "", weights, (first, second), moments)

    def _calls(self, pieces: Sequence[_Piece]) -> list[_Calls]:
        """One thread's calls, for each side of the gradients."""
        longest = max((piece.weights.size for piece in pieces), default=0)
        dtypes = {working_dtype(dtype) for dtype, _ in self._specs.values()}
        scratches = {dtype: aligned_zeros(longest, dtype) for dtype in dtypes}
        sides = []
        for side in (0, 1):
            calls: dict[tuple[int, DType], list[TensorState]] = {}
            for index, name, weights, gradients, moments in pieces:
                scratch = scratches[weights.dtype][: weights.size].reshape(weights.shape)
                gradient = gradients[side].view()
                gradient.flags.writeable = False
                tensor = TensorState(name, weights, gradient, moments, scratch)
                calls.setdefault((index, weights.dtype), []).append(tensor)
            sides.append([(self._groups[index], tensors) for (index, _), tensors in calls.items()])
        return sides


def _chunk_size(size: int, threads: int) -> int:
    """A length that gives each thread as many chunks as the next, in whole cache lines."""
    if threads == 1:
        return CHUNK
    rounds = max(1, size // (threads * _THREADED_CHUNK))
    return math.ceil(size / (threads * rounds * 16)) * 16


def _update(calls: _Calls, rate: float, count: int) -> None:
    for group, tensors in calls:
        group.optimizer.step(tensors, rate * group.rate_factor, count)


def _update_quietly(calls: _Calls, rate: float, count: int) -> None:
    with np.errstate(all="ignore"):  # The setting is each thread's own.
        _update(calls, rate, count)
