"""The optimizers' arithmetic: in place, over flat buffers, one cache-sized chunk at a time."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import add, divide, multiply, sqrt, subtract

from onnxbind.training._checkpoint_format import Array, OptimizerState
from onnxbind.training._flat import DType, FlatArrays, aligned_zeros, working_dtype
from onnxbind.training._gradients import Chunk, GradientStore
from onnxbind.training._optimizers import SGD, AdamW, Optimizer

# Elements. Threads take turns at the interpreter's lock between numpy's calls, so they need longer ones.
_THREADED_CHUNK = 1 << 18
_MOST_THREADS = 8  # The update is bound by memory.

# The moments of a weight whose gradient stays zero (a dead unit, a rare word) decay into subnormal numbers
# and stay there, and many processors are a hundred times slower on those. So they are zeroed in time.
_FLUSH_PERIOD = 64
_NEGLIGIBLE = 1e-32


class _Operands(NamedTuple):
    weights: Array
    gradients: Array
    first: Array
    second: Array
    scratch: Array


_Share: TypeAlias = dict[DType, list[_Operands]]


class Updater:
    """Takes optimizer steps on `weights`, and counts them in `state`."""

    def __init__(
        self,
        settings: Optimizer,
        state: OptimizerState,
        weights: FlatArrays,
        gradients: GradientStore,
        moments: Sequence[FlatArrays],
        threads: int | None,
    ) -> None:
        self.settings, self.state, self._gradients = settings, state, gradients
        size = sum(len(buffer) for buffer in weights.buffers.values())
        count = max(1, min(threads or os.cpu_count() or 1, _MOST_THREADS, size // _THREADED_CHUNK))
        rounds = max(1, size // (count * _THREADED_CHUNK))
        chunks = (
            gradients.chunks() if count == 1 else gradients.chunks(-(-size // (count * rounds * 16)) * 16)
        )
        self._shares = [_share(chunks[index::count], weights, moments) for index in range(count)]
        self._pool = ThreadPoolExecutor(count - 1, "onnxbind-update") if count > 1 else None

    def step(self, learning_rate: float) -> None:
        limit, step = self.settings.max_grad_norm, self.state.step + 1
        if limit is not None:
            with np.errstate(all="ignore"):
                if (norm := self._gradients.norm()) > limit:
                    self._gradients.scale(limit / norm)
        own, *others = (sides[self._gradients.side] for sides in self._shares)
        pool = self._pool
        pending = [pool.submit(self._update, share, learning_rate, step) for share in others] if pool else []
        self._update(own, learning_rate, step)
        for future in pending:
            future.result()
        self.state.step = step

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()

    def _update(self, share: _Share, rate: float, step: int) -> None:
        settings = self.settings
        with np.errstate(all="ignore"):  # A warning raised as an error would leave the step half done.
            for dtype, chunks in share.items():
                if isinstance(settings, AdamW):
                    _adamw(settings, chunks, dtype, rate, step)
                else:
                    _sgd(settings, chunks, dtype, rate)
                if step % _FLUSH_PERIOD == 0 and (isinstance(settings, AdamW) or settings.momentum):
                    _flush(chunks)


def _share(chunks: Sequence[Chunk], weights: FlatArrays, moments: Sequence[FlatArrays]) -> list[_Share]:
    """One thread's chunks, for each side of the gradients."""
    sides: list[_Share] = [{}, {}]
    longest = max((len(chunk.sides[0]) for chunk in chunks), default=0)
    scratch = {dtype: aligned_zeros(longest, working_dtype(dtype)) for dtype in weights.buffers}
    for dtype, span, gradients in chunks:
        part, first, second = (flat.buffers[dtype][span] for flat in (weights, moments[0], moments[-1]))
        for share, side in zip(sides, gradients, strict=True):
            operands = _Operands(part, side, first, second, scratch[dtype][: len(part)])
            share.setdefault(working_dtype(dtype), []).append(operands)
    return sides


def _adamw(settings: AdamW, chunks: Sequence[_Operands], dtype: DType, rate: float, step: int) -> None:
    beta1, beta2 = settings.betas
    root = math.sqrt(1 - beta2**step) if settings.correct_bias else 1.0
    numbers = (
        beta1,
        beta2,
        1 - beta1,
        (1 - beta2) / (1 - beta1) ** 2,
        settings.eps * (root if settings.mode == 0 else 1),
        rate * root / (1 - beta1**step if settings.correct_bias else 1),
        1 - rate * settings.weight_decay,
    )
    # Arrays, since a ufunc converts a Python number on each call.
    b1, b2, first_share, second_share, eps, size, decay = (np.array(number, dtype) for number in numbers)
    decays_before = bool(settings.weight_decay) and settings.mode == 0
    decays_after = bool(settings.weight_decay) and settings.mode == 1
    for weights, gradients, first, second, scratch in chunks:
        multiply(gradients, first_share, scratch)
        multiply(first, b1, first)
        add(first, scratch, first)
        multiply(scratch, scratch, scratch)  # Unlike `square`, this has a loop for wide vectors.
        multiply(scratch, second_share, scratch)
        multiply(second, b2, second)
        add(second, scratch, second)
        sqrt(second, scratch)
        add(scratch, eps, scratch)
        divide(first, scratch, scratch)
        multiply(scratch, size, scratch)
        if decays_before:
            multiply(weights, decay, weights, casting="unsafe")
        subtract(weights, scratch, weights, casting="unsafe")
        if decays_after:
            multiply(weights, decay, weights, casting="unsafe")


def _sgd(settings: SGD, chunks: Sequence[_Operands], dtype: DType, rate: float) -> None:
    momentum, weight_decay, size = (
        np.array(n, dtype) for n in (settings.momentum, settings.weight_decay, rate)
    )
    for weights, direction, velocity, _, scratch in chunks:
        if settings.weight_decay:
            direction = add(direction, multiply(weights, weight_decay, scratch), scratch)
        if settings.momentum:
            add(multiply(velocity, momentum, velocity), direction, velocity)
            if settings.nesterov:
                subtract(weights, multiply(direction, size, scratch), weights, casting="unsafe")
                direction = multiply(velocity, momentum, scratch)
            else:
                direction = velocity
        subtract(weights, multiply(direction, size, scratch), weights, casting="unsafe")


def _flush(chunks: Sequence[_Operands]) -> None:
    for _, _, first, second, scratch in chunks:
        for moment in (first, second):
            np.greater(np.abs(moment, scratch), _NEGLIGIBLE, scratch, casting="unsafe")
            multiply(moment, scratch, moment)
