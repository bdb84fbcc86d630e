"""The plain tensors that stand for a sequence, a map or an optional, and the record of them in a model.

docs/tensors-only.md describes both. `graphs.lower_containers` writes the record, and `pack_inputs` and
`unpack_outputs` follow it.
"""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import attrs

from onnxbind._util import listed, naming, parse_json
from onnxbind.errors import FormatError, ValidationError
from onnxbind.typeinfo import (
    METADATA_KEY,
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    TensorInfo,
    TypeInfo,
    levels,
)
from onnxbind.values._coerce import Array
from onnxbind.values._json import from_json, to_json
from onnxbind.values._validate import FeedChecker

RECORD_KEY = "onnxbind.containers"
_FORMAT = 1


def is_container(info: TypeInfo | None) -> bool:
    return isinstance(info, SequenceInfo | MapInfo | OptionalInfo)


def tensor_types(info: TypeInfo | None, count: str | None = None) -> dict[str, TensorInfo]:
    """The tensors that stand for a container, by role. There are none if it is nested too deeply.

    `count` names the dimension that counts a map's entries, or an optional's items.
    """
    match info:
        case SequenceInfo(TensorInfo(element)):
            shapes = TensorInfo(ElementType.INT64, [None, None])
            return {"values": TensorInfo(element, [None]), "shapes": shapes}
        case MapInfo(key, TensorInfo(element)):
            return {"keys": TensorInfo(key, [count]), "values": TensorInfo(element, [count])}
        case SequenceInfo(MapInfo(_, TensorInfo()) as item):
            return tensor_types(item, count) | {"counts": TensorInfo(ElementType.INT64, [None])}
        case OptionalInfo(TensorInfo(element, shape)) if shape is not None:
            return {"item": TensorInfo(element, [count, *shape])}
        case OptionalInfo(TensorInfo() as item):  # Its rank is unknown, so it travels as a sequence.
            return tensor_types(OptionalInfo(SequenceInfo(item)))
        case OptionalInfo(SequenceInfo(TensorInfo()) | MapInfo(_, TensorInfo()) as item):
            return tensor_types(item, count) | {"present": TensorInfo(ElementType.BOOL, [1])}
    return {}


@attrs.frozen(eq=False)
class TensorForm:
    """A container, and the names of its tensors by role. A ZipMap's only role is `matrix`, with `keys`."""

    info: TypeInfo
    tensors: dict[str, str]
    keys: Array | None = None

    def types(self, count: str | None = None) -> dict[str, TensorInfo]:
        if self.keys is None:
            return tensor_types(self.info, count)
        return {"matrix": TensorInfo(ElementType.FLOAT, [None, len(self.keys)])}


@attrs.frozen(eq=False, slots=False)
class LoweredBoundary:
    """The signature that a model had, and the form of each container in it."""

    original: Signature
    inputs: dict[str, TensorForm]
    outputs: dict[str, TensorForm]

    @cached_property
    def checker(self) -> FeedChecker:
        return FeedChecker(self.original, dims="warn")

    def to_text(self) -> str:
        data: dict[str, Any] = self.original.to_json() | {"format": _FORMAT}
        del data["metadata"]
        for section, forms in (("inputs", self.inputs), ("outputs", self.outputs)):
            for entry in data[section]:
                form = forms.get(entry["name"])
                if form is not None:
                    entry["tensors"] = form.tensors
                if form is not None and form.keys is not None:
                    entry["keys"] = to_json(form.keys)
        return json.dumps(data)


def recorded_in(properties: Mapping[str, str]) -> LoweredBoundary | None:
    """The record in a model's metadata. Raises `FormatError` if it is damaged."""
    if RECORD_KEY not in properties:
        return None
    with naming(f"the metadata entry {RECORD_KEY!r}"):
        return _parsed(properties[RECORD_KEY])


def record_of(signature: Signature) -> LoweredBoundary | None:
    """The record of a lowered model. Raises `FormatError` if it is damaged, or does not fit the model."""
    record = recorded_in(signature.metadata.properties)
    if record is None:
        return None
    with naming(f"the metadata entry {RECORD_KEY!r}"):
        _require_fit(record.original.inputs, record.inputs, signature.inputs, "inputs")
        _require_fit(record.original.outputs, record.outputs, signature.outputs, "outputs")
    return record


def original_signature(signature: Signature) -> Signature | None:
    """The signature that a lowered model had, with its stated constraints. Any other model has none."""
    record = record_of(signature)
    if record is None:
        return None
    properties = dict(signature.metadata.properties)
    del properties[RECORD_KEY]
    properties.pop(METADATA_KEY, None)
    if record.original.constraints:
        properties[METADATA_KEY] = json.dumps(record.original.constraints.to_json())
    return attrs.evolve(record.original, metadata=attrs.evolve(signature.metadata, properties=properties))


@lru_cache(maxsize=32)
def _parsed(text: str) -> LoweredBoundary:
    data = parse_json(text)
    if isinstance(data, dict) and data.get("format", _FORMAT) != _FORMAT:
        raise FormatError(f"it has format {data['format']!r}; this onnxbind reads format {_FORMAT}")
    original = Signature.from_json(data)
    inputs = _forms(data["inputs"], original.inputs)
    if any(form.keys is not None for form in inputs.values()):
        raise FormatError("only an output can have 'keys'")
    return LoweredBoundary(original, inputs, _forms(data["outputs"], original.outputs))


def _forms(entries: list[dict[str, Any]], types: Mapping[str, TypeInfo | None]) -> dict[str, TensorForm]:
    forms = {}
    for entry, (name, info) in zip(entries, types.items(), strict=True):
        if info is not None and is_container(info):
            with naming(f"{name!r} of type {info}"):
                forms[name] = _form(entry, info)
    return forms


def _form(entry: dict[str, Any], info: TypeInfo) -> TensorForm:
    keys = None
    match levels(info):
        case [SequenceInfo(), MapInfo(key_type), TensorInfo()] if isinstance(entry.get("keys"), list):
            try:
                keys = from_json(entry["keys"], TensorInfo(key_type))
            except ValidationError as error:
                raise FormatError(f"its 'keys': {error}") from None
            if keys.ndim != 1:
                raise FormatError("its 'keys' must be a flat list")
    form = TensorForm(info, entry.get("tensors", {}), keys)
    roles = form.types().keys()
    if not roles:
        raise FormatError("this type has no form as tensors")
    is_whole = isinstance(form.tensors, dict) and form.tensors.keys() == roles
    if not is_whole or not all(isinstance(name, str) for name in form.tensors.values()):
        raise FormatError(f"its 'tensors' must have a name for each of {listed(roles)}")
    return form


def _require_fit(
    original: Mapping[str, TypeInfo | None],
    forms: Mapping[str, TensorForm],
    actual: Mapping[str, TypeInfo | None],
    section: str,
) -> None:
    """A tool that renames, adds or casts a tensor leaves the record behind."""
    recorded = {name: info for name, info in original.items() if name not in forms}
    for form in forms.values():
        recorded |= {form.tensors[role]: info for role, info in form.types().items()}
    differing = {name for name, _ in _element_types(recorded) ^ _element_types(actual)}
    if differing:
        raise FormatError(f"it does not fit the model's {section}: see {listed(sorted(differing))}")


def _element_types(types: Mapping[str, TypeInfo | None]) -> set[tuple[str, object]]:
    return {(name, getattr(info, "element_type", None)) for name, info in types.items()}
