"""JSON Schemas (2020-12) of the JSON form of values.

`from_json` reads a value in several spellings, and `to_json` writes one of them. So a schema of inputs allows
them all, and a schema of outputs only that one.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias, assert_never

import numpy as np

from onnxbind.typeinfo import (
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
from onnxbind.values._json import INTEGER_KEY, LONG_INTEGER, NON_FINITE, SAFE_INTEGER, Types, no_json_form
from onnxbind.values._shapes import boxes_scalars

Schema: TypeAlias = dict[str, Any]

_LONG = 10**15
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_BASE64 = r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def json_schema(info: TypeInfo | Signature | Types, *, outputs: bool = False) -> Schema:
    """A JSON Schema (2020-12) for what `from_json` reads, given a type, a `Signature` or names and types.

    A `Signature` stands for its inputs. With `outputs`, it stands for its outputs, and the schema is for what
    `to_json` writes. The schema holds element ranges, ranks, fixed sizes and constraints.
    It cannot say that rows have equal lengths or that two dimensions share a name: `validate` does.
    """
    if isinstance(info, Mapping):
        info = Signature(info, info)
    builder = _builder(info if isinstance(info, Signature) else Signature({}, {}), outputs)
    if isinstance(info, Signature):
        schema = _record(**{name: builder.named(name) for name in builder.types})
        schema["required"] = builder.required()
    else:
        schema = {"description": str(info), **builder.value(info)}
    return {"$schema": _DIALECT, **schema, **({"$defs": builder.definitions} if builder.definitions else {})}


def value_schema(signature: Signature, name: str, *, written: bool) -> Schema:
    """The schema of one input, or of one output as it is `written`, without references."""
    builder = _builder(signature, written)
    schema: Schema = _inlined(builder.named(name), builder.definitions, ())
    return schema


def record_schema(columns: Signature) -> Schema:
    """The schema of a record that has one element of each input."""
    cells = {}
    for name, info in columns.inputs.items():
        assert isinstance(info, TensorInfo)
        cells[name] = _ruled_element(info.element_type, value_rule(name, columns.constraints))
    return {"title": "Record", **_record(**cells)}


def _inlined(schema: Any, definitions: Mapping[str, Any], within: tuple[str, ...]) -> Any:
    """Where a reference recurs, anything is allowed."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        name = schema["$ref"].rpartition("/")[2]
        return {} if name in within else _inlined(definitions[name], definitions, (*within, name))
    return {key: _inlined(item, definitions, within) for key, item in schema.items()}


def _any_of(*forms: Schema) -> Schema:
    return forms[0] if len(forms) == 1 else {"anyOf": list(forms)}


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
        return _any_of({"type": "string"}, _record(base64={"type": "string", "pattern": _BASE64}))
    if element_type.is_complex:
        part = _element(ElementType.FLOAT if element_type is ElementType.COMPLEX64 else ElementType.DOUBLE)
        return {"anyOf": [_record(re=part, im=part), part]}
    stated = {
        key: end for key, end in zip(("minimum", "maximum"), limits or (), strict=False) if end is not None
    }
    if element_type.is_floating:
        return _any_of(_finite(element_type, stated), *_booleans(stated), *_non_finite(element_type, stated))
    low, high = integer_range(element_type)
    least, most = max(low, stated.get("minimum", low)), min(high, stated.get("maximum", high))
    number = {"type": "integer", "minimum": least, "maximum": most}
    if element_type is ElementType.BOOL:
        return {"anyOf": [{"type": "boolean"}, number]}
    forms = [number, *_booleans(stated)]
    if max(-least, most) >= _LONG:
        forms.append(_long_integer(element_type))
    return {"anyOf": forms}


def _written_element(element_type: ElementType) -> Schema:
    if element_type is ElementType.STRING:
        return _element(element_type)
    if element_type is ElementType.BOOL:
        return {"type": "boolean"}
    if element_type.is_complex:
        part = _written_element(ElementType.DOUBLE)
        return _record(re=part, im=part)
    if element_type.is_floating:
        return _any_of(_finite(element_type, {}), *_non_finite(element_type, {}))
    low, high = integer_range(element_type)
    number = {"type": "integer", "minimum": max(low, -SAFE_INTEGER), "maximum": min(high, SAFE_INTEGER)}
    return number if high <= SAFE_INTEGER else _any_of(number, _long_integer(element_type))


def _long_integer(element_type: ElementType) -> Schema:
    digits = LONG_INTEGER if integer_range(element_type)[0] else LONG_INTEGER.removeprefix("-?")
    return {"type": "string", "pattern": f"^{digits}$"}


def _booleans(bounds: Schema) -> list[Schema]:
    """They are read as 0 and 1."""
    inside = [each for each in (False, True) if bounds.get("minimum", 0) <= each <= bounds.get("maximum", 1)]
    return [{"enum": inside}] if inside else []


def _finite(element_type: ElementType, bounds: Schema) -> Schema:
    # Most readers take a JSON number as a double, and so cannot hold a larger bound.
    largest = sys.float_info.max
    number: Schema = {"type": "number"} | {
        key: max(-largest, min(end, largest)) for key, end in bounds.items()
    }
    if element_type is not ElementType.DOUBLE:
        bound = float(overflow_threshold(element_type))
        number |= {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}
    return number


def _non_finite(element_type: ElementType, bounds: Schema) -> list[Schema]:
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
    return [{"enum": spellings}] if spellings else []


def _of_any_shape(info: TypeInfo) -> TypeInfo:
    """Exporters declare untrue shapes for what is inside a container, so the reader takes any."""
    if isinstance(info, OptionalInfo):
        return OptionalInfo(_of_any_shape(info.element))
    return type(info)(info.element_type) if isinstance(info, TensorInfo | SparseTensorInfo) else info


class _Builder(ABC):
    """The schemas of a signature's inputs or outputs, which are `types`."""

    def __init__(self, signature: Signature, types: Types) -> None:
        self.types = types
        self.definitions: dict[str, Schema] = {}
        self._signature = signature
        self._name: str | None = None  # Of the value whose schema is being built.

    def named(self, name: str) -> Schema:
        self._name = name
        info = self.types[name]
        if info is None:
            return {}
        notes = constraint_notes(name, self.types, self._signature.constraints)
        return {"description": "; ".join([str(info), *notes]), **self.value(info)}

    def value(self, info: TypeInfo) -> Schema:
        match known := concrete(info):
            case TensorInfo():
                return self._tensor(known)
            case SparseTensorInfo():
                return self._sparse(known)
            case SequenceInfo(element):
                return _list_of(self._item(element))
            case MapInfo():
                return self._map(known)
            case OptionalInfo(element):
                return _any_of({"type": "null"}, self.value(element))
            case OpaqueInfo():
                raise no_json_form(info)
            case _:
                assert_never(known)

    @abstractmethod
    def required(self) -> list[str]: ...

    @abstractmethod
    def _tensor(self, info: TensorInfo) -> Schema: ...

    @abstractmethod
    def _sparse(self, info: SparseTensorInfo) -> Schema: ...

    @abstractmethod
    def _map(self, info: MapInfo) -> Schema: ...

    def _item(self, info: TypeInfo) -> Schema:
        return self.value(info)

    def _size_rule(self, dim: Dim) -> SizeRule:
        signature = self._signature
        return size_rule(dim, signature.constraints, signature.inputs | signature.overridable)

    def _sizes(self, shape: tuple[Dim, ...] | None) -> Schema:
        if shape is None:
            return _list_of(_size(None, ANY_SIZE))
        return _tuple_of([_size(dim, self._size_rule(dim)) for dim in shape])

    def _axis(self, items: Schema, dim: Dim) -> Schema:
        return _list_of(items, dim) | _size_bounds(self._size_rule(dim), "minItems", "maxItems")

    def _of_any_rank(self, element: Schema, stem: str, **bounds: int) -> Schema:
        name = f"{stem}_tensor"
        nested = {"$ref": f"#/$defs/{name}"}
        self.definitions[name] = _any_of(element, _list_of(nested) | bounds)
        return nested

    def _entries(self, key_type: ElementType, key: Schema, item: Schema) -> tuple[Schema, Schema]:
        """A map as an object, and as a list of pairs."""
        # Both forms refer to one definition, or nested maps would double the schema at each level.
        name = f"map_value_{len(self.definitions)}"
        self.definitions[name] = item
        as_object: Schema = {"type": "object", "additionalProperties": {"$ref": f"#/$defs/{name}"}}
        if key_type is not ElementType.STRING:
            digits = INTEGER_KEY if integer_range(key_type)[0] else INTEGER_KEY.replace("-?", "")
            as_object["propertyNames"] = {"pattern": f"^(?:{digits})$"}
            key = _any_of(key, {"type": "string", **as_object["propertyNames"]})
        return as_object, _list_of(_tuple_of([key, {"$ref": f"#/$defs/{name}"}])) | {"minItems": 1}


class _ReadForms(_Builder):
    def required(self) -> list[str]:
        return [name for name, info in self._signature.inputs.items() if not isinstance(info, OptionalInfo)]

    @property
    def _rule(self) -> ValueRule:
        return ValueRule() if self._name is None else value_rule(self._name, self._signature.constraints)

    def _item(self, info: TypeInfo) -> Schema:
        return self.value(_of_any_shape(info))

    def _tensor(self, info: TensorInfo, rule: ValueRule | None = None) -> Schema:
        rule = self._rule if rule is None else rule
        element = _ruled_element(info.element_type, rule)
        suffix = "" if rule == ValueRule() else f"_{len(self.definitions)}"
        any_rank = self._of_any_rank(element, f"{info.element_type}{suffix}")
        nested = any_rank if info.shape is None else element
        for dim in reversed(info.shape or ()):
            nested = self._axis(nested, dim)
        flat = _record(shape=self._sizes(info.shape), data=any_rank)
        flat["if"] = {"properties": {"data": {"const": []}}}
        flat["then"] = {"properties": {"shape": {"contains": {"const": 0}}}}
        return _any_of(nested, flat)

    def _sparse(self, info: SparseTensorInfo) -> Schema:
        return _record(
            shape=self._sizes(info.shape),
            indices=self._tensor(TensorInfo(ElementType.INT64), ValueRule()),
            values=self._tensor(TensorInfo(info.element_type, (None,))),
        )

    def _map(self, info: MapInfo) -> Schema:
        as_object, pairs = self._entries(info.key_type, _element(info.key_type), self._item(info.value))
        known = held_choices(self._rule.keys, info.key_type)
        if known:
            as_object.setdefault("propertyNames", {})["examples"] = list(map(str, known))
        return _any_of(as_object, pairs)


class _WrittenForms(_Builder):
    def required(self) -> list[str]:
        return list(self.types)

    def _gives_labels(self, element_type: ElementType) -> bool:
        """Whether the items or keys of this type are the output's classes, which need no special spelling."""
        labels = self._signature.constraints.labels.get(self._name or "", ())
        plain = held_choices(labels, element_type, (-SAFE_INTEGER, SAFE_INTEGER))
        return bool(labels) and plain == labels and not element_type.is_floating

    def _element(self, element_type: ElementType) -> Schema:
        element = _written_element(element_type)
        return element.get("anyOf", [element])[0] if self._gives_labels(element_type) else element

    def _tensor(self, info: TensorInfo) -> Schema:
        element = self._element(info.element_type)
        # `[]` cannot spell the other sizes of an empty tensor.
        empty = _record(shape=self._sizes(info.shape), data=_tuple_of([]))
        empty["properties"]["shape"]["contains"] = {"const": 0}
        if info.shape is None:
            empty["properties"]["shape"]["minItems"] = 2
            stem = f"{info.element_type}_{len(self.definitions)}"
            return _any_of(self._of_any_rank(element, stem, minItems=1), _tuple_of([]), empty)
        if len(info.shape) == 1:
            return self._axis(element, info.shape[0])
        if 0 in info.shape:
            return empty
        nested = element
        for dim in reversed(info.shape):
            nested = self._axis(nested, dim)
            nested["minItems"] = nested.get("minItems") or 1
        may_be_empty = any(fixed_size(dim) is None and self._size_rule(dim).allows(0) for dim in info.shape)
        return _any_of(nested, empty) if may_be_empty else nested

    def _sparse(self, info: SparseTensorInfo) -> Schema:
        indices = (self._tensor(TensorInfo(ElementType.INT64, (None,) * rank)) for rank in (1, 2))
        values = self._tensor(TensorInfo(info.element_type, (None,)))
        return _record(shape=self._sizes(info.shape), indices=_any_of(*indices), values=values)

    def _map(self, info: MapInfo) -> Schema:
        is_labelled = self._gives_labels(info.key_type)
        if not isinstance(info.value, TensorInfo):
            item = self.value(info.value)
        elif is_labelled:  # It is a ZipMap's, which holds scalars whatever is declared.
            item = _written_element(info.value.element_type)
        elif boxes_scalars(info):
            item = _any_of(_written_element(info.value.element_type), self.value(info.value))
        else:
            item = self.value(info.value)
        as_object, pairs = self._entries(info.key_type, _written_element(info.key_type), item)
        has_raw_keys = info.key_type is ElementType.STRING and not is_labelled
        return _any_of(as_object, pairs) if has_raw_keys else as_object


def _builder(signature: Signature, written: bool) -> _Builder:
    if written:
        return _WrittenForms(signature, signature.outputs)
    return _ReadForms(signature, signature.inputs | signature.overridable)
