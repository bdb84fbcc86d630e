"""The constraints of an edited model: the old ones follow their subjects, and all must fit the new types."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from onnxbind._util import listed, suggestion
from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.typeinfo import (
    Choices,
    Constraints,
    Dim,
    ElementType,
    Range,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    is_anonymous,
    without_optional,
)
from onnxbind.values import dimension_names, held_choices, held_range, innermost, range_text, size_rule

_WHOLE = re.compile(r"[-+]?[0-9]{1,40}")


def restated(
    before: Signature,
    after: Signature,
    asked: Constraints,
    new_names: Mapping[str, str],
    new_dims: Mapping[str, str],
) -> Constraints:
    """`asked`, and those constraints of `before` whose subjects `after` still has.

    The constraints of `after` are those that its graph proves.
    """
    inputs = after.inputs | after.overridable
    dims = dimension_names(inputs.values())
    subjects: dict[str, tuple[Collection[str], Mapping[str, str]]] = {
        "ranges": ([*inputs, *dims], {**new_dims, **new_names}),
        "columns": (inputs, new_names),
        "labels": (after.outputs, new_names),
        "categories": (inputs, new_names),
        "column_categories": (inputs, new_names),
        "keys": (inputs, new_names),
        "multiples": (dims, new_dims),
    }
    carried = _carried(before, after, new_names, new_dims)
    sections: dict[str, Any] = {}
    problems = []
    for section, (known, renamed) in subjects.items():
        sections[section] = {name: item for name, item in carried[section].items() if name in known}
        for name, item in getattr(asked, section).items():
            name = name if name in known else renamed.get(name, name)
            sections[section][name] = item
            if name not in known:
                problems.append(
                    Problem(section, f"one of {listed(known)}", repr(name), suggestion(name, known))
                )
    if problems:
        raise ValidationError(problems)
    categories = {
        name: _as_declared(items, inputs[name]) for name, items in sections.pop("categories").items()
    }
    made_strict = {name if name in inputs else new_names[name] for name in asked.categories}
    lenient = {new_names.get(name, name) for name in before.constraints.lenient} - made_strict
    constraints = Constraints(**sections, categories=categories, lenient=lenient & categories.keys())
    problems = [
        *_fixed_misfits(before, after, new_names),
        *_value_misfits(constraints, inputs),
        *_graph_misfits(constraints, after.constraints),
        *_label_misfits(constraints, after),
        *_size_misfits(constraints, inputs),
        *_list_misfits(constraints, after),
    ]
    if problems:
        raise ValidationError(problems)
    return constraints


def _carried(
    before: Signature, after: Signature, new_names: Mapping[str, str], new_dims: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """The old constraints under their new names. Where two dimensions become one, it gets those of both."""
    old = before.constraints
    inputs = before.inputs | before.overridable
    carried = {
        section: {new_names.get(name, name): item for name, item in getattr(old, section).items()}
        for section in ("columns", "labels", "categories", "column_categories", "keys")
    }
    ranges = {new_names.get(name, name): ends for name, ends in old.ranges.items() if name in inputs}
    multiples: dict[str, int] = {}
    axes = dict.fromkeys(_axes(before, after, new_names))
    on_axes = {dim for dim, _ in axes}
    in_arithmetic = [name for name in dimension_names(inputs.values()) if name not in on_axes]
    new_inputs = after.inputs | after.overridable
    for dim, successor in (*axes, *((name, new_dims.get(name, name)) for name in in_arithmetic)):
        if not isinstance(dim, str) or not isinstance(successor, str) or is_anonymous(successor):
            continue
        if dim in old.ranges and dim not in inputs:
            if successor in new_inputs:
                note = f"the range of {dim!r} would be taken for that of the input's elements"
                raise ValidationError(
                    Problem(successor, "a dimension and an input with two names", "one", note)
                )
            ranges[successor] = _overlap(old.ranges[dim], ranges.get(successor), successor)
        if dim in old.multiples:
            multiples[successor] = math.lcm(old.multiples[dim], multiples.get(successor, 1))
    return carried | {"ranges": ranges, "multiples": multiples}


def _axes(before: Signature, after: Signature, new_names: Mapping[str, str]) -> Iterator[tuple[Dim, Dim]]:
    """What each axis of an input was, and what it is now."""
    inputs = after.inputs | after.overridable
    for name, info in (before.inputs | before.overridable).items():
        old = innermost(info)
        new = innermost(inputs.get(new_names.get(name, name)))
        if old is not None and new is not None:
            yield from zip(old.shape or (), new.shape or (), strict=False)


def _overlap(one: Range, other: Range | None, dim: str) -> Range:
    pair = (one, other or one)
    low = max((low for low, _ in pair if low is not None), default=None)
    high = min((high for _, high in pair if high is not None), default=None)
    if low is not None and high is not None and low > high:
        raise ValidationError(Problem(dim, "dimensions whose ranges overlap", f"{one} and {other}"))
    return low, high


def _as_declared(categories: Choices, info: TypeInfo | None) -> Choices:
    """Texts for an input of strings, and numbers for any other, where they can be read as numbers."""
    tensor = innermost(info)
    if tensor is None:
        return categories
    if tensor.element_type is ElementType.STRING:
        return tuple(map(str, categories))
    return tuple(int(item) if _WHOLE.fullmatch(str(item).strip()) else item for item in categories)


def _value_misfits(constraints: Constraints, inputs: Mapping[str, TypeInfo | None]) -> Iterator[Problem]:
    for name, info in inputs.items():
        tensor = innermost(info)
        if tensor is None:
            continue
        element_type = tensor.element_type
        limits = constraints.ranges.get(name)
        if limits is not None:
            if element_type is ElementType.STRING or element_type.is_complex:
                yield Problem(name, "real numbers, to have a range", str(info))
                continue
            try:
                held_range(limits, element_type)
            except FormatError as error:
                yield Problem(name, "a range that holds some value", "none", str(error))
                continue
        categories = constraints.categories.get(name, ())
        held = set(held_choices(categories, element_type))
        misfits = [item for item in categories if item not in held]
        if misfits:
            kind = "texts" if element_type is ElementType.STRING else "whole numbers"
            yield Problem(name, f"categories that are {kind} and that {element_type} holds", listed(misfits))
        elif categories and not held_choices(categories, element_type, limits):
            yield Problem(name, "a category within its range", listed(categories))


def _graph_misfits(constraints: Constraints, proven: Constraints) -> Iterator[Problem]:
    """Stated categories hide the derived ones, so they must not promise what the model fails on."""
    for name, known in proven.categories.items():
        taken = set(known)
        refused = [item for item in constraints.categories.get(name, ()) if item not in taken]
        if refused and name not in proven.lenient:
            yield Problem(name, f"categories that the model takes ({listed(known)})", listed(refused))
    for name, stated in constraints.categories.items():
        allowed = set(stated)
        for column, entry in proven.column_categories.get(name, {}).items():
            if not entry["lenient"] and allowed.isdisjoint(entry["categories"]):
                expected = f"a category that column {column} takes ({listed(entry['categories'])})"
                yield Problem(name, expected, listed(stated))


def _label_misfits(constraints: Constraints, signature: Signature) -> Iterator[Problem]:
    """Stated labels hide the graph's own. They may name its classes anew, but a map keeps its keys."""
    for name, stated in constraints.labels.items():
        proven = signature.constraints.labels.get(name, stated)
        old = list(map(str, proven))
        new = list(map(str, stated))
        is_moved = any(label in old and label != own for label, own in zip(new, old, strict=False))
        if old != new and not isinstance(without_optional(signature.outputs[name]), TensorInfo):
            note = "no_zipmap gives a matrix, whose classes can have any names"
            yield Problem(name, f"the keys of its maps ({listed(proven)})", listed(stated), note)
        elif len(old) != len(new) or (is_moved and isinstance(proven[0], type(stated[0]))):
            yield Problem(
                name, f"labels for the model's classes, in order ({listed(proven)})", listed(stated)
            )


def _size_misfits(constraints: Constraints, inputs: Mapping[str, TypeInfo | None]) -> Iterator[Problem]:
    for dim in dimension_names(inputs.values()):
        try:
            size_rule(dim, constraints, inputs).nearest(0)
        except FormatError as error:
            yield Problem(dim, "a range that holds some value", "none", str(error))


def _fixed_misfits(before: Signature, after: Signature, new_names: Mapping[str, str]) -> Iterator[Problem]:
    """A dimension that gets a fixed size loses its constraints, so this is the last time to check them."""
    for dim, successor in dict.fromkeys(_axes(before, after, new_names)):
        rule = size_rule(dim, before.constraints, before.inputs)
        size = fixed_size(successor)
        if size is not None and size % rule.step:
            yield Problem(str(dim), f"a size that is a multiple of {rule.step}", str(size))
        elif size is not None and not rule.allows(size):
            yield Problem(str(dim), f"a size in its stated range, {range_text(rule.limits)}", str(size))


def _list_misfits(constraints: Constraints, signature: Signature) -> Iterator[Problem]:
    inputs = signature.inputs | signature.overridable
    for name, titles in constraints.columns.items():
        info = without_optional(inputs[name])
        shape: Any = getattr(info, "shape", ())
        if shape is not None and (len(shape) != 2 or fixed_size(shape[1]) not in (None, len(titles))):
            yield Problem(name, f"a matrix of {len(titles)} columns", str(info))
    for name, classes in constraints.labels.items():
        info = without_optional(signature.outputs[name])
        if isinstance(info, TensorInfo) and not _can_score(info, len(classes)):
            yield Problem(name, f"scores for {len(classes)} classes", str(info))


def _can_score(info: TensorInfo, classes: int) -> bool:
    if not info.element_type.is_floating or not info.shape:
        return True  # It holds the labels themselves.
    sizes = set(map(fixed_size, info.shape[1:] or info.shape))
    is_one_score_of_two = sizes == {1} and classes == 2
    return None in sizes or classes in sizes or is_one_score_of_two
