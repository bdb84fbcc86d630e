"""The register of recipes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from onnxbind.conformance._suites.variants._core._draw import Draw
from onnxbind.conformance._suites.variants._core._values import PLAIN

_Function = TypeVar("_Function", bound=Callable[[Draw], Any])


class Recipe(NamedTuple):
    """`draw` fills in a node, and gives its output in any precision; or a tuple of its outputs."""

    draw: Callable[[Draw], Any]
    kinds: Sequence[str]
    weight: int
    varied: str | None


RECIPES: dict[str, Recipe] = {}


def recipe(
    *op_types: str, kinds: Sequence[str] = PLAIN, weight: int = 1, varied: str | None = None
) -> Callable[[_Function], _Function]:
    """`weight` multiplies the number of cases. `varied` is the type parameter, if it is not the first."""

    def register(draw: _Function) -> _Function:
        RECIPES.update(dict.fromkeys(op_types, Recipe(draw, kinds, weight, varied)))
        return draw

    return register
