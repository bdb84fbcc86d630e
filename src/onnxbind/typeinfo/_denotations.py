"""The denotations of a type, such as `IMAGE`, and of its axes, such as `DATA_CHANNEL`.

A type's text leaves them out, so a signature's JSON has them beside it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from onnxbind.errors import FormatError
from onnxbind.typeinfo._types import MapInfo, OptionalInfo, SparseTensorInfo, TensorInfo, TypeInfo, levels


class DenotedPlace(NamedTuple):
    """What has a denotation. `steps` has a `[*]` for each step into a sequence or map."""

    steps: str
    axis: int | None


def denotations_of(info: TypeInfo | None) -> dict[DenotedPlace, str]:
    """An optional and its element are one place, as a caller gives one value for both."""
    found = {}
    steps = ""
    for level in levels(info):
        if level.denotation:
            found[DenotedPlace(steps, None)] = level.denotation
        if isinstance(level, TensorInfo | SparseTensorInfo):
            found |= {
                DenotedPlace(steps, axis): text for axis, text in enumerate(level.dim_denotations) if text
            }
        if not isinstance(level, OptionalInfo):
            steps += "[*]"
    return found


def denotations_to_json(info: TypeInfo | None) -> dict[str, list[str]]:
    """`denotations` has a text for each level of the type, and `dim_denotations` one for each axis."""
    data: dict[str, list[str]] = {"denotations": [], "dim_denotations": []}
    for level in levels(info):
        data["denotations"].append(level.denotation)
        if isinstance(level, TensorInfo | SparseTensorInfo):
            data["dim_denotations"] += level.dim_denotations
    return {key: texts for key, texts in data.items() if any(texts)}


def with_denotations(info: TypeInfo, data: Mapping[str, Any]) -> TypeInfo:
    """The inverse of `denotations_to_json`."""
    return _denoted(info, _texts(data, "denotations"), _texts(data, "dim_denotations"))


def _texts(data: Mapping[str, Any], key: str) -> list[str]:
    texts = data.get(key, [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise FormatError(f"{key!r} must be a list of strings")
    return texts


def _denoted(info: TypeInfo, of_levels: list[str], of_axes: list[str]) -> TypeInfo:
    changes: dict[str, Any] = {"denotation": of_levels[0] if of_levels else ""}
    if isinstance(info, TensorInfo | SparseTensorInfo):
        changes["dim_denotations"] = tuple(of_axes)
    for inner in levels(info)[1:2]:
        field = "value" if isinstance(info, MapInfo) else "element"
        changes[field] = _denoted(inner, of_levels[1:], of_axes)
    return attrs.evolve(info, **changes)
