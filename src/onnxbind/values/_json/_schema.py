"""JSON Schemas (2020-12) of the JSON form of values."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias, assert_never

import numpy as np

from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
)
from onnxbind.typeinfo._dims import fixed_size
from onnxbind.typeinfo._types import Dim, concrete
from onnxbind.values._coerce_numbers import integer_range, overflow_threshold
from onnxbind.values._json import INTEGER_KEY, Types, no_json_form
from onnxbind.values._json_items import LONG_INTEGER, NON_FINITE
from onnxbind.values._validate_shapes import boxes_scalars

Schema: TypeAlias = dict[str, Any]

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_BASE64 = r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def json_schema(info: TypeInfo | Signature | Types) -> Schema:
    """A JSON Schema (2020-12) for what `to_json` writes, given a type, a `Signature` or names and types.

    A `Signature` stands for its inputs. The schema holds element ranges, ranks and fixed sizes. It cannot
    say that rows have equal lengths or that two dimensions share a name: `from_json` and `validate` do.
    """
    builder = _Builder()
    if isinstance(info, Signature):
        schema = builder.named(info.inputs, info.overridable)
    elif isinstance(info, Mapping):
        schema = builder.named(info, {})
    else:
        schema = {"description": str(info), **builder.value(info)}
    return {"$schema": _DIALECT, **schema, **({"$defs": builder.definitions} if builder.definitions else {})}


def _record(**properties: Schema) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _list_of(items: Schema, dim: Dim = None) -> Schema:
    size = fixed_size(dim)
    return {"type": "array", "items": items} | ({} if size is None else {"minItems": size, "maxItems": size})


def _tuple_of(items: list[Schema]) -> Schema:
    slots = {"prefixItems": items} if items else {}
    return {"type": "array", **slots, "minItems": len(items), "maxItems": len(items)}


def _sizes(shape: tuple[Dim, ...] | None) -> Schema:
    size: Schema = {"type": "integer", "minimum": 0}
    if shape is None:
        return _list_of(size)
    return _tuple_of([dict(size) if fixed_size(dim) is None else {"const": dim} for dim in shape])


def _element(element_type: ElementType) -> Schema:
    if element_type is ElementType.BOOL:
        return {"type": "boolean"}
    if element_type is ElementType.STRING:
        return {"anyOf": [{"type": "string"}, _record(base64={"type": "string", "pattern": _BASE64})]}
    if element_type.is_complex:
        part = ElementType.FLOAT if element_type is ElementType.COMPLEX64 else ElementType.DOUBLE
        return _record(re=_element(part), im=_element(part))
    if element_type.is_floating:
        return _floating(element_type)
    low, high = integer_range(element_type)
    number = {"type": "integer", "minimum": low, "maximum": high}
    if element_type.bits != 64:
        return number
    digits = LONG_INTEGER if low else LONG_INTEGER.removeprefix("-?")
    return {"anyOf": [number, {"type": "string", "pattern": f"^{digits}$"}]}


def _floating(element_type: ElementType) -> Schema:
    number: Schema = {"type": "number"}
    if element_type is not ElementType.DOUBLE:
        bound = float(overflow_threshold(element_type))
        number |= {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}
    with np.errstate(all="ignore"):
        held = np.array(list(NON_FINITE.values())).astype(element_type.dtype).astype(np.float64)
    spellings = [
        name
        for (name, value), kept in zip(NON_FINITE.items(), held, strict=True)
        if kept == value or (math.isnan(kept) and math.isnan(value))
    ]
    return {"anyOf": [number, {"enum": spellings}]} if spellings else number


class _Builder:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def named(self, needed: Types, overridable: Types) -> Schema:
        properties = {
            name: {} if info is None else {"description": str(info), **self.value(info)}
            for name, info in {**needed, **overridable}.items()
        }
        required = [name for name, info in needed.items() if not isinstance(info, OptionalInfo)]
        return {**_record(), "properties": properties, "required": required}

    def value(self, info: TypeInfo) -> Schema:
        match known := concrete(info):
            case TensorInfo(element_type, shape):
                return self._tensor(element_type, shape)
            case SparseTensorInfo(element_type, shape):
                return _record(
                    shape=_sizes(shape),
                    indices=self._tensor(ElementType.INT64, None),
                    values=_list_of(_element(element_type)),
                )
            case SequenceInfo(element):
                return _list_of(self.value(element))
            case MapInfo():
                return self._map(known)
            case OptionalInfo(element):
                return {"anyOf": [{"type": "null"}, self.value(element)]}
            case OpaqueInfo():
                raise no_json_form(info)
            case _:
                assert_never(known)

    def _tensor(self, element_type: ElementType, shape: tuple[Dim, ...] | None) -> Schema:
        if shape is None:
            name = f"{element_type}_tensor"
            nested: Schema = {"$ref": f"#/$defs/{name}"}
            self.definitions[name] = {"anyOf": [_element(element_type), _list_of(dict(nested))]}
        else:
            nested = _element(element_type)
            for dim in reversed(shape):
                nested = _list_of(nested, dim)
            if len(shape) < 2 or all(map(fixed_size, shape)):
                return nested
        empty = _record(shape=_sizes(shape) | {"contains": {"const": 0}}, data={"const": []})
        return {"anyOf": [nested, empty]}

    def _map(self, info: MapInfo) -> Schema:
        key_type, schema = info.key_type, self.value(info.value)
        if isinstance(info.value, TensorInfo) and boxes_scalars(info):
            schema = {"anyOf": [_element(info.value.element_type), schema]}
        if key_type is not ElementType.STRING:
            digits = INTEGER_KEY if integer_range(key_type)[0] else INTEGER_KEY.replace("-?", "")
            keys = {"pattern": f"^(?:{digits})$"}
            return {"type": "object", "propertyNames": keys, "additionalProperties": schema}
        # Both forms refer to one definition, or nested maps would double the schema at each level.
        name = f"map_value_{len(self.definitions)}"
        self.definitions[name] = schema
        pair = _tuple_of([_element(key_type), {"$ref": f"#/$defs/{name}"}])
        return {
            "anyOf": [
                {"type": "object", "additionalProperties": {"$ref": f"#/$defs/{name}"}},
                _list_of(pair) | {"minItems": 1},
            ]
        }
