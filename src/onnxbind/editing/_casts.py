"""Whether the element type that an input or output is cast to holds its values.

The rule is that of `coerce`: a float may be rounded to a coarser float, and any other value must not change.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import (
    GraphIndex,
    Moving,
    attribute,
    declared_dims,
    inferred_declarations,
    is_op,
    sorted_nodes,
)
from onnxbind.typeinfo import Constraints, ElementType, Range, Signature, TensorInfo, float_facts
from onnxbind.values import coerce

_UNKNOWN_SIZE = 1 << 24  # An axis that nothing bounds needs an int32 or a float.
_MOVED_OPERANDS = {
    **dict.fromkeys((*Moving.KEEP_ELEMENTS, *Moving.REPEATS, *Moving.SELECTS, "Pad", "Clip"), slice(1)),
    **dict.fromkeys(("Concat", "Add", "Sub", "Min", "Max"), slice(None)),
    "Where": slice(1, None),
}


def known_values(original: ModelProto, old_name: str, stated: Constraints, name: str) -> list[Any]:
    """The extremes of a tensor that its graph and constraints tell, such as the last id of a vocabulary.

    `stated` has the constraints of the edited model, in which the tensor is called `name`.
    """
    signature = Signature.from_model(original, derive=True)
    proven = signature.constraints
    if old_name in signature.outputs:
        info = signature.outputs[old_name]
        holds_labels = isinstance(info, TensorInfo) and not info.element_type.is_floating
        labels = proven.labels.get(old_name, ()) if holds_labels else ()
        return [*labels, *_last_two(_searched_size(original, old_name, proven.ranges | stated.ranges))]
    if name in stated.categories:
        return list(stated.categories[name])
    low, high = stated.ranges.get(name, (None, None))
    if old_name in proven.categories and (low, high) == (None, None):
        return list(proven.categories[old_name])
    if high is None:  # A table's lowest index counts from its end, and no tokenizer gives that.
        _, high = proven.ranges.get(old_name, (None, _table_rows(original.graph, old_name) - 1))
    return [low or 0, *(_last_two(high + 1) if isinstance(high, int) else filter(None, [high]))]


def known_misfit(name: str, values: Iterable[Any], old: ElementType, new: ElementType) -> Problem | None:
    kind = float if old.is_floating else int
    numbers = np.array([kind(value) for value in values if not isinstance(value, str)])
    return _misfit(name, numbers, new) if numbers.size else None


def seen_misfit(name: str, values: Sequence[Any], new: ElementType) -> Problem | None:
    """`values` are those that an output had before its cast."""
    numbers = np.concatenate([np.ravel(value) for value in values])
    if ElementType.from_dtype(numbers.dtype) is ElementType.STRING:
        return None
    sizes = np.abs(numbers.astype(np.float64))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    if new.is_floating and 0 < largest < float_facts(new).tiny:
        return _problem(name, new, f"even the largest, {largest:.3g}, is too small to keep its digits")
    return _misfit(name, numbers, new)


def cast(value: Any, element_type: ElementType) -> Any:
    with np.errstate(all="ignore"):
        return value.astype(element_type.dtype, copy=False)


def _last_two(count: int) -> range:
    """A float type may hold the last number, and skip the one before."""
    return range(count)[-2:]


def _searched_size(model: ModelProto, name: str, ranges: Mapping[str, Range]) -> int:
    """That of the axis in which an ArgMax or a TopK finds `name`, or else 0. Few calls reach its end."""
    index = GraphIndex(model.graph)
    source = index.before(name, *Moving.KEEP_ELEMENTS)
    node = index.producer(source)
    if node is None or not is_op(node, "ArgMax", "ArgMin", "TopK") or source != node.output[-1]:
        return 0
    searched = inferred_declarations(model).get(node.input[0])
    dims = list(declared_dims(searched.type)) if searched else []
    if not dims:
        return _UNKNOWN_SIZE
    dim = dims[attribute(node, "axis", -1 if is_op(node, "TopK") else 0)]
    _, highest = ranges.get(dim.dim_param, (None, None))
    return int(dim.dim_value or highest or _UNKNOWN_SIZE)


def _table_rows(graph: GraphProto, name: str) -> int:
    """Of the largest table that the elements of an input index, also after a shift or a choice among them."""
    index = GraphIndex(graph)
    reached = {name}
    rows = 0
    for node in sorted_nodes(graph):
        if is_op(node, "Gather") and node.input[1] in reached:
            table = index.stored(index.before(node.input[0], *Moving.KEEP_SHAPE, *Moving.QUANTIZERS))
            rows = max(rows, table.dims[attribute(node, "axis", 0)] if table else 0)
        moved = node.input[_MOVED_OPERANDS.get(node.op_type, slice(0))]
        if not reached.isdisjoint(moved):
            reached.update(node.output)
    return rows


def _misfit(name: str, numbers: Any, new: ElementType) -> Problem | None:
    if new is ElementType.STRING:
        return None
    try:
        coerce(numbers, TensorInfo(new))
    except ValidationError as error:
        _, _, cause = error.problems[0].note.rpartition("], ")  # A place among all calls means nothing.
        return _problem(name, new, cause)
    return None


def _problem(name: str, new: ElementType, cause: str) -> Problem:
    return Problem(name, "a type that holds its values", str(new), cause)
