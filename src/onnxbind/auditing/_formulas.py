"""Sizes that follow from others, fitted to the calls that worked."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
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
from onnxbind.workers._sizes import Sizes
from onnxbind.workers._trials import Trial

_MOST_PAIRED = 12


def formula(found: Sequence[int], calls: Sequence[Sizes], names: Sequence[str]) -> int | str | None:
    """A number, one of `names` or simple arithmetic on them, that gives `found` in each of `calls`."""
    if len(set(found)) == 1:
        return found[0]
    changing = [name for name in names if len({sizes[name] for sizes in calls}) > 1]
    for text, values in _candidates(found, calls, changing):
        if values == list(found):
            return text
    return None


def _candidates(
    found: Sequence[int], calls: Sequence[Sizes], names: list[str]
) -> Iterator[tuple[str, list[int]]]:
    columns = {name: [sizes[name] for sizes in calls] for name in names}
    yield from columns.items()
    for first, second in combinations([name for name in names if name.isidentifier()][:_MOST_PAIRED], 2):
        pairs = list(zip(columns[first], columns[second], strict=True))
        yield f"{first} + {second}", [a + b for a, b in pairs]
        yield f"{first}*{second}", [a * b for a, b in pairs]
    for name, column in columns.items():
        if name.isidentifier():
            factor, offset = max(found) // max(column), found[0] - column[0]
            yield f"{factor}*{name}", [factor * size for size in column]
            yield f"{name} {'-' if offset < 0 else '+'} {abs(offset)}", [size + offset for size in column]


def observed_type(name: str, declared: TypeInfo | None, trials: Sequence[Trial]) -> TypeInfo | None:
    """An output's type as the calls show it. What is declared stays where they do not contradict it."""
    values = [trial.reply.outputs[name] for trial in trials]
    info = without_optional(declared)
    if not values or not all(hasattr(value, "dtype") for value in values):
        return declared or _inferred(values)
    element_type = without_optional(infer(values[0])).element_type  # type: ignore[union-attr]
    shapes = [value.shape for value in values]
    if len(set(map(len, shapes))) > 1:
        return TensorInfo(element_type)
    dims = getattr(info, "shape", None)
    if dims is None or len(dims) != len(shapes[0]):
        dims = (None,) * len(shapes[0])
    calls = [trial.sizes for trial in trials]
    shape = [_dim(dim, [each[axis] for each in shapes], calls) for axis, dim in enumerate(dims)]
    tensor = TensorInfo(element_type, shape)
    return tensor if declared is info else OptionalInfo(tensor)


def _inferred(values: Sequence[Any]) -> TypeInfo | None:
    try:
        return infer(values[0]) if values else None
    except OnnxBindError:
        return None


def _dim(declared: Dim, found: list[int], calls: list[Sizes]) -> Dim:
    fitted = formula(found, calls, list(calls[0]))
    expression = parse_expression(declared) if isinstance(declared, str) else None
    if is_anonymous(declared) or (isinstance(declared, str) and declared not in calls[0] and not expression):
        return fitted if isinstance(fitted, str) else declared
    for size, sizes in zip(found, calls, strict=True):
        stated = expression.evaluate(sizes) if expression else sizes.get(str(declared), declared)
        if isinstance(stated, int | Fraction) and not size - 1 < stated < size + 1:
            return fitted
    return declared
