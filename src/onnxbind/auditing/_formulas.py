"""Sizes that follow from others, fitted to the calls that worked."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from onnxbind.errors import OnnxBindError
from onnxbind.typeinfo import (
    Dim,
    OptionalInfo,
    TensorInfo,
    TypeInfo,
    is_anonymous,
    parse_expression,
    without_optional,
)
from onnxbind.values import infer
from onnxbind.workers import Sizes, Trial, size_of

_MOST_PAIRED = 12


def names_in(dim: Dim) -> tuple[str, ...]:
    if not isinstance(dim, str):
        return ()
    expression = parse_expression(dim)
    return expression.names if expression else (dim,)


def changing(names: Sequence[str], calls: Sequence[Sizes]) -> list[str]:
    """Those of `names` whose size is not the same in all `calls`."""
    return [name for name in names if len({sizes[name] for sizes in calls}) > 1]


def formula(found: Sequence[int], calls: Sequence[Sizes], names: Sequence[str]) -> int | str | None:
    """A number, one of `names` or simple arithmetic on them, that gives `found` in each of `calls`."""
    if len(set(found)) == 1:
        return found[0]
    for text, values in _candidates(found, calls, changing(names, calls)):
        if values == list(found):
            return text
    return None


def _candidates(
    found: Sequence[int], calls: Sequence[Sizes], names: list[str]
) -> Iterator[tuple[str, list[int]]]:
    columns = {name: [sizes[name] for sizes in calls] for name in names}
    yield from columns.items()
    terms = [name for name in names if name.isidentifier()]
    for first, second in combinations(terms[:_MOST_PAIRED], 2):
        pairs = list(zip(columns[first], columns[second], strict=True))
        yield f"{first} + {second}", [a + b for a, b in pairs]
        yield f"{first}*{second}", [a * b for a, b in pairs]
    for name in terms:
        column = columns[name]
        factor = max(found) // max(column)
        yield f"{factor}*{name}", [factor * size for size in column]
        offset = found[0] - column[0]
        sign = "-" if offset < 0 else "+"
        yield f"{name} {sign} {abs(offset)}", [size + offset for size in column]
        if sum(size > max(found) for size in set(column)) > 1:
            yield f"min({name}, {max(found)})", [min(size, max(found)) for size in column]


def observed_type(name: str, declared: TypeInfo | None, trials: Sequence[Trial]) -> TypeInfo | None:
    """An output's type as the calls show it. What is declared stays where they do not contradict it."""
    values = [trial.reply.outputs[name] for trial in trials]
    if not all(hasattr(value, "dtype") for value in values):
        return declared or _inferred(values[0])
    element_type = infer(values[0]).element_type  # type: ignore[attr-defined]
    shapes = [value.shape for value in values]
    rank = len(shapes[0])
    if any(len(shape) != rank for shape in shapes):
        return TensorInfo(element_type)
    dims = getattr(without_optional(declared), "shape", None)
    if dims is None or len(dims) != rank:
        dims = (None,) * rank
    calls = [trial.sizes for trial in trials]
    shape = [_observed_dim(dim, [each[axis] for each in shapes], calls) for axis, dim in enumerate(dims)]
    tensor = TensorInfo(element_type, shape)
    return OptionalInfo(tensor) if isinstance(declared, OptionalInfo) else tensor


def _inferred(value: Any) -> TypeInfo | None:
    try:
        return infer(value)
    except OnnxBindError:
        return None


def _observed_dim(declared: Dim, found: list[int], calls: list[Sizes]) -> Dim:
    fitted = formula(found, calls, list(calls[0]))
    is_own_name = isinstance(declared, str) and declared not in calls[0] and not parse_expression(declared)
    if is_anonymous(declared) or is_own_name:
        # A size that never changed may still depend on the values, so no number is declared for it.
        return fitted if isinstance(fitted, str) else declared
    for size, sizes in zip(found, calls, strict=True):
        stated = size_of(declared, sizes)
        if stated is not None and not size - 1 < stated < size + 1:  # A fraction matches both neighbours.
            return fitted
    return declared
