"""The random choices that make one case. Each leaves a word for the case's name."""

import math
import re
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from onnx import defs, helper

from onnxbind.conformance._suites.variants._core._values import Array, epsilon, filled, kinds_for
from onnxbind.typeinfo import ElementType

_T = TypeVar("_T")
_BY_TEXT = {f"tensor({member})": member for member in ElementType}
_NEGATIVE_AXES_SINCE = 11
_MOST_ELEMENTS = 200
_DOUBLE_EPSILON = 2.0**-34  # Attributes are float32, and so are the constants in many a kernel's definition.


class LeftOpen(Exception):
    """The specification does not settle this draw, or it is not valid. Another is made."""


def element_types(schema: defs.OpSchema, parameter: str) -> list[ElementType]:
    """Those that a type parameter allows, for a tensor or for a sequence's."""
    allowed = next(
        each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == parameter
    )
    texts = {re.sub(r"^(?:\w+\()*(tensor\(\w+\))\)*$", r"\1", text) for text in allowed}
    return [member for text, member in _BY_TEXT.items() if text in texts]


class Draw:
    """`dtype` and `kind` are the element type and the kind of value that this case is for."""

    def __init__(self, schema: defs.OpSchema, element_type: ElementType, kind: str, seed: str) -> None:
        self.schema, self.op_type, self.version = schema, schema.name, schema.since_version
        self.element_type, self.dtype, self.kind = element_type, element_type.dtype, kind
        # numpy keeps this generator's numbers the same in all its versions.
        self.random = np.random.RandomState(zlib.crc32(seed.encode()))
        self.inputs: dict[int, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.words: list[str] = []
        self.rtol = self.atol = 0.0

    def tag(self, word: object) -> None:
        text = re.sub(r"[^a-z0-9]+", "", str(word).lower().replace("-", "neg"))
        if text not in self.words:
            self.words.append(text)

    def number(self, low: int, high: int) -> int:
        return int(self.random.randint(low, high + 1))

    def numbers(self, count: int, low: int, high: int) -> list[int]:
        return [self.number(low, high) for _ in range(count)]

    def pick(self, options: Sequence[_T]) -> _T:
        return options[self.number(0, len(options) - 1)]

    def choose(self, *options: str) -> str:
        self.tag(option := self.pick(options))
        return option

    def flag(self, word: str, chance: float = 0.5) -> bool:
        is_set = bool(self.random.random_sample() < chance)
        if is_set:
            self.tag(word)
        return is_set

    def has(self, name: str) -> bool:
        """Whether this version has an attribute or an input of that name."""
        return name in self.schema.attributes or any(each.name == name for each in self.schema.inputs)

    def option(self, name: str, *others: Any, default: Any = None) -> Any:
        """Set an attribute to one of `others`, or leave it at its default. Gives the value that holds."""
        formal = self.schema.attributes.get(name)
        if formal is not None and formal.default_value.type:
            default = helper.get_attribute_value(formal.default_value)
        default = default.decode() if isinstance(default, bytes) else default
        if formal is None or not (
            formal.required or self.random.random_sample() < max(0.5, 1 - 1 / (len(others) + 1))
        ):
            return default
        value = self.attributes[name] = self.pick(others)
        if value != default:
            self.tag(value if isinstance(value, str) else f"{name}{'' if value else 0}")
        return float(np.float32(value)) if isinstance(value, float) else value

    def give(self, *values: Any) -> None:
        """The first inputs, in order. None leaves one out."""
        self.inputs.update((index, value) for index, value in enumerate(values) if value is not None)

    def put(self, name: str, value: Any, dtype: Any = np.int64) -> None:
        """Set what is an attribute in some versions and an input in others."""
        if name in self.schema.attributes:
            self.attributes[name] = value.tolist() if isinstance(value, np.ndarray) else value
        else:
            self.inputs[[each.name for each in self.schema.inputs].index(name)] = np.asarray(value, dtype)

    def other_type(self, parameter: str, *among: str) -> np.dtype[Any]:
        """An element type for another type parameter."""
        allowed = [each for each in element_types(self.schema, parameter) if not among or str(each) in among]
        if not allowed:
            raise LeftOpen
        self.tag(f"with{(chosen := self.pick(allowed))}")
        return chosen.dtype

    def shape(self, least_rank: int = 0, most_rank: int = 5, *, empty: bool = True) -> list[int]:
        rank = self.number(least_rank, most_rank)
        sizes = [self.pick((1, 2, 2, 3, 3, 4, 5)) for _ in range(rank)]
        while math.prod(sizes) > _MOST_ELEMENTS:
            sizes[sizes.index(max(sizes))] -= 1
        self.tag(f"r{rank}")
        if rank and empty and self.kind == "plain" and self.flag("empty", 0.2):
            sizes[self.number(0, rank - 1)] = 0
        elif 0 < rank < 4 and self.flag("long", 0.2):  # Past the width of a vector unit, and not a multiple.
            sizes[self.pick((-1, -1, 0))] = self.pick((17, 33, 67))
        return sizes

    def broadcast(self, shape: Sequence[int]) -> list[int]:
        """The same shape, or one that broadcasts to it."""
        if not shape or not self.flag("broadcast", 0.6):
            return list(shape)
        return [self.pick((1, size, size)) for size in shape[self.pick((0, self.number(0, len(shape)))) :]]

    def axis(self, rank: int, *, since: int = _NEGATIVE_AXES_SINCE) -> int:
        return self.spelt([self.number(0, rank - 1)], rank, since=since)[0]

    def axis_option(self, rank: int, *, since: int = _NEGATIVE_AXES_SINCE) -> int:
        """Set the attribute `axis`, or leave it at its default. Gives the axis, counted from the front."""
        formal = self.schema.attributes["axis"]
        default = formal.default_value
        if default.type and -rank <= default.i < rank and self.flag("defaultaxis", 0.2):
            return int(default.i) % rank
        axis = self.attributes["axis"] = self.axis(rank, since=since)
        return axis % rank

    def axes(self, rank: int, least: int = 1) -> list[int]:
        """Some axes, in any order."""
        return self.spelt(self.random.permutation(rank)[: self.number(least, rank)].tolist(), rank)

    def spelt(self, axes: Sequence[int], rank: int, *, since: int = _NEGATIVE_AXES_SINCE) -> list[int]:
        """The axes, some of them counted from the end where this version allows that."""
        if not axes or self.version < since or not self.flag("negaxis"):
            return list(axes)
        return [axis - rank * self.pick((1, 1, index == 0)) for index, axis in enumerate(axes)]

    def data(self, shape: Sequence[int], low: float = -4, high: float = 4, dtype: Any = None) -> Array:
        """Values of this case's kind."""
        dtype = np.dtype(dtype or self.dtype)
        kinds = kinds_for(ElementType.from_dtype(dtype), [self.kind])
        return filled(self.random, shape, dtype, kinds[0] if kinds else "plain", low, high)

    def plain(self, shape: Sequence[int], low: float = -4, high: float = 4, dtype: Any = None) -> Array:
        return filled(self.random, shape, np.dtype(dtype or self.dtype), "plain", low, high)

    def indices(self, shape: Sequence[int], size: int, dtype: Any = np.int64, *, since: int = 11) -> Array:
        is_negative = self.version >= since and self.flag("negindex")
        return np.asarray(self.random.randint(-size if is_negative else 0, max(size, 1), shape)).astype(dtype)

    def allow(self, steps: float, scale: Any = 0.0, *, terms: int = 1, dtype: Any = None) -> None:
        """An error of so many steps of the type, in a result or in a number the size of `scale`.

        A sum of many `terms` gets more. Narrow floats get fewer steps, as those are long.
        """
        step = epsilon(np.dtype(dtype or self.dtype))
        if step > epsilon(np.dtype(np.float32)):
            steps = min(steps, 1 + math.sqrt(steps) / 2)
        elif step and steps > 1:
            step = max(step, _DOUBLE_EPSILON)
        sizes = np.abs(np.asarray(scale, np.float64))
        bound = step * steps * (1 + math.sqrt(terms - 1) / 2 if terms else 1)
        self.rtol = max(self.rtol, bound)
        self.atol = max(self.atol, bound * float(sizes[np.isfinite(sizes)].max(initial=0)))
