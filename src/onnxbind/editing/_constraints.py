"""Stating constraints in a model's metadata."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from onnx import ModelProto

from onnxbind._util import listed, suggestion
from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.graphs import state_constraints
from onnxbind.typeinfo import (
    Constraints,
    ElementType,
    Signature,
    TensorInfo,
    fixed_size,
    without_optional,
)
from onnxbind.values import dimension_names, held_range


def restate(model: ModelProto, old: Constraints, asked: Constraints, new_names: Mapping[str, str]) -> None:
    """State `asked`, and those of `old` whose subjects are still there."""
    signature = Signature.from_model(model)
    inputs = signature.inputs | signature.overridable
    subjects: dict[str, Collection[str]] = {
        "ranges": [*inputs, *dimension_names(inputs.values())],
        "columns": inputs,
        "labels": signature.outputs,
    }
    sections: dict[str, Any] = {}
    problems = []
    for section, known in subjects.items():
        kept = {new_names.get(name, name): item for name, item in getattr(old, section).items()}
        sections[section] = {name: item for name, item in kept.items() if name in known}
        for name, item in getattr(asked, section).items():
            name = name if name in known else new_names.get(name, name)
            sections[section][name] = item
            if name not in known:
                problems.append(
                    Problem(section, f"one of {listed(known)}", repr(name), suggestion(name, known))
                )
    constraints = Constraints(**sections)
    problems = problems or list(_misfits(constraints, signature))
    if problems:
        raise ValidationError(problems)
    state_constraints(model, constraints)


def _misfits(constraints: Constraints, signature: Signature) -> Iterator[Problem]:
    inputs = signature.inputs | signature.overridable
    for name, limits in constraints.ranges.items():
        info = without_optional(inputs[name]) if name in inputs else TensorInfo(ElementType.UINT64)
        if isinstance(info, TensorInfo):
            if info.element_type is ElementType.STRING or info.element_type.is_complex:
                yield Problem(name, "real numbers, to have a range", str(info))
                continue
            try:
                held_range(limits, info.element_type)
            except FormatError as error:
                yield Problem(name, "a range that holds some value", "none", str(error))
    for name, titles in constraints.columns.items():
        info = without_optional(inputs[name])
        shape: Any = getattr(info, "shape", ())
        if shape is not None and (len(shape) != 2 or fixed_size(shape[1]) not in (None, len(titles))):
            yield Problem(name, f"a matrix of {len(titles)} columns", str(info))
    for name, classes in constraints.labels.items():
        info = without_optional(signature.outputs[name])
        if isinstance(info, TensorInfo) and info.element_type.is_floating and info.shape:
            sizes = set(map(fixed_size, info.shape[1:] or info.shape))
            if sizes.isdisjoint((None, len(classes))) and (sizes, len(classes)) != ({1}, 2):
                yield Problem(name, f"scores for {len(classes)} classes", str(info))
