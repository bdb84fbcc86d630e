"""The numbers in two values of any kind, laid side by side."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._util import listed, shortened
from onnxbind.typeinfo import ElementType, element_type_of
from onnxbind.values import SparseTensor, describe

Floats = NDArray[np.float64]


@attrs.define
class Pair:
    """The elements that are finite on both sides, and what else the values have in common.

    `problem` is the first difference that is no matter of size. `is_whole` says that the elements are
    integers or booleans, and `unequal` counts those that differ, which float64 alone could not tell.
    `rows` counts the rows of scores, and `same_top` those whose largest score is at the same place.
    `finite` marks the elements among all that were paired, and `ends` says how many of those there were
    after each call. `strings` counts the texts.
    """

    actual: Floats = attrs.field(factory=lambda: np.empty(0))
    expected: Floats = attrs.field(factory=lambda: np.empty(0))
    finite: NDArray[np.bool_] = attrs.field(factory=lambda: np.empty(0, bool))
    ends: list[int] = attrs.field(factory=list)
    problem: str = ""
    strings: int = 0
    is_whole: bool = True
    unequal: int = 0
    shared_non_finite: int = 0
    rows: int = 0
    same_top: int = 0

    @property
    def errors(self) -> Floats:
        with np.errstate(over="ignore"):
            return np.abs(self.actual - self.expected)

    def calls_of(self, chosen: NDArray[np.bool_]) -> list[int]:
        """The calls that hold any of the `chosen` elements."""
        places = np.flatnonzero(self.finite)[chosen]
        return list(map(int, np.unique(np.searchsorted(self.ends, places, side="right"))))


def pair_up(actuals: Iterable[Any], expecteds: Iterable[Any], *, holds_scores: bool = False) -> Pair:
    """Pair what two sides gave for one output in each call.

    Matrices and maps are taken for rows of class scores; `holds_scores` says that any tensor is.
    """
    walk = _Walk(holds_scores)
    for actual, expected in zip(actuals, expecteds, strict=True):
        walk.values(actual, expected, "")
        walk.pair.ends.append(walk.count)
    if walk.actuals:
        walk.pair.actual = np.concatenate(walk.actuals)
        walk.pair.expected = np.concatenate(walk.expecteds)
        walk.pair.finite = np.concatenate(walk.finites)
    return walk.pair


def is_number(value: Any) -> bool:
    """Whether `value` is a tensor of anything but strings."""
    return isinstance(value, np.ndarray) and element_type_of(value.dtype) not in (None, ElementType.STRING)


def widened(array: NDArray[Any]) -> Floats:
    """The elements in a row of float64; a complex number takes two places."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128).reshape(-1).view(np.float64)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64).reshape(-1)


def has_non_finite(value: Any) -> bool:
    """Whether there is a NaN or an infinity anywhere in `value`."""
    match value:
        case dict():
            return any(map(has_non_finite, value.values()))
        case list():
            return any(map(has_non_finite, value))
        case SparseTensor():
            return has_non_finite(value.values)
        case float():
            return not np.isfinite(value)
    return is_number(value) and not _is_whole(value) and not np.isfinite(widened(value)).all()


def has_nan(value: Any) -> bool:
    """Whether `value` is a tensor with a NaN."""
    return is_number(value) and bool(np.isnan(widened(value)).any())


def _is_whole(array: NDArray[Any]) -> bool:
    element_type = ElementType.from_dtype(array.dtype)
    return not (element_type.is_floating or element_type.is_complex)


class _Walk:
    def __init__(self, holds_scores: bool) -> None:
        self.pair = Pair()
        self.actuals: list[Floats] = []
        self.expecteds: list[Floats] = []
        self.finites: list[NDArray[np.bool_]] = []
        self.count = 0
        self._holds_scores = holds_scores

    def values(self, actual: Any, expected: Any, path: str) -> None:
        actual = _as_tensor(actual)
        expected = _as_tensor(expected)
        if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
            self._tensors(actual, expected, path, is_scores=self._holds_scores or expected.ndim == 2)
        elif isinstance(actual, dict) and isinstance(expected, dict):
            self._maps(actual, expected, path)
        elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
            for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                self.values(got, wanted, f"{path}[{index}]")
        elif actual is not None or expected is not None:
            self._note(path, f"{describe(actual)} against {describe(expected)}")

    def _maps(self, actual: dict[Any, Any], expected: dict[Any, Any], path: str) -> None:
        keys = sorted(expected, key=str)  # The elements have one order, whichever side gives the map.
        if actual.keys() != expected.keys():
            odd = sorted(actual.keys() ^ expected.keys(), key=str)
            self._note(path, f"keys on one side only: {listed(odd)}")
        elif all(type(item) is float for item in (*actual.values(), *expected.values())):
            scores = np.array([actual[key] for key in keys])
            self._tensors(scores, np.array([expected[key] for key in keys]), path, is_scores=True)
        else:
            for key in keys:
                self.values(actual[key], expected[key], f"{path}[{key!r}]")

    def _tensors(self, actual: NDArray[Any], expected: NDArray[Any], path: str, *, is_scores: bool) -> None:
        if (
            actual.shape != expected.shape
            or is_number(actual) != is_number(expected)
            or (actual.dtype.kind == "c") != (expected.dtype.kind == "c")
        ):
            self._note(path, f"{describe(actual)} against {describe(expected)}")
        elif not is_number(expected):
            self._strings(actual, expected, path)
        else:
            self._numbers(actual, expected, path)
            if is_scores and not _is_whole(expected) and expected.dtype.kind != "c":
                self._scores(actual, expected)

    def _strings(self, actual: NDArray[Any], expected: NDArray[Any], path: str) -> None:
        self.pair.strings += expected.size
        differs = actual != expected
        if differs.any():
            got = shortened(repr(actual[differs][0]), 40)
            wanted = shortened(repr(expected[differs][0]), 40)
            self._note(path, f"{differs.sum()} of {differs.size} strings differ, such as {got} and {wanted}")

    def _numbers(self, actual: NDArray[Any], expected: NDArray[Any], path: str) -> None:
        got = widened(actual)
        wanted = widened(expected)
        if _is_whole(actual) and _is_whole(expected):
            self.pair.unequal += int(np.count_nonzero(actual.astype(np.int64) != expected.astype(np.int64)))
        else:
            self.pair.is_whole = False
        finite = np.isfinite(got) & np.isfinite(wanted)
        if not finite.all():
            alike = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            self.pair.shared_non_finite += int(np.count_nonzero(alike & ~finite))
            odd = ~finite & ~alike
            if odd.any():
                example = f"{got[odd][0]:g} against {wanted[odd][0]:g}"
                self._note(path, f"NaN or infinity differs in {odd.sum()} of {odd.size} elements: {example}")
            got = got[finite]
            wanted = wanted[finite]
        self.actuals.append(got)
        self.expecteds.append(wanted)
        self.finites.append(finite)
        self.count += finite.size

    def _scores(self, actual: NDArray[Any], expected: NDArray[Any]) -> None:
        if expected.ndim == 0 or expected.shape[-1] < 2:
            return
        classes = expected.shape[-1]
        got = widened(actual).reshape(-1, classes).argmax(axis=1)
        wanted = widened(expected).reshape(-1, classes).argmax(axis=1)
        self.pair.rows += len(wanted)
        self.pair.same_top += int(np.count_nonzero(got == wanted))

    def _note(self, path: str, problem: str) -> None:
        if not self.pair.problem:
            self.pair.problem = f"at {path}, {problem}" if path else problem


def _as_tensor(value: Any) -> Any:
    match value:
        case SparseTensor():
            return value.to_dense()
        case str() | bytes():
            return np.array(value, object)
        case int() | float() | complex() | np.generic():
            return np.asarray(value)
    return value
