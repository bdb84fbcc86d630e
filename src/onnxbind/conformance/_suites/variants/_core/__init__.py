"""What recipes are made with."""

from onnxbind.conformance._suites.variants._core._draw import Draw, LeftOpen, element_types
from onnxbind.conformance._suites.variants._core._recipes import RECIPES, Recipe, recipe
from onnxbind.conformance._suites.variants._core._reference import by_reference
from onnxbind.conformance._suites.variants._core._values import (
    ANY,
    FINITE,
    ORDERED,
    PLAIN,
    SUMMED,
    Array,
    epsilon,
    is_float,
    is_integer,
    kinds_for,
    wide,
)

__all__ = [
    "ANY",
    "FINITE",
    "ORDERED",
    "PLAIN",
    "RECIPES",
    "SUMMED",
    "Array",
    "Draw",
    "LeftOpen",
    "Recipe",
    "by_reference",
    "element_types",
    "epsilon",
    "is_float",
    "is_integer",
    "kinds_for",
    "recipe",
    "wide",
]
