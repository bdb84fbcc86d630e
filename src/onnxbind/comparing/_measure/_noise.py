"""Nodes that add noise to a tensor of floats.

The noise is cut from a table that each call is given, since runtimes differ in which random operators they
have and in what a seed means. Half precision is widened for this, as few runtimes compute in it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto, TensorProto, helper

from onnxbind.graphs import NodeBuilder
from onnxbind.typeinfo import BY_CODE

FIRST_OPSET = 10  # The one in which a Slice can end at a computed place.
_PERIOD = 8191  # A prime, so that the rows of a tensor do not get the same noise.


def noise_table(rng: np.random.Generator) -> NDArray[np.float32]:
    """Evenly spread from 0 up, with a standard deviation of 1."""
    return rng.random(_PERIOD, np.float32) * np.float32(math.sqrt(12))


class Noise:
    """Adds its nodes to `build`. Those in `shared`, and the `input` for the table, go first in the graph.

    Each method takes a value and the code of its element type, and gives the noisy value.
    """

    def __init__(self, build: NodeBuilder) -> None:
        self._build = build
        self._places = np.random.default_rng(0)
        self._made: dict[tuple[Any, ...], str] = {}
        self.input = helper.make_tensor_value_info(build.fresh("noise"), TensorProto.FLOAT, [_PERIOD])
        self.shared: list[NodeProto] = []

    def shrunk(self, value: str, code: int, deviation: float, *, spares_ones: bool) -> str:
        """Each element loses a share of itself, so none overflows or leaves the domain of a function."""
        build = self._build
        wide = self._widened(value, code)
        one = self._constant(1, code)
        factors = self._once(lambda: build("Sub", one, self._scaled(deviation, code)), deviation, one)
        shrunk = build("Mul", wide, self._like(wide, factors))
        if spares_ones:
            shrunk = build("Where", build("Cast", build("Sub", wide, one), to=TensorProto.BOOL), shrunk, wide)
        return self._narrowed(shrunk, code)

    def shifted(self, value: str, code: int, deviation: float, size: str | ArrayLike) -> str:
        """Each element gains a share of `size`, which is a value of the same type or some numbers."""
        wide = self._widened(value, code)
        if isinstance(size, str):
            size = self._widened(size, code)
        else:
            size = self._build.constant(size, BY_CODE[_wide(code)].dtype)
        amount = self._build("Mul", self._like(wide, self._scaled(deviation, code)), size)
        return self._narrowed(self._build("Add", wide, amount), code)

    def jittered(self, value: str, code: int, deviation: float) -> str:
        """Each element moves up or down by a share of the largest."""
        build = self._build
        wide = self._widened(value, code)
        centred = build("Sub", self._scaled(deviation, code), self._constant(deviation * math.sqrt(3), code))
        amount = build("Mul", self._like(wide, centred), build("ReduceMax", build("Abs", wide), keepdims=0))
        return self._narrowed(build("Add", wide, amount), code)

    def _like(self, value: str, table: str) -> str:
        """The table repeated from a place of its own, in the shape of `value`."""
        build = self._build
        start = build.constant([self._places.integers(_PERIOD, 2 * _PERIOD)])
        end = build("Add", build("Size", value), start)
        half_period = self._once(lambda: build.constant([_PERIOD // 2]), "half period")
        flat = build("Slice", build("Tile", table, build("Div", end, half_period)), start, end)
        return build.reshape(flat, build("Shape", value))

    def _scaled(self, deviation: float, code: int) -> str:
        def scaled() -> str:
            table = self._build("Cast", self.input.name, to=_wide(code))
            return self._build("Mul", table, self._constant(deviation, code))

        return self._once(scaled, "scaled", deviation, _wide(code))

    def _constant(self, number: float, code: int) -> str:
        dtype = BY_CODE[_wide(code)].dtype
        return self._once(lambda: self._build.constant(number, dtype), "constant", number, dtype)

    def _once(self, make: Callable[[], str], *key: Any) -> str:
        if key not in self._made:
            around = self._build.take()
            self._made[key] = make()
            self.shared += self._build.take()
            self._build.nodes = around
        return self._made[key]

    def _widened(self, value: str, code: int) -> str:
        return value if code == _wide(code) else self._build("Cast", value, to=TensorProto.FLOAT)

    def _narrowed(self, wide: str, code: int) -> str:
        return wide if code == _wide(code) else self._build("Cast", wide, to=code)


def _wide(code: int) -> int:
    return TensorProto.DOUBLE if code == TensorProto.DOUBLE else TensorProto.FLOAT
