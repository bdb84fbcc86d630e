"""Whether the element type that an input or output is cast to holds its values.

The rule is that of `coerce`: a float may be rounded to a coarser float, and any other value must stay as it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from onnx import ModelProto

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import GraphIndex, Moving, attribute, declared_dims, inferred_declarations, is_op
from onnxbind.typeinfo import Constraints, ElementType, Signature, TensorInfo, TypeInfo, without_optional
from onnxbind.values import coerce


def casts_between(
    old: Mapping[str, TypeInfo | None], new: Mapping[str, TypeInfo | None]
) -> dict[str, ElementType]:
    """The new element type of each tensor that has another in `old`."""
    return {
        name: info.element_type
        for name, info in new.items()
        if isinstance(info, TensorInfo)
        and isinstance(was := old[name], TensorInfo)
        and was.element_type is not info.element_type
    }


def known_misfits(
    uncast: ModelProto, casts: Mapping[str, ElementType], stated: Constraints
) -> Iterator[Problem]:
    """What the graph and its constraints tell of the values, such as that there are 30,522 tokens."""
    signature = Signature.from_model(uncast, derive=True)
    proven = signature.constraints
    for name, element_type in casts.items():
        old = without_optional({**signature.inputs, **signature.outputs}[name])
        if not isinstance(old, TensorInfo) or old.element_type is ElementType.STRING:
            continue
        numbers = list(stated.categories.get(name) or proven.categories.get(name, ()))
        if name in stated.ranges:
            numbers = [end for end in stated.ranges[name] if end is not None]
        if name in signature.inputs and name not in stated.categories:
            numbers += _open_ends(
                stated.ranges.get(name, (None, None)), proven.ranges.get(name, (None, None))
            )
        elif not old.element_type.is_floating:
            numbers += [*proven.labels.get(name, ()), *_last_index(uncast, name)]
        whole = [number for number in numbers if isinstance(number, int)]
        if (
            whole and not old.element_type.is_floating
        ):  # A float type may hold the last and skip the one before.
            numbers.append(max(max(whole) - 1, min(whole)))
        for number in numbers:
            if not isinstance(number, str) and (cause := _misfit(np.array(number), element_type)):
                yield _problem(name, element_type, cause)
                break


def seen_misfits(name: str, values: Sequence[Any], element_type: ElementType) -> Iterator[Problem]:
    """`values` are those that an output had before its cast."""
    numbers = np.concatenate([np.ravel(value) for value in values])
    if ElementType.STRING in (element_type, ElementType.from_dtype(numbers.dtype)):
        return
    if cause := _misfit(numbers, element_type) or _underflow(numbers, element_type):
        yield _problem(name, element_type, cause)


def cast(value: Any, info: TypeInfo | None) -> Any:
    tensor = without_optional(info)
    if not (isinstance(tensor, TensorInfo) and isinstance(value, np.ndarray)):
        return value
    with np.errstate(all="ignore"):
        return value.astype(tensor.element_type.dtype, copy=False)


def _open_ends(stated: tuple[Any, Any], proven: tuple[Any, Any]) -> list[Any]:
    """A table also takes indices from its end, which no tokenizer gives."""
    low, high = (other if own is None else None for own, other in zip(stated, proven, strict=True))
    return [end for end in (low and max(low, 0), high) if end is not None]


def _last_index(model: ModelProto, name: str) -> Iterator[int]:
    """Of the axis that an ArgMax or a TopK searches, if that gives `name`. Calls seldom reach it."""
    index = GraphIndex(model.graph)
    source = index.before(name, *Moving.KEEP_ELEMENTS)
    node = index.producer(source)
    if node is None or not is_op(node, "ArgMax", "ArgMin", "TopK") or source != node.output[-1]:
        return
    searched = inferred_declarations(model).get(node.input[0])
    dims = list(declared_dims(searched.type)) if searched else []
    axis = attribute(node, "axis", -1 if is_op(node, "TopK") else 0)
    if -len(dims) <= axis < len(dims) and dims[axis].dim_value:
        yield from (0, dims[axis].dim_value - 1)


def _misfit(numbers: Any, element_type: ElementType) -> str:
    if element_type is ElementType.STRING:
        return ""
    try:
        coerce(numbers, TensorInfo(element_type))
    except ValidationError as error:
        return error.problems[0].note.rpartition("], ")[2]
    return ""


def _underflow(numbers: Any, element_type: ElementType) -> str:
    if not element_type.is_floating:
        return ""
    sizes = np.abs(numbers.astype(np.float64))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    smallest_whole = float(ml_dtypes.finfo(element_type.dtype).tiny)  # type: ignore[no-untyped-call]
    return (
        f"even the largest, {largest:.3g}, is too small to keep its digits"
        if 0 < largest < smallest_whole
        else ""
    )


def _problem(name: str, element_type: ElementType, cause: str) -> Problem:
    return Problem(name, "a type that holds its values", str(element_type), cause)
