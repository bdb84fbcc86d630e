"""Judging a gradient by finite differences.

A gradient is compared along random directions, so that one comparison covers all its elements. Each slope
comes with an uncertainty, measured from how the outputs bend over two step sizes. At a kink, a tie or a jump
it is large, and the comparison then counts neither for the gradient nor against it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Point = Mapping[str, Array]

_STEPS = {8: (1e-4, 1e-6, 1e-2), 4: (1e-2, 1e-3, 1e-1), 2: (1e-1,)}  # By the bytes in the function's floats.
_VAGUEST = 1e-2  # A slope less certain than this part of its size settles nothing.
_MARGIN = 4
_DIRECTIONS = 5
_QUORUM = 2


class GradientVerdict(NamedTuple):
    """`settled` is false where finite differences cannot tell. `fault` says how a gradient is wrong."""

    settled: bool
    fault: str = ""


class _Slope(NamedTuple):
    value: float
    uncertainty: float


@attrs.frozen
class Differences:
    """Slopes of `sum(weights * function(point))`, where `function` gives all outputs as one float64 vector.

    `function` computes in `dtype`. The gradient is trusted to the relative `precision`.
    """

    function: Callable[[Point], Array]
    dtype: np.dtype[Any]
    point: Point
    centre: Array
    weights: Array
    precision: float

    def judge(self, name: str, gradient: Array, random: np.random.Generator) -> GradientVerdict:
        """Whether `gradient` is that of `point[name]`."""
        x, gradient = self.point[name].astype(np.float64), gradient.astype(np.float64)
        movable = np.isfinite(x)
        if fault := self._needlessly_infinite(name, gradient, movable):
            return GradientVerdict(True, fault)
        movable &= np.isfinite(gradient)
        if not movable.any():
            return GradientVerdict(False)
        agreed, faults = 0, []
        for _ in range(_DIRECTIONS):
            direction = np.where(movable, random.standard_normal(x.shape) * np.maximum(abs(x), 1), 0)
            verdict = self._compare(name, direction, np.where(movable, gradient, 0) * direction)
            faults += [verdict.fault] if verdict.fault else []
            agreed += verdict == GradientVerdict(True)
            if not verdict.settled and not (agreed or faults):
                break  # A kink lies across nearly every direction.
            if abs(agreed - len(faults)) >= _QUORUM:
                break
        if len(faults) >= _QUORUM and len(faults) > agreed:
            return GradientVerdict(True, faults[0])
        return GradientVerdict(agreed > len(faults))

    def _needlessly_infinite(self, name: str, gradient: Array, movable: Array) -> str:
        """A NaN or an infinity is a fault where every output is finite and has a plain slope."""
        if not self.weights.all():
            return ""
        for index in np.argwhere(movable & ~np.isfinite(gradient))[:_DIRECTIONS]:
            at = tuple(index.tolist())
            direction = np.zeros(gradient.shape)
            direction[at] = scale = max(abs(float(self.point[name][at])), 1)
            slope = self._slope(name, direction, _STEPS[self.dtype.itemsize][0])
            representable = abs(slope.value) / scale < 1 / self.precision
            if slope.uncertainty <= _VAGUEST * abs(slope.value) + self._floor() and representable:
                found = slope.value / scale
                return f"is {gradient[at]} at {list(at)}, where finite differences give {found:.6g}"
        return ""

    def _floor(self) -> float:
        """What rounding may leave of terms that cancel, as they do in a saturated softmax."""
        size = np.where(self.weights == 0, 0, np.maximum(abs(self.centre), 1))
        return self.precision / 16 * _norm(self.weights * size)

    def _compare(self, name: str, direction: Array, terms: Array) -> GradientVerdict:
        claimed, size, floor = float(terms.sum()), _norm(terms), self._floor()
        best = _Slope(0, np.inf)
        for step in _STEPS[self.dtype.itemsize]:
            slope = self._slope(name, direction, step)
            # A kernel that rounds to float32 inside can look flat, and so certain, over a small step.
            consistent = abs(slope.value - best.value) <= _MARGIN * (slope.uncertainty + best.uncertainty)
            if consistent and slope.uncertainty < best.uncertainty:
                best = slope
            if _MARGIN * best.uncertainty <= self.precision * size + floor:
                break
        size = max(size, abs(best.value))
        if not best.uncertainty <= _VAGUEST * size + floor < np.inf:
            return GradientVerdict(False)
        if abs(claimed - best.value) <= _MARGIN * best.uncertainty + self.precision * size + floor:
            return GradientVerdict(True)
        found = f"{best.value:.6g} +- {best.uncertainty:.1g}"
        fault = f"gives the slope {claimed:.6g} along a direction where finite differences give {found}"
        return GradientVerdict(True, fault)

    def _slope(self, name: str, direction: Array, step: float) -> _Slope:
        x = self.point[name].astype(np.float64)
        changes = []
        for multiple in (-1, -0.5, 0.5, 1):
            outputs = self.function({**self.point, name: x + multiple * step * direction})
            if outputs.shape != self.centre.shape:
                return _Slope(0, np.inf)
            changes.append(np.where(self.weights == 0, 0, (outputs - self.centre) * self.weights) / step)
        far_left, left, right, far_right = changes
        coarse, fine = (far_right - far_left) / 2, right - left
        # Curvature cancels here, and a kink does not. Norms keep the kinks of two outputs from cancelling.
        kink = (far_right + far_left) - 4 * (right + left)
        size = _norm(np.where(self.weights == 0, 0, self.centre * self.weights))
        rounding = np.finfo(self.dtype).eps / step * size
        uncertainty = _norm(coarse - fine) + _norm(kink) + float(rounding)
        value = float((4 * fine - coarse).sum() / 3)
        return _Slope(value, uncertainty) if np.isfinite(value + uncertainty) else _Slope(0, np.inf)


def _norm(vector: Array) -> float:
    return float(np.sqrt(np.square(vector).sum()))
