"""JSON Schemas (2020-12) of the JSON form of values."""

import math
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias, assert_never

import numpy as np

from onnxbind.typeinfo import (
    Constraints,
    Dim,
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    Range,
    SequenceInfo,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
    fixed_size,
)
from onnxbind.values._allowed import (
    ANY_SIZE,
    SizeRule,
    ValueRule,
    constraint_notes,
    held_choices,
    size_rule,
    value_rule,
)
from onnxbind.values._coerce import integer_range, overflow_threshold
from onnxbind.values._json import INTEGER_KEY, LONG_INTEGER, NON_FINITE, Types, no_json_form
from onnxbind.values._shapes import boxes_scalars

Schema: TypeAlias = dict[str, Any]

_LONG = 10**15
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_BASE64 = r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def json_schema(info: TypeInfo | Signature | Types) -> Schema:
    """A JSON Schema (2020-12) for what `from_json` reads, given a type, a `Signature` or names and types.

    A `Signature` stands for its inputs. The schema holds element ranges, ranks, fixed sizes and constraints.
    It cannot say that rows have equal lengths or that two dimensions share a name: `validate` does.
    """
    return schema_within(info, info.constraints if isinstance(info, Signature) else Constraints())


def schema_within(info: TypeInfo | Signature | Types, constraints: Constraints) -> Schema:
    builder = _Builder(constraints)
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


def _size_bounds(rule: SizeRule, least: str, most: str) -> Schema:
    low, high = rule.limits
    bounds = {} if low is None else {least: max(0, math.ceil(low))}
    return bounds if high is None else bounds | {most: max(0, math.floor(high))}


def _size(dim: Dim, rule: SizeRule) -> Schema:
    if fixed_size(dim) is not None:
        return {"const": dim}
    size = {"type": "integer", "minimum": 0, **_size_bounds(rule, "minimum", "maximum")}
    return size if rule.step == 1 else size | {"multipleOf": rule.step}


def _ruled_element(element_type: ElementType, rule: ValueRule) -> Schema:
    known: list[Any] = list(held_choices(rule.categories, element_type, rule.limits))
    if not rule.is_strict:
        return _element(element_type, rule.limits) | ({"examples": known} if known else {})
    if element_type is ElementType.BOOL:
        return {"enum": [*map(bool, known), *known]}
    if element_type.is_integer:  # `to_json` writes a long one as text.
        known += [str(number) for number in known if abs(number) >= _LONG]
    return {"enum": known}


def _element(element_type: ElementType, limits: Range | None = None) -> Schema:
    if element_type is ElementType.STRING:
        return {"anyOf": [{"type": "string"}, _record(base64={"type": "string", "pattern": _BASE64})]}
    if element_type.is_complex:
        part = _element(ElementType.FLOAT if element_type is ElementType.COMPLEX64 else ElementType.DOUBLE)
        return {"anyOf": [_record(re=part, im=part), part]}
    stated = {
        key: end for key, end in zip(("minimum", "maximum"), limits or (), strict=False) if end is not None
    }
    if element_type.is_floating:
        return _floating(element_type, stated)
    low, high = integer_range(element_type)
    least, most = max(low, stated.get("minimum", low)), min(high, stated.get("maximum", high))
    number = {"type": "integer", "minimum": least, "maximum": most}
    if element_type is ElementType.BOOL:
        return {"anyOf": [{"type": "boolean"}, number]}
    forms = [number, *_booleans(stated)]
    if max(-least, most) >= _LONG:
        digits = LONG_INTEGER if low else LONG_INTEGER.removeprefix("-?")
        forms.append({"type": "string", "pattern": f"^{digits}$"})
    return {"anyOf": forms}


def _booleans(bounds: Schema) -> list[Schema]:
    """They are read as 0 and 1."""
    inside = [each for each in (False, True) if bounds.get("minimum", 0) <= each <= bounds.get("maximum", 1)]
    return [{"enum": inside}] if inside else []


def _floating(element_type: ElementType, bounds: Schema) -> Schema:
    # Most readers take a JSON number as a double, and so cannot hold a larger bound.
    largest = sys.float_info.max
    number: Schema = {"type": "number"} | {
        key: max(-largest, min(end, largest)) for key, end in bounds.items()
    }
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
    if bounds:
        open_ends = {"Infinity": "maximum" not in bounds, "-Infinity": "minimum" not in bounds}
        spellings = [name for name in spellings if open_ends.get(name)]
    return {"anyOf": [number, *_booleans(bounds), *([{"enum": spellings}] if spellings else [])]}


def _of_any_shape(info: TypeInfo) -> TypeInfo:
    """Exporters declare untrue shapes for what is inside a container, so the reader takes any."""
    if isinstance(info, OptionalInfo):
        return OptionalInfo(_of_any_shape(info.element))
    return type(info)(info.element_type) if isinstance(info, TensorInfo | SparseTensorInfo) else info


class _Builder:
    def __init__(self, constraints: Constraints) -> None:
        self.definitions: dict[str, Schema] = {}
        self._constraints = constraints
        self._types: Types = {}
        self._rule = ValueRule()  # Of the input whose schema is being built.

    def named(self, needed: Types, overridable: Types) -> Schema:
        properties: Schema = {}
        self._types = {**needed, **overridable}
        for name, info in self._types.items():
            self._rule = value_rule(name, self._constraints)
            description = "; ".join([str(info), *constraint_notes(name, self._types, self._constraints)])
            properties[name] = {} if info is None else {"description": description, **self.value(info)}
        required = [name for name, info in needed.items() if not isinstance(info, OptionalInfo)]
        return {**_record(), "properties": properties, "required": required}

    def value(self, info: TypeInfo) -> Schema:
        match known := concrete(info):
            case TensorInfo(element_type, shape):
                return self._tensor(element_type, shape, self._rule)
            case SparseTensorInfo(element_type, shape):
                return _record(
                    shape=self._sizes(shape),
                    indices=self._tensor(ElementType.INT64, None, ValueRule()),
                    values=self._tensor(element_type, (None,), self._rule),
                )
            case SequenceInfo(element):
                return _list_of(self.value(_of_any_shape(element)))
            case MapInfo():
                return self._map(known)
            case OptionalInfo(element):
                return {"anyOf": [{"type": "null"}, self.value(element)]}
            case OpaqueInfo():
                raise no_json_form(info)
            case _:
                assert_never(known)

    def _size_rule(self, dim: Dim) -> SizeRule:
        return size_rule(dim, self._constraints, self._types)

    def _sizes(self, shape: tuple[Dim, ...] | None) -> Schema:
        if shape is None:
            return _list_of(_size(None, ANY_SIZE))
        return _tuple_of([_size(dim, self._size_rule(dim)) for dim in shape])

    def _tensor(self, element_type: ElementType, shape: tuple[Dim, ...] | None, rule: ValueRule) -> Schema:
        element = _ruled_element(element_type, rule)
        name = f"{element_type}_tensor" + ("" if rule == ValueRule() else f"_{len(self.definitions)}")
        self.definitions[name] = {"anyOf": [element, _list_of({"$ref": f"#/$defs/{name}"})]}
        nested = {"$ref": f"#/$defs/{name}"} if shape is None else element
        for dim in reversed(shape or ()):
            nested = _list_of(nested, dim) | _size_bounds(self._size_rule(dim), "minItems", "maxItems")
        flat = _record(shape=self._sizes(shape), data={"$ref": f"#/$defs/{name}"})
        flat["if"] = {"properties": {"data": {"const": []}}}
        flat["then"] = {"properties": {"shape": {"contains": {"const": 0}}}}
        return {"anyOf": [nested, flat]}

    def _map(self, info: MapInfo) -> Schema:
        key_type, schema = info.key_type, self.value(_of_any_shape(info.value))
        if isinstance(info.value, TensorInfo) and boxes_scalars(info):
            schema = {"anyOf": [_ruled_element(info.value.element_type, self._rule), schema]}
        # Both forms refer to one definition, or nested maps would double the schema at each level.
        name = f"map_value_{len(self.definitions)}"
        self.definitions[name] = schema
        as_object: Schema = {"type": "object", "additionalProperties": {"$ref": f"#/$defs/{name}"}}
        key = _element(key_type)
        if key_type is not ElementType.STRING:
            digits = INTEGER_KEY if integer_range(key_type)[0] else INTEGER_KEY.replace("-?", "")
            as_object["propertyNames"] = {"pattern": f"^(?:{digits})$"}
            key = {"anyOf": [key, {"type": "string", **as_object["propertyNames"]}]}
        known = held_choices(self._rule.keys, key_type)
        if known:
            as_object["propertyNames"] = as_object.get("propertyNames", {}) | {
                "examples": list(map(str, known))
            }
        pair = _tuple_of([key, {"$ref": f"#/$defs/{name}"}])
        return {"anyOf": [as_object, _list_of(pair) | {"minItems": 1}]}
