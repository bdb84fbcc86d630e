"""How many rows a call takes, and whether an output has a result for each of them."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind.errors import ExecutionError, FormatError, UnsupportedError, ValidationError
from onnxbind.typeinfo import (
    MapInfo,
    OptionalInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values import SizeRule, compare, describe, size_rule

Values: TypeAlias = dict[str, Any]
Runner: TypeAlias = Callable[[Values], Values]


class CallRows:
    """The first axis of a model's inputs. `fixed` is its size if the model fixes that, and else 0."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        infos = list(map(without_optional, signature.inputs.values()))
        shapes = [info.shape for info in infos if isinstance(info, TensorInfo) and info.shape]
        self.fixed = next(filter(None, map(_fixed_rows, infos)), 0)
        self._names = {shape[0] for shape in shapes if isinstance(shape[0], str)}
        self._other_names = {dim for shape in shapes for dim in shape[1:] if isinstance(dim, str)}
        rules = [size_rule(shape[0], signature.constraints, signature.inputs) for shape in shapes]
        low = max((rule.limits[0] or 1 for rule in rules), default=1)
        high = min((rule.limits[1] for rule in rules if rule.limits[1] is not None), default=None)
        self._rule = SizeRule((max(low, 1), high), math.lcm(*(rule.step for rule in rules)))

    def call_size(self, rows: int) -> int:
        """The rows of a call for so many: more if the model needs more, and fewer if it allows no more."""
        return self.fixed or self._rule.nearest(rows)

    def with_any_rows(self) -> Signature:
        """What some rows must fit before they are padded to the size of a call."""
        inputs = {name: _with_any_rows(info) for name, info in self._signature.inputs.items()}
        return attrs.evolve(self._signature, inputs=inputs)

    def require_results_by_row(self, feeds: Values, results: Values, size: int, run: Runner) -> None:
        """Raise for an output whose first axis is not the rows, though it is as long in a call of `size`.

        A declaration is believed if this call leaves no doubt of it. Otherwise small trial calls decide.
        """
        if self.fixed == 1:
            return
        arrays = [value for value in (*feeds.values(), *results.values()) if isinstance(value, np.ndarray)]
        is_ambiguous = size > 1 and any(size in array.shape[1:] for array in arrays)
        doubted = {
            name: value
            for name, value in results.items()
            if is_ambiguous or not self._is_declared_by_row(name) or value.shape[:1] != (size,)
        }
        if doubted and not self._try_other_sizes(feeds, doubted, size, run) and is_ambiguous:
            _try_another_order(feeds, results, size, run)

    def _is_declared_by_row(self, name: str) -> bool:
        info = self._signature.outputs[name]
        if not isinstance(info, TensorInfo) or not info.shape or info.shape[0] not in self._names:
            return False
        known = self._other_names - self._names
        return all(dim in known or fixed_size(dim) is not None for dim in info.shape[1:])

    def _try_other_sizes(self, feeds: Values, results: Values, size: int, run: Runner) -> bool:
        """Whether the model worked with two numbers of rows. One row does not count: it may be squeezed."""
        calls = {size: results} if size > 1 else {}
        fewer = self.call_size(2)
        for rows in sorted({fewer, self.call_size(fewer + 1)} - {1, size}):
            if len(calls) < 2:
                # A model that was traced at one row may work with no other number.
                with suppress(ExecutionError, FormatError, ValidationError):
                    calls[rows] = run({name: _taken(value, [0] * rows) for name, value in feeds.items()})
        for name in results:
            dealt = [by_row(name, found[name], rows) for rows, found in calls.items()]
            shapes = [getattr(value, "shape", ()) for value in dealt]
            if len(shapes) > 1 and any(
                sizes == tuple(calls) for sizes in list(zip(*shapes, strict=False))[1:]
            ):
                raise _no_column(name, dealt[0], len(dealt[0]), ", which are on another axis too")
        return len(calls) > 1


def _try_another_order(feeds: Values, results: Values, size: int, run: Runner) -> None:
    """Where another axis is as long as the rows, only moving the rows shows which is theirs."""
    order = [*range(1, size), 0]
    moved = run({name: _taken(value, order) for name, value in feeds.items()})
    for name, value in results.items():
        if isinstance(value, np.ndarray) and not _agree(moved[name], value[order]):
            raise _no_column(name, value, size, ", and does not move with them")


def by_row(name: str, value: Any, rows: int) -> Any:
    """An output with an item for each row. All that a call of one row gives belongs to that row."""
    if isinstance(value, np.ndarray) and rows == 1 and value.shape[:1] != (1,):
        return value[np.newaxis]
    has_items = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not has_items or len(value) != rows:
        raise _no_column(name, value, rows)
    return value


def padded(feeds: Mapping[str, Any], rows: int, size: int) -> Values:
    """With the last row repeated, up to the size of a call."""
    if rows == size:
        return dict(feeds)
    order = np.minimum(np.arange(size), rows - 1)
    return {name: _taken(value, order) for name, value in feeds.items()}


def _taken(value: Any, order: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value[order]
    return [value[row] for row in order] if isinstance(value, list) else value


def _agree(found: Any, expected: Any) -> bool:
    scale = 0.0
    if expected.dtype != object:
        wide = expected.astype(np.complex128)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    # A kernel may sum a row of floats in another order at another place.
    return not compare(found, expected, rtol=0, atol=scale / 1000)


def _no_column(name: str, value: Any, rows: int, more: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"the output {name!r} is {describe(value)} for {rows} rows{more}, so it is no column; leave it out"
    )


def _fixed_rows(info: TypeInfo | None) -> int | None:
    if isinstance(info, MapInfo):
        return 1
    if not isinstance(info, TensorInfo) or info.shape is None:
        return None
    return fixed_size(info.shape[0]) if info.shape else 1


def _with_any_rows(info: TypeInfo | None) -> TypeInfo | None:
    if isinstance(info, OptionalInfo):
        return OptionalInfo(_with_any_rows(info.element) or info.element)
    if isinstance(info, TensorInfo) and info.shape:
        return TensorInfo(info.element_type, (None, *info.shape[1:]))
    return info
