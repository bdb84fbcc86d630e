"""Strict comparison of values."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._util import printable, public, shortened
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    SequenceInfo,
    TensorInfo,
    TypeInfo,
    element_type_of,
    without_optional,
)
from onnxbind.values._containers import SparseTensor
from onnxbind.values._infer import SCALAR_TYPES, describe, is_integer_key, type_text

_CHUNK = 1 << 18  # Elements compared at once, which bounds the float64 temporaries.


@public
@attrs.frozen
class Mismatch:
    """One place where two values differ.

    `path` leads into the container, as in `[2]['cat']`. `expected` and `actual` are the types found there.
    `message` says what differs; for elements, how many and the worst one.
    """

    path: str
    expected: str
    actual: str
    message: str

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path else ""
        return printable(f"{where}expected {self.expected}, got {self.actual}: {self.message}")


def compare(
    actual: Any, expected: Any, info: TypeInfo | None = None, *, rtol: float = 1e-3, atol: float = 1e-7
) -> list[Mismatch]:
    """Every way in which `actual` differs from `expected`; an empty list when they agree.

    Kind, presence, length, keys, dtype and shape must be equal. Integers, bools and strings must be equal.
    A float matches when `|actual - expected| <= atol + rtol * |expected|`; NaN matches only NaN, and an
    infinity only itself. `info` gives the element type of the Python scalars in maps.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be 0 or more, not {rtol} and {atol}")
    return list(_ValueComparison(rtol, atol).values(actual, expected, info, ""))


def _kind(value: Any) -> str:
    match value:
        case None:
            return "absent"
        case np.ndarray() | np.generic():
            return (
                "a masked array" if type(value) is not np.ndarray and np.ma.is_masked(value) else "a tensor"
            )
        case SparseTensor():
            return "a sparse tensor"
        case list():
            return "a sequence"
        case dict():
            return "a map"
        case _:
            return "a Python scalar" if type(value) in SCALAR_TYPES else f"a {type(value).__name__}"


def _mismatch(actual: Any, expected: Any, path: str, message: str) -> Mismatch:
    return Mismatch(path, type_text(expected), type_text(actual), message)


@attrs.frozen
class _ValueComparison:
    rtol: float
    atol: float

    def values(self, actual: Any, expected: Any, info: TypeInfo | None, path: str) -> Iterator[Mismatch]:
        info = without_optional(info)
        kind = _kind(expected)
        if _kind(actual) != kind:
            yield _mismatch(actual, expected, path, f"it is {_kind(actual)}, and should be {kind}")
        elif kind in ("a tensor", "a Python scalar"):
            yield from self._tensors(_as_array(actual), _as_array(expected), path)
        elif kind == "a sparse tensor":
            yield from self._sparse(actual, expected, path)
        elif kind == "a sequence":
            if len(actual) != len(expected):
                yield _mismatch(actual, expected, path, f"its length is {len(actual)}, not {len(expected)}")
            element = info.element if isinstance(info, SequenceInfo) else None
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=False)):
                yield from self.values(got, wanted, element, f"{path}[{index}]")
        elif kind == "a map":
            yield from self._maps(actual, expected, info.value if isinstance(info, MapInfo) else None, path)
        elif expected is not None:
            raise TypeError(f"cannot compare {kind}{path and f' at {path}'}: it is not an ONNX value")

    def _maps(
        self, actual: dict[Any, Any], expected: dict[Any, Any], info: TypeInfo | None, path: str
    ) -> Iterator[Mismatch]:
        # To a dict, 1, 1.0 and True are the same key.
        shared = {key for key in actual if key in expected and _is_key(key)}
        for word, keys in (("missing", expected), ("unexpected", actual)):
            if odd := [key for key in keys if key not in shared]:
                yield _mismatch(actual, expected, path, f"{word} keys: {shortened(repr(odd)[1:-1], 200)}")
        for key, wanted in expected.items():
            if key in shared:
                got, wanted = _map_values(actual[key], wanted, info)
                yield from self.values(got, wanted, info, f"{path}[{key!r}]")

    def _sparse(self, actual: SparseTensor, expected: SparseTensor, path: str) -> Iterator[Mismatch]:
        if problem := _layout_problem(actual, expected):
            yield _mismatch(actual, expected, path, problem)
            return
        # A stored zero equals an entry that is left out, so both are laid out on the union of their entries.
        both = np.concatenate([actual.coordinates(), expected.coordinates()])
        union, places = np.unique(both, axis=0, return_inverse=True)
        got, wanted = (
            SparseTensor(tensor.values, own, [len(union)]).to_dense()
            for tensor, own in zip(
                (actual, expected), np.split(places.ravel(), [len(actual.values)]), strict=True
            )
        )
        if differences := self._differences(got, wanted):
            count, worst = differences
            message = _summary(count, len(union), union[worst].tolist(), got[worst], wanted[worst])
            yield _mismatch(actual, expected, path, message)

    def _tensors(self, actual: NDArray[Any], expected: NDArray[Any], path: str) -> Iterator[Mismatch]:
        if problem := _layout_problem(actual, expected):
            yield _mismatch(actual, expected, path, problem)
        elif differences := self._differences(actual.reshape(-1), expected.reshape(-1)):
            count, worst = differences
            index = [int(axis) for axis in np.unravel_index(worst, expected.shape)]
            message = _summary(count, expected.size, index, actual.ravel()[worst], expected.ravel()[worst])
            yield _mismatch(actual, expected, path, message)

    def _differences(self, actual: NDArray[Any], expected: NDArray[Any]) -> tuple[int, int] | None:
        """How many elements of two flat arrays differ, and the position of the worst."""
        count, worst, largest = 0, 0, -1.0
        for start in range(0, expected.size, _CHUNK):
            got, wanted = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
            if got.dtype == wanted.dtype and got.dtype.kind in "biufc" and got.tobytes() == wanted.tobytes():
                continue
            excess = self._excess(got, wanted)
            count += int(np.count_nonzero(excess))
            if (peak := float(excess.max())) > largest:
                worst, largest = start + int(excess.argmax()), peak
        return (count, worst) if count else None

    def _excess(self, actual: NDArray[Any], expected: NDArray[Any]) -> NDArray[Any]:
        """For each element, 0 where it matches, else a measure of how far off it is."""
        element_type = element_type_of(expected.dtype)
        if element_type is None or element_type is ElementType.STRING:
            pairs = zip(actual.tolist(), expected.tolist(), strict=True)
            return np.array([not _same_item(got, wanted) for got, wanted in pairs])
        with np.errstate(all="ignore"):
            wide = np.complex128 if element_type.is_complex else np.float64
            got, wanted = actual.astype(wide), expected.astype(wide)
            distance = np.abs(got - wanted)
            if not (element_type.is_floating or element_type.is_complex):
                # float64 cannot tell large integers apart, so it only ranks them.
                differ = actual != expected if element_type.is_native else got != wanted
                return np.where(differ, np.maximum(distance, 1), 0)
            finite = np.isfinite(got) & np.isfinite(wanted)
            excess = np.where(distance > self.atol + self.rtol * np.abs(wanted), distance, 0)
            if finite.all():
                return excess
            if element_type.is_complex:
                by_part = np.maximum(self._excess(got.real, wanted.real), self._excess(got.imag, wanted.imag))
                return np.where(finite, excess, by_part)
            same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            return np.where(finite, excess, np.where(same, 0, np.inf))


def _is_key(key: Any) -> bool:
    return isinstance(key, str | bytes) or is_integer_key(key)


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, str | bytes) or (type(value) is int and not -(2**63) <= value < 2**64):
        return np.array(value, object)
    return np.asarray(value)


def _map_values(actual: Any, expected: Any, info: TypeInfo | None) -> tuple[Any, Any]:
    """Two values of a map, with each Python scalar as the rank-0 tensor that it stands for."""
    dtypes = [value.dtype for value in (expected, actual) if isinstance(value, np.ndarray | np.generic)]
    info = without_optional(info)
    if isinstance(info, TensorInfo):
        element_type: ElementType | None = info.element_type
    elif dtypes:
        element_type = element_type_of(dtypes[0])
    elif type(actual) is type(expected) is int and max(actual, expected) >= 2**63:
        element_type = ElementType.UINT64
    else:
        element_type = None
    return _scalar_as(actual, element_type), _scalar_as(expected, element_type)


def _scalar_as(value: Any, element_type: ElementType | None) -> Any:
    if type(value) not in SCALAR_TYPES:
        return value
    if element_type is not None and element_type is not ElementType.STRING:
        with np.errstate(all="ignore"):
            try:
                array = np.array(value, element_type.dtype)
            except (OverflowError, TypeError, ValueError):
                return _as_array(value)
        held = array.item()
        rounded = type(value) in (float, complex) and np.isfinite(held) == np.isfinite(value)
        if type(held) is type(value) and (held == value or rounded):
            return array
    return _as_array(value)


def _layout_problem(actual: Any, expected: Any) -> str:
    if (element_type_of(actual.dtype) or actual.dtype.str) != (
        element_type_of(expected.dtype) or expected.dtype.str
    ):
        return "the element types differ"
    return "the shapes differ" if actual.shape != expected.shape else ""


def _same_item(actual: Any, expected: Any) -> bool:
    """ONNX's strings are bytes, so text equals its own UTF-8."""
    got, wanted = (
        item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in (actual, expected)
    )
    return isinstance(got, bytes) == isinstance(wanted, bytes) and bool(np.all(got == wanted))


def _summary(count: int, total: int, index: list[int], actual: Any, expected: Any) -> str:
    def shown(item: Any) -> str:
        if isinstance(item, str | bytes):
            return shortened(repr(item))
        return str(item) if isinstance(item, np.generic) else describe(item)

    return (
        f"{count} of {total} elements differ; the worst, at {index}, is {shown(actual)}"
        f" and should be {shown(expected)}"
    )
