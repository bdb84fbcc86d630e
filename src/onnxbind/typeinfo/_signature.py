"""What a model takes and returns, read from the model or from the JSON of `onnxbind inspect`."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import attrs

from onnxbind import limits
from onnxbind._util import (
    Source,
    StrPath,
    naming,
    open_source,
    public,
    string_field,
)
from onnxbind.errors import FormatError
from onnxbind.typeinfo._boundary import ModelMessage, read_boundary
from onnxbind.typeinfo._constraints import Constraints, stated_in
from onnxbind.typeinfo._metadata import ModelMetadata, metadata_from_json, metadata_of
from onnxbind.typeinfo._types import IncompleteType, TypeInfo, from_serialized

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.typeinfo._diff import Change

_JSON_FORMAT = 1
_SECTIONS = ("inputs", "outputs", "overridable")

_JSON_OBJECT = rb'[\xef\xbb\xbf\xff\xfe\0\s]*\{[\0\s]*["}]'  # In any Unicode encoding.


def _types(given: Mapping[str, TypeInfo | None]) -> dict[str, TypeInfo | None]:
    return dict(given)


def _in_order(types: dict[str, TypeInfo | None]) -> tuple[tuple[str, TypeInfo | None], ...]:
    return tuple(types.items())


@public
@attrs.frozen
class Signature:
    """The names and types of a model's inputs and outputs, in graph order.

    An input that has an initializer is in `overridable`, not in `inputs`. A value whose type the model
    leaves out maps to `None`. Equality is that of names, order and types; `metadata` and `constraints` do not
    count.
    """

    inputs: dict[str, TypeInfo | None] = attrs.field(converter=_types, eq=_in_order)
    outputs: dict[str, TypeInfo | None] = attrs.field(converter=_types, eq=_in_order)
    overridable: dict[str, TypeInfo | None] = attrs.field(converter=_types, eq=_in_order, factory=dict)
    metadata: ModelMetadata = attrs.field(factory=ModelMetadata, eq=False, repr=False)
    constraints: Constraints = attrs.field(factory=Constraints, eq=False, repr=False, kw_only=True)

    @classmethod
    def from_model(
        cls,
        model: "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto",
        *,
        derive: bool = False,
    ) -> "Signature":
        """The signature of a model file, its bytes or a `ModelProto`. Weights are not read.

        With `derive`, the nodes are read too, and the constraints that they prove join the stated ones.
        """
        if isinstance(model, bytes | bytearray | memoryview):
            return signature_in(Source(model), derive)
        if isinstance(model, str | os.PathLike):
            with naming(model), open_source(model) as source:
                return signature_in(source, derive)
        from onnxbind._protos import ModelProto

        if not isinstance(model, ModelProto):
            raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
        return _with_derived(model) if derive else signature_of(model)

    def diff(self, new: "Signature") -> "list[Change]":
        """What changed from this signature to `new`, and whether each change breaks a caller."""
        from onnxbind.typeinfo._diff import diff

        return diff(self, new, _comparable(self, new), _comparable(new, self))

    def to_json(self) -> dict[str, Any]:
        """Plain, versioned JSON data that `from_json` reads back."""
        from onnxbind.typeinfo._denotations import denotations_to_json

        data: dict[str, Any] = {"format": _JSON_FORMAT}
        for section in _SECTIONS:
            data[section] = [
                {"name": name, "type": None if info is None else str(info), **denotations_to_json(info)}
                for name, info in getattr(self, section).items()
            ]
        if self.constraints or self.constraints.derived:
            data["constraints"] = self.constraints.to_json()
        if self.constraints.derived_categories:  # Among the constraints, format 1 would refuse this key.
            data["derived_categories"] = True
        return data | {"metadata": attrs.asdict(self.metadata)}

    @classmethod
    def from_json(cls, data: object) -> "Signature":
        """The inverse of `to_json`. Raises `FormatError`."""
        if not isinstance(data, dict) or not {"format", "inputs", "outputs"} <= data.keys():
            raise FormatError("not a signature: it needs the keys 'format', 'inputs' and 'outputs'")
        if data["format"] != _JSON_FORMAT:
            raise FormatError(
                f"the signature has format {data['format']!r}; this onnxbind reads format {_JSON_FORMAT}"
            )
        inputs, outputs, overridable = (_section_from_json(data.get(name, []), name) for name in _SECTIONS)
        metadata = metadata_from_json(data.get("metadata", {}))
        constraints = Constraints.from_json(data.get("constraints", {}))
        if "constraints" not in data and not metadata.complete:  # The first release copied the entry unread.
            constraints = stated_in(metadata.properties)
        constraints = attrs.evolve(constraints, derived_categories=data.get("derived_categories") is True)
        return cls(inputs, outputs, overridable, metadata, constraints=constraints)


def stated_constraints(signature: Signature) -> Constraints:
    """The constraints without those that were derived."""
    if signature.constraints.derived:
        return stated_in(signature.metadata.properties)
    return signature.constraints


def _comparable(signature: Signature, other: Signature) -> Constraints:
    """The constraints of `signature`, without the derived kinds that nobody looked for in `other`."""
    own = signature.constraints
    if own.derived and not other.constraints.derived:
        return stated_constraints(signature)
    if own.derived_categories and not other.constraints.derived_categories:
        return attrs.evolve(stated_constraints(signature), ranges=own.ranges, labels=own.labels)
    return own


def signature_in(source: Source, derive: bool) -> Signature:
    if not derive:
        return signature_of(read_boundary(source))
    from onnxbind.typeinfo._outline import read_outline

    return _with_derived(read_outline(source))


def _with_derived(model: "ModelProto") -> Signature:
    from onnxbind.typeinfo._derive import with_derived

    stated = signature_of(model)
    return attrs.evolve(stated, constraints=with_derived(stated.constraints, model.graph))


def signature_of(model: ModelMessage) -> Signature:
    if not model.HasField("graph"):
        raise FormatError("not an ONNX model: it has no graph")
    graph = model.graph
    initialized = {tensor.name for tensor in graph.initializer}
    initialized.update(sparse.values.name for sparse in graph.sparse_initializer)
    declared = _declared(graph.input, "input")
    metadata = metadata_of(model)
    return Signature(
        {name: info for name, info in declared.items() if name not in initialized},
        _declared(graph.output, "output"),
        {name: info for name, info in declared.items() if name in initialized},
        metadata,
        constraints=stated_in(metadata.properties),
    )


def _declared(values: Iterable[Any], role: str) -> dict[str, TypeInfo | None]:
    types: dict[str, TypeInfo | None] = {}
    for value in values:
        name = string_field(value.name, f"the {role} name")
        if name in types and role == "input":  # An output may be listed twice; it is still one value.
            raise FormatError(f"the graph has two inputs named {name!r}")
        serialized = value.type if isinstance(value.type, bytes) else value.type.SerializeToString()
        try:
            types[name] = _remembered_type(serialized, limits.current())
        except IncompleteType:
            types.setdefault(name, None)
        except FormatError as error:
            raise FormatError(f"{role} {name!r}: {error}") from None
    return types


@lru_cache(maxsize=2048)
def _remembered_type(serialized: bytes, _in_force: limits.Limits) -> TypeInfo:
    """Models repeat a few types, and building one costs far more than serializing it."""
    return from_serialized(serialized)


def _section_from_json(entries: object, section: str) -> dict[str, TypeInfo | None]:
    from onnxbind.typeinfo._denotations import with_denotations
    from onnxbind.typeinfo._syntax import parse

    if not isinstance(entries, list):
        raise FormatError(f"a signature's {section!r} must be a list")
    types: dict[str, TypeInfo | None] = {}
    for index, entry in enumerate(entries):
        match entry:
            case {"name": str(name)} if name in types:
                raise FormatError(f"{section}[{index}]: the name {name!r} is listed twice")
            case {"name": str(name), "type": None}:
                types[name] = None
            case {"name": str(name), "type": str(written)}:
                with naming(f"{section}[{index}]"):
                    types[name] = with_denotations(parse(written), entry)
            case _:
                raise FormatError(f"{section}[{index}] must have a 'name' and a 'type', both strings")
    return types


def read_signature(path: StrPath) -> Signature:
    """The signature in a file: a model, or the JSON that `onnxbind inspect --json` wrote.

    A model's signature has the constraints that its nodes prove, beside the stated ones.
    """
    from pathlib import Path

    with Path(path).open("rb") as file, naming(path):  # `open` would take a model's bytes for a path.
        head = file.read(256)
        is_json = Path(path).suffix.lower() == ".json"
        # A pipe, such as `<(git show ...)`, can be read only once.
        if is_json or re.match(_JSON_OBJECT, head) or not file.seekable():
            return signature_in_bytes(head + file.read(), is_json=is_json)
    return Signature.from_model(path, derive=True)


def signature_in_bytes(content: bytes, *, is_json: bool = False) -> Signature:
    """`read_signature`, for the content of a file."""
    from onnxbind._util import decode_settings, parse_json

    if is_json or re.match(_JSON_OBJECT, content[:256]):
        return Signature.from_json(parse_json(decode_settings(content)))
    return Signature.from_model(content, derive=True)


def signature_for_calls(path: StrPath) -> Signature:
    """As `read_signature`, but a derived range allows the negative indices that ONNX counts from the end."""
    signature = read_signature(path)
    ranges = dict(signature.constraints.ranges)
    derived = ranges.keys() - stated_constraints(signature).ranges.keys()
    for name in derived & signature.inputs.keys():
        _, high = ranges[name]
        low = None if high is None else -high - 1
        ranges[name] = low, high
    return attrs.evolve(signature, constraints=attrs.evolve(signature.constraints, ranges=ranges))
