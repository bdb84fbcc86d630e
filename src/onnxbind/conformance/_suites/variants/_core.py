"""What recipes are made with.

A recipe is a function that fills in one node from a `Draw`, which holds the seeded choices of one case, and
gives the node's exact result. Each choice leaves a word for the case's name, as does the kind of its values.
"""

import math
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator

from onnxbind.typeinfo import ElementType
from onnxbind.values import integer_range

Array: TypeAlias = NDArray[Any]

PLAIN = ("plain",)
FINITE = ("plain", "ties", "zeros", "large", "tiny", "extremes", "past32", "past53")
ORDERED = (*FINITE, "inf")  # Where NaN would have to be ranked, which the specification does not do.
ANY = (*ORDERED, "nan")
SUMMED = ("plain", "nan", "inf", "past32", "past53")
MOVED = ("plain", "nan", "extremes", "past53")

_FLOAT_KINDS = ("plain", "ties", "zeros", "large", "tiny", "inf", "nan")
_WORDS = ("a", "", "Zebra", "two words", "écho", "東京", "a,b", "10", "9", " padded ")

_T = TypeVar("_T")
_BY_TEXT = {f"tensor({member})": member for member in ElementType}
_NEGATIVE_AXES_SINCE = 11
_MOST_ELEMENTS = 200
_DOUBLE_EPSILON = 2.0**-34  # Attributes are float32, and so are the constants in many a kernel's definition.

_Function = TypeVar("_Function", bound=Callable[["Draw"], Any])


def is_float(dtype: np.dtype[Any]) -> bool:
    return ElementType.from_dtype(dtype).is_floating


def is_integer(dtype: np.dtype[Any]) -> bool:
    return ElementType.from_dtype(dtype).is_integer


def epsilon(dtype: np.dtype[Any]) -> float:
    """The spacing of a float type at 1, and 0 for other types."""
    return float(ml_dtypes.finfo(dtype).eps) if is_float(dtype) else 0.0  # type: ignore[no-untyped-call]


def wide(array: Any) -> Array:
    """Floats as float64, and integers as Python's, which neither round nor overflow."""
    array = np.asarray(array)
    if is_integer(array.dtype):
        return np.array(array.tolist(), object).reshape(array.shape)
    return array.astype(np.float64) if is_float(array.dtype) else array  # type: ignore[no-any-return]


def kinds_for(element_type: ElementType, allowed: Sequence[str]) -> list[str]:
    bits = element_type.bits or 0
    if element_type.is_floating and bits >= 16:
        possible: Sequence[str] = _FLOAT_KINDS
    elif element_type.is_integer and bits >= 8:
        possible = ("plain", "ties", "extremes", *(("past32", "past53") if bits == 64 else ()))
    else:
        possible = PLAIN
    return [kind for kind in allowed if kind in possible]


def _filled(
    random: np.random.RandomState,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    kind: str,
    low: float,
    high: float,
) -> Array:
    """Ordinary values between `low` and `high`, among which some are of the special `kind`."""
    element_type, count = ElementType.from_dtype(dtype), int(np.prod(shape, dtype=np.int64))
    items: Array
    if element_type is ElementType.STRING:
        items = np.array(_WORDS, object)[random.randint(len(_WORDS), size=count)]
    elif element_type is ElementType.BOOL:
        items = random.randint(2, size=count)
    elif element_type is ElementType.FLOAT8E8M0:
        items = 2.0 ** random.randint(-3, 4, size=count)
    elif element_type.is_complex:
        items = random.uniform(low, high, 2 * count).view(np.complex128)
    elif element_type.is_floating:
        items = _floats(random, count, kind, low, high)
    else:
        items = _integers(random, count, element_type, kind, low, high)
    return items.astype(dtype).reshape(shape)


def _sprinkled(random: np.random.RandomState, items: Array, special: Sequence[Any], every: int) -> Array:
    places = random.permutation(len(items))[: max(len(special), len(items) // every)]
    start = random.randint(len(special))
    for number, place in enumerate(places[: max(1, len(items) - 1)], start):
        items[place] = special[number % len(special)]
    return items


def _floats(random: np.random.RandomState, count: int, kind: str, low: float, high: float) -> Array:
    items = random.uniform(low, high, count)
    if kind == "ties":
        return np.clip(np.round(items * 2) / 2, low, high)
    if kind in ("large", "tiny"):
        return items * (10.0 ** random.randint(1, 4, count) if kind == "large" else 1e-3)
    special = {"zeros": [0.0, -0.0], "inf": [np.inf, -np.inf], "nan": [np.nan]}.get(kind)
    if special and low >= 0 and kind == "inf":
        special = special[:1]
    return items if special is None else _sprinkled(random, items, special, 12)


def _integers(
    random: np.random.RandomState, count: int, element_type: ElementType, kind: str, low: float, high: float
) -> Array:
    least, most = integer_range(element_type)
    reach = 1 if kind == "ties" else 3
    start, stop = max(least, int(np.ceil(low * reach))), min(most, int(high * reach))
    items = random.randint(start, stop + 1, count).astype(object)
    special = {
        "extremes": [most, least, most - 1, least + 1],
        "past32": [2**32 + 5, -(2**33) - 3, 2**32 + 6, 2**31],
        "past53": [2**53 + 1, -(2**54) - 1, 2**53 + 2, 2**53],
    }.get(kind)
    special = special and [each for each in special if each >= (least if low < 0 else 0)]
    return _sprinkled(random, items, special, 6) if special else items


class LeftOpen(Exception):
    """The specification does not settle this draw, or it is not valid. Another is made."""


def element_types(schema: defs.OpSchema, name: str) -> list[ElementType]:
    """Those that the type parameter `name` allows, for a tensor or for a sequence's."""
    [allowed] = [each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == name]
    texts = {re.sub(r"^(?:\w+\()*(tensor\(\w+\))\)*$", r"\1", text) for text in allowed}
    return [member for text, member in _BY_TEXT.items() if text in texts]


class Draw:
    """`dtype` and `kind` are the element type and the kind of value that this case is for."""

    def __init__(self, schema: defs.OpSchema, element_type: ElementType, kind: str, seed: str) -> None:
        self.schema, self.op_type, self.version = schema, schema.name, schema.since_version
        self.element_type, self.dtype, self.kind = element_type, element_type.dtype, kind
        self.is_float = element_type.is_floating
        self.is_integer = element_type.is_integer
        # numpy keeps this generator's numbers the same in all its versions.
        self.random = np.random.RandomState(zlib.crc32(seed.encode()))
        self.inputs: dict[int, Any] = {}
        self.attributes: dict[str, Any] = {}
        self.words: list[str] = []
        self.rtol = self.atol = 0.0

    def discard_if(self, condition: object) -> None:
        """Give up this draw for another, if the specification does not settle it or it is not valid."""
        if condition:
            raise LeftOpen

    def input_names(self) -> list[str]:
        """What the node calls its inputs. One that is left out has the empty name."""
        count = max(self.inputs, default=-1) + 1
        return [f"x{index}" if index in self.inputs else "" for index in range(count)]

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
        chance = max(0.5, 1 - 1 / (len(others) + 1))
        if formal is None or not (formal.required or self.random.random_sample() < chance):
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
        self.discard_if(not allowed)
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
        return _filled(self.random, shape, dtype, kinds[0] if kinds else "plain", low, high)

    def plain(self, shape: Sequence[int], low: float = -4, high: float = 4, dtype: Any = None) -> Array:
        return _filled(self.random, shape, np.dtype(dtype or self.dtype), "plain", low, high)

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


def by_reference(draw: Draw, count: int = 1, **attributes: Any) -> tuple[Any, ...]:
    """The node's first `count` outputs, computed in float64 by the operator's newest version."""
    outputs = [f"y{index}" for index in range(count)]
    node = helper.make_node(draw.op_type, draw.input_names(), outputs, **(draw.attributes | attributes))
    feeds = {
        f"x{index}": value.astype(np.float64) if is_float(value.dtype) else value
        for index, value in draw.inputs.items()
    }
    graph = helper.make_graph(
        [node],
        "oracle",
        [helper.make_empty_tensor_value_info(name) for name in feeds],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    try:
        return tuple(ReferenceEvaluator(graph, opsets={"": defs.onnx_opset_version()}).run(None, feeds))
    except Exception as error:  # It raises on some valid nodes, with errors of every class.
        raise LeftOpen from error
