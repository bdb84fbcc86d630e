"""What a caller of the trusted model would miss in the tested one, by the rules of `diff`."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from onnxbind.typeinfo import (
    Constraints,
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    is_anonymous,
    stated_in,
)

# Calls go by name, and the outputs' shapes are compared as they come.
_HARMLESS = ("inputs-reordered", "outputs-reordered", "output-type-dropped", "columns-dropped")
_HALVES = (ElementType.FLOAT16, ElementType.BFLOAT16)


def losses(a: Signature, b: Signature, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> list[str]:
    """A line for each. `inputs` and `outputs` give B's name for each of A's that has one."""
    our_inputs = {}
    their_inputs = {name: _in_single(info) for name, info in b.inputs.items() if name not in a.overridable}
    for name, info in a.inputs.items():
        partner = inputs.get(name, name)
        our_inputs[partner] = _in_single(info)
        if partner in their_inputs:
            their_inputs[partner] = _with_our_names(their_inputs[partner], info)
    our_outputs = {
        outputs.get(name, name): _in_single(info, keeps_shape=False) for name, info in a.outputs.items()
    }
    their_outputs = {name: _in_single(info, keeps_shape=False) for name, info in b.outputs.items()}
    ours = Signature(our_inputs, our_outputs, constraints=_comparable(a, b, {**inputs, **outputs}))
    theirs = Signature(
        their_inputs,
        their_outputs,
        constraints=attrs.evolve(b.constraints, derived=False, derived_categories=False),
    )
    changes = theirs.diff(ours)
    return [change.message for change in changes if change.breaking and change.rule not in _HARMLESS]


def retyped_outputs(
    ours: Mapping[str, Any], theirs: Mapping[str, Any], outputs: Mapping[str, str]
) -> list[str]:
    """A line for each tensor that A gives in another element type than B, whatever is declared."""
    found = []
    for name, partner in outputs.items():
        if isinstance(ours[name], np.ndarray) and isinstance(theirs[partner], np.ndarray):
            actual = TensorInfo(ElementType.from_dtype(ours[name].dtype))
            expected = TensorInfo(ElementType.from_dtype(theirs[partner].dtype))
            if _in_single(actual) != _in_single(expected):
                types = f"{expected.element_type}, and now comes as {actual.element_type}"
                found.append(f"output {partner!r} came as {types}")
    return found


def _in_single(info: TypeInfo | None, *, keeps_shape: bool = True) -> Any:
    """The type with float32 in the place of half precision, as a copy in half precision is allowed."""
    match info:
        case TensorInfo(element_type, shape):
            single = ElementType.FLOAT if element_type in _HALVES else element_type
            return TensorInfo(single, shape if keeps_shape else None)
        case SequenceInfo(element) | OptionalInfo(element):
            return type(info)(_in_single(element, keeps_shape=False))
        case MapInfo(key_type, value):
            return MapInfo(key_type, _in_single(value, keeps_shape=False))
    return info


def _with_our_names(theirs: TypeInfo | None, ours: TypeInfo | None) -> TypeInfo | None:
    """B says nothing of an axis that it leaves unnamed, so a name that A gives it ties nothing anew."""
    if not (isinstance(theirs, TensorInfo) and isinstance(ours, TensorInfo)):
        return theirs
    if theirs.shape is None or ours.shape is None or len(theirs.shape) != len(ours.shape):
        return theirs
    pairs = zip(theirs.shape, ours.shape, strict=True)
    shape = [our_dim if is_anonymous(dim) and isinstance(our_dim, str) else dim for dim, our_dim in pairs]
    return TensorInfo(theirs.element_type, shape)


def _comparable(a: Signature, b: Signature, names: Mapping[str, str]) -> Constraints:
    """A's constraints under B's names. What only A's graph proves may be hidden in B's, and is left out."""
    stated = stated_in(a.metadata.properties)
    sections: dict[str, Any] = {}
    for section in ("ranges", "columns", "labels", "categories", "column_categories", "keys", "multiples"):
        sections[section] = {
            names.get(name, name): item
            for name, item in getattr(a.constraints, section).items()
            if name in getattr(stated, section) or names.get(name, name) in getattr(b.constraints, section)
        }
    lenient = {names.get(name, name) for name in a.constraints.lenient}
    return Constraints(**sections, lenient=lenient & sections["categories"].keys())
